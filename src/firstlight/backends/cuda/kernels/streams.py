"""Residual streams and n-grams. A row has STREAMS streams of `width`, side by side."""

import triton
import triton.language as tl

from firstlight.backends.cuda.kernels import float8
from firstlight.backends.cuda.kernels.attention import locate_row


@triton.jit
def _floats(place, mask):
    return tl.load(place, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def mix(x, gates, out, width, STREAMS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = column < width, tl.zeros([BLOCK], tl.float32)
    for stream in tl.static_range(STREAMS):
        place = (row * STREAMS + stream) * width + column
        total += _floats(x + place, inside) * tl.sigmoid(_floats(gates + place, inside))
    float8.store(out + row * width + column, total / STREAMS, inside)


@triton.jit
def feed(x, gates, out, width, STREAMS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    values = _floats(x + row * width + column, inside)
    for stream in tl.static_range(STREAMS):
        place = out + (row * STREAMS + stream) * width + column
        share = 2 * tl.sigmoid(tl.load(gates + row * STREAMS + stream))
        tl.store(place, _floats(place, inside) + share * values, mask=inside)


@triton.jit
def match(queries, keys, x, out, width, BLOCK: tl.constexpr):
    """A block takes one stream of one row."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    place, inside = (row * tl.num_programs(1) + tl.program_id(1)) * width + column, column < width
    dot = tl.sum(_floats(queries + place, inside) * _floats(keys + place, inside))
    root = tl.sqrt(tl.maximum(tl.abs(dot) * tl.rsqrt(width * 1.0), 1e-6))
    gate = tl.sigmoid(tl.where(dot > 0, root, tl.where(dot < 0, -root, dot)))
    float8.store(out + place, gate * _floats(x + row * width + column, inside), inside)


@triton.jit(do_not_specialize=["chunks", "eos", "parts", "part_rows", "first", "held"])
def hash_ngrams(
    tokens,
    history,
    constants,
    rows,
    first_rows,
    starts,
    states,
    chunks,
    slot_stride,
    eos,
    parts,
    part_rows,
    first,
    held,
    LONGEST: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each head's row in this rank's table, or -1. `constants` are the multipliers, the heads'
    sizes, and their first rows."""
    row, head = tl.program_id(0), tl.arange(0, BLOCK)
    chunk, position = locate_row(first_rows, starts, chunks, row)
    token, slot = row - tl.load(first_rows + chunk), tl.load(states + chunk).to(tl.int64)
    hashes = tl.zeros([BLOCK], tl.int64) + tl.load(tokens + row).to(tl.int64) * tl.load(constants)
    has_ended = position < 0
    for back in tl.static_range(1, LONGEST):
        kept = history + slot * slot_stride + LONGEST - 1 + token - back
        earlier = tl.load(kept, mask=(token < back) & (slot >= 0), other=0.0).to(tl.int32)
        earlier += tl.load(tokens + row - back, mask=token >= back, other=0)
        has_ended = has_ended | (position < back) | (earlier == eos)
        term = tl.where(has_ended, eos, earlier).to(tl.int64) * tl.load(constants + back)
        hashes = tl.where(head >= (back - 1) * (HEADS // (LONGEST - 1)), hashes ^ term, hashes)
    sizes, inside = constants + LONGEST + head, head < HEADS
    found = hashes % tl.load(sizes, mask=inside, other=1)
    found = (found + tl.load(sizes + HEADS, mask=inside, other=0)).to(tl.int32)
    part, within = found // part_rows, found % part_rows - first
    # The interpreter cannot broadcast a scalar mask.
    most = tl.where(part < parts, held, tl.where(first == 0, part_rows, 0))
    is_held = (within >= 0) & (within < most)
    tl.store(rows + row * HEADS + head, tl.where(is_held, part * held + within, -1), mask=inside)
