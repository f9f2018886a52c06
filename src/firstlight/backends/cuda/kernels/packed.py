"""Turns quantised weights into the 16-bit floats that tensor cores take."""

import triton
import triton.language as tl

from firstlight.backends.cuda.kernels import float8

DENSE, FLOAT8 = tl.constexpr(16), tl.constexpr(0)


@triton.constexpr_function
def nibble_assembly(plane, base):
    """For two words at once, which the compiler would take singly."""
    both = base * 0x10001
    return f"{{.reg .b32 t; shr.b32 t, $1, {4 * plane}; lop3.b32 $0, t, 0xf000f, {both}, 0xea;}}"


@triton.jit
def nibbles(packed, PLANE: tl.constexpr, BASE: tl.constexpr):
    """One nibble of each 16-bit word, laid over BASE."""
    if float8.INTERPRETED:
        return (packed >> 4 * PLANE & 15 | BASE).to(tl.int16)
    else:
        text: tl.constexpr = nibble_assembly(PLANE, BASE)
        return tl.inline_asm_elementwise(text, "=r,r", [packed], tl.int16, True, 2)


@triton.jit
def unpack(codes, word, dtype: tl.constexpr, BITS: tl.constexpr, PLANE: tl.constexpr):
    """`word` is each column's scale, with an integer's zero in its low byte.

    Converting an integer is slow, so a code becomes the low bits of a float whose last bit is 1.
    """
    if BITS == FLOAT8:
        scale = word.to(tl.float32, bitcast=True)
        if codes.dtype != tl.uint8:
            return (float8.widen(codes, tl.float32) * scale).to(dtype)
        elif dtype == tl.float16:  # in which a scale alone could be subnormal
            return float8.spread(codes, dtype) * (256 * scale).to(dtype)
        else:
            return float8.widen(codes, dtype) * scale.to(dtype)
    else:
        scale = (word & -256).to(tl.float32, bitcast=True)
        if BITS == 4:
            BASE: tl.constexpr = 0x6400 if dtype == tl.float16 else 0x4300
            zero = ((word & 255) + BASE).to(tl.int16).to(dtype, bitcast=True)
            return (nibbles(codes, PLANE, BASE).to(dtype, bitcast=True) - zero) * scale.to(dtype)
        else:
            zero = (word & 255 | 0x4B000000).to(tl.float32, bitcast=True)
            wide = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
            return ((wide - zero) * scale).to(dtype)


@triton.jit(do_not_specialize=["count"])
def widen(
    values,
    words,
    orders,
    out,
    count,
    outputs,
    depth,
    length,
    group,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLICE: tl.constexpr,
):
    """Writes `count` of a matrix's outputs as plain rows, for cuBLAS."""
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    at, lane = tl.program_id(0) * DEPTH, tl.arange(0, SLICE)[None, :]
    if BITS == 4:
        codes = tl.load(values + column * length + at // 4 + lane, mask=column < count, other=0)
    for part in tl.static_range(DEPTH // SLICE):
        first = at + part * SLICE
        inner = first + lane
        inside = (column < count) & (inner < depth)
        if BITS != 4:
            codes = tl.load(values + column * length + inner, mask=inside, other=0.0)
        has_word = column < tl.where(first < depth, count, 0)
        word = tl.load(words + first // group * outputs + column, mask=has_word, other=0)
        if orders is not None:
            inner = tl.load(orders + inner, mask=inner < depth, other=0)
        wide = unpack(codes, word, out.dtype.element_ty, BITS, part)
        tl.store(out + column * depth + inner, wide, mask=inside)


@triton.jit
def round_rows(x, codes, scales, width, BLOCK: tl.constexpr):
    """Each row to E4M3, with a scale that gives its largest value the largest code."""
    row, lane = tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    peaks = tl.zeros([BLOCK], tl.float32)
    for at in range(0, width, BLOCK):
        values = tl.load(x + row + at + lane, mask=at + lane < width, other=0.0).to(tl.float32)
        # Rounding would hide a NaN, so the scale carries it on.
        peaks = tl.maximum(peaks, tl.where(values == values, tl.abs(values), float("inf")))
    scale = tl.maximum(tl.max(peaks), 1e-20) / 448.0
    tl.store(scales + tl.program_id(0), scale)
    for at in range(0, width, BLOCK):
        values = tl.load(x + row + at + lane, mask=at + lane < width, other=0.0).to(tl.float32)
        float8.store(codes + row + at + lane, values * (1 / scale), at + lane < width)
