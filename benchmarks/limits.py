"""What the machine can do, and what a model must do at the least."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from firstlight import _native
from firstlight.backends.cpu.arena import Arena
from firstlight.footprints import CpuFootprint
from firstlight.graph import ops
from firstlight.graph.cache import BLOCK_TOKENS
from firstlight.planner import Plan

_BEYOND_ANY_CACHE = 2**30


@dataclass(frozen=True)
class Limits:
    flops: float
    bytes_per_second: float

    def least_seconds(self, plan: Plan, sequences: int, start: int, end: int) -> float:
        """For one step that takes each sequence from `start` tokens to `end`, and draws once."""
        rows, flops, read = sequences * (end - start), 0.0, 0.0
        for op in plan.graph.ops:
            match op:
                case ops.KeepDrawn():
                    rows = sequences
                case ops.Linear() | ops.Logits():
                    flops += 2 * rows * math.prod(op.weight.shape)
                    read += plan.footprint.weight_bytes(op.weight)
                case ops.Attention():
                    flops += 4 * rows * op.out.width * (start + 1 + end) / 2
                    read += (
                        sequences * plan.footprint.block_bytes(op.cache) * (start // BLOCK_TOKENS)
                    )
        return max(flops / self.flops, read / self.bytes_per_second)


def _best_rate(work: Callable[[], float]) -> float:
    def rate() -> float:
        started = time.perf_counter()
        return work() / (time.perf_counter() - started)

    return max(rate() for _ in range(9))


def measure_limits(footprint: CpuFootprint) -> Limits:
    threads = footprint.threads
    device = _native.Device(footprint.isa, np.zeros((threads, 64), np.uint8))
    memory = Arena("benchmark", _BEYOND_ANY_CACHE).bytes
    memory[:] = 1
    rows = memory.view(np.float32).reshape(256, -1)

    def read() -> float:
        device.exercise_memory(rows)
        return len(memory)

    flops = _best_rate(lambda: device.exercise_arithmetic(16 * threads, 500_000))
    return Limits(flops, _best_rate(read))
