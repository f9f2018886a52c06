"""Many clients, good and bad, against one server on loopback whose cache is too small for them.

It fails on any 5xx, hang, leaked block or growth in memory, and on any greedy answer that differs
from the one that its request got alone.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import random
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.contestants import Firstlight
from firstlight.hardware.cgroup import read_table

_HANG_SECONDS = 300
_GROWTH_BYTES = 16 * 2**20
_WORDS = re.findall(r"[a-z]+", __doc__)
_SCHEMA = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}]
_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_BAD = [
    b"{",
    b"[" * 5000,
    b'{"prompt": "\xff"}',
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "n": 0}',
    b'{"prompt": "a", "model": "other"}',
    b'{"prompt": "a", "guided_regex": "("}',
    json.dumps({"prompt": "word " * 5000}).encode(),
]

Case = tuple[str, dict[str, Any]]


def greedy_cases(rng: random.Random, count: int) -> list[Case]:
    shared = " ".join(rng.choices(_WORDS, k=40))

    def case() -> Case:
        text = rng.choice(["", shared]) + " ".join(rng.choices(_WORDS, k=rng.randint(1, 12)))
        chat = {"messages": [{"role": "user", "content": text}]}
        kinds: list[Case] = [
            (_TEXT, {"prompt": text}),
            (_TEXT, {"prompt": text, "stop": ["e ", "."], "n": 2}),
            (_TEXT, {"prompt": text, "guided_regex": "[a-z ]+"}),
            (_CHAT, chat),
            (_CHAT, chat | {"guided_json": _SCHEMA}),
            (_CHAT, chat | {"tools": _TOOLS, "tool_choice": "required"}),
        ]
        route, body = rng.choice(kinds)
        length = rng.choice([1, 4, 8, 12, 40])
        return route, {**body, "temperature": 0, "max_tokens": length, "return_token_ids": True}

    return [case() for _ in range(count)]


class Soak:
    def __init__(self, port: int, process_id: int) -> None:
        self.port, self.status = port, Path(f"/proc/{process_id}/status")
        self.outcomes: Counter[str] = Counter()
        self.resident: list[int] = []
        self.cases = greedy_cases(random.Random(0), 96)
        self.alone: list[dict[int, list[int]]] = []

    async def send(
        self, route: str, data: bytes | None, leave: float | None = None
    ) -> tuple[int, bytes]:
        """HTTP/1.0, so that a reply is whatever comes until the connection closes."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        method, data = ("GET", b"") if data is None else ("POST", data)
        message = (
            f"{method} {route} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        )
        try:
            if leave is not None:
                writer.write(message[: len(message) - 3 * (leave == 0)])
                await asyncio.sleep(leave)
                return 0, b""
            writer.write(message)
            head, _, body = (await asyncio.wait_for(reader.read(), _HANG_SECONDS)).partition(
                b"\r\n\r\n"
            )
            return int(head.split()[1]), body
        finally:
            writer.close()

    async def tokens(self, route: str, body: dict[str, Any]) -> dict[int, list[int]]:
        status, reply = await self.send(route, json.dumps(body).encode())
        assert status == 200, (status, reply)
        chunks = re.findall(rb"data: (\{.*)", reply) if body.get("stream") else [reply]
        tokens: dict[int, list[int]] = {}
        for choice in (c for chunk in chunks for c in json.loads(chunk)["choices"]):
            tokens.setdefault(choice["index"], []).extend(choice["token_ids"])
        return tokens

    async def one_request(self, rng: random.Random) -> str:
        index, luck = rng.randrange(len(self.cases)), rng.random()
        route, body = self.cases[index][0], self.cases[index][1] | {"stream": rng.random() < 0.5}
        if luck < 0.15:
            status, reply = await self.send(_TEXT, rng.choice(_BAD))
            assert 400 <= status < 500 and "error" in json.loads(reply), (status, reply)
            return "bad"
        if luck < 0.3:
            long = json.dumps(body | {"max_tokens": 100}).encode()
            await self.send(route, long, leave=rng.choice([0, rng.random(), 20 * rng.random()]))
            return "disconnected"
        if luck < 0.4:
            await self.tokens(route, body | {"temperature": 1, "top_p": 0.9, "max_tokens": 6})
            return "sampled"
        assert await self.tokens(route, body) == self.alone[index], body
        return "greedy"

    async def metric(self, name: str) -> float:
        text = (await self.send("/metrics", None))[1].decode()
        return float(re.findall(rf"(?m)^vllm:{name}\{{.*\}} (\S+)$", text)[0])

    async def run(self, clients: int, requests: int) -> None:
        self.alone = [await self.tokens(*case) for case in self.cases]
        numbers = iter(range(requests))

        async def client() -> None:
            for number in numbers:
                outcome = await self.one_request(random.Random(number))
                self.outcomes[outcome] += 1
                self.resident.append(1024 * read_table(self.status)["VmRSS"])

        await self.metric("num_requests_running")  # its imports are no leak
        await asyncio.gather(*(client() for _ in range(clients)))
        await self.tokens(*self.cases[0])
        for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
            assert await self.metric(name) == 0, name
        assert (await self.send("/health", None))[0] == 200
        preemptions = await self.metric("num_preemptions_total")
        early, late = max(self.resident[: requests // 3]), max(self.resident)
        print(f"{dict(self.outcomes)}, {preemptions:.0f} preemptions")
        print(f"Resident: {early / 2**20:.1f} MiB after a third, {late / 2**20:.1f} MiB at most")
        assert preemptions and late - early < _GROWTH_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--cache", default="48M")
    args = parser.parse_args()
    server = Firstlight(
        args.model, [f"--kv-cache-memory-bytes={args.cache}", "--max-model-len=512"]
    )
    server.launch()
    started = time.perf_counter()
    try:
        asyncio.run(Soak(server.port, server.process.pid).run(args.clients, args.requests))
    finally:
        log = server.close()
    assert "Traceback" not in log, log
    print(f"Passed in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()
