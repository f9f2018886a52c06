"""Links between machines. They carry raw floats, never pickles."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray

from firstlight.comm.links import Floats
from firstlight.footprints.links import ARRIVAL_BYTES
from firstlight.planner.dealing import Ranks

# A slow stage is no fault. The executor watches for ranks that have really stopped.
_FOR_EVER = timedelta(days=30)


@dataclass(frozen=True)
class _Pipe:
    peer: int

    def send(self, rows: Floats) -> None:
        dist.send(torch.from_numpy(rows), self.peer)

    def receive(self, rows: Floats) -> None:
        dist.recv(torch.from_numpy(rows), self.peer)


class Gloo:
    """Rank 0 keeps the rendezvous on its `listener`, which is bound to one address only."""

    def __init__(
        self,
        ranks: Ranks,
        rank: int,
        interface: str,
        rendezvous: tuple[str, int],
        listener: socket.socket | None,
    ) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        store = dist.TCPStore(
            *rendezvous,
            world_size=ranks.count,
            is_master=rank == 0,
            timeout=_FOR_EVER,
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=ranks.count, timeout=_FOR_EVER
        )
        self._size, self._place = ranks.tensor, rank % ranks.tensor
        self._stage, _ = dist.new_subgroups(ranks.tensor, timeout=_FOR_EVER)

    def pipe(self, peer: int) -> _Pipe:
        return _Pipe(peer)

    def swap(self, memory: NDArray[Any]) -> Callable[[int, int], None]:
        """Gathering, not reducing, keeps the order of a sum fixed whatever the batch."""
        slots = torch.from_numpy(memory[ARRIVAL_BYTES * self._size :].view("f4")).view(
            2, self._size, -1
        )

        def swap(which: int, floats: int) -> None:
            filled = list(slots[which, :, :floats])
            dist.all_gather(filled, filled[self._place], self._stage)

        return swap
