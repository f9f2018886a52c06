"""`torch.distributed`: NCCL between GPUs, and gloo between CPUs. Only tensors cross it."""

from __future__ import annotations

import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from numpy.typing import NDArray

from firstlight.footprints.links import ARRIVAL_BYTES
from firstlight.planner.partition import Ranks

# A slow stage is no fault. The executor watches for ranks that have really stopped.
_FOR_EVER = timedelta(days=20)


def open_store(
    address: tuple[str, int],
    size: int,
    listener: socket.socket | None,
    timeout: timedelta = _FOR_EVER,
) -> Any:
    """Where ranks meet. One keeps it, on a `listener` that is bound to one address only."""
    return dist.TCPStore(
        *address,
        world_size=size,
        is_master=listener is not None,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )


def circle(
    store: Any,
    name: str,
    rank: int,
    size: int,
    interface: str | None,
    timeout: timedelta = _FOR_EVER,
) -> Any:
    """gloo on that interface, or NCCL. torch does not list it among a trainer's groups."""
    own, backends = dist.PrefixStore(name, store), cast(Any, dist)
    if interface is None:
        return backends.ProcessGroupNCCL(own, rank, size, timeout)
    options = backends.ProcessGroupGloo._Options()
    options._devices = [backends.ProcessGroupGloo.create_device(interface=interface)]
    options._timeout = timeout
    return backends.ProcessGroupGloo(own, rank, size, options)


class Group:
    def __init__(self, ranks: Ranks, rank: int, device: str, interface: str, store: Any) -> None:
        self.device = torch.device(device)
        if on_gpus := self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        link, self._size = None if on_gpus else interface, ranks.tensor
        stage, self._place = divmod(rank, ranks.tensor)
        self._stage = circle(store, f"stage {stage}", self._place, ranks.tensor, link)
        self._all = circle(store, "all", rank, ranks.count, link) if ranks.pipeline > 1 else None

    def send(self, rows: Any, peer: int) -> None:
        assert self._all
        self._all.send([torch.as_tensor(rows)], peer, 0).wait()

    def receive(self, rows: Any, peer: int) -> None:
        assert self._all
        self._all.recv([torch.as_tensor(rows)], peer, 0).wait()

    def sum(self, rows: torch.Tensor) -> None:
        self._stage.allreduce([rows]).wait()

    def gather(self, own: torch.Tensor, whole: torch.Tensor) -> None:
        """For a list of pieces, NCCL's group would make a flat copy of them all."""
        self._stage._allgather_base(whole, own).wait()

    def swap(self, memory: NDArray[Any]) -> Callable[[int, int], None]:
        """For a CPU's exchange. Gathering keeps the order of its sums fixed whatever the batch."""
        slots = torch.from_numpy(memory[ARRIVAL_BYTES * self._size :].view("f4")).view(
            2, self._size, -1
        )

        def swap(which: int, floats: int) -> None:
            filled = list(slots[which, :, :floats])
            self._stage.allgather([filled], [filled[self._place]]).wait()

        return swap
