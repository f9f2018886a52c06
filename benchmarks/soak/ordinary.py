"""Ordinary requests, some of them malformed or abandoned. No sound one may fail, and a greedy one
must get the tokens that it got alone, whatever the crowd, the cache and the other clients do.
"""

from __future__ import annotations

import asyncio
import json
import random
import re
from typing import Any

from PIL import Image

from benchmarks.soak.client import CHAT, TEXT, Client, about_an_image, data_url

_WORDS = re.findall(r"[a-z]+", __doc__)
_SCHEMA = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}]
_BAD = [
    b"{",
    b"[" * 5000,
    b'{"prompt": "\xff"}',
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "n": 0}',
    b'{"prompt": "a", "model": "other"}',
    b'{"prompt": "a", "guided_regex": "("}',
    json.dumps({"prompt": "word " * 9000}).encode(),
]

Case = tuple[str, dict[str, Any]]


def greedy_cases(rng: random.Random, count: int) -> list[Case]:
    shared = " ".join(rng.choices(_WORDS, k=40))

    def case() -> Case:
        text = rng.choice(["", shared]) + " ".join(rng.choices(_WORDS, k=rng.randint(1, 12)))
        chat = {"messages": [{"role": "user", "content": text}]}
        kinds: list[Case] = [
            (TEXT, {"prompt": text}),
            (TEXT, {"prompt": text, "stop": ["e ", "."], "n": 2}),
            (TEXT, {"prompt": text, "guided_regex": "[a-z ]+"}),
            (CHAT, chat),
            (CHAT, chat | {"guided_json": _SCHEMA}),
            (CHAT, chat | {"tools": _TOOLS, "tool_choice": "required"}),
        ]
        route, body = rng.choice(kinds)
        length = rng.choice([1, 4, 8, 12, 40])
        return route, {**body, "temperature": 0, "max_tokens": length, "return_token_ids": True}

    return [case() for _ in range(count)]


class Ordinary:
    def __init__(self, client: Client) -> None:
        self._client, self._cases = client, greedy_cases(random.Random(0), 48)
        image = about_an_image(data_url(Image.radial_gradient("L")))
        image |= {"mm_processor_kwargs": {"max_pixels": 512**2}}
        self._cases.append((CHAT, image | {"temperature": 0, "return_token_ids": True}))
        self._alone: list[dict[int, list[int]]] = []

    async def learn_the_answers(self) -> None:
        self._alone = [await self._tokens(*case) for case in self._cases]

    async def one_request(self, rng: random.Random) -> str:
        index, luck = rng.randrange(len(self._cases)), rng.random()
        route, body = self._cases[index][0], self._cases[index][1] | {"stream": rng.random() < 0.5}
        if luck < 0.15:
            status, reply = await self._client.send(TEXT, rng.choice(_BAD))
            assert status in (400, 404) and "error" in json.loads(reply), (status, reply)
            return "malformed"
        if luck < 0.3:
            seconds = rng.choice([0, rng.random(), 5 * rng.random()])
            async with self._client.opened(route, body | {"max_tokens": 100}, 3 * (not seconds)):
                await asyncio.sleep(seconds)
            return "abandoned"
        if luck < 0.4:
            await self._tokens(route, body | {"temperature": 1, "top_p": 0.9, "max_tokens": 6})
            return "sampled"
        await self.check(index, body["stream"])
        return "greedy"

    async def check(self, index: int, stream: bool = False) -> None:
        route, body = self._cases[index]
        assert await self._tokens(route, body | {"stream": stream}) == self._alone[index], body

    async def _tokens(self, route: str, body: dict[str, Any]) -> dict[int, list[int]]:
        status, reply = await self._client.send(route, body)
        assert status == 200 and b'{"error"' not in reply, (status, reply[-500:])
        chunks = re.findall(rb"data: (\{.*)", reply) if body.get("stream") else [reply]
        tokens: dict[int, list[int]] = {}
        for choice in (c for chunk in chunks for c in json.loads(chunk)["choices"]):
            tokens.setdefault(choice["index"], []).extend(choice["token_ids"])
        return tokens
