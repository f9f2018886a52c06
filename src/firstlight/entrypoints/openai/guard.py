"""What every request passes on its way in: the key is checked, and the answer counted."""

from __future__ import annotations

import hashlib
import hmac
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from firstlight.engine.stats import Histogram
from firstlight.entrypoints.openai.service import explain
from firstlight.errors import Problem, RequestError

_METHODS = ("GET", "HEAD", "POST", "OPTIONS")
_UNAUTHORIZED = Problem(
    "unauthorized",
    "This server needs an API key",
    "no valid one",
    "the header `Authorization: Bearer KEY`",
    "Send a key that the server was started with.",
)


@dataclass
class HttpStats:
    """By method and route. Any unknown route is "none", so that clients cannot add labels."""

    answers: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    seconds: dict[tuple[str, str], Histogram] = field(
        default_factory=lambda: defaultdict(lambda: Histogram((0.1, 0.5, 1.0)))
    )


def _digest(key: bytes) -> bytes:
    """Comparing digests takes the same time whatever the keys' lengths."""
    return hashlib.sha256(key).digest()


class Guard:
    def __init__(
        self, app: ASGIApp, keys: Sequence[str], paths: Collection[str], stats: HttpStats
    ) -> None:
        self._app, self._paths, self._stats = app, paths, stats
        self._keys = [_digest(key.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), 500

        async def noting_the_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        app = self._app
        if self._keys and scope["path"] != "/health" and not self._bears_a_key(scope):
            challenge = {"WWW-Authenticate": "Bearer"}
            app = JSONResponse(explain(RequestError(_UNAUTHORIZED)), 401, challenge)
        try:
            await app(scope, receive, noting_the_status)
        finally:
            method = scope["method"] if scope["method"] in _METHODS else "other"
            route = scope["path"] if scope["path"] in self._paths else "none"
            self._stats.answers[method, route, f"{status // 100}xx"] += 1
            self._stats.seconds[method, route].add(time.monotonic() - started)

    def _bears_a_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        given = _digest(key.strip())
        matches = [hmac.compare_digest(given, known) for known in self._keys]
        return scheme.lower() == b"bearer" and any(matches)
