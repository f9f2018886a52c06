"""Codes packed into 32-bit words, as every integer format stores them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firstlight.checkpoint import StoredTensor
from firstlight.errors import refusal
from firstlight.formats.rows import BlockRows, Bytes, Floats, join_nibbles, split_nibbles
from firstlight.graph.kinds import BlockQuant


def as_bytes(words: NDArray[Any]) -> Bytes:
    """Each row's words as bytes, which keeps its codes in order from the low bits up."""
    return np.ascontiguousarray(words).view(np.uint8)


def zeros_by_row(words: NDArray[Any], bits: int, first: int, end: int) -> Floats:
    """From [group, word of several rows] to [row, group]. `first` begins a word."""
    packed = as_bytes(words[:, first * bits // 32 : -(-end * bits // 32)])
    return (split_nibbles(packed) if bits == 4 else packed)[:, : end - first].T.astype("f4")


def read_order(
    g_idx: StoredTensor | None, kind: BlockQuant, depth: int
) -> NDArray[np.int32] | None:
    """The order of inputs that gathers each group, if the kind has one."""
    groups = np.arange(depth) // (kind.group or depth)
    if g_idx is None:
        return np.arange(depth, dtype=np.int32) if kind.ordered else None
    skipped = g_idx.window[1] // kind.group if g_idx.window and kind.group else 0
    stored = g_idx.array() - skipped
    order = np.argsort(stored, kind="stable").astype(np.int32)
    if not np.array_equal(stored[order] if kind.ordered else stored, groups):
        raise refusal(
            "tensor-values",
            f"{g_idx.name} does not agree with the quantisation config",
            found=f"groups that begin {stored[:6].tolist()}",
            expected=f"groups of {kind.group or depth}" + ("" if kind.ordered else ", in order"),
            fix="Check group_size and desc_act in config.json, or download the model again.",
        )
    return order if kind.ordered else None


def in_order(rows: BlockRows, order: NDArray[np.int32] | None) -> BlockRows:
    if order is None:
        return rows
    codes = rows.unpacked().take(order, axis=1)
    return replace(
        rows, codes=join_nibbles(codes) if rows.kind.element.bits == 4 else codes, order=order
    )
