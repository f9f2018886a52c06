"""Runs the app on a socket until a signal, or the engine's death, ends it."""

from __future__ import annotations

import asyncio
import gc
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

    background = BackgroundEngine(engine, on_death=stop_serving)
    config = uvicorn.Config(
        create_app(background),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
    )
    server = Server(config)
    asyncio.run(server.serve([listener]))
    return 1 if background.failure else 0
