"""Runs the app on a socket until a signal, or the engine's death, ends it."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Callable

import uvicorn

from firstlight.engine.background import BackgroundEngine
from firstlight.engine.engine import Engine
from firstlight.entrypoints.openai.app import create_app


def serve(engine: Engine, listener: socket.socket, on_ready: Callable[[], None]) -> int:
    """Returns the exit status."""

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            background.start()
            await super().startup(sockets)
            gc.freeze()  # or each full collection walks everything that was imported, mid-stream
            on_ready()

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await super().shutdown(sockets)
            await background.stop()

    def stop_serving() -> None:
        server.should_exit = True

    settings = engine.startup.plan.settings
    if settings.enable_log_requests:
        logger = logging.getLogger("firstlight.requests")
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
    # uvicorn drains, and then raises the signal again. A drain that was asked for is a success.
    signal.signal(signal.SIGTERM, lambda *_: stop_serving())
    background = BackgroundEngine(engine, on_death=stop_serving)
    config = uvicorn.Config(
        create_app(background),
        log_level=settings.uvicorn_log_level,
        access_log=settings.uvicorn_log_level in ("info", "debug", "trace"),
        timeout_graceful_shutdown=settings.shutdown_timeout,
        # Longer than clients keep an idle connection, so that it is never closed as they reuse it.
        timeout_keep_alive=75,
        lifespan="off",
        ws="none",
        proxy_headers=False,
    )
    server = Server(config)
    asyncio.run(server.serve([listener]))
    if background.is_running:
        os._exit(1)  # an ordinary exit would free the memory that a stuck step still uses
    return 1 if background.failure else 0
