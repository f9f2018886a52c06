"""Memory taken from the system once, and handed out in order."""

from __future__ import annotations

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

from firstlight.errors import refusal, size_text


class Arena:
    """Starts as zeros, and takes no RAM until it is written to."""

    def __init__(self, purpose: str, size: int) -> None:
        try:
            memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise refusal(
                "allocation-refused",
                f"The system refused the memory for the {purpose}",
                found=str(error.strerror).lower(),
                expected=f"{size_text(size)} of address space",
                fix="Raise `ulimit -v`, or ask for less with --kv-cache-memory-bytes.",
            ) from None
        with contextlib.suppress(OSError):  # some kernels are built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(memory, np.uint8)[:size]
        self.taken, self._memory = 0, memory

    def release(self) -> None:
        """The system takes its pages back. Its addresses stay, and read as zeros again."""
        self._memory.madvise(mmap.MADV_DONTNEED)

    def take(self, size: int) -> NDArray[np.uint8]:
        if self.taken + size > len(self.bytes):
            raise MemoryError("the backend asked for more memory than was planned")
        self.taken += size
        return self.bytes[self.taken - size : self.taken]
