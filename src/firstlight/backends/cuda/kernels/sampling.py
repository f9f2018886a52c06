"""Penalises and samples all rows at once. Filters find their thresholds without a sort."""

import triton
import triton.language as tl

LARGEST = tl.constexpr(3.4028234663852886e38)
STRUCK = tl.constexpr(float("-inf"))


@triton.jit
def adjust(logits, rules, counts, masks, tokens, vocab, BLOCK: tl.constexpr):
    """In place. `rules` has a `sampler.Rules` for each row, and `counts` the histories."""
    row = tl.program_id(0).to(tl.int64)
    token, own = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), rules + 7 * row
    inside, history, mask = token < vocab, tl.load(own).to(tl.int64), tl.load(own + 1).to(tl.int64)
    x = tl.load(logits + row * vocab + token, mask=inside, other=0.0)
    if history >= 0:
        count = tl.load(counts + history * vocab + token, mask=inside, other=0)
        for ahead in range(tl.load(own + 2).to(tl.int32), tl.load(own + 3).to(tl.int32)):
            count += tl.where(token == tl.load(tokens + ahead), 2, 0)
        penalty, written = tl.load(own + 4), (count >> 1).to(tl.float32)
        x = tl.where(count > 0, tl.where(x > 0, x / penalty, x * penalty), x)
        x -= written * tl.load(own + 5) + tl.minimum(written, 1.0) * tl.load(own + 6)
    x = tl.minimum(tl.maximum(x, -LARGEST), LARGEST)
    if mask >= 0:
        bits = tl.load(masks + mask * tl.cdiv(vocab, 8) + token // 8, mask=inside, other=0)
        x = tl.where(bits.to(tl.int32) >> token % 8 & 1 == 1, x, STRUCK)
    tl.store(logits + row * vocab + token, x, mask=inside)


@triton.jit
def _logs(values, count, peak, scale, at, BLOCK: tl.constexpr):
    """Of the weights, the largest of which is 1."""
    index = at + tl.arange(0, BLOCK)
    return (tl.load(values + index, mask=index < count, other=STRUCK) - peak) * scale


@triton.jit
def _mass(values, count, peak, scale, floor, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for at in range(0, count, BLOCK):
        logs = _logs(values, count, peak, scale, at, BLOCK)
        sums += tl.where(logs >= floor, tl.exp(logs), 0.0)
    return tl.sum(sums)


@triton.jit
def threshold(
    values, count, peak, scale, low, high, target, BY_MASS: tl.constexpr, BLOCK: tl.constexpr
):
    """The highest from `low` to `high`, at and above which there is that much mass or that many.

    Each end of the range moves to a value of the row, so it ends exactly on one.
    """
    low, high = tl.maximum(low, -LARGEST), tl.minimum(high, LARGEST)
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        sums = tl.zeros([BLOCK], tl.float32)
        above, below = tl.full([BLOCK], high, tl.float32), tl.full([BLOCK], STRUCK, tl.float32)
        for at in range(0, count, BLOCK):
            logs = _logs(values, count, peak, scale, at, BLOCK)
            is_in = logs >= middle
            sums += tl.where(is_in, tl.exp(logs) if BY_MASS else 1.0, 0.0)
            above = tl.where(is_in, tl.minimum(above, logs), above)
            below = tl.where(is_in, below, tl.maximum(below, logs))
        if tl.sum(sums) >= target:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _pick(values, count, peak, scale, floor, point, BLOCK: tl.constexpr):
    """The first whose running mass passes `point`; or the last, if rounding leaves it short."""
    at, last, before, so_far = 0, 0, 0.0, 0.0
    while (at < count) & (so_far <= point):
        logs = _logs(values, count, peak, scale, at, BLOCK)
        mass = tl.sum(tl.where(logs >= floor, tl.exp(logs), 0.0))
        last, before = tl.where(mass > 0, at, last), tl.where(mass > 0, so_far, before)
        so_far += mass
        at += BLOCK
    logs, lane = _logs(values, count, peak, scale, last, BLOCK), tl.arange(0, BLOCK)
    weights = tl.where(logs >= floor, tl.exp(logs), 0.0)
    is_past = (weights > 0) & (before + tl.cumsum(weights, 0) > point)
    return last + tl.minimum(
        tl.min(tl.where(is_past, lane, BLOCK)), tl.max(tl.where(weights > 0, lane, 0))
    )


@triton.jit
def draw(logits, filters, tokens, floors, candidates, vocab, room, BLOCK: tl.constexpr):
    """`filters` has a `sampler.Filters` for each row. A greedy row is left alone.

    Two or three passes over a row find the few tokens that its filters might keep, and the search
    is among those. `floors` gets the log of the least weight that they do keep.
    """
    row = tl.program_id(0).to(tl.int64)
    values, own = logits + row * vocab, filters + 5 * row
    scale, floor, top_k, top_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    if scale == 0:
        return
    peaks = tl.full([BLOCK], STRUCK, tl.float32)
    for at in range(0, vocab, BLOCK):
        peaks = tl.maximum(peaks, _logs(values, vocab, 0.0, 1.0, at, BLOCK))
    peak = tl.max(peaks)

    bound, whole = floor, 0.0
    if top_k > 0:  # whatever k lanes have reached, k tokens have
        low, high, lanes = -128.0, 0.0, (peaks - peak) * scale
        for _ in range(14):
            middle = 0.5 * (low + high)
            if tl.sum(tl.where(lanes >= middle, 1.0, 0.0)) >= top_k:
                low, bound = middle, tl.maximum(floor, middle)
            else:
                high = middle
    elif top_p < 1:  # all the tokens below this together weigh less than top-p leaves out
        whole = _mass(values, vocab, peak, scale, floor, BLOCK)
        bound = tl.maximum(floor, tl.log((1 - top_p) * whole / vocab))

    kept, count = candidates + 2 * room * row, vocab
    if bound > STRUCK:
        count = 0
        for at in range(0, vocab, BLOCK):
            logs = _logs(values, vocab, peak, scale, at, BLOCK)
            is_in = (logs >= bound).to(tl.int32)
            found = tl.sum(is_in)
            if found > 0:
                place = count + tl.cumsum(is_in, 0) - 1
                fits = (is_in > 0) & (place < room)
                tl.store(kept + place, logs, mask=fits)
                tl.store(kept + room + place, (at + tl.arange(0, BLOCK)).to(tl.float32), mask=fits)
                count += found
        tl.debug_barrier()
    is_narrowed = (bound > STRUCK) & (count <= room)
    if is_narrowed:
        values, peak, scale = kept, 0.0, 1.0
    else:
        count = vocab

    if top_k > 0:
        bound = threshold(values, count, peak, scale, bound, 0.0, top_k, False, BLOCK)
        whole = _mass(values, count, peak, scale, bound, BLOCK)
    if top_p < 1:
        bound = threshold(values, count, peak, scale, bound, 0.0, top_p * whole, True, BLOCK)
    point = tl.load(own + 4) * _mass(values, count, peak, scale, bound, BLOCK)
    token = _pick(values, count, peak, scale, bound, point, BLOCK)
    if is_narrowed:
        token = tl.load(kept + room + token).to(tl.int32)
    tl.store(tokens + row, tl.minimum(tl.maximum(token, 0), vocab - 1))  # in range even among NaNs
    tl.store(floors + row, bound)
