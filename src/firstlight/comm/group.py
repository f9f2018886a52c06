"""`torch.distributed`: NCCL between cards, and gloo between CPUs. Only tensors cross it."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray

from firstlight.footprints.links import ARRIVAL_BYTES
from firstlight.planner.dealing import Ranks

# A slow stage is no fault. The executor watches for ranks that have really stopped.
_FOR_EVER = timedelta(days=20)


class Group:
    """Rank 0 keeps the rendezvous on its `listener`, which is bound to one address only."""

    def __init__(
        self,
        ranks: Ranks,
        rank: int,
        device: str,
        interface: str,
        rendezvous: tuple[str, int],
        listener: socket.socket | None,
    ) -> None:
        self.device = torch.device(device)
        on_cards = self.device.type == "cuda"
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        # Or NCCL takes memory beyond its reserve while a graph is captured.
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
        if on_cards:
            torch.cuda.set_device(self.device)
        store = dist.TCPStore(
            *rendezvous,
            world_size=ranks.count,
            is_master=rank == 0,
            timeout=_FOR_EVER,
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )
        dist.init_process_group(
            "nccl" if on_cards else "gloo",
            store=store,
            rank=rank,
            world_size=ranks.count,
            timeout=_FOR_EVER,
        )
        self._size, self._place = ranks.tensor, rank % ranks.tensor
        self._stage, _ = dist.new_subgroups(ranks.tensor, timeout=_FOR_EVER)

    def send(self, rows: Any, peer: int) -> None:
        dist.send(torch.as_tensor(rows), peer)

    def receive(self, rows: Any, peer: int) -> None:
        dist.recv(torch.as_tensor(rows), peer)

    def sum(self, rows: torch.Tensor) -> None:
        dist.all_reduce(rows, group=self._stage)

    def gather(self, own: torch.Tensor, pieces: list[torch.Tensor]) -> None:
        dist.all_gather(pieces, own, self._stage)

    def swap(self, memory: NDArray[Any]) -> Callable[[int, int], None]:
        """For a CPU's exchange. Gathering keeps the order of its sums fixed whatever the batch."""
        slots = torch.from_numpy(memory[ARRIVAL_BYTES * self._size :].view("f4")).view(
            2, self._size, -1
        )

        def swap(which: int, floats: int) -> None:
            filled = list(slots[which, :, :floats])
            self.gather(filled[self._place], filled)

        return swap
