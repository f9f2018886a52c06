"""E4M3 weights with a scale for the tensor, each row or each block: `quant_method: fp8`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from firstlight.checkpoint import Config
from firstlight.formats.layout import SCALAR, Expected, Format, Layout, Tensors, read_block
from firstlight.graph.kinds import FLOAT8, FP8, group_count

if TYPE_CHECKING:
    from firstlight.formats.rows import Floats, Rows

# How many rows and inputs share a scale. None is all of them.
Block = tuple[int | None, int | None]


def scale_shapes(outputs: int, inputs: int, block: Block) -> Expected:
    shape = (group_count(outputs, block[0]), group_count(inputs, block[1]))
    return Expected(SCALAR if block == (None, None) else [shape])


def read_scales(tensors: Tensors, leaf: str, block: Block, first: int, end: int) -> Floats:
    """One row of scales for each row of weights."""
    import numpy as np

    from firstlight.formats.rows import widen

    stored = np.atleast_2d(tensors[leaf].array())
    return widen(stored[np.arange(first, end) // (block[0] or end)], tensors[leaf].dtype)


def float8_layout(outputs: int, inputs: int, block: Block, scale_leaf: str) -> Layout:
    kind = FP8.grouped(block[1])

    def open_tensors(tensors: Tensors) -> Callable[[int, int], Rows]:
        from firstlight.formats.rows import BlockRows

        return lambda first, end: BlockRows(
            kind,
            inputs,
            tensors["weight"].rows(first, end),
            read_scales(tensors, scale_leaf, block, first, end),
        )

    expected = {
        "weight": Expected([(outputs, inputs)], [FLOAT8]),
        scale_leaf: scale_shapes(outputs, inputs, block),
    }
    return Layout(kind, expected, open_tensors)


def fp8(config: Config) -> Format:
    block: Block = (None, None)
    if "weight_block_size" in config:
        block = read_block(config, "weight_block_size")

    def layouts(outputs: int, inputs: int) -> Sequence[Layout]:
        # Both multiply, whatever the first one's name says.
        leaves = ("weight_scale_inv", "weight_scale")
        return [float8_layout(outputs, inputs, block, leaf) for leaf in leaves]

    return Format("fp8", layouts, ("fp8",))
