"""Some rows of a matrix as floats or as codes: what formats make, and backends take."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from firstlight.graph.kinds import FP8, BlockQuant

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]


def widen(values: NDArray[Any], dtype: str) -> Floats:
    """NumPy has no bfloat16, so those come as uint16."""
    if dtype == "bfloat16":
        values = (values.astype("u4") << 16).view("f4")
    return values.astype("f4", copy=False)


def dense_rows(tensor: Any) -> DenseRows:
    """Of a NumPy array or a torch tensor. What is on the host already is not copied."""
    if isinstance(tensor, DenseRows):
        return tensor
    dtype = str(tensor.dtype).removeprefix("torch.")
    if not isinstance(tensor, np.ndarray):
        import torch

        tensor = tensor.detach().cpu()
        tensor = (tensor.view(torch.uint16) if dtype == "bfloat16" else tensor).numpy()
    return DenseRows(tensor, dtype)


def narrow(values: Floats, dtype: str) -> NDArray[Any]:
    """To the nearest, and at a tie to the even one."""
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    bits = np.ascontiguousarray(values).view("u4")
    rounded: NDArray[Any] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return rounded.astype("u2")


def split_nibbles(packed: Bytes) -> Bytes:
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)


def join_nibbles(codes: Bytes) -> Bytes:
    even = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
    return np.ascontiguousarray(even[:, 0::2] | even[:, 1::2] << 4)


def by_input(by_group: Floats, depth: int, group: int | None) -> Floats:
    return by_group[:, np.arange(depth) // (group or depth)]


def float8_values() -> Floats:
    code = np.arange(256)
    exponent, mantissa = code >> 3 & 15, code & 7
    size = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    return np.where(code & 127 == 127, np.nan, np.where(code < 128, size, -size)).astype("f4")


# What each code stands for, where it is not an integer.
_VALUES = {FP8.element: float8_values()}

R = TypeVar("R", bound="_Rows")


@dataclass(frozen=True)
class _Rows:
    def after(self: R, count: int) -> R:
        by_row = {name: v for name, v in vars(self).items() if getattr(v, "ndim", 0) == 2}
        return replace(self, **{name: values[count:] for name, values in by_row.items()})

    def alternate(self: R, first: int) -> R:
        """Every other row."""
        by_row = {n: v for n, v in vars(self).items() if n != "order" and isinstance(v, np.ndarray)}
        return replace(self, **{n: np.ascontiguousarray(v[first::2]) for n, v in by_row.items()})


@dataclass(frozen=True)
class DenseRows(_Rows):
    values: NDArray[Any]
    dtype: str

    def as_float32(self) -> Floats:
        return widen(self.values, self.dtype)


@dataclass(frozen=True)
class BlockRows(_Rows):
    """Packed codes, and each group's scale and offset. Code k is for input `order[k]`."""

    kind: BlockQuant
    depth: int
    codes: Bytes
    scales: Floats
    offsets: Floats | None = None
    order: NDArray[np.int32] | None = None

    def unpacked(self) -> Bytes:
        """A byte for each code."""
        codes = split_nibbles(self.codes) if self.kind.element.bits == 4 else self.codes
        return codes[:, : self.depth]

    def nan_count(self) -> int:
        return int((self.codes & 127 == 127).sum()) if self.kind.element == FP8.element else 0

    def as_float32(self) -> Floats:
        element, codes = self.kind.element, self.unpacked()
        values = codes.astype("f4") if element.is_integer else _VALUES[element][codes]
        if self.offsets is not None:
            values -= by_input(self.offsets, self.depth, self.kind.group)
        values *= by_input(self.scales, self.depth, self.kind.group)
        return values if self.order is None else values[:, np.argsort(self.order)]


Rows = DenseRows | BlockRows
