"""What the planner asks of a backend."""

from __future__ import annotations

from typing import Protocol

from firstlight.graph.cache import KVCache
from firstlight.graph.ops import Graph
from firstlight.graph.weights import Weight

# Weights are read this much at a time. One window is mapped before the last is dropped.
LOAD_WINDOW_BYTES = 8 * 2**20
# Logits are made this many rows at a time: enough that arithmetic, not memory, sets the pace.
LOGIT_ROWS = 96

COMMON_RESERVES = {
    "loading": 2 * LOAD_WINDOW_BYTES,
    "Python, the tokenizer and requests": 240 * 2**20,
}


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class Footprint(Protocol):
    """A backend allocates by these same methods, so that the plan and the process agree."""

    @property
    def dtype(self) -> str: ...

    def describe(self) -> str: ...

    def weight_bytes(self, weight: Weight) -> int: ...

    def block_bytes(self, cache: KVCache) -> int: ...

    def activations(self, graph: Graph, tokens: int) -> dict[str, int]:
        """The bytes of each working buffer, for steps of at most `tokens`."""

    def reserves(self) -> dict[str, int]:
        """Bounds on what cannot be counted exactly."""
