"""Weights stored as plain floats."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from firstlight.formats.layout import Expected, Layout, Shape, Tensors
from firstlight.graph.kinds import Dense

if TYPE_CHECKING:
    from firstlight.formats.rows import Rows


def _open(tensors: Tensors) -> Callable[[int, int], Rows]:
    from firstlight.formats.rows import DenseRows

    [tensor] = tensors.values()

    def read(first: int, end: int) -> Rows:
        values = tensor.rows(first, end)
        return DenseRows(
            values.reshape(len(values), -1) if values.ndim > 2 else values, tensor.dtype
        )

    return read


def dense_layout(leaf: str, shape: Shape) -> Layout:
    return Layout(Dense("float32"), {leaf: Expected([shape])}, _open)
