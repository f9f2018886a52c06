"""Shorthand for declaring weights, and the ops that most of them feed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from firstlight.graph.ops import Buffer, Linear
from firstlight.graph.weights import Part, Split, Use, Weight


def matrix(module: str, outputs: int, inputs: int, split: Split | None = None) -> Part:
    return Part((module,), "weight", (outputs, inputs), split)


def vector(module: str, width: int, leaf: str = "weight") -> Weight:
    return Weight((Part((module,), leaf, (width,)),))


def _bias(part: Part) -> Part:
    split = part.split if part.split and part.split.axis == 0 else None
    cut = part.cut and replace(part.cut, whole=part.cut.whole[:1])
    return Part(part.modules, "bias", part.shape[:1], split, cut=cut)


def linear(
    x: Buffer,
    parts: Sequence[Part],
    out: Buffer,
    *,
    bias: bool = False,
    gated: bool = False,
    add: bool = False,
    scale: float = 1.0,
    use: Use = Use.LAYER,
) -> Linear:
    biases = Weight(tuple(map(_bias, parts)), gated) if bias else None
    return Linear(x, Weight(tuple(parts), gated, use), biases, out, add, scale)
