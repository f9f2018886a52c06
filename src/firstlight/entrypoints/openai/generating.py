"""The life of one request that generates, from its submission to its last byte."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from firstlight.engine.background import BackgroundEngine, Job
from firstlight.entrypoints.openai.reply import Reply
from firstlight.entrypoints.openai.service import Json, explain
from firstlight.errors import FirstlightError

logger = logging.getLogger("firstlight.requests")

CLIENT_LEFT = 499


def json_response(value: Any, status: int = 200) -> Response:
    retry = {"Retry-After": "1"} if status == 429 else None
    return Response(msgspec.json.encode(value), status, retry, media_type="application/json")


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)


class Generating(Response):
    """Runs a reply's requests for as long as its client is there."""

    def __init__(self, engine: BackgroundEngine, reply: Reply) -> None:
        self._engine, self._reply = engine, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def release_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._engine.release(job)

        job = self._engine.submit(self._reply.requests)
        watcher = asyncio.create_task(release_on_disconnect())
        try:
            if self._reply.body.stream:
                await self._stream(job, send)
            else:
                await (await self._gather(job))(scope, receive, send)
        finally:
            watcher.cancel()
            self._engine.release(job)
            if logger.isEnabledFor(logging.INFO):
                logger.info(self._reply.summary())

    async def _gather(self, job: Job) -> Response:
        async for updates in job:
            for update in updates:
                self._reply.add(update)
        if job.cancelled:
            return Response(status_code=CLIENT_LEFT)
        return json_response(self._reply.whole())

    async def _stream(self, job: Job, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for updates in job:
                events = _events(self._reply.chunks(updates))
                await send({"type": "http.response.body", "body": events, "more_body": True})
            ending = _events(self._reply.last_chunks())
        except FirstlightError as error:
            ending = _events([explain(error)])
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})
