"""From rows of logits to their statistics and their gradient: a kernel on NVIDIA GPUs, else torch's operations.

A row has three statistics: its `peak`; its `total`, the logarithm of the sum of exp(logit - peak); and `picked`, the
mean of its logits under the smoothed target. Its loss is (peak - picked) + total. Unlike losses, the statistics of
parts of a vocabulary can be joined. Those of an ignored row are zeros, and so is its gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from matmill._call import standalone
from matmill._call.arrays import DTYPE_NAMES, TORCH_DTYPES

_NAMES = dict(zip(TORCH_DTYPES, DTYPE_NAMES, strict=True))
# Logits that torch's operations take at once: within a core's cache, and enough to hide a GPU's launches.
_CPU_PIECE, _GPU_PIECE = 2**17, 2**24


class Criterion(NamedTuple):
    """What is done with a product z. The logits are scale * z, or softcap * tanh(scale * z / softcap)."""

    ignore_index: int = -100
    label_smoothing: float = 0.0
    softcap: float | None = None
    scale: float = 1.0  # positive
    first: int = 0  # the class of the weight's first row, if that is a shard
    classes: int = 0  # in the whole vocabulary


def _step(machine: Any, name: str, *choices: Any) -> Any:
    from matmill._backends.cuda import loss_rows  # importing matmill does not load the back ends

    return getattr(loss_rows, name)(machine, *choices)


def gain_of(dtype: torch.dtype) -> float:
    """A gradient of logits is at most 1. In float16 it is moved to the top of the range, so that small ones survive."""
    return 2.0**15 if dtype is torch.float16 else 1.0


def _numbers(criterion: Criterion) -> tuple[float, float, float, float]:
    """Those of `Numbers` in cross_entropy.cu, but the gain."""
    cap, smoothing = criterion.softcap, criterion.label_smoothing
    inner, outer = (1.0, criterion.scale) if cap is None else (criterion.scale / cap, cap)
    return inner, outer, 1 - smoothing, smoothing / criterion.classes


def _sums(x: Tensor) -> Tensor:
    """Of its rows. torch would share a single row among threads, and so give it other bits."""
    return x.expand(2, -1).sum(1)[:1] if len(x) == 1 else x.sum(1)


def _reduce_piece(
    z: Tensor, target: Tensor, criterion: Criterion, statistics: Tensor, factors: Tensor | None, dz: Tensor | None
) -> None:
    """`factors` already has the gain."""
    (inner, outer, on_target, on_each), (peak, total, picked) = _numbers(criterion), statistics
    y, slope = z.to(statistics.dtype), None
    if criterion.softcap is not None:
        y = y.mul_(inner).tanh_()
        slope = None if dz is None else (1 - y).mul_(1 + y)
    if outer != 1:
        y = y.mul_(outer)
    own = (target - criterion.first).clamp_(0, y.shape[1] - 1)[:, None]
    is_elsewhere = own[:, 0] + criterion.first != target
    picked.copy_(y.gather(1, own)[:, 0].masked_fill_(is_elsewhere, 0) * on_target)
    if on_each:
        picked += _sums(y) * on_each
    torch.clamp_min(y.amax(1), torch.finfo(y.dtype).min, out=peak)
    sums = _sums(y.sub_(peak[:, None]).exp_())
    torch.log(sums, out=total)
    if dz is None or factors is None:
        return
    of_total, of_picked = factors
    y *= (of_total / sums.clamp_min_(1))[:, None]
    if on_each:
        y += (of_picked * on_each)[:, None]
    y.scatter_(1, own, y.gather(1, own) + (of_picked * on_target).masked_fill_(is_elsewhere, 0)[:, None])
    dz.copy_(y if slope is None else y.mul_(slope))


def _reduce_in_pieces(
    z: Tensor, target: Tensor, criterion: Criterion, statistics: Tensor, factors: Tensor | None, dz: Tensor | None
) -> None:
    is_ignored = target == criterion.ignore_index
    is_wrong = ~is_ignored & ((target < 0) | (target >= criterion.classes))
    if dz is not None:
        if factors is None:
            factors = statistics.new_ones(2, len(z))
            factors[1] = -1
        factors = (factors * gain_of(dz.dtype)).masked_fill_(is_ignored, 0).masked_fill_(is_wrong, torch.nan)
    step = max((_CPU_PIECE * torch.get_num_threads() if z.is_cpu else _GPU_PIECE) // z.shape[1], 1)
    for start in range(0, len(z), step):
        rows = slice(start, start + step)
        for_gradient = (None, None) if dz is None or factors is None else (factors[:, rows], dz[rows])
        _reduce_piece(z[rows], target[rows], criterion, statistics[:, rows], *for_gradient)
    statistics.masked_fill_(is_ignored, 0)[2].masked_fill_(is_wrong, torch.nan)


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
    that is out of range gives NaN. The rows of z are aligned to 16 bytes, and `target` is contiguous.
    """
    if not standalone.runs_on(z) or z.dtype is torch.float64:
        return _reduce_in_pieces(z, target, criterion, statistics, factors, dz)
    ways = criterion.softcap is not None, criterion.label_smoothing > 0, dz is not None
    return standalone.launch(
        _step, ("cross_entropy", _NAMES[z.dtype], z.shape[1], *ways, sm_limit), z.get_device(),
        z.data_ptr(), z.stride(0), *z.shape, target.data_ptr(), criterion.ignore_index, criterion.first,
        criterion.classes, 0 if factors is None else factors.data_ptr(), statistics.data_ptr(), statistics.stride(0),
        *map(standalone.float_bits, (*_numbers(criterion), gain_of(z.dtype))),
    )  # fmt: skip


def rescale(sums: Tensor, factor: Tensor, dtype: torch.dtype, may_destroy: bool) -> Tensor:
    """`sums * factor`, rounded once, without a wide copy. The factor is a scalar of the same type."""
    if dtype is sums.dtype:
        return sums.mul_(factor) if may_destroy else sums * factor
    result = torch.empty_like(sums, dtype=dtype, memory_format=torch.contiguous_format)
    if standalone.runs_on(sums) and sums.numel() and sums.is_contiguous() and sums.data_ptr() % 16 == 0:
        addresses = sums.data_ptr(), factor.data_ptr(), result.data_ptr()
        standalone.launch(_step, ("rescale", _NAMES[dtype]), sums.get_device(), *addresses, sums.numel())
    elif sums.is_cpu:  # where torch would compute the whole product first
        size = _CPU_PIECE * torch.get_num_threads()
        for source, target in zip(sums.reshape(-1).split(size), result.view(-1).split(size), strict=True):
            target.copy_(source * factor)
    else:
        torch.mul(sums, factor, out=result)
    return result
