"""What the planner asks of a backend."""

from __future__ import annotations

from typing import Protocol

from firstlight.graph.cache import Cache
from firstlight.graph.kinds import Kind
from firstlight.graph.ops import Graph
from firstlight.graph.weights import Weight

# Logits are made this many rows at a time: enough that arithmetic, not memory, sets the pace.
LOGIT_ROWS = 96

INTERPRETER_RESERVE = {"Python, the tokenizer and requests": 240 * 2**20}


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class Footprint(Protocol):
    """A backend allocates by these same methods, so that the plan and the process agree."""

    @property
    def cache_dtype(self) -> str: ...

    @property
    def threads(self) -> int: ...

    def describe(self) -> str: ...

    def input_bits(self, kind: Kind) -> int | None:
        """The size of integer that activations are rounded to for this kind, if they are."""

    def weight_bytes(self, weight: Weight, kind: Kind) -> int: ...

    def block_bytes(self, cache: Cache) -> int: ...

    def activations(self, graph: Graph, tokens: int, length: int) -> dict[str, int]:
        """The bytes of each working buffer, for steps of `tokens` and contexts of `length`."""

    def reserves(self) -> dict[str, int]:
        """Bounds on what cannot be counted exactly."""
