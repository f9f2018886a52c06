"""Rows times a packed matrix, or each row times the one of a stack that it was routed to."""

import triton
import triton.language as tl

from firstlight.backends.cuda.kernels import float8

DENSE, FLOAT8 = tl.constexpr(16), tl.constexpr(0)


@triton.jit
def _unpack(
    values, words, column, at, outputs, length, group, BITS: tl.constexpr, DEPTH: tl.constexpr
):
    """[column, input], from `at`. Anything beyond the matrix comes out finite."""
    is_column = column < outputs
    word = tl.load(words + at // group * outputs + column, mask=is_column, other=0)[:, None]
    PER_WORD: tl.constexpr = 8 if BITS == 4 else 4
    index = at // DEPTH * (DEPTH // PER_WORD) + tl.arange(0, DEPTH // PER_WORD)[None, :]
    place = values + column.to(tl.int64)[:, None] * length + index
    packed = tl.load(place, mask=is_column[:, None] & (index < length), other=0)
    shifts = tl.arange(0, PER_WORD)[None, None, :] * (32 // PER_WORD)
    codes = tl.reshape(packed[:, :, None] >> shifts, [column.shape[0], DEPTH])
    if BITS == FLOAT8:
        return float8.widen(codes) * word.to(tl.float32, bitcast=True)
    else:
        # A group's word is its scale, with its zero in the low byte.
        scale = (word & -256).to(tl.float32, bitcast=True)
        return ((codes & ((1 << BITS) - 1)) - (word & 255)).to(tl.float32) * scale


@triton.jit(do_not_specialize=["rows", "first", "count", "pairs_a_row"])
def matmul(
    x,
    values,
    words,
    orders,
    out,
    pairs,
    tiles,
    rows,
    first,
    count,
    pairs_a_row,
    outputs,
    depth,
    length,
    group,
    values_stride,
    words_stride,
    orders_stride,
    BITS: tl.constexpr,
    ORDERED: tl.constexpr,
    STACKED: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """If STACKED, a tile is a run of the sorted pairs that share a matrix. The stack has `count`
    of them, numbered from `first`. A pair's result goes to the row with the pair's own number."""
    lane = tl.arange(0, ROWS)
    if STACKED:
        tile = tiles + 3 * tl.program_id(0)
        matrix, begin, end = tl.load(tile) - first, tl.load(tile + 1), tl.load(tile + 2)
        if (begin >= end) | (matrix < 0) | (matrix >= count):
            return
        is_row = begin + lane < end
        target = tl.load(pairs + begin + lane, mask=is_row, other=0)
        source = target // pairs_a_row
        values += matrix.to(tl.int64) * values_stride
        words += matrix.to(tl.int64) * words_stride
        orders += matrix.to(tl.int64) * orders_stride
    else:
        target = tl.program_id(0) * ROWS + lane
        is_row, source = target < rows, target
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inputs = x + source.to(tl.int64)[None, :] * depth

    # The weights are the left side, which tensor cores take straight from registers.
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for at in range(0, depth, DEPTH):
        inner = at + tl.arange(0, DEPTH)
        is_input = inner < depth
        if ORDERED:
            inner = tl.load(orders + inner, mask=is_input, other=0)
        right = tl.load(
            inputs + inner[:, None], mask=is_input[:, None] & is_row[None, :], other=0.0
        )
        if BITS == DENSE:
            own = values + column.to(tl.int64)[:, None] * depth + inner[None, :]
            left = tl.load(own, mask=(column < outputs)[:, None] & is_input[None, :], other=0.0)
        else:
            left = _unpack(values, words, column, at, outputs, length, group, BITS, DEPTH)
        sums = tl.dot(left.to(x.dtype.element_ty), right, sums)

    place = out + target.to(tl.int64)[None, :] * outputs + column[:, None]
    written = is_row[None, :] & (column < outputs)[:, None]
    if ADDS:
        sums += tl.load(place, mask=written, other=0.0).to(tl.float32)
    float8.store(place, sums, written)
