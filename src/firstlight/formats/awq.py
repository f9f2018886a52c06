"""AWQ's GEMM layout: 4-bit codes and zeros packed along the outputs, in a shuffled order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from firstlight.checkpoint import Config
from firstlight.formats.layout import (
    WORDS,
    Expected,
    Format,
    Layout,
    Tensors,
    read_bits,
    read_group,
    words_for,
)
from firstlight.graph.kinds import INT4, group_count

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from firstlight.formats.rows import Rows

# The nibble that holds each of a word's eight outputs.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def _by_output(words: NDArray[Any]) -> NDArray[Any]:
    """From [input, word of 8 outputs] to [output, word of 8 inputs], a word at a time."""
    import numpy as np

    padded = np.pad(words.view("u4"), ((0, -len(words) % 8), (0, 0)))
    # Each 8 x 8 square of nibbles is transposed by swapping its quarters, then theirs, and so on.
    squares = np.ascontiguousarray(padded.reshape(-1, 8, words.shape[1]).transpose(1, 2, 0))
    for size, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        halves = squares.reshape(-1, 2, size, *squares.shape[1:])
        differing = (halves[:, 0] >> 4 * size ^ halves[:, 1]) & mask
        halves[:, 0] ^= differing << 4 * size
        halves[:, 1] ^= differing
    return squares[_NIBBLES].swapaxes(0, 1).reshape(-1, squares.shape[2])


def _layout(outputs: int, inputs: int, group: int | None) -> Layout:
    kind, groups = INT4.grouped(group), group_count(inputs, group)

    def open_tensors(tensors: Tensors) -> Callable[[int, int], Rows]:
        from firstlight.formats.rows import BlockRows, split_nibbles, widen
        from firstlight.formats.words import as_bytes

        codes, zeros, scales = (tensors[leaf].array() for leaf in ("qweight", "qzeros", "scales"))

        def read(first: int, end: int) -> Rows:
            def rows_of(words: NDArray[Any]) -> NDArray[Any]:
                return as_bytes(_by_output(words[:, first // 8 : -(-end // 8)])[: end - first])

            own_scales = widen(scales[:, first:end].T, tensors["scales"].dtype)
            own_zeros = split_nibbles(rows_of(zeros))[:, :groups].astype("f4")
            return BlockRows(kind, inputs, rows_of(codes), own_scales, own_zeros)

        return read

    expected = {
        "qweight": Expected([(inputs, words_for(outputs, 4))], WORDS),
        "qzeros": Expected([(groups, words_for(outputs, 4))], WORDS),
        "scales": Expected([(groups, outputs)]),
    }
    return Layout(kind, expected, open_tensors, maps_whole=True)


def awq(config: Config) -> Format:
    if config.text("version", "gemm").lower() != "gemm":
        raise config.refuse("version", "gemm", "Use the model's GEMM release, the usual one.")
    read_bits(config, "bits", 4)
    group = read_group(config, "group_size")

    def layouts(outputs: int, inputs: int) -> Sequence[Layout]:
        return [_layout(outputs, inputs, group)]

    return Format("awq", layouts, ("awq", "awq_marlin", "moe_wna16"))
