"""MXFP4 as gpt-oss stores its experts: E2M1 codes, with a power of two for each 32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from firstlight.checkpoint import Config
from firstlight.formats.layout import Expected, Format, Layout, Tensors
from firstlight.graph.kinds import INT8, group_count

if TYPE_CHECKING:
    from firstlight.formats.rows import Rows

_GROUP, _ZERO = 32, 128
_KIND = INT8.grouped(_GROUP)
_HALVES = (0, 1, 2, 3, 4, 6, 8, 12)  # what the codes without a sign stand for
_NOTE = "MXFP4 weights are held exactly, but as 8-bit integers, in twice the files' memory."


def _layouts(outputs: int, inputs: int) -> Sequence[Layout]:
    def open_tensors(tensors: Tensors) -> Callable[[int, int], Rows]:
        import numpy as np

        from firstlight.formats.rows import BlockRows

        codes = np.array([_ZERO + sign * own for sign in (1, -1) for own in _HALVES], "<u2")
        pairs = (codes[:, None] << 8 | codes).ravel()  # for each byte, whose low code comes first
        # The last exponent is no number.
        scales = np.append(2.0 ** np.arange(-128, 127), np.nan).astype("f4")

        def read(first: int, end: int) -> Rows:
            blocks, powers = (tensors[f"weight_{n}"].rows(first, end) for n in ("blocks", "scales"))
            own = pairs[blocks.reshape(len(blocks), -1)].view(np.uint8)[:, :inputs]
            return BlockRows(_KIND, inputs, own, scales[powers], np.full(powers.shape, _ZERO, "f4"))

        return read

    groups = group_count(inputs, _GROUP)
    expected = {
        "weight_blocks": Expected([(outputs, groups, _GROUP // 2)], ["uint8"]),
        "weight_scales": Expected([(outputs, groups)], ["uint8"]),
    }
    return [Layout(_KIND, expected, open_tensors)]


def mxfp4(config: Config) -> Format:
    return Format("mxfp4", _layouts, ("mxfp4",), only_experts=True, note=_NOTE)
