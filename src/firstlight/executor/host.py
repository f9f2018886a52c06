"""The ranks of one machine, as children of the engine's process or of a Ray actor."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from firstlight.errors import refusal
from firstlight.executor import messages
from firstlight.hardware.topology import divide_cores, physical_cores

# Takes a rank, and an event from it.
Listener = Callable[[int, bytes], None]
# A rank imports from where this process does.
_START = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from firstlight.executor.rank import main; main(sys.argv[2])"
)


@dataclass
class _Child:
    process: subprocess.Popen[bytes]
    channel: messages.Channel
    # A rank that has stopped reading must not hold up the sender.
    outbox: queue.SimpleQueue[bytes | None] = field(default_factory=queue.SimpleQueue)


class Host:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._children: dict[int, _Child] = {}

    def launch(self, ranks: Sequence[int], stage_size: int, exchange_bytes: int) -> None:
        cores = physical_cores(os.sched_getaffinity(0))
        shares = divide_cores(cores, len(ranks)) if exchange_bytes else [[]] * len(ranks)
        with contextlib.ExitStack() as ours:
            try:
                links = _local_links(ranks, stage_size, exchange_bytes, ours)
                for rank, cpus in zip(ranks, shares, strict=True):
                    born: Future[_Child] = Future()
                    _in_background(self._look_after, rank, cpus, links[rank], born)
                    self._children[rank] = born.result()
            except (OSError, RuntimeError) as error:
                self.stop()
                raise refusal(
                    "threads-refused",
                    "The system refused to start the ranks",
                    found=str(error).lower(),
                    expected=f"{len(ranks)} processes",
                    fix="Raise the limits on processes and open files, or use fewer ranks.",
                ) from None

    def send(self, ranks: Iterable[int], data: bytes) -> None:
        for rank in ranks:
            self._children[rank].outbox.put(data)

    def stop(self) -> None:
        """A rank has nothing to save, and one that is stuck would heed nothing gentler."""
        for child in self._children.values():
            child.process.kill()
            child.outbox.put(None)
        for child in self._children.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(10)

    def _look_after(
        self, rank: int, cpus: list[int], local: dict[str, int], born: Future[_Child]
    ) -> None:
        """The kernel kills a child when the thread that made it ends, so this one stays with it."""
        try:
            child = _spawn(rank, cpus, local)
            _in_background(_write, child)
        except Exception as error:
            born.set_exception(error)
            return
        born.set_result(child)
        while data := child.channel.receive():
            self._listener(rank, data)
        self._listener(rank, messages.encode(messages.Exited(child.process.wait())))
        child.channel.close()


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="ranks", daemon=True).start()


def _spawn(rank: int, cpus: list[int], local: dict[str, int]) -> _Child:
    ours, theirs = socket.socketpair()
    given = {"parent": os.getpid(), "control": theirs.fileno(), "cpus": cpus, "local": local}
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", _START, f"firstlight-rank-{rank}", json.dumps(given), *sys.path],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), *local.values()],
            env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
            | os.environ
            | {"OPENBLAS_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"},
            start_new_session=True,
        )
    return _Child(process, messages.Channel(ours))


def _write(child: _Child) -> None:
    with contextlib.suppress(OSError):  # the reader reports why
        while data := child.outbox.get():
            child.channel.send(data)


def _local_links(
    ranks: Sequence[int], stage_size: int, exchange_bytes: int, closing: contextlib.ExitStack
) -> dict[int, dict[str, int]]:
    """For each rank, the fields of its `Descriptors`."""
    links: dict[int, dict[str, int]] = {rank: {} for rank in ranks}
    for rank in ranks if exchange_bytes else ():  # GPUs have links of their own
        stage = range(rank, rank + stage_size)
        if stage_size > 1 and rank % stage_size == 0 and all(other in links for other in stage):
            shared = os.memfd_create("firstlight-exchange")
            closing.callback(os.close, shared)
            os.ftruncate(shared, exchange_bytes)
            for other in stage:
                links[other]["shared"] = shared
        if rank + stage_size in links:
            ends = [closing.enter_context(end).fileno() for end in socket.socketpair()]
            links[rank]["later"], links[rank + stage_size]["earlier"] = ends
    return links
