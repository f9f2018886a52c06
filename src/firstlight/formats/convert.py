"""From the kind that was stored to the kind that was planned, a window of rows at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from firstlight import _native
from firstlight.errors import refusal
from firstlight.formats.binding import Binding
from firstlight.formats.contents import Contents
from firstlight.formats.rows import DenseRows, Float8Rows, Floats, IntRows, Rows
from firstlight.graph.kinds import Dense, Float8, GroupedInt, Kind, group_count
from firstlight.graph.weights import Weight


def read_weight(
    binding: Binding, weight: Weight, threads: int, parts: Iterable[int]
) -> Iterator[tuple[int, int, Rows]]:
    """Yields (part, first row, rows), in the weight's planned kind."""
    kind = binding.kinds[weight]
    order = None
    for index in parts:
        source = binding.sources[weight.parts[index]]
        for first, stored in source.read(source.window_rows(weight, kind)):
            rows = convert(stored, kind, threads)
            if isinstance(rows, IntRows) and rows.order is not None:
                order = rows.order if order is None else order
                if not np.array_equal(order, rows.order):
                    raise refusal(
                        "tensor-values",
                        f"{source.name} orders its inputs unlike the layers that share them",
                        found="another g_idx",
                        expected=f"that of {binding.sources[weight.parts[0]].name}",
                        fix="Quantise the model again without act-order.",
                    )
            yield index, first, rows


def check_zero_tensors(contents: Contents) -> None:
    for tensor in contents.zero_tensors:
        if tensor.array().any():
            raise refusal(
                "tensor-values",
                f"{tensor.name} is not part of this model",
                found="values other than zero",
                expected="the zeros that old quantisers write for a layer with no bias",
                fix="Check that config.json and the weights come from the same save.",
            )


def convert(rows: Rows, kind: Kind, threads: int) -> Rows:
    if isinstance(kind, Dense):
        return rows if isinstance(rows, DenseRows) else DenseRows(rows.as_float32(), "float32")
    if isinstance(rows, DenseRows):
        return _quantize(rows, kind, threads)
    depth = rows.depth if isinstance(rows, IntRows) else rows.codes.shape[1]

    def regroup(values: Floats) -> Floats:
        if rows.group != kind.group:
            values = values[:, np.arange(0, depth, kind.group or depth) // (rows.group or depth)]
        return np.ascontiguousarray(values)

    if isinstance(rows, Float8Rows):
        return Float8Rows(rows.codes, regroup(rows.scales), kind.group)
    assert isinstance(kind, GroupedInt)
    codes = np.ascontiguousarray(rows.codes if rows.bits == kind.bits else rows.unpacked())
    scales, zeros = regroup(rows.scales), regroup(rows.zeros)
    return replace(rows, codes=codes, scales=scales, zeros=zeros, bits=kind.bits, group=kind.group)


def _quantize(rows: DenseRows, kind: GroupedInt | Float8, threads: int) -> Rows:
    count, depth = rows.values.shape
    bits = kind.bits if isinstance(kind, GroupedInt) else 0
    codes = np.empty((count, -(-depth // 2) if bits == 4 else depth), np.uint8)
    scales, zeros = np.empty((2, count, group_count(depth, kind.group)), np.float32)
    dtype = _native.DType[rows.dtype]
    _native.quantize(rows.values, dtype, bits, kind.group or depth, threads, codes, scales, zeros)
    if isinstance(kind, Float8):
        return Float8Rows(codes, scales, kind.group)
    return IntRows(codes, scales, zeros, bits, depth, kind.group)
