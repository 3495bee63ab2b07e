"""From rows of logits to their statistics and their gradient.

NVIDIA GPUs and the CPU have a kernel for it. Other devices and float64 take torch's operations.

A row has three statistics: its `peak`; its `total`, the logarithm of the sum of exp(logit - peak); and `picked`, the
mean of its logits under the smoothed target. Its loss is (peak - picked) + total. Unlike losses, the statistics of
parts of a vocabulary can be joined. Those of an ignored row are zeros, and so is its gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from matmill import _native
from matmill._call import standalone
from matmill._call.standalone import NAMES
from matmill._torch_internals import empty_on_cpu

# Logits that torch's operations take at once: within a core's cache, and enough to hide a GPU's launches.
_CPU_PIECE, _GPU_PIECE = 2**18, 2**24


class Criterion(NamedTuple):
    """What is done with a product z. The logits are scale * z, or softcap * tanh(scale * z / softcap)."""

    ignore_index: int = -100
    label_smoothing: float = 0.0
    softcap: float | None = None
    scale: float = 1.0  # positive
    first: int = 0  # the class of the weight's first row, if that is a shard
    classes: int = 0  # in the whole vocabulary


def gain_of(dtype: torch.dtype) -> float:
    """A gradient of logits is at most 1. In float16 it is moved to the top of the range, so that small ones survive."""
    return 2.0**15 if dtype is torch.float16 else 1.0


def _numbers(criterion: Criterion) -> tuple[float, float, float, float]:
    """Those of `Numbers` in cross_entropy.cu, but the gain."""
    cap, smoothing = criterion.softcap, criterion.label_smoothing
    inner, outer = (1.0, criterion.scale) if cap is None else (criterion.scale / cap, cap)
    return inner, outer, 1 - smoothing, smoothing / criterion.classes


def _sums(x: Tensor) -> Tensor:
    """Of its rows, as a column. torch would share a single row among threads, and so give it other bits."""
    return x.expand(2, -1).sum(1, True)[:1] if x.shape[0] == 1 else x.sum(1, True)


def _logits(z: Tensor, criterion: Criterion, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """In place if they can be, with the slope of any tanh."""
    (inner, outer, *_), y, slope = _numbers(criterion), z.to(dtype), None
    if criterion.softcap is not None:
        y = y.mul_(inner).tanh_()
        slope = (1 - y).mul_(1 + y)
    return y if outer == 1 else y.mul_(outer), slope


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _reduce_in_pieces(
    z: Tensor, target: Tensor, criterion: Criterion, statistics: Tensor, factors: Tensor | None, dz: Tensor | None
) -> None:
    """Whatever concerns only a row's target is done for all rows at once, as a call costs what a short row does."""
    (*_, on_target, on_each), dtype, target = _numbers(criterion), statistics.dtype, target.unsqueeze(1)
    is_ignored, place = target == criterion.ignore_index, target - criterion.first if criterion.first else target
    own = place.clamp(0, z.shape[1] - 1)
    is_elsewhere = own != place
    at_target, slope_at_target = _logits(z.gather(1, own), criterion, dtype)
    picked = _times(at_target.masked_fill(is_elsewhere, 0), on_target)
    if dz is not None:
        counts = _times((~is_ignored).to(dtype), gain_of(dz.dtype))
        of_total, of_picked = (counts, -counts) if factors is None else factors[..., None] * counts
    if not z.is_cpu:  # which has refused them
        is_wrong = ~is_ignored & (target.clamp(0, criterion.classes - 1) != target)
        for each in (picked,) if dz is None else (picked, of_total):
            each.masked_fill_(is_wrong, torch.nan)

    step = max((_CPU_PIECE * torch.get_num_threads() if z.is_cpu else _GPU_PIECE) // z.shape[1], 1)
    peaks, sums, lowest = [], [], torch.finfo(dtype).min
    for start in range(0, z.shape[0], step):
        rows = slice(start, start + step)
        y, slope = _logits(z[rows], criterion, dtype)
        if on_each:
            picked[rows] += _sums(y) * on_each
        peaks.append(y.amax(1, True).clamp_min_(lowest))
        sums.append(_sums(y.sub_(peaks[-1]).exp_()))
        if dz is not None:
            y *= of_total[rows] / sums[-1].clamp_min(1)
            y = y.add_(of_picked[rows] * on_each) if on_each else y
            dz[rows] = y if slope is None else y.mul_(slope)
    peak, powers = _joined(peaks), _joined(sums)
    statistics.copy_(torch.cat([peak, powers.log(), picked], 1).masked_fill_(is_ignored, 0).mT)
    if dz is not None:
        y = at_target.sub_(peak).exp_().mul_(of_total / powers.clamp_min_(1))
        rest = _times(of_picked, on_target).masked_fill(is_elsewhere, 0)
        y += rest + of_picked * on_each if on_each else rest
        dz.scatter_(1, own, (y if slope_at_target is None else y.mul_(slope_at_target)).to(dz.dtype))


def is_native(x: Tensor) -> bool:
    """Whether the CPU's kernels take these logits, statistics or sums."""
    return x.is_cpu and x.dtype is torch.float32


def reduce(
    z: Tensor,
    target: Tensor,
    criterion: Criterion,
    statistics: Tensor,
    factors: Tensor | None,
    dz: Tensor | None,
    sm_limit: int | None = None,
) -> None:
    """Fills `statistics`, (3, rows), and any `dz`. `z` is destroyed, and on a GPU `dz` is None or `z` itself.

    `dz` is `gain_of` its type, over the scale, times the gradient of z. `factors` has the gradients of total and
    picked, with the strides of `statistics`: by default those of the loss, and for float16 at most 1 in size. A target
    that is out of range gives NaN on a GPU. The rows of z are aligned to 16 bytes, and `target` is contiguous.
    """
    if is_native(z):
        numbers = *_numbers(criterion), 1.0 if dz is None else gain_of(dz.dtype)
        settings = criterion.ignore_index, criterion.first, criterion.softcap is not None, numbers
        return _native.reduce_logits(z, target, statistics, *settings, factors, dz)
    if not standalone.runs_on(z) or z.dtype is torch.float64:
        return _reduce_in_pieces(z, target, criterion, statistics, factors, dz)
    ways = criterion.softcap is not None, criterion.label_smoothing > 0, dz is not None
    return standalone.launch(
        "loss_rows", "cross_entropy", (NAMES[z.dtype], z.shape[1], *ways, sm_limit), z.get_device(),
        z.data_ptr(), z.stride(0), *z.shape, target.data_ptr(), criterion.ignore_index, criterion.first,
        criterion.classes, 0 if factors is None else factors.data_ptr(), statistics.data_ptr(), statistics.stride(0),
        *map(standalone.float_bits, (*_numbers(criterion), gain_of(z.dtype))),
    )  # fmt: skip


def losses_of(statistics: Tensor) -> Tensor:
    peak, total, picked = statistics.unbind()
    return (peak - picked) + total


def add_losses(statistics: Tensor, count: int = 1) -> Tensor:
    """Their sum, over `count`."""
    if is_native(statistics):
        total = empty_on_cpu((), (), torch.float32) if empty_on_cpu else statistics.new_empty(())
        _native.add_losses(statistics, count, total)
        return total
    total = losses_of(statistics).sum()
    return total if count == 1 else total / count


def rescale(sums: Tensor, factor: Any, dtype: torch.dtype, may_destroy: bool) -> Tensor:
    """`sums * factor`, rounded once, without a wide copy.

    The factor is a scalar tensor of the same type, or on the CPU a float.
    """
    is_in_place = may_destroy and dtype is sums.dtype
    result = sums if is_in_place else torch.empty_like(sums, dtype=dtype, memory_format=torch.contiguous_format)
    is_flat = sums.is_contiguous() and sums.numel() > 0
    if is_flat and is_native(sums):
        _native.rescale(sums, float(factor), result)
    elif is_flat and dtype is not sums.dtype and standalone.runs_on(sums) and sums.data_ptr() % 16 == 0:
        addresses = sums.data_ptr(), factor.data_ptr(), result.data_ptr()
        standalone.launch("loss_rows", "rescale", (NAMES[dtype],), sums.get_device(), *addresses, sums.numel())
    else:
        torch.mul(sums, factor, out=result)
    return result
