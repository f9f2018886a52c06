"""Requests that are legal and small, but would freeze a naive server or take its memory."""

from __future__ import annotations

import asyncio
import json
import random
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from PIL import Image

from benchmarks.soak.client import CHAT, TEXT, Client, about_an_image, data_url

Attack = Callable[[], Awaitable[object]]


class Hostile:
    """Each gives its outcome. A request that is admitted must get all of its answer."""

    def __init__(self, client: Client) -> None:
        self._client, self._rng = client, random.Random(0)
        self.fetches = 0  # that are open

    async def kinds(self) -> dict[str, tuple[int, Attack]]:
        """With how many of each make the usual size."""
        web = await asyncio.start_server(self._never_answer, "127.0.0.1", 0, backlog=1024)
        slow_url = f"http://127.0.0.1:{web.sockets[0].getsockname()[1]}/"
        small = about_an_image(data_url(Image.new("RGB", (8, 8), "red")))
        large = about_an_image(data_url(Image.new("1", (8192, 8192)), transparency=0))
        echo = {"n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
        letters = {"prompt": ["a"] * 1000, "stop_token_ids": list(range(2000, 4000))}
        brackets = b'{"prompt": "a", "metadata": [%b[]]}' % (b"[]," * 10**7)
        wide = {"prompt": list("abcdefgh"), "n": 1024, "max_tokens": 1}
        upload = b" " * 32 * 10**6
        return {
            "chats with an 8x8 image": (100, partial(self._served, CHAT, small, 1)),
            "8192x8192 transparent images": (4, partial(self._served, CHAT, large, 1)),
            "echoes with n 128": (1, lambda: self._served(TEXT, self._prompt(500) | echo, 128)),
            "1,000 prompts": (1, partial(self._served, TEXT, letters | {"max_tokens": 2}, 1000)),
            "costly grammars": (2, self._grammar),
            "stalled uploads": (30, partial(self._refused, upload, (408, 429), missing=1)),
            "ten million brackets": (1, partial(self._refused, brackets, (400, 429))),
            "abandoned fetches": (24, partial(self._abandoned, about_an_image(slow_url))),
            "8 prompts with n 1,024": (1, partial(self._served, TEXT, wide, 8192)),
            "7,000-token prompts": (1, lambda: self._served(TEXT, self._prompt(7000), 1)),
        }

    def _prompt(self, length: int) -> dict[str, Any]:
        return {"prompt": self._rng.choices(range(100, 40_000), k=length)}

    async def _served(self, route: str, body: dict[str, Any], choices: int) -> int:
        status, reply = await self._client.send(route, body)
        answered = await asyncio.to_thread(reply.count, b'"finish_reason":"')
        assert status == 429 or (status, answered) == (200, choices), (status, reply[:500])
        return status

    async def _refused(self, body: Any, statuses: tuple[int, ...], missing: int = 0) -> object:
        try:
            status, reply = await self._client.send(TEXT, body, missing)
        except ConnectionError:  # it was refused, and went on sending for longer than is allowed
            return "hung up"
        assert status in statuses and "error" in json.loads(reply), (status, reply)
        return status

    async def _grammar(self) -> object:
        grammar = f'start: "x{self._rng.random()}" /{"[ab]?" * 20_000}c/'
        return await self._refused({"prompt": "a", "guided_grammar": grammar}, (400, 429))

    async def _abandoned(self, body: dict[str, Any]) -> str:
        async with self._client.opened(CHAT, body):
            await asyncio.sleep(2)
        return "left"

    async def _never_answer(self, reader: asyncio.StreamReader, writer: Any) -> None:
        self.fetches += 1
        await reader.read()
        self.fetches -= 1
        writer.close()
