"""Chooses the codes and the scales of each format, for weights in float32 groups of (..., N, groups, size).

Codes are chosen against the scales as they are stored, and no value that they stand for overflows the weight's type.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from matmill._call.decoding import scale_values
from matmill._call.quantization import SMALLEST_SCALE
from matmill._plan.operands import CODE_VALUES, DTYPES

_LARGEST_E4M3, _LARGEST_E2M1 = DTYPES["float8_e4m3fn"].largest, max(CODE_VALUES["float4_e2m1"])
_SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8)  # the parts of a group's range that int4 tries


class Source(NamedTuple):
    groups: Tensor
    dtype: torch.dtype  # the weight's
    symmetric: bool
    global_scale: Tensor | None  # broadcasts to the groups


Quantized = tuple[Tensor, Tensor, Tensor | None]  # codes, scales and zeros; the last two are (..., N, groups, 1)


def _peaks(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True)


def _rounded(scales: Tensor, reach: Tensor | float, dtype: torch.dtype) -> Tensor:
    """Positive, and finite when multiplied by `reach`. Those of few bits are rounded up, which clips nothing."""
    info = torch.finfo(dtype)
    unit = max(info.tiny * info.eps, SMALLEST_SCALE)
    scales = torch.where(scales < info.tiny, (scales / unit).ceil_().clamp_min_(1) * unit, scales)
    return scales.clamp_max_(info.max * (1 - info.eps) / reach).to(dtype)


def _levels(groups: Tensor, scales: Tensor, zeros: Tensor, out: Tensor) -> Tensor:
    """Each int4 code, less its zero point."""
    return torch.div(groups, scales, out=out).round_().clamp_min_(-zeros).clamp_max_(15 - zeros)


def _has_outlier(unit: Tensor) -> Tensor:
    """For groups whose peak is 1: whether that is further out than in nine of ten groups of normal weights."""
    size = unit.shape[-1]
    rms: Tensor = torch.linalg.vector_norm(unit, dim=-1, keepdim=True) / math.sqrt(size)
    return rms * (math.sqrt(2 * math.log(size)) + 0.2) < 1


def _int4(source: Source) -> Quantized:
    """Tries a few ranges, fits each one's scale to its codes by least squares, and keeps the best."""
    low, high = source.groups.amin(-1, keepdim=True).clamp_max_(0), source.groups.amax(-1, keepdim=True).clamp_min_(0)
    peaks = torch.maximum(-low, high).clamp_min_(SMALLEST_SCALE)
    unit, low, high = source.groups / peaks, low / peaks, high / peaks  # so that no sum overflows or vanishes
    widest = (torch.maximum(low / -8, high / 7) if source.symmetric else (high - low) / 15).clamp_min_(2**-30)
    # A model needs its outliers more than squared error tells: clipping them adds 20% to distilgpt2's KL divergence.
    keeps_range = _has_outlier(unit)
    steps = torch.stack([torch.where(keeps_range, widest, widest * shrink) for shrink in _SHRINKS])
    zeros = torch.full_like(steps, 8) if source.symmetric else (7.5 - (low + high) / 2 / steps).round_().clamp_(0, 15)
    sums, levels = [], torch.empty_like(unit)
    for step, zero in zip(steps, zeros, strict=True):
        norm = torch.linalg.vector_norm(_levels(unit, step, zero, levels), dim=-1, keepdim=True)
        sums.append((norm, levels.mul_(unit).sum(-1, keepdim=True)))
    norms, products = map(torch.stack, zip(*sums, strict=True))
    fitted = products / norms.square_().round_().clamp_min_(1)
    best = (fitted * products).max(0, keepdim=True).indices  # this much of the group's energy is explained
    step, zero = fitted.gather(0, best)[0].clamp_min_(2**-30), zeros.gather(0, best)[0]
    # The largest level in use, with a margin for the rounding of the scale.
    reach = torch.maximum((0.6 - low / step).floor_().minimum(zero), (0.6 + high / step).floor_().minimum(15 - zero))
    scales = _rounded(step * peaks, reach.clamp_min_(1), source.dtype)
    codes = _levels(source.groups, scales.float(), zero, levels).add_(zero)
    return codes.to(torch.uint8), scales, None if source.symmetric else zero.to(torch.uint8)


def _over_peak(source: Source, largest: float) -> tuple[Tensor, Tensor]:
    """The groups over the scales that take their peaks to `largest`, and those scales."""
    scales = _rounded(_peaks(source.groups) / largest, largest, source.dtype)
    return (source.groups / scales.float()).clamp_(-largest, largest), scales


def _int8(source: Source) -> Quantized:
    values, scales = _over_peak(source, 127)
    return values.round_().add_(128).to(torch.uint8), scales, None


def _fp8(source: Source) -> Quantized:
    values, scales = _over_peak(source, _LARGEST_E4M3)
    return values.to(torch.float8_e4m3fn).view(torch.uint8), scales, None


def _nf4(source: Source) -> Quantized:
    values, scales = _over_peak(source, 1)
    codes, is_above = torch.zeros_like(values), torch.empty_like(values)
    for low, high in itertools.pairwise(CODE_VALUES["nf4"]):  # on the CPU, far quicker than torch.bucketize
        codes += torch.gt(values, (low + high) / 2, out=is_above)
    return codes.to(torch.uint8), scales, None


def _e2m1(values: Tensor) -> Tensor:
    """To nearest even. The code is a concave function of the magnitude, with steps of 0.5, 1 and 2."""
    size = values.abs()
    codes = (size * 2).round_().minimum(size.round().add_(2)).minimum((size / 2).round_().add_(4)).clamp_max_(7)
    return codes.to(torch.uint8).add_(values < 0, alpha=8)


def _mxfp4(source: Source) -> Quantized:
    """As in compressed-tensors, a group's peak becomes at least 3.5, and less than 7."""
    exponents = (_peaks(source.groups).view(torch.int32) + (1 << 21)) >> 23
    top = 127 + math.floor(math.log2(torch.finfo(source.dtype).max / _LARGEST_E2M1))
    scales = (exponents - 2).clamp_(0, top).to(torch.uint8)
    return _e2m1(source.groups / scale_values(scales)), scales, None


def global_scale_for(peaks: Tensor) -> Tensor:
    """Of nvfp4, from each matrix's peak. It takes the largest scale to the top of float8's range."""
    top = _LARGEST_E4M3 * _LARGEST_E2M1
    wanted = torch.full_like(peaks, top) / peaks
    return wanted.clamp_(top / torch.finfo(torch.float32).max * (1 + 2**-20), 2.0**126).masked_fill_(peaks == 0, 1)


def _nvfp4(source: Source) -> Quantized:
    assert source.global_scale is not None
    info = torch.finfo(torch.float8_e4m3fn)
    wanted = _peaks(source.groups) / _LARGEST_E2M1 * source.global_scale
    scales = wanted.clamp_(info.tiny * info.eps, info.max).to(torch.float8_e4m3fn)
    return _e2m1(source.groups / (scales.float() / source.global_scale)), scales, None


QUANTIZERS: dict[str, Callable[[Source], Quantized]] = {
    "int4": _int4,
    "int8": _int8,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
    "nf4": _nf4,
}
