"""What the Triton kernel is told of a packed weight, with the PTX that widens its codes on NVIDIA's GPUs."""

import struct
from typing import NamedTuple

from matmill._plan.operands import CODE_VALUES
from matmill._plan.problem import Problem


class Packing(NamedTuple):
    """The kernel's constant PACKING."""

    codes: str  # their type
    per_byte: int
    scales: str  # their type
    group_size: int  # or 0 for the row
    scales_sums: bool  # of each group, on the tensor cores; or else the values
    has_zeros: bool
    has_global_scale: bool
    table: tuple[float, ...]
    # PTX, which is shorter than what Triton makes of portable code. Without it, any GPU can run the kernel.
    widen: str = ""  # from four bytes of codes to their halves, two to a register
    bias: int = 0  # the bits of what `widen` adds to whole numbers
    fuse: str = ""  # a multiply-add of two halves


class _Half(NamedTuple):
    name: str  # in PTX
    fraction: int  # bits
    exponent: int  # that of 1

    def power_of_two(self, exponent: int) -> int:
        return self.exponent + exponent << self.fraction

    def bits(self, value: float) -> int:
        """Rounded to nearest."""
        if self.name == "f16":
            return int.from_bytes(struct.pack("<e", value), "little")
        return int.from_bytes(struct.pack("<f", value), "little") + 0x8000 >> 16


_HALVES = {"float16": _Half("f16", 10, 15), "bfloat16": _Half("bf16", 7, 127)}


def _widen_uint4(bias: int) -> str:
    top = (bias >> 8) * 0x01010101
    return f"""
        and.b32 a, $4, 0x0F0F0F0F; shr.u32 b, $4, 4; and.b32 b, b, 0x0F0F0F0F;
        prmt.b32 c, a, b, 0x5140; prmt.b32 d, a, b, 0x7362;
        prmt.b32 $0, c, {top}, 0x4140; prmt.b32 $1, c, {top}, 0x4342;
        prmt.b32 $2, d, {top}, 0x4140; prmt.b32 $3, d, {top}, 0x4342;"""


def _widen_uint8(bias: int) -> str:
    top = (bias >> 8) * 0x01010101
    return f"mov.b32 a, $2; prmt.b32 $0, a, {top}, 0x4140; prmt.b32 $1, a, {top}, 0x4342;"


def _widen_e4m3(half: _Half) -> str:
    """A half with these fields is too small by a power of two. The top bit of a byte of `b` marks NaN."""
    shift, factor = half.fraction - 3, half.power_of_two(half.exponent - 7) * 0x10001
    text = f"mov.b32 a, $2; and.b32 b, a, 0x7F7F7F7F; add.u32 b, b, 0x01010101; mov.b32 e, {factor}; mov.b32 f, 0;"
    for register, (extended, signs) in enumerate((("0x9180", "0x9988"), ("0xB3A2", "0xBBAA"))):
        text += f"""
            prmt.b32 c, a, 0, {extended}; shl.b32 c, c, {shift}; prmt.b32 d, b, 0, {signs};
            lop3.b32 c, c, {(0x8000 | 0x7F << shift) * 0x10001}, d, 0xEA; fma.rn.{half.name}x2 ${register}, c, e, f;"""
    return text


def _widen_by_table(entries: list[int]) -> str:
    """prmt looks up four codes at once among eight bytes: `a` has their low bits, and `b` chooses between two such."""
    text = "and.b32 a, $4, 0x77777777; shr.u32 b, $4, 1; lop3.b32 b, b, 0x44444444, 0x32103210, 0xEA;"
    for register in (0, 2):
        text += "shr.u32 a, a, 16; shr.u32 b, b, 16;" if register else ""
        for target, shift in (("c", 0), ("d", 8)):  # the entries' low bytes, and their high ones
            words = struct.unpack("<4I", bytes(entry >> shift & 0xFF for entry in entries))
            text += f"""
                prmt.b32 e, {words[0]}, {words[1]}, a; prmt.b32 f, {words[2]}, {words[3]}, a;
                prmt.b32 {target}, e, f, b;"""
        text += f"prmt.b32 ${register}, c, d, 0x5140; prmt.b32 ${register + 1}, c, d, 0x7362;"
    return text


def _with_ptx(packing: Packing, half: _Half) -> Packing:
    bias = 0
    if packing.table:
        text = _widen_by_table([half.bits(value) for value in packing.table])
    elif packing.codes == "float8_e4m3fn":
        text = _widen_e4m3(half)
    elif 8 // packing.per_byte <= half.fraction:
        bias = half.power_of_two(half.fraction)
        text = _widen_uint4(bias) if packing.per_byte == 2 else _widen_uint8(bias)
    else:
        return packing
    widen = f"{{ .reg .b32 a, b, c, d, e, f; {' '.join(text.split())} }}"
    return packing._replace(widen=widen, bias=bias, fuse=f"fma.rn.{half.name}x2 $0, $1, $2, $3;")


def summed_terms(problem: Problem) -> int | None:
    """How many terms the tensor cores add up before the scale of a packed weight applies, if not all.

    An e2m1 times an e4m3 is exact in either half, and so is a power of two in bfloat16: those scale the values instead.
    """
    if not problem.scales or problem.scales.dtype == "float8_e4m3fn":
        return None
    return None if problem.scales.dtype == "uint8" and problem.a.dtype != "float16" else problem.scales.rows


def packing_of(problem: Problem, capability: int, precision: str) -> Packing | None:
    if not problem.scales:
        return None
    half = "bfloat16" if precision == "bf16x6" else problem.a.dtype
    packing = Packing(
        codes=problem.b.dtype,
        per_byte=8 // problem.b.bits,
        scales=problem.scales.dtype,
        group_size=problem.scales.rows or 0,
        scales_sums=bool(summed_terms(problem)),
        has_zeros=bool(problem.zeros),
        has_global_scale=bool(problem.global_scale),
        table=tuple(CODE_VALUES.get(problem.b.dtype, ())),
    )
    return _with_ptx(packing, _HALVES[half]) if capability >= 80 and half in _HALVES else packing
