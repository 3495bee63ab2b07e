"""The form in which quantized weights pass between checkpoints and layers.

Each tensor has a row for each of the weight's, so weights are stacked, joined and split just as their tensors are.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from matmill._packed.weight import PackedWeight
from matmill._plan.operands import FORMATS, SCALE_BLOCK
from matmill._plan.problem import ceil_div
from matmill.nn._eight_bit import DTYPES, EightBitWeight
from matmill.nn._experts.weights import Encoding, Stack, taken_apart
from matmill.nn._packed import PACKED_FORMATS

# The schemes that may be saved in smaller groups than they have, and the sizes of those.
REGROUPED, SHORT_GROUPS = ("int4", "int8-weights"), (128, 64, 32)


class Rows(NamedTuple):
    """Of (..., N, K). An 8-bit weight has its values as `codes`, and float32 scales."""

    encoding: Encoding
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    global_scale: Tensor | None = None

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[1:]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.encoding.in_features

    @property
    def kind(self) -> tuple[Any, ...]:
        """The same for weights that can be joined."""
        return self.encoding, *(None if x is None else x.dtype for x in self.tensors)


def _is_finite(scales: Tensor) -> bool:
    """It reads them once. The codes of NaN in the 8-bit types are the largest of a signed or an unsigned byte."""
    if scales.itemsize > 1:
        return all(map(math.isfinite, scales.aminmax()))
    kinds = (torch.uint8,) if scales.dtype is torch.uint8 else (torch.uint8, torch.int8)
    return all(int(scales.view(kind).max()) < torch.iinfo(kind).max for kind in kinds)


def has_finite_scales(rows: Rows) -> bool:
    """The global scale divides, so it must not be zero either."""
    factors = rows.scales, *(() if rows.global_scale is None else (rows.global_scale, rows.global_scale.reciprocal()))
    return all(_is_finite(x) for x in factors if x.numel())


def spread(x: Tensor, times: int, size: int, axis: int) -> Tensor:
    """Repeats each element along the axis, and cuts that to `size`."""
    return x if times == 1 else x.repeat_interleave(min(times, size), axis).narrow(axis, 0, size)


def gathered(x: Tensor, times: int, axis: int) -> Tensor | None:
    """Undoes `spread`, if x is a result of it."""
    size = x.shape[axis]
    bits = x.view(torch.uint8) if x.itemsize == 1 else x  # torch cannot compare float8
    if size > 1 and not torch.equal(bits.select(axis, 0), bits.select(axis, 1)):
        return None
    firsts = bits.index_select(axis, torch.arange(0, size, times, device=x.device))
    return firsts.view(x.dtype) if torch.equal(spread(firsts, times, size, axis), bits) else None


def group_sizes(scheme: str, k: int) -> list[int]:
    """Those that our kernels take, from the largest down."""
    sizes = (None, SCALE_BLOCK) if scheme in DTYPES else FORMATS[PACKED_FORMATS[scheme]].group_sizes
    return sorted({min(each or k, k) for each in sizes}, reverse=True)


def divides(size: int, group_size: int, k: int) -> bool:
    """Whether each group of `size` lies within one of `group_size`."""
    return group_size >= k or group_size % size == 0


def in_groups_of(rows: Rows, size: int) -> Rows:
    """The same weight in smaller groups."""
    scheme, group_size, k = rows.encoding
    times, groups = ceil_div(group_size, size), ceil_div(k, size)
    zeros = None if rows.zeros is None else spread(rows.zeros, times, groups, -1)
    return Rows(Encoding(scheme, size, k), rows.codes, spread(rows.scales, times, groups, -1), zeros, rows.global_scale)


def in_largest_groups(rows: Rows) -> Rows:
    """Undoes what `in_groups_of` does to a weight that is saved."""
    scheme, group_size, k = rows.encoding
    for size in (each for each in SHORT_GROUPS if scheme in REGROUPED and each > group_size and k % each == 0):
        times = size // group_size
        if (scales := gathered(rows.scales, times, -1)) is not None:
            zeros = None if rows.zeros is None else gathered(rows.zeros, times, -1)
            if (zeros is None) == (rows.zeros is None):
                return rows._replace(encoding=Encoding(scheme, size, k), scales=scales, zeros=zeros)
    return rows


def _compact(x: Tensor, times: int) -> Tensor:
    """One row for every so many, if they are equal."""
    found = gathered(x, times, -2)
    return x if found is None else found


def _placed(x: Tensor | None, device: Any) -> Tensor | None:
    """`contiguous` alone would leave any stride to an axis of size 1. A view would keep its base when it is moved."""
    return None if x is None else x.to(device).contiguous().view(-1).view(x.shape).detach()


def weight_of(rows: Rows, dtype: torch.dtype, device: Any) -> Stack:
    """What a layer or a stack of experts holds. A tensor that is laid out as it must be is not copied."""
    (scheme, group_size, k), codes, scales, zeros, global_scale = rows
    if scheme in DTYPES and group_size < k and codes.shape[-2] % SCALE_BLOCK == 0:
        scales = _compact(scales, SCALE_BLOCK)
    if global_scale is not None:
        global_scale = _compact(global_scale, codes.shape[-2])
    tensors: Any = tuple(_placed(x, device) for x in (codes, scales, zeros, global_scale))
    if scheme in DTYPES:
        weight = EightBitWeight(*tensors[:2])
        return weight.as_parameters() if codes.dim() == 2 else weight
    return PackedWeight(tensors, PACKED_FORMATS[scheme], group_size, k, dtype)


def rows_of(weight: Stack) -> Rows:
    """Undoes `weight_of`, on the CPU."""
    encoding, tensors = taken_apart(weight)
    codes, scales, zeros, global_scale = (None if x is None else x.data.cpu() for x in tensors)
    assert codes is not None and scales is not None
    n = codes.shape[-2]
    scales = scales if scales.shape[-2] == n else spread(scales, SCALE_BLOCK, n, -2)
    global_scale = None if global_scale is None else global_scale.expand(*codes.shape[:-1], 1)
    return Rows(encoding, codes, scales, zeros, global_scale)
