"""Limits on connections: how many there are, and how long one may stall."""

from __future__ import annotations

import asyncio
import logging
import resource
from typing import Any, ClassVar

import msgspec
from uvicorn.protocols.http.h11_impl import H11Protocol

from firstlight.errors import FirstlightError, Problem
from firstlight.server.service import explain

logger = logging.getLogger("firstlight")

_OTHER_FILES = 640  # for the checkpoint, the ranks, and images that are being fetched


class _Connection(H11Protocol):
    """uvicorn itself times out only a connection that is idle after an answer."""

    most: ClassVar[int]
    timeout: ClassVar[float]
    _reading: asyncio.TimerHandle | None = None
    _writing: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.last_heard = self.loop.time()
        self._await_headers()
        if len(self.connections) > self.most:
            every: set[Any] = self.connections
            oldest = min((own for own in every if own.is_idle), key=lambda own: own.last_heard)
            oldest.turn_away()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self.last_heard = self.loop.time()
        if self.is_idle:
            self._await_headers()
        elif self._reading:
            self._reading.cancel()
            self._reading = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writing = self.loop.call_later(self.timeout, self._drop, "read none of its answer")

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._writing:
            self._writing.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._reading, self._writing)):
            timer.cancel()

    def turn_away(self) -> None:
        what, fix = "The server is too busy", "Try again shortly."
        found, expected = "more connections", f"at most {self.most:,}"
        problem = Problem("too-many-connections", what, found, expected, fix)
        logger.warning("%s [%s]", problem.one_line(), problem.code)
        if self.cycle is None:
            body = msgspec.json.encode(explain(FirstlightError(problem)))
            head = b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\n"
            self.transport.write(head + b"content-length: %d\r\n\r\n%b" % (len(body), body))
        self.connections.discard(self)
        self.transport.abort()

    def _await_headers(self) -> None:
        if not self._reading:
            self._reading = self.loop.call_later(self.timeout, self._drop, "sent no whole request")

    def _drop(self, fault: str) -> None:
        client = self.client[0] if self.client else "a client"
        logger.warning(
            "Hung up on %s, which %s in %g s. [read-timeout]", client, fault, self.timeout
        )
        self.transport.abort()


def connection_class(most: int, timeout: float) -> type[H11Protocol]:
    """For uvicorn's `http`. It raises the limit on open files, which is often only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < most + _OTHER_FILES:
        soft = most + _OTHER_FILES if hard < 0 else min(hard, most + _OTHER_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        most = max(soft - _OTHER_FILES, soft // 2)
    return type("Connection", (_Connection,), {"most": most, "timeout": timeout})
