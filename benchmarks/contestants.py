"""The two engines, each in a process of its own, behind one interface."""

from __future__ import annotations

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from firstlight.hardware.cgroup import read_table


@dataclass(frozen=True)
class Timing:
    """Seconds from sending the prompts to the first token, and to the last."""

    first: float
    last: float
    tokens: list[list[int]]


class Contestant(ABC):
    process: subprocess.Popen[str]
    build = ""

    @abstractmethod
    def launch(self) -> None: ...

    @abstractmethod
    def generate(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        """Greedy, for all the prompts at once."""

    def peak_bytes(self) -> int:
        return read_table(Path(f"/proc/{self.process.pid}/status"))["VmHWM"] * 1024

    def main_thread_seconds(self) -> float:
        pid = self.process.pid
        return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9

    def close(self) -> str:
        """Gives the rest of its log."""
        self.process.terminate()
        return self.process.communicate()[1] or ""


class Firstlight(Contestant):
    def __init__(self, model: str, flags: list[str], python: str = sys.executable) -> None:
        self._command = [python, "-m", "firstlight", "serve", model, "--port", "0", *flags]

    def launch(self) -> None:
        self.process = subprocess.Popen(self._command, stderr=subprocess.PIPE, text=True)
        log = ""
        for line in self.process.stderr or ():
            log += line
            if ready := re.match(r"Ready .*:(\d+)/v1", line):
                self.port = int(ready[1])
                self.build = re.findall(r"this machine.*: (.*)", log)[0]
                return
        raise SystemExit(log)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        async def everyone() -> list[Timing]:
            started = time.perf_counter()
            return await asyncio.gather(*(self._client(p, new_tokens, started) for p in prompts))

        timings = asyncio.run(everyone())
        first, last = min(t.first for t in timings), max(t.last for t in timings)
        return Timing(first, last, [t.tokens[0] for t in timings])

    async def _client(self, prompt: list[int], new_tokens: int, started: float) -> Timing:
        """Bare sockets, since a heavier client would take CPU time from the server."""
        switches = dict.fromkeys(("stream", "ignore_eos", "return_token_ids"), True)
        body = json.dumps({"prompt": prompt, "max_tokens": new_tokens, "temperature": 0} | switches)
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        writer.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
        tokens, times = [], []
        async for line in reader:
            if line.startswith(b"data: {"):
                tokens += json.loads(line[6:])["choices"][0]["token_ids"]
                times.append(time.perf_counter() - started)
        writer.close()
        if len(tokens) != new_tokens:
            raise SystemExit(f"The server sent {len(tokens)} of {new_tokens} tokens.")
        return Timing(times[0], times[-1], [tokens])


class LlamaCpp(Contestant):
    flash_attention = True
    cached = 0  # how many of the prompt's tokens it computes beforehand, untimed
    bits = 0.0

    def __init__(self, gguf: Path, threads: int) -> None:
        self._command = [sys.executable, "-m", "benchmarks.llama_process", str(gguf), str(threads)]

    def launch(self) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=self._log, text=True
        )

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        return self._ask(prompts=prompts, new_tokens=new_tokens)

    def logits(self, prompt: list[int], by_way_of: Path) -> Any:
        self._ask(prompts=[prompt], new_tokens=1, logits_to=str(by_way_of))
        return np.load(by_way_of)

    def _ask(self, **job: Any) -> Timing:
        assert self.process.stdout is not None
        job |= {"flash_attention": self.flash_attention, "cached": self.cached}
        print(json.dumps(job), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            self._log.seek(0)
            raise SystemExit(self._log.read()[-2000:])
        answer = json.loads(line)
        self.build, self.bits = answer.pop("build"), answer.pop("bits")
        return Timing(**answer)
