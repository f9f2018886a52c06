"""Watches a server from a process of its own, which the soak's clients cannot hold up."""

from __future__ import annotations

import http.client
import multiprocessing
import os
import signal
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from firstlight.hardware.cgroup import read_table

_PAUSE_SECONDS = 0.02


class Seen(NamedTuple):
    peak_bytes: int
    longest_seconds: float  # that /health took
    is_healthy: bool


def resident_bytes(pid: int, field: str = "VmRSS") -> int:
    """With its children's. The sum of their peaks, VmHWM, is no less than the peak of their sum."""
    try:
        tasks = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for task in tasks for child in task.read_text().split()]
    except OSError:  # a thread has just ended
        children = []
    own = 1024 * read_table(Path(f"/proc/{pid}/status")).get(field, 0)
    return own + sum(resident_bytes(child, field) for child in children)


def _watch(pid: int, port: int, cap: int, link: Connection) -> None:
    peak, longest, is_healthy = 0, 0.0, True
    while not link.poll(_PAUSE_SECONDS):
        began, health = time.monotonic(), http.client.HTTPConnection("127.0.0.1", port)
        health.request("GET", "/health")
        is_healthy &= health.getresponse().status == 200
        longest = max(longest, time.monotonic() - began)
        health.close()
        if (peak := max(peak, resident_bytes(pid, "VmHWM"))) > cap:
            os.kill(pid, signal.SIGKILL)
            break
    link.send(Seen(peak, longest, is_healthy))


class Watch:
    """Kills the server if its memory passes the `cap`, as a container would."""

    def __init__(self, pid: int, port: int, cap: int) -> None:
        self._link, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        context.Process(target=_watch, args=(pid, port, cap, theirs), daemon=True).start()

    def finish(self) -> Seen:
        self._link.send(None)
        seen: Seen = self._link.recv()
        return seen
