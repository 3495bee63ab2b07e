"""How the Triton product turns what is stored into what it multiplies: float8, and a packed weight's codes."""

import triton
import triton.language as tl


@triton.jit
def _decoded(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """float8 comes as bytes and becomes float16, which every GPU multiplies into true float32 accumulators."""
    if TYPE == "float8_e5m2":
        x = (x.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    if TYPE == "float8_e4m3fn":  # a float16 with these fields is 256 times too small, subnormal or not
        bits = x.to(tl.uint16)
        bits = tl.where((bits & 0x7F) == 0x7F, 0x7E00, ((bits & 0x80) << 8) | ((bits & 0x7F) << 7))
        x = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256
    return x


@triton.jit
def _scale_values(x: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """Of a packed weight, in float32."""
    if PACKING.scales == "uint8":  # 2^(x - 127), of which the least is subnormal
        return tl.maximum(x.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif PACKING.scales == "float8_e4m3fn":
        return _decoded(x, "float8_e4m3fn").to(tl.float32)
    else:
        return x.to(tl.float32)


@triton.jit
def _biased(x: tl.tensor) -> tl.tensor:
    """2^23 + x, which is cheaper than a conversion."""
    return (x.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _looked_up(codes: tl.tensor, PACKING: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Among COUNT entries from FIRST, by the codes' low bits."""
    if COUNT == 1:
        return tl.full(codes.shape, PACKING.table[FIRST], tl.float32)
    else:
        half: tl.constexpr = COUNT // 2
        above = _looked_up(codes, PACKING, FIRST + half, half)
        return tl.where((codes & half) != 0, above, _looked_up(codes, PACKING, FIRST, half))


@triton.jit
def _portable_values(codes: tl.tensor, zeros: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    if PACKING.per_byte == 2:
        codes = tl.interleave(codes & 15, codes >> 4)
    if PACKING.codes == "float8_e4m3fn":
        return _decoded(codes, "float8_e4m3fn")
    elif PACKING.codes == "float4_e2m1":  # a float16 with these fields is 2^14 times too small, subnormal or not
        bits = codes.to(tl.uint16)
        return (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.float16, bitcast=True) * 16384
    elif PACKING.codes == "nf4":
        return _looked_up(codes, PACKING, 0, 16)
    else:
        return _biased(codes) - _biased(zeros)[:, None]


@triton.jit
def _fused(x: tl.tensor, factor: tl.tensor, addend: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """x * factor + addend. Left to itself, NVIDIA's compiler exchanges the halves of each register twice for this."""
    if PACKING.widen != "" and x.dtype != tl.float32:
        factor, addend = tl.cast(factor, x.dtype), tl.cast(addend, x.dtype)
        return tl.inline_asm_elementwise(PACKING.fuse, "=r,r,r,r", [x, factor, addend], x.dtype, True, 2)
    else:
        return (x.to(tl.float32) * factor + addend).to(x.dtype)


@triton.jit
def _widened(codes: tl.tensor, zeros: tl.tensor, DTYPE: tl.constexpr, PACKING: tl.constexpr) -> tl.tensor:
    if PACKING.per_byte == 1:
        values = tl.inline_asm_elementwise(PACKING.widen, "=r,=r,r", [codes], tl.uint16, True, 4)
        values = values.to(DTYPE, bitcast=True)
    else:
        pairs = tl.inline_asm_elementwise(PACKING.widen, "=r,=r,=r,=r,r", [codes], tl.uint32, True, 4)
        values = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
    if PACKING.bias:
        negated = (zeros.to(tl.uint16) | (0x8000 | PACKING.bias)).to(DTYPE, bitcast=True)
        values = _fused(values, 1, negated[:, None], PACKING)
    return values


@triton.jit
def _values(codes: tl.tensor, zeros: tl.tensor, DTYPE: tl.constexpr, PACKING: tl.constexpr) -> tl.tensor:
    """The unscaled values of rows of bytes, given each row's zero point or None. Only NF4's are rounded."""
    if zeros is None:
        zeros = tl.full((1,), 128 if PACKING.per_byte == 1 else 8, tl.uint8)
    if PACKING.widen != "" and tl.float32 != DTYPE:
        return _widened(codes, zeros, DTYPE, PACKING)
    else:
        return _portable_values(codes, zeros, PACKING).to(DTYPE)
