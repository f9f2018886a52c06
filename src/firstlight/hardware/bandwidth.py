"""How fast the kernels' threads can read this machine's memory."""

from __future__ import annotations

import contextlib
import mmap
import time

from firstlight import _native

_ROWS = 256


def measure_bandwidth(isa: str, threads: int, size: int, rounds: int) -> float:
    """In bytes a second, at best. `size` must be far more than the processor's caches hold."""
    size -= size % (_ROWS * mmap.PAGESIZE)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # some kernels are built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    # Pages that were never written are all one page of zeros.
    memory[:: mmap.PAGESIZE] = b"\1" * (size // mmap.PAGESIZE)
    device = _native.Device(isa, memoryview(bytearray(64 * threads)).cast("B", (threads, 64)))
    rows = memoryview(memory).cast("f", (_ROWS, size // 4 // _ROWS))

    def seconds() -> float:
        started = time.perf_counter()
        device.exercise_memory(rows)
        return time.perf_counter() - started

    return size / min(seconds() for _ in range(rounds))
