"""Shorthand for declaring weights, and the ops that most of them feed."""

from __future__ import annotations

from collections.abc import Sequence

from firstlight.graph.ops import Buffer, Linear
from firstlight.graph.weights import Part, Split, Weight


def matrix(module: str, outputs: int, inputs: int, split: Split | None = None) -> Part:
    return Part((module,), "weight", (outputs, inputs), split)


def vector(module: str, width: int, leaf: str = "weight") -> Weight:
    return Weight((Part((module,), leaf, (width,)),))


def linear(
    x: Buffer,
    parts: Sequence[Part],
    out: Buffer,
    *,
    bias: bool = False,
    gated: bool = False,
    add: bool = False,
    scale: float = 1.0,
) -> Linear:
    biases = tuple(
        Part(p.modules, "bias", p.shape[:1], p.split if p.split and p.split.axis == 0 else None)
        for p in parts
    )
    weight = Weight(tuple(parts), gated)
    return Linear(x, weight, Weight(biases, gated) if bias else None, out, add, scale)
