"""How a matrix is held: as floats, or block-quantised. Every stored format becomes one of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from firstlight.errors import refusal

FLOAT_TYPES = ("bfloat16", "float16", "float32")
FLOAT8 = "float8_e4m3"
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, FLOAT8: 1}
# Kernels take groups that are a multiple of this many inputs, or a whole row.
GROUP_UNIT = 32

T = TypeVar("T")


@dataclass(frozen=True)
class Dense:
    dtype: str

    def __str__(self) -> str:
        return self.dtype


class Number(NamedTuple):
    """The type of a code, a scale or an offset. A code that is no integer stands for a value."""

    name: str
    bits: int
    is_integer: bool = False


@dataclass(frozen=True)
class BlockQuant:
    """A weight is (element - offset) * scale * outer scale.

    Each `group` inputs of a row share a scale and an offset, and each `outer_group` an outer scale.
    None is the whole row. A stored block of several rows has its scale repeated for each.
    If `ordered`, the inputs are permuted to gather the groups.

    Between a format and a backend, a row's codes fill their bytes in order, from the low bits up.
    """

    element: Number
    scale: Number
    offset: Number | None = None
    group: int | None = None
    outer_scale: Number | None = None
    outer_group: int | None = None
    ordered: bool = False

    def __str__(self) -> str:
        return self.element.name

    def grouped(self, group: int | None, ordered: bool = False) -> BlockQuant:
        return replace(self, group=group, ordered=ordered)

    def code_bytes(self, depth: int) -> int:
        """Of one row."""
        return -(-depth * self.element.bits // 8)

    def scale_bytes(self, depth: int) -> int:
        """Of one row's scales, offsets and outer scales."""
        shared = [
            (self.scale, self.group),
            (self.offset, self.group),
            (self.outer_scale, self.outer_group),
        ]
        return -(-sum(own.bits * group_count(depth, size) for own, size in shared if own) // 8)

    def holds(self, other: BlockQuant) -> bool:
        """Whether it can keep the other's codes as they are, given groups as small."""
        ours, theirs = self.element, other.element
        fits = ours == theirs or (ours.is_integer and theirs.is_integer and ours.bits > theirs.bits)
        return fits and replace(other, element=ours).grouped(None) == self.grouped(None)

    def kernel(self, kernels: Mapping[BlockQuant, T], owner: str) -> T:
        """Its entry among `kernels`, whose keys have no group. Without one it is refused."""
        found = kernels.get(self.grouped(None))
        if found is None or (self.group or 0) % GROUP_UNIT:
            known = "; ".join(kind._numbers() for kind in kernels)
            raise refusal(
                "unknown-format",
                f"{owner} has no kernel for these {self} weights",
                found=f"{self._numbers()}, "
                + (f"in groups of {self.group}" if self.group else "by row"),
                expected=f"{known}; by row, or in groups of a multiple of {GROUP_UNIT}",
                fix="Use the unquantised release, with --quantization int4 or int8.",
            )
        return found

    def _numbers(self) -> str:
        parts = {"scales": self.scale, "offsets": self.offset, "outer scales": self.outer_scale}
        return f"{self} with " + " and ".join(f"{n.name} {role}" for role, n in parts.items() if n)


Kind = Dense | BlockQuant

_BYTE = Number("int8", 8, is_integer=True)
# A float32 whose low byte is given to the offset. That leaves room for any 16-bit scale exactly.
_FLOAT24 = Number("float24", 24)
INT4 = BlockQuant(Number("int4", 4, is_integer=True), _FLOAT24, _BYTE)
INT8 = BlockQuant(_BYTE, _FLOAT24, _BYTE)
FP8 = BlockQuant(Number("fp8", 8), Number("float32", 32))  # E4M3
INTEGERS = {4: INT4, 8: INT8}


def group_count(depth: int, group: int | None) -> int:
    return -(-depth // (group or depth))
