"""Mixes hostile requests with ordinary ones, under a cap of the plan's total memory.

It fails if an ordinary request fails or changes, if an admitted one loses an output, or if anything
is still held afterwards. Last it reloads weights that hold a NaN, and cuts a shutdown short.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import os
import random
import resource
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import firstlight
from benchmarks.contestants import Firstlight
from benchmarks.soak.client import TEXT, Client, answer
from benchmarks.soak.hostile import Attack, Hostile
from benchmarks.soak.ordinary import Ordinary
from benchmarks.soak.watch import Watch, resident_bytes
from firstlight.checkpoint import locate
from firstlight.settings import flag_name

_GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
_PREEMPTIONS = "vllm:num_preemptions_total"
_MIB = 2**20
_CROWD, _GROWTH_BYTES = 256, 16 * _MIB


class Soak:
    def __init__(self, server: Firstlight, cap: int, clients: int) -> None:
        self._server, self._cap, self._clients = server, cap, clients
        self._client = Client(server.port)
        self._ordinary, self._hostile = Ordinary(self._client), Hostile(self._client)
        self._seeds = itertools.count()

    async def run(self, model: str, sizes: list[int], requests: int) -> None:
        await self._ordinary.learn_the_answers()
        kinds = await self._hostile.kinds()
        for size in sizes:
            await self._mix(size, kinds)
        await self._crowd(requests)
        await self._reload_bad_weights(model)
        await self._shut_down()

    async def _mix(self, size: int, kinds: dict[str, tuple[int, Attack]]) -> None:
        pid, began, ordinary = self._server.process.pid, time.monotonic(), Counter[str]()
        watch = Watch(pid, self._server.port, self._cap)
        every = (asyncio.gather(*(one() for _ in range(size * n))) for n, one in kinds.values())
        hostile = asyncio.gather(*every)

        async def client() -> None:
            while not hostile.done():
                rng = random.Random(next(self._seeds))
                ordinary[await self._ordinary.one_request(rng)] += 1
                await asyncio.sleep(10 * rng.random())

        await asyncio.gather(hostile, *(client() for _ in range(self._clients)))
        seen = watch.finish()
        await self._ordinary.check(0)
        held = {
            name: await self._client.metric(name) for name in (*_GAUGES, "request_memory_bytes")
        }
        print(f"Size {size}, in {time.monotonic() - began:.0f} s")
        for name, own in (*zip(kinds, hostile.result(), strict=True), ("ordinary", ordinary)):
            print(f"  {name}: {dict(Counter(own))}")
        peak, cap, last = (n // _MIB for n in (seen.peak_bytes, self._cap, resident_bytes(pid)))
        print(f"  Peak memory: {peak:,} MiB of a planned {cap:,}, and {last:,} afterwards")
        print(f"  Longest stall of /health: {seen.longest_seconds:.3f} s", flush=True)
        assert seen.is_healthy and not any(held.values()) and not self._hostile.fetches, held

    async def _crowd(self, requests: int) -> None:
        """More ordinary clients than the cache has room for. Memory must not grow with them."""
        numbers, resident = iter(range(requests)), []

        async def client() -> None:
            for number in numbers:
                await self._ordinary.one_request(random.Random(number))
                resident.append(resident_bytes(self._server.process.pid))

        async def grow() -> None:  # ordinary requests are too short to fill the cache
            body = {"prompt": "a", "n": 8, "max_tokens": 260, "ignore_eos": True}
            assert (await self._client.send(TEXT, body))[0] == 200

        earlier = await self._client.metric(_PREEMPTIONS)
        growing = asyncio.gather(*(grow() for _ in range(8)))
        # Its pages are then resident, and the crowd is the newest, so the first to be preempted.
        while not growing.done() and await self._client.metric(_GAUGES[2]) < 0.85:
            await asyncio.sleep(0.1)
        await asyncio.gather(growing, *(client() for _ in range(_CROWD)))
        preemptions = await self._client.metric(_PREEMPTIONS) - earlier
        growth = max(resident) - max(resident[: requests // 3])
        print(f"A crowd: {preemptions:,.0f} preemptions, and {growth / _MIB:.1f} MiB of growth")
        assert preemptions and growth < _GROWTH_BYTES

    async def _reload_bad_weights(self, model: str) -> None:
        async def statuses(folder: Path) -> list[int]:
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            replies = [
                await self._client.send(*r) for r in (("/collective_rpc", call), ["/health"])
            ]
            return [status for status, _ in replies]

        good = locate(model, None)
        tensor = next(t for name, t in good.read_headers().items() if "down_proj.weight" in name)
        with tempfile.TemporaryDirectory() as place:
            bad = Path(shutil.copytree(good.folder, Path(place, "model")))
            with (bad / tensor.path.name).open("r+b") as file:
                file.seek(tensor.offset)
                file.write(b"\xff" * 4)
            assert await statuses(bad) == [503, 503] and await statuses(good.folder) == [200, 200]
        await self._ordinary.check(0)
        print("Weights with a NaN failed their reload and /health, and good ones mended both.")

    async def _shut_down(self) -> None:
        endless = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}
        async with (
            self._client.opened(TEXT, endless) as plain,
            self._client.opened(TEXT, endless | {"stream": True}) as stream,
        ):
            while await self._client.metric(_GAUGES[0]) < 2:
                await asyncio.sleep(0.1)
            self._server.process.terminate()
            (status, error), (_, events) = await asyncio.gather(answer(plain), answer(stream))
        assert status == 503 and events.endswith(b"data: %b\n\ndata: [DONE]\n\n" % error)
        print("At the end of the shutdown's time, each request got an error in OpenAI's shape.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--clients", type=int, default=24, help="that send ordinary requests")
    parser.add_argument("--sizes", type=int, nargs="*", default=[1, 10])
    parser.add_argument("--requests", type=int, default=1500, help="in the crowd that comes last")
    parser.add_argument("--cache", default="256M", help="by default too small for the crowd")
    args = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"
    options = {"kv_cache_memory_bytes": args.cache, "allowed_media_domains": "127.0.0.1"}
    options |= {"shutdown_timeout": 1}
    [planned] = firstlight.plan(args.model, **options).ranks
    server = Firstlight(args.model, [f"{flag_name(n)}={value}" for n, value in options.items()])
    server.launch()
    assert server.process.stderr
    with ThreadPoolExecutor() as pool:
        log = pool.submit(server.process.stderr.read)
        try:
            soak = Soak(server, planned.total_bytes, args.clients)
            asyncio.run(soak.run(args.model, args.sizes, args.requests))
            assert server.process.wait(30) == 0
        finally:
            server.process.kill()
    assert "Traceback" not in log.result(), log.result()
    print("Passed")


if __name__ == "__main__":
    main()
