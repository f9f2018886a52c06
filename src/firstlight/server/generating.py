"""Sends answers: a JSON value, or a reply as the engine generates it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from itertools import chain
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from firstlight.client.background import BackgroundEngine
from firstlight.inputs import allowance
from firstlight.server import encoding
from firstlight.server.openai.reply import Reply
from firstlight.server.threads import Threads
from firstlight.server.visits import DONE, EVENT_STREAM

logger = logging.getLogger("firstlight.requests")

# So many values take about a millisecond, which is less than waking a thread is worth.
_INLINE_EFFORT = 512


class _Writing(Response):
    """Each piece is made only once the client has taken the last."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads

    async def _next(self, parts: Iterator[bytes], is_long: bool) -> bytes:
        if is_long:
            return await self._threads.run("writing", encoding.next_piece, parts)
        return encoding.next_piece(parts)

    async def _write(self, send: Send, parts: Iterator[bytes], is_long: bool) -> None:
        while piece := await self._next(parts, is_long):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            if len(piece) < encoding.PIECE_BYTES:
                return

    async def _write_json(self, send: Send, value: Any, is_long: bool) -> None:
        parts, headers = encoding.parts(value), [(b"content-type", b"application/json")]
        piece = await self._next(parts, is_long)
        if is_whole := len(piece) < encoding.PIECE_BYTES:
            headers.append((b"content-length", b"%d" % len(piece)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": piece, "more_body": not is_whole})
        if not is_whole:
            await self._write(send, parts, is_long=True)
            await send({"type": "http.response.body"})


class LongJson(_Writing):
    def __init__(self, threads: Threads, value: Any) -> None:
        super().__init__(threads)
        self._value = value

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._write_json(send, self._value, is_long=True)


class Generating(_Writing):
    """Runs a reply's requests until they end, or its task is cancelled."""

    def __init__(self, threads: Threads, engine: BackgroundEngine, reply: Reply) -> None:
        super().__init__(threads)
        self._engine, self._reply = engine, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, own, is_streamed = self._reply, allowance.current(), self._reply.body.stream
        stream = self._engine.submit(reply.requests, own)
        try:
            if is_streamed:
                headers = [(b"content-type", EVENT_STREAM), (b"cache-control", b"no-cache")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            async for updates in stream:
                if is_streamed:
                    is_long = reply.effort(updates) > _INLINE_EFFORT
                    await self._write(send, encoding.events(reply.chunks(updates)), is_long)
                else:
                    for update in updates:
                        reply.add(update)
                own.give_back(len(updates) * (stream.update_bytes - reply.kept_bytes))
            if is_streamed:
                ending = b"".join(chain(encoding.events(reply.last_chunks()), [DONE]))
                await send({"type": "http.response.body", "body": ending})
            else:
                await self._write_json(send, reply.whole(), reply.effort() > _INLINE_EFFORT)
        finally:
            self._engine.release(stream)
            if logger.isEnabledFor(logging.INFO):
                logger.info(reply.summary())
