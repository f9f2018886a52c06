"""The routes, and the life of one HTTP request."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from firstlight.engine.background import BackgroundEngine, Job
from firstlight.engine.startup import Startup
from firstlight.entrypoints.openai.chat_completions import ChatReply
from firstlight.entrypoints.openai.completions import CompletionReply
from firstlight.entrypoints.openai.protocol import Body, ChatBody, CompletionBody, read_body
from firstlight.entrypoints.openai.reply import Json, Reply
from firstlight.errors import FirstlightError, Problem, RequestError, listing, show, size_text

MAX_BODY_BYTES = 32 * 2**20
# A larger body is read on another thread, so that tokenizing it holds up nobody's stream.
_INLINE_BYTES = 8192
_STATUS = {"model-not-found": 404, "body-too-large": 413, "engine-dead": 503}
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}

B = TypeVar("B", bound=Body)


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _error(status: int, message: str, param: str | None = None) -> Json:
    kind = _ERROR_TYPES.get(status) or _ERROR_TYPES[status // 100 * 100]
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def _explain(error: FirstlightError) -> Json:
    problem = error.problems[0]
    status = _STATUS.get(problem.code, 400 if isinstance(error, RequestError) else 500)
    return _error(status, problem.one_line(), getattr(error, "param", None))


def _failure(error: FirstlightError) -> Response:
    explained = _explain(error)
    return _json(explained, explained["error"]["code"])


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)


class _Generating(Response):
    """Runs a reply's requests for as long as its client is there."""

    def __init__(self, engine: BackgroundEngine, reply: Reply) -> None:
        self._engine, self._reply = engine, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            job.cancel()

        job = self._engine.submit(self._reply.requests)
        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            if self._reply.body.stream:
                await self._stream(job, send)
            else:
                await (await self._gather(job))(scope, receive, send)
        finally:
            watcher.cancel()
            self._engine.release(job)

    async def _gather(self, job: Job) -> Response:
        async for updates in job:
            for update in updates:
                self._reply.add(update)
        return Response(status_code=499) if job.cancelled else _json(self._reply.whole())

    async def _stream(self, job: Job, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for updates in job:
                events = _events(self._reply.chunks(updates))
                await send({"type": "http.response.body", "body": events, "more_body": True})
            ending = _events(self._reply.last_chunks())
        except FirstlightError as error:
            ending = _events([_explain(error)])
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})


async def _read(request: Request) -> bytes:
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            limit = f"at most {size_text(MAX_BODY_BYTES)}"
            what, fix = "The request's body is too large", "Send several smaller requests."
            raise RequestError(Problem("body-too-large", what, "more", limit, fix))
    return bytes(data)


def create_app(engine: BackgroundEngine) -> Starlette:
    startup = engine.startup
    settings = startup.plan.settings
    names = settings.served_model_name or (settings.model,)
    created = int(time.time())

    def generating(kind: type[B], make_reply: Callable[[B, str, Startup], Reply]) -> Any:
        def prepare(data: bytes) -> Reply:
            body = read_body(data, kind)
            if body.model and body.model not in names:
                what, fix = "No such model is served", "Use that name, or leave model out."
                problem = Problem("model-not-found", what, show(body.model), listing(names), fix)
                raise RequestError(problem, "model")
            return make_reply(body, names[0], startup)

        async def route(request: Request) -> Response:
            data = await _read(request)
            small = len(data) <= _INLINE_BYTES
            return _Generating(
                engine, prepare(data) if small else await asyncio.to_thread(prepare, data)
            )

        return route

    async def models(_: Request) -> Response:
        card = {
            "object": "model",
            "created": created,
            "owned_by": "firstlight",
            "root": settings.model,
            "max_model_len": startup.plan.memory.max_model_len,
        }
        return _json({"object": "list", "data": [{"id": name, **card} for name in names]})

    async def health(_: Request) -> Response:
        return _failure(FirstlightError(engine.failure)) if engine.failure else Response()

    routes = [
        Route("/v1/completions", generating(CompletionBody, CompletionReply), methods=["POST"]),
        Route("/v1/chat/completions", generating(ChatBody, ChatReply), methods=["POST"]),
        Route("/v1/models", models, methods=["GET"]),
        Route("/health", health, methods=["GET"]),
    ]

    async def refused(_: Request, error: Any) -> Response:
        return _failure(error)

    async def no_route(request: Request, error: Any) -> Response:
        known = ", ".join(f"{min(route.methods or ())} {route.path}" for route in routes)
        message = f"No route for {request.method} {show(request.scope['path'])}; expected {known}."
        return _json(_error(error.status_code, message), error.status_code)

    async def gone(_: Request, error: Any) -> Response:
        return Response(status_code=499)

    handlers = {FirstlightError: refused, HTTPException: no_route, ClientDisconnect: gone}
    return Starlette(routes=routes, exception_handlers=handlers)
