"""Chooses the tokens that each row attends to: it scores them all, and keeps the best."""

import triton
import triton.language as tl

from firstlight.backends.cuda.kernels import float8
from firstlight.backends.cuda.kernels.attention import locate_row
from firstlight.backends.cuda.kernels.rowwise import turn
from firstlight.backends.cuda.kernels.sampling import LARGEST, STRUCK, threshold


@triton.jit
def write_index(
    queries,
    key,
    rotary,
    slots,
    cache,
    heads,
    block_stride,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Turns the queries in place, and caches the key."""
    row, head = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, HALF)[None, :]
    within = pair < ROPE // 2
    cos = tl.load(rotary + row * ROPE + pair, mask=within, other=0.0)
    sin = tl.load(rotary + row * ROPE + ROPE // 2 + pair, mask=within, other=0.0)
    own = queries + (row * heads + head) * DIM
    turn(own, own, cos, sin, pair, within & (head < heads), ROPE, INTERLEAVED, True)
    slot = tl.load(slots + row).to(tl.int64)
    if slot >= 0:
        entry = cache + slot // PAGE * block_stride + slot % PAGE * DIM
        turn(key + row * DIM, entry, cos, sin, pair, within, ROPE, INTERLEAVED, True)
        column = ROPE + tl.arange(0, BLOCK)
        rest = tl.load(key + row * DIM + column, mask=column < DIM, other=0.0)
        float8.store(entry + column, rest.to(tl.float32), column < DIM)


@triton.jit(do_not_specialize=["first", "chunks", "top_k", "length"])
def score(
    queries,
    weights,
    cache,
    scores,
    first_rows,
    starts,
    first_blocks,
    blocks,
    first,
    chunks,
    top_k,
    length,
    heads,
    block_stride,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """For the rows from `first`. The grid's second axis shares out a row's keys, however many."""
    row = first + tl.program_id(0)
    chunk, position = locate_row(first_rows, starts, chunks, row)
    if position < top_k:
        return
    head, column = tl.arange(0, HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    own, is_head = row.to(tl.int64) * heads + head, head < heads
    query = tl.load(queries + own * DIM + column, mask=is_head & (column < DIM), other=0.0)
    weight = tl.load(weights + own, mask=is_head, other=0.0)
    table, out = blocks + tl.load(first_blocks + chunk), scores + tl.program_id(0) * length
    for at in range(tl.program_id(1) * KEYS, position + 1, tl.num_programs(1) * KEYS):
        key = at + tl.arange(0, KEYS)
        is_held = key <= position
        block = tl.load(table + key // PAGE, mask=is_held, other=0).to(tl.int64)
        entry = (cache + block * block_stride + key % PAGE * DIM)[:, None]
        keys = float8.load(entry + column, is_held[:, None] & (column < DIM), query.dtype)
        sums = tl.sum(tl.maximum(tl.dot(query, tl.trans(keys)), 0.0) * weight, axis=0)
        # Finite, so that exactly `top_k` are chosen whatever has gone wrong.
        tl.store(out + key, tl.where(tl.abs(sums) <= LARGEST, sums, 0.0), mask=is_held)


@triton.jit(do_not_specialize=["first", "chunks", "top_k", "length"])
def choose(scores, chosen, first_rows, starts, first, chunks, top_k, length, BLOCK: tl.constexpr):
    row, lane = first + tl.program_id(0), tl.arange(0, BLOCK)
    _, position = locate_row(first_rows, starts, chunks, row)
    own, out = scores + tl.program_id(0) * length, chosen + row.to(tl.int64) * top_k
    count = position + 1
    if count <= top_k:
        for at in range(0, count, BLOCK):
            tl.store(out + at + lane, (at + lane).to(tl.float32), mask=at + lane < count)
        return
    least, ties = threshold(own, count, 0.0, 1.0, STRUCK, LARGEST, top_k, False, BLOCK), top_k
    for at in range(0, count, BLOCK):
        values = tl.load(own + at + lane, mask=at + lane < count, other=STRUCK)
        ties -= tl.sum((values > least).to(tl.int32))
    filled = 0
    for at in range(0, count, BLOCK):
        values = tl.load(own + at + lane, mask=at + lane < count, other=STRUCK)
        is_tied = (values == least).to(tl.int32)
        is_in = (values > least) | ((is_tied > 0) & (tl.cumsum(is_tied, 0) <= ties))
        place = filled + tl.cumsum(is_in.to(tl.int32), 0) - 1
        tl.store(out + place, (at + lane).to(tl.float32), mask=is_in)
        filled += tl.sum(is_in.to(tl.int32))
        ties -= tl.sum(is_tied)
