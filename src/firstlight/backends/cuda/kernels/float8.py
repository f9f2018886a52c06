"""E4M3. It is held as bytes, and converted by bit arithmetic where the GPU has no such type."""

import triton
import triton.language as tl

# The interpreter runs no assembly, so each piece of it stands beside its meaning.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def spread_assembly(shift):
    """Four bytes to two pairs of 16-bit words."""
    pairs = (
        f"prmt.b32 t, $2, 0, {bytes_}; and.b32 u, t, 0x7f007f00; shr.b32 u, u, {shift}; "
        f"lop3.b32 {out}, t, 0x80008000, u, 0xea;"
        for out, bytes_ in (("$0", "0x1404"), ("$1", "0x3424"))
    )
    return f"{{.reg .b32 t, u; {' '.join(pairs)}}}"


@triton.jit
def spread(codes, dtype: tl.constexpr):
    """Bytes as 16-bit floats of the same exponent field: small by 2^8, or if bfloat16 2^120."""
    SHIFT: tl.constexpr = 1 if dtype == tl.float16 else 4
    if INTERPRETED:
        high = codes.to(tl.int32) << 8
        words = (high & 0x8000 | (high & 0x7F00) >> SHIFT).to(tl.int16)
    else:
        words = tl.inline_asm_elementwise(
            spread_assembly(SHIFT), "=&r,=r,r", [codes], tl.int16, True, 4
        )
    return words.to(dtype, bitcast=True)


@triton.jit
def widen(codes, dtype: tl.constexpr):
    if codes.dtype == tl.uint8:
        if dtype == tl.bfloat16:
            codes = spread(codes, dtype) * tl.full([], 0x7B80, tl.int16).to(dtype, bitcast=True)
        else:
            codes = spread(codes, tl.float16) * tl.full([], 256, tl.float16)
    elif codes.dtype == tl.float8e4nv:
        codes = codes.to(tl.float16)
    return codes.to(dtype)


@triton.jit
def narrow(values):
    """To the nearest, ties to even, and saturating."""
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Beside 2^14, a float's last bit is worth one subnormal step, so the addition rounds.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def store(pointers, values, mask):
    """In the pointers' type, where bytes mean E4M3."""
    if pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, narrow(values), mask=mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def load(pointers, mask, dtype: tl.constexpr):
    return widen(tl.load(pointers, mask=mask, other=0.0), dtype)
