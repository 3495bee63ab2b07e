"""How the Triton product multiplies float32 on the tensor cores, as bfloat16 parts, and when that is unsafe."""

import triton
import triton.language as tl

# A float32 value smaller than this has parts that fall below bfloat16's normal range when it is split in three.
SMALLEST_SPLIT_EXPONENT = tl.constexpr(127 - 100)


@triton.jit
def _top_half(bits: tl.tensor) -> tl.tensor:
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _thirds(x: tl.tensor) -> tl.tuple:
    """Three bfloat16 values that add up to x exactly. Masks are several times cheaper here than conversions."""
    high = (x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000
    rest = x - high.to(tl.float32, bitcast=True)
    middle = rest.to(tl.int32, bitcast=True) & -0x10000
    low = (rest - middle.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
    return _top_half(high), _top_half(middle), _top_half(low)


@triton.jit
def _split_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """bf16x6: the six products that matter, smallest first, as the tensor cores cut off where they could round."""
    if a.dtype == tl.bfloat16:  # which leaves three
        b0, b1, b2 = _thirds(b)
        return tl.dot(a, b0, tl.dot(a, b1, tl.dot(a, b2)))
    else:
        a0, a1, a2 = _thirds(a)
        b0, b1, b2 = _thirds(b)
        small = tl.dot(a1, b1, tl.dot(a0, b2, tl.dot(a2, b0)))
        return tl.dot(a0, b0, tl.dot(a0, b1, tl.dot(a1, b0, small)))


@triton.jit
def _magnitude(x: tl.tensor) -> tl.tensor:
    """Orders float32 values by size, but with zero last."""
    return (x.to(tl.uint32, bitcast=True) << 1) - 1


@triton.jit
def _is_unsafe(least: tl.tensor, accumulators: tl.tensor) -> tl.tensor:
    """By the least `_magnitude` that was split. A value that is not finite, or rounds to infinity, shows in a sum."""
    tiny = least < (SMALLEST_SPLIT_EXPONENT << 24)
    return tiny | (tl.min((tl.abs(accumulators) < 1e38).to(tl.int32)) == 0)
