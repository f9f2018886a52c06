"""Weights, declared once for the planner and the loader."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Use(Enum):
    """What a matrix is for, which limits how it may be quantised."""

    LAYER = auto()
    HEAD = auto()
    TABLE = auto()  # rows are looked up in it, and it may also be the head
    ROUTER = auto()  # a rounding could change which expert is chosen


@dataclass(frozen=True)
class Split:
    """A tensor may be cut along `axis` between units of `unit` rows or columns.

    Tensors with the same `group` count the same units, and so must be cut alike.
    """

    group: str
    axis: int
    unit: int


@dataclass(frozen=True, eq=False)
class FusedExperts:
    """A layer's experts may be stored together, under one of these (gate_up, down) names."""

    names: tuple[tuple[str, str], ...]
    count: int
    width: int
    hidden: int


@dataclass(frozen=True)
class FusedPart:
    experts: FusedExperts
    expert: int
    is_down: bool
    first_row: int


@dataclass(frozen=True, eq=False)
class Part:
    """One tensor of a model. The first of `modules` that the checkpoint has supplies it."""

    modules: tuple[str, ...]
    leaf: str
    shape: tuple[int, ...]
    split: Split | None = None
    fused: FusedPart | None = None


@dataclass(frozen=True)
class Absorbed:
    """The matrix expands a latent: for each head, `key_dim` rows of key and then `value_dim`."""

    heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True, eq=False)
class Weight:
    """What an op reads: parts stacked along their first axis. A matrix is [outputs, inputs].

    A `gated` weight has two parts of one shape, the gate and then what it gates.
    """

    parts: tuple[Part, ...]
    gated: bool = False
    use: Use = Use.LAYER
    absorbed: Absorbed | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    @property
    def is_matrix(self) -> bool:
        return len(self.parts[0].shape) == 2

    def first_row(self, part: int) -> int:
        return sum(earlier.shape[0] for earlier in self.parts[:part])
