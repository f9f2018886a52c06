"""Kernels that pass over each row once: norms, gates, and rope with its write to the cache."""

import triton
import triton.language as tl

from firstlight.backends.cuda.kernels import float8


@triton.jit
def norm(
    x,
    addend,
    weight,
    bias,
    out,
    width,
    scale,
    eps,
    ADDS: tl.constexpr,
    CENTRES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """With ADDS, x first gains the addend times the scale."""
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    place = tl.program_id(0).to(tl.int64) * width + columns
    values = tl.load(x + place, mask=inside, other=0.0).to(tl.float32)
    if ADDS:
        values += tl.load(addend + place, mask=inside, other=0.0) * scale
        tl.store(x + place, values, mask=inside)
    if CENTRES:
        values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    values *= tl.load(weight + columns, mask=inside)
    if CENTRES:
        values += tl.load(bias + columns, mask=inside)
    float8.store(out + place, values, inside)


@triton.jit
def gate(both, out, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gates = tl.load(both + row * 2 * width + columns, mask=inside, other=0.0).to(tl.float32)
    ups = tl.load(both + (row * 2 + 1) * width + columns, mask=inside, other=0.0).to(tl.float32)
    float8.store(out + row * width + columns, gates * tl.sigmoid(gates) * ups, inside)


@triton.jit
def write_keys(
    qkv,
    angles,
    slots,
    cache,
    query_norm,
    key_norm,
    eps,
    heads,
    key_heads,
    DIM: tl.constexpr,
    NORMS: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
):
    """Norms and turns queries in place, and caches keys and values. A slot of -1 is padding."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    pair = tl.arange(0, HALF)[None, :]
    every = heads + 2 * key_heads
    within = pair < DIM // 2
    inside = (head < every) & within
    is_query, is_value = head < heads, head >= heads + key_heads
    source = qkv + (row * every + head) * DIM + pair
    first = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(source + DIM // 2, mask=inside, other=0.0).to(tl.float32)
    a, b = first, second
    if NORMS:
        factor = tl.rsqrt(tl.sum(a * a + b * b, axis=1) / DIM + eps)[:, None]
        a *= factor * _either(is_query, query_norm + pair, key_norm + pair, within)
        b *= factor * _either(
            is_query, query_norm + DIM // 2 + pair, key_norm + DIM // 2 + pair, within
        )
    cos = tl.load(angles + row * DIM + pair, mask=within, other=0.0)
    sin = tl.load(angles + row * DIM + DIM // 2 + pair, mask=within, other=0.0)
    first = tl.where(is_value, first, a * cos - b * sin)
    second = tl.where(is_value, second, b * cos + a * sin)
    float8.store(source, first, inside & is_query)
    float8.store(source + DIM // 2, second, inside & is_query)

    slot = tl.load(slots + row).to(tl.int64)
    own = head - heads - tl.where(is_value, key_heads, 0)
    entry = ((slot // PAGE * key_heads + own) * PAGE + slot % PAGE) * 2 * DIM
    target = cache + entry + tl.where(is_value, DIM, 0) + pair
    is_cached = inside & (tl.where(slot < 0, -1, head) >= heads)
    float8.store(target, first, is_cached)
    float8.store(target + DIM // 2, second, is_cached)


@triton.jit
def _either(condition, one, other, mask):
    return tl.where(
        condition, tl.load(one, mask=mask, other=0.0), tl.load(other, mask=mask, other=0.0)
    )


@triton.jit
def _turn(source, target, cos, sin, pair, mask, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr):
    """The result has its pairs half a head apart, which queries and keys need only agree on."""
    step: tl.constexpr = 2 if INTERLEAVED else 1
    gap: tl.constexpr = 1 if INTERLEAVED else ROPE // 2
    a = tl.load(source + step * pair, mask=mask, other=0.0).to(tl.float32)
    b = tl.load(source + step * pair + gap, mask=mask, other=0.0).to(tl.float32)
    float8.store(target + pair, a * cos - b * sin, mask)
    float8.store(target + ROPE // 2 + pair, b * cos + a * sin, mask)


@triton.jit
def write_latent(
    queries,
    latent,
    angles,
    slots,
    cache,
    weight,
    absorbed,
    eps,
    heads,
    QUERY: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Turns each query's end into its absorbed form, and caches the latent and the shared key."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    pair = tl.arange(0, HALF)[None, :]
    within = pair < ROPE // 2
    cos = tl.load(angles + row * ROPE + pair, mask=within, other=0.0)
    sin = tl.load(angles + row * ROPE + ROPE // 2 + pair, mask=within, other=0.0)
    source = queries + (row * heads + head + 1) * QUERY - ROPE
    target = absorbed + (row * heads + head) * (RANK + ROPE) + RANK
    _turn(source, target, cos, sin, pair, within & (head < heads), ROPE, INTERLEAVED)

    slot = tl.load(slots + row).to(tl.int64)
    if (tl.program_id(1) == 0) & (slot >= 0):
        own, entry = latent + row * (RANK + ROPE), cache + slot * (RANK + ROPE)
        _turn(own + RANK, entry + RANK, cos, sin, pair, within, ROPE, INTERLEAVED)
        columns = tl.arange(0, BLOCK)
        inside = columns < RANK
        values = tl.load(own + columns, mask=inside, other=0.0).to(tl.float32)
        values *= tl.rsqrt(tl.sum(values * values) / RANK + eps)
        float8.store(entry + columns, values * tl.load(weight + columns, mask=inside), inside)
