"""The gradient of a packed product's input: the result's gradient times the weight, summed along N.

Kernels sum a packed weight only along K. So a few of its columns at a time are dequantized, multiplied and dropped.
"""

import math

import torch
from torch import Tensor

from matmill._call import decoding, runtime
from matmill._call.call import Call
from matmill._options import SM_LIMIT
from matmill._plan.operands import FORMATS

_PIECE = 2**26  # elements
_COLUMNS = math.lcm(*(size for each in FORMATS.values() for size in each.group_sizes if size))  # whole groups
# No code stands for 2^9 or more, so with scales below this power of two every value is below 2^15.
_TOP_EXPONENT = 6


def shape_of(call: Call) -> tuple[int, ...]:
    """`a` is the result's gradient, and so has every batch axis of the weight."""
    return *call.a.shape[:-1], call.in_features


def _columns(weight: Call, start: int, width: int) -> Call:
    stop, bits, size = min(start + width, weight.in_features), decoding.CODE_BITS[weight.format], weight.group_size
    if stop - start == weight.in_features:
        return weight
    groups = slice(start // size, -(-stop // size))
    return weight._replace(
        b=weight.b[..., start * bits // 8 : -(-stop * bits // 8)],
        scales=weight.scales[..., groups],
        zeros=None if weight.zeros is None else weight.zeros[..., groups],
        group_size=min(size, stop - start),
        in_features=stop - start,
    )


def _within_float16(weight: Call) -> tuple[Call, Tensor]:
    """The weight over a power of two that puts its largest values near the top of float16's range, and that power."""
    scales = decoding.scale_values(weight.scales)
    steps = scales if weight.global_scale is None else scales / weight.global_scale
    largest = steps.nan_to_num(0, 0, 0).abs_().amax()
    exponent = (torch.frexp(largest).exponent - _TOP_EXPONENT).clamp_min_(-126)
    power = ((exponent + 127) << 23).view(torch.float32)
    if weight.scales.dtype == torch.uint8:
        return weight._replace(scales=(weight.scales.int() - exponent).clamp_(0, 255).to(torch.uint8)), power
    if FORMATS[weight.format].takes_global_scale:
        return weight._replace(
            global_scale=power if weight.global_scale is None else weight.global_scale * power
        ), power
    return weight._replace(scales=scales / power), power


def multiply(call: Call) -> Tensor:
    gradient, codes, power = call.a, call.b, None
    result: Tensor = gradient.new_empty(shape_of(call), dtype=call.out_dtype) if call.out is None else call.out
    weight = Call(
        None, codes, scales=call.scales, zeros=call.zeros, global_scale=call.global_scale, format=call.format,
        group_size=call.group_size, in_features=call.in_features, linear=True,
        options=(None, None, False, call.options[SM_LIMIT]),
    )  # fmt: skip
    if gradient.dtype == torch.float16 and codes.numel():
        weight, power = _within_float16(weight)
    total = result if power is None else torch.empty_like(result, dtype=torch.float32)
    width = max(_PIECE // max(math.prod(codes.shape[:-1]), 1) // _COLUMNS, 1) * _COLUMNS
    product = Call(gradient, offsets=call.offsets, alpha=call.alpha, options=call.options)
    for start in range(0, call.in_features, width):
        out = total if width >= call.in_features else total[..., start : start + width]
        runtime.multiply(
            product._replace(b=decoding.dequantize(_columns(weight, start, width), gradient.dtype), out=out)
        )
    return result if power is None else torch.mul(total, power, out=result)
