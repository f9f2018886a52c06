"""Weights, declared once for the planner and the loader."""

from __future__ import annotations

from dataclasses import dataclass

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class Split:
    """A tensor may be cut along `axis` between units of `unit` rows or columns.

    Tensors with the same `group` count the same units, and so must be cut alike.
    """

    group: str
    axis: int
    unit: int


@dataclass(frozen=True)
class Part:
    """One tensor of a checkpoint. The first of `modules` that has `<module>.<leaf>` supplies it."""

    modules: tuple[str, ...]
    leaf: str
    shape: tuple[int, ...]
    split: Split | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{module}.{self.leaf}" for module in self.modules)


@dataclass(frozen=True, eq=False)
class Weight:
    """What an op reads: parts stacked along their first axis. A matrix is [outputs, inputs].

    A `gated` weight has two parts of one shape, the gate and then what it gates.
    """

    parts: tuple[Part, ...]
    gated: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    @property
    def is_matrix(self) -> bool:
        return len(self.parts[0].shape) == 2

    def first_row(self, part: int) -> int:
        return sum(earlier.shape[0] for earlier in self.parts[:part])
