"""E4M3 by bit arithmetic, since GPUs before Ada cannot even convert it."""

import triton
import triton.language as tl


@triton.jit
def widen(codes):
    bits = codes.to(tl.int32)
    half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16)
    return half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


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
    values = tl.load(pointers, mask=mask, other=0)
    if pointers.dtype.element_ty == tl.uint8:
        values = widen(values)
    return values.to(dtype)
