"""The three ways that a backend holds a matrix. Every stored format becomes one of them."""

from __future__ import annotations

from dataclasses import dataclass

FLOAT_TYPES = ("bfloat16", "float16", "float32")
FLOAT8 = "float8_e4m3"
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, FLOAT8: 1}
# A group is a multiple of this many inputs, or a whole row.
GROUP_UNIT = 32


@dataclass(frozen=True)
class Dense:
    dtype: str

    def __str__(self) -> str:
        return self.dtype


@dataclass(frozen=True)
class GroupedInt:
    """A weight is (code - zero) * scale, with a zero and a scale for each `group` of a row.

    A group of None is the whole row. If `ordered`, the inputs are permuted to gather the groups.
    """

    bits: int
    group: int | None
    ordered: bool = False

    def __str__(self) -> str:
        return f"int{self.bits}"


@dataclass(frozen=True)
class Float8:
    """A weight is an E4M3 code times the scale of its `group`, or of its row."""

    group: int | None

    def __str__(self) -> str:
        return "fp8"


Kind = Dense | GroupedInt | Float8


def group_count(depth: int, group: int | None) -> int:
    return -(-depth // (group or depth))
