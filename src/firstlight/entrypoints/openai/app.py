"""The routes."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from firstlight import __version__
from firstlight.engine.background import BackgroundEngine
from firstlight.entrypoints.openai import protocol, tokens
from firstlight.entrypoints.openai.chat_completions import ChatReply
from firstlight.entrypoints.openai.completions import CompletionReply
from firstlight.entrypoints.openai.generating import CLIENT_LEFT, Generating, json_response
from firstlight.entrypoints.openai.guard import Guard, HttpStats
from firstlight.entrypoints.openai.reply import Reply
from firstlight.entrypoints.openai.schema import Endpoint, openapi
from firstlight.entrypoints.openai.service import (
    MAX_BODY_BYTES,
    Service,
    error_json,
    explain,
    too_large,
)
from firstlight.errors import FirstlightError, show
from firstlight.inputs.content import pictures_in

# A larger body is read on another thread, so that tokenizing it holds up nobody's stream.
_INLINE_BYTES = 8192
_POST = ("POST",)


def _failure(error: FirstlightError) -> Response:
    explained = explain(error)
    return json_response(explained, explained["error"]["code"])


async def _read(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > MAX_BODY_BYTES):
        raise too_large()
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise too_large()
    return bytes(data)


class _Routes:
    def __init__(self, engine: BackgroundEngine) -> None:
        self._engine, self._service = engine, Service(engine.startup)
        self._created = int(time.time())
        # Of their own, so that a queue of slow grammars or URLs keeps no other request waiting.
        self._compilers = ThreadPoolExecutor(4, "prepare")
        self._fetchers = ThreadPoolExecutor(8, "pictures")
        self.http = HttpStats()
        self.endpoints = [
            self._posted(
                "/v1/chat/completions", "Answer a conversation", protocol.ChatBody, ChatReply
            ),
            self._posted(
                "/v1/completions", "Continue prompts", protocol.CompletionBody, CompletionReply
            ),
            self._posted("/tokenize", "Text to token ids", protocol.TokenizeBody, tokens.tokenize),
            self._posted(
                "/detokenize", "Token ids to text", protocol.DetokenizeBody, tokens.detokenize
            ),
            Endpoint("/v1/models", "The model and its adapters", self.models),
            Endpoint("/health", "Whether the engine is alive and moving", self.health),
            Endpoint("/ping", "The same, as SageMaker asks it", self.health, None, ("GET", "POST")),
            Endpoint("/load", "How many outputs are unfinished", self.load),
            Endpoint("/metrics", "Prometheus metrics", self.metrics),
            Endpoint("/version", "Firstlight's version", self.version),
            Endpoint("/openapi.json", "This description", self.schema),
        ]
        if os.environ.get("VLLM_SERVER_DEV_MODE") == "1":
            from firstlight.entrypoints.openai.dev import DevRoutes

            self.endpoints += DevRoutes(engine, _read).endpoints

    def _posted(
        self, path: str, summary: str, kind: Any, answer: Callable[[Any, Service], Any]
    ) -> Endpoint:
        async def route(request: Request) -> Response:
            if isinstance(answer, type):
                self._engine.check_room()
            data = await _read(request)
            small = len(data) <= _INLINE_BYTES
            body = (
                protocol.read_body(data, kind)
                if small
                else await asyncio.to_thread(protocol.read_body, data, kind)
            )
            pool = self._compilers if body.is_slow_to_prepare() else None
            pool = self._fetchers if pictures_in(getattr(body, "messages", ())) else pool
            if small and not pool:
                result = answer(body, self._service)
            else:
                result = await asyncio.get_running_loop().run_in_executor(
                    pool, answer, body, self._service
                )
            return (
                Generating(self._engine, result)
                if isinstance(result, Reply)
                else json_response(result)
            )

        return Endpoint(path, summary, route, kind, _POST)

    async def models(self, _: Request) -> Response:
        settings = self._service.settings
        card = {
            "object": "model",
            "created": self._created,
            "owned_by": "firstlight",
            "max_model_len": self._service.startup.plan.memory.max_model_len,
        }
        names, adapters = settings.model_names, self._service.adapters.values()
        cards = [{"id": name, **card, "root": settings.model, "parent": None} for name in names]
        cards += [{"id": a.name, **card, "root": a.path, "parent": names[0]} for a in adapters]
        return json_response({"object": "list", "data": cards})

    async def health(self, _: Request) -> Response:
        problem = self._engine.failure or self._engine.stall
        return _failure(FirstlightError(problem)) if problem else Response()

    async def load(self, _: Request) -> Response:
        return json_response({"server_load": self._engine.unfinished})

    async def metrics(self, _: Request) -> Response:
        from firstlight.entrypoints.openai import metrics

        text = metrics.exposition(self._engine.engine, self.http)
        return Response(text, media_type=metrics.CONTENT_TYPE)

    async def version(self, _: Request) -> Response:
        return json_response({"version": __version__})

    async def schema(self, _: Request) -> Response:
        return json_response(openapi(self.endpoints, bool(self._service.settings.api_key)))

    async def unknown(self, request: Request, error: Any) -> Response:
        known = ", ".join(f"{endpoint.methods[0]} {endpoint.path}" for endpoint in self.endpoints)
        message = f"No route for {request.method} {show(request.scope['path'])}; expected {known}."
        return json_response(error_json(error.status_code, message), error.status_code)


def create_app(engine: BackgroundEngine) -> Starlette:
    async def refused(_: Request, error: Any) -> Response:
        return _failure(error)

    async def gone(_: Request, error: Any) -> Response:
        return Response(status_code=CLIENT_LEFT)

    routes, settings = _Routes(engine), engine.startup.plan.settings
    paths = {endpoint.path for endpoint in routes.endpoints}
    middleware = [Middleware(Guard, settings.api_key, paths, routes.http)]
    if origins := settings.allowed_origins:
        from starlette.middleware.cors import CORSMiddleware

        # Outermost, as a browser asks for permission without the key.
        middleware.insert(0, Middleware(CORSMiddleware, origins, ["*"], ["*"]))
    return Starlette(
        routes=[Route(e.path, e.handle, methods=list(e.methods)) for e in routes.endpoints],
        middleware=middleware,
        exception_handlers={
            FirstlightError: refused,
            HTTPException: routes.unknown,
            ClientDisconnect: gone,
        },
    )
