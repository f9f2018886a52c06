"""The threads that do, off the event loop, all work that grows with a request."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# Each kind of work has its own, so that a queue of one kind delays no other. Those that run Python
# for long are few, as each makes the event loop and the engine wait longer for the GIL.
_THREADS = {
    "text": 2,
    "large text": 3,
    "grammar": 4,
    "large grammar": 2,
    "images": 256,  # they mostly wait, for a download or for memory
    "large images": 4,
    "parsing": 2,
    "large parsing": 1,
    "writing": 1,
}


class Threads:
    def __init__(self) -> None:
        self._pools = {kind: ThreadPoolExecutor(count, kind) for kind, count in _THREADS.items()}

    async def run(self, kind: str, work: Callable[..., T], *arguments: Any) -> T:
        """In the caller's context. If that is cancelled, work that has not begun never does."""
        context, loop = contextvars.copy_context(), asyncio.get_running_loop()
        return await loop.run_in_executor(self._pools[kind], lambda: context.run(work, *arguments))
