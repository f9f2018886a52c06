"""The quantised layouts that are written, and how floats are rounded into each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from firstlight.formats.rows import Floats, float8_values, join_nibbles, narrow, widen
from firstlight.graph.kinds import FLOAT8, GROUP_UNIT

BLOCK = 128
_LARGEST_FLOAT8 = 448
_FLOAT8_VALUES = float8_values()


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def to_float8(values: Floats) -> NDArray[np.uint8]:
    size = np.minimum(np.abs(values), np.float32(_LARGEST_FLOAT8))
    bits = size.view("u4")
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20).astype("u1") - np.uint8(120 * 8 % 256)
    subnormal = np.rint(np.minimum(size, 2.0**-6) * 512).astype("u1")
    codes: NDArray[np.uint8] = np.where(size < 2.0**-6, subnormal, normal)
    codes |= np.signbit(values).view("u1") << 7
    return codes


@dataclass(frozen=True)
class Scheme:
    """`rows` by `inputs` weights share a scale, where None is a whole row. 0 bits means FP8."""

    bits: int
    rows: int
    inputs: int | None
    scale_dtype: str

    @classmethod
    def named(cls, name: str, shapes: Sequence[tuple[int, ...]], dtype: str) -> Scheme:
        """`shapes` are those of the matrices. Other engines take only whole blocks."""
        if name != "fp8":
            return cls(4, 1, GROUP_UNIT, dtype) if name == "int4" else cls(8, 1, None, dtype)
        if any(size % BLOCK for shape in shapes for size in shape):
            return cls(0, 1, None, dtype)
        return cls(0, BLOCK, BLOCK, "float32")

    @property
    def is_blocked(self) -> bool:
        return self.rows > 1

    def __str__(self) -> str:
        if self.is_blocked:
            return f"FP8 in blocks of {BLOCK} by {BLOCK}"
        each = f"each {self.inputs} weights" if self.inputs else "each row"
        kind = f"int{self.bits}" if self.bits else "FP8"
        return f"{kind} with a scale for {each} (compressed-tensors)"

    def takes(self, shape: tuple[int, ...]) -> bool:
        return shape[1] % (self.inputs or (4 if self.bits else 1)) == 0

    def specs(self, rows: int, depth: int) -> dict[str, Spec]:
        scales = Spec(self.scale_dtype, (rows // self.rows, depth // (self.inputs or depth)))
        if self.bits:
            words = Spec("int32", (rows, depth * self.bits // 32))
            return {
                "weight_packed": words,
                "weight_scale": scales,
                "weight_shape": Spec("int64", (2,)),
            }
        leaf = "weight_scale_inv" if self.is_blocked else "weight_scale"
        return {"weight": Spec(FLOAT8, (rows, depth)), leaf: scales}

    def round(self, values: Floats) -> tuple[NDArray[Any], NDArray[Any], float]:
        """The codes and the scales as they are stored, and the sum of the squared errors."""
        rows, depth = values.shape
        blocks = values.reshape(rows // self.rows, self.rows, -1, self.inputs or depth)
        high, low = (own(axis=(1, 3), keepdims=True) for own in (blocks.max, blocks.min))

        def stored(scales: Floats) -> tuple[NDArray[Any], Floats]:
            kept = narrow(scales, self.scale_dtype)
            wide = widen(kept, self.scale_dtype)
            return kept.reshape(len(kept), -1), np.where(wide == 0, np.float32(1), wide)

        if not self.bits:
            scales, step = stored(np.maximum(high, -low) / _LARGEST_FLOAT8)
            codes = to_float8(blocks / step)
            levels, codes = _FLOAT8_VALUES.take(codes), codes.reshape(rows, depth)
        else:
            middle = 2 ** (self.bits - 1)

            def nearest(step: Floats) -> Floats:
                levels: Floats = np.rint(blocks / step)
                return levels.clip(-middle, middle - 1)

            # The scale's sign puts the largest weight on the side that has one more level.
            scales, step = stored(np.where(high > -low, high, low) / -middle)
            levels = nearest(step)
            if self.inputs:
                fits = [
                    np.einsum("abcd,abcd->abc", levels, own)[..., None] for own in (blocks, levels)
                ]
                scales, step = stored(fits[0] / np.maximum(fits[1], 1))
                levels = nearest(step)
            codes = (levels + middle).astype("u1").reshape(rows, depth)
            codes = (join_nibbles(codes) if self.bits == 4 else codes).view("i4")
        errors = levels * step - blocks
        return codes, scales, float(np.vdot(errors, errors))

    def config(self, skipped: list[str]) -> dict[str, Any]:
        if self.is_blocked:
            # transformers reads the first list, and vLLM the second.
            return {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [BLOCK, BLOCK],
                "modules_to_not_convert": skipped,
                "ignored_layers": skipped,
            }
        kind = {
            "num_bits": self.bits or 8,
            "type": "int" if self.bits else "float",
            "symmetric": True,
        }
        shared = {"strategy": "group" if self.inputs else "channel", "group_size": self.inputs}
        layout = "pack-quantized" if self.bits else "float-quantized"
        group = {"targets": ["Linear"], "weights": kind | shared, "format": layout}
        return {
            "quant_method": "compressed-tensors",
            "format": layout,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": skipped,
        }
