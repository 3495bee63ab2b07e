"""The cross-entropy of a product, a chunk of tokens at a time: logits, their gradient, and the products with that.

The product comes as a `linear` Call whose x is a matrix. Its weight is wide, packed, or of 8 bits with a `b_scale`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from matmill import _native
from matmill._call import loss_rows, packed_gradient, quantization, runtime
from matmill._call.arrays import ORDINARY_TENSORS, sum_dtype
from matmill._call.call import Call
from matmill._call.loss_rows import Criterion
from matmill._options import BACKEND, SM_LIMIT
from matmill._torch_internals import empty_on_cpu

Gradients = list[Tensor | None]  # of x, the weight and the bias

_LINE = 128  # bytes, on which each row of logits starts
# Each chunk reads and writes the weight's whole gradient, so that cost falls with its rows, whatever the other sizes.
_ENOUGH_ROWS, _FEWEST_CPU_ROWS = 6144, 256
_FEWEST_LOGITS, _MOST_BYTES = 2**20, 2**31
# A chunk's gradient of x has few tiles, and each is a long sum, so it should fill whole waves: 128 tiles of 128x256.
_TILE_ROWS, _WAVE = 128, 2**22


class TargetError(IndexError, ValueError):
    """PyTorch raises the one for this, and matmill the other for a wrong value."""


def _logits_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.is_cpu and x.itemsize < 4 else x.dtype  # a CPU would only widen them again


def chunk_rows(tokens: int, features: int, classes: int, x: Tensor) -> int:
    """Chunks are about equal, and may always have `features` rows: those logits take no more room than the weight."""
    wanted = _FEWEST_CPU_ROWS if x.is_cpu else max(tokens // 3, min(2 * features, -(-tokens // 2)))
    row_bytes = classes * _logits_dtype(x).itemsize
    most = min(max(wanted, features, _FEWEST_LOGITS // classes), _ENOUGH_ROWS, _MOST_BYTES // row_bytes)
    if tokens <= most:
        return tokens
    unit = _TILE_ROWS
    while not x.is_cpu and 2 * unit <= min(most, _WAVE // max(features, 1)):
        unit *= 2
    chunks = -(-tokens // (max(most // unit, 1) * unit))
    return min(-(-tokens // (chunks * unit)) * unit, tokens)


def _matrix(beside: Tensor, rows: int, columns: int, dtype: torch.dtype, pitch: int | None = None) -> Tensor:
    """Its rows start `pitch` elements apart. A GPU's kernels may touch the padding even of the last."""
    if empty_on_cpu and beside.is_cpu and type(beside) in ORDINARY_TENSORS:
        return empty_on_cpu((rows, columns), (pitch or columns or 1, 1), dtype)  # type: ignore[no-any-return]
    made = beside.new_empty(rows, pitch or columns, dtype=dtype)
    return made[:, :columns] if pitch else made


def empty_results(product: Call, wanted: Sequence[bool]) -> tuple[Tensor, Gradients]:
    x, dtype = product.a, sum_dtype(product.a)
    (tokens, features), (classes, columns) = x.shape, product.b.shape
    return _matrix(x, 3, tokens, dtype), [
        _matrix(x, tokens, features, dtype) if wanted[0] else None,
        _matrix(x, classes, columns, dtype) if wanted[1] else None,
        x.new_empty(classes, dtype=dtype) if wanted[2] else None,
    ]


def _check_layout(name: str, given: Tensor, shape: tuple[int, ...], dtype: torch.dtype, x: Tensor) -> None:
    """The kernels trust this, and a graph may call the inner operators with anything."""
    if given.shape != shape or given.dtype is not dtype or given.device != x.device:
        found = f"{tuple(given.shape)} of {given.dtype} on {given.device}"
        raise ValueError(f"{name} is {found}, but must be {shape} of {dtype} on {x.device}")


def count_targets(target: Tensor, criterion: Criterion) -> int:
    """Those of a vector on the CPU that are not ignored. It refuses any that is no class."""
    if (count := _native.count_targets(target.resolve_neg(), criterion.ignore_index, criterion.classes)) < 0:
        lowest, highest = map(int, target.masked_fill(target == criterion.ignore_index, 0).aminmax())
        raise TargetError(
            f"target has {lowest if lowest < 0 else highest}, which is out of range; each must be from 0 to "
            f"{criterion.classes - 1}, or ignore_index, which is {criterion.ignore_index}"
        )
    return count


def _buffer(x: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    unit = _LINE // dtype.itemsize
    return _matrix(x, rows, columns, dtype, -(-columns // unit) * unit)


def _chunks(step: int, tensors: tuple[Any, ...], axes: tuple[int, ...]) -> Iterable[Sequence[Any]]:
    """Making a view takes as long as a small product, so a single chunk is the tensors themselves."""
    if step >= (tokens := tensors[0].shape[axes[0]]):
        return [tensors]
    cuts = [(start, min(step, tokens - start)) for start in range(0, tokens, step)]
    return ([x if x is None else x.narrow(axis, *cut) for x, axis in zip(tensors, axes, strict=True)] for cut in cuts)


def _logits(product: Call, x: Tensor, z: Tensor) -> None:
    scale = None
    if product.b_scale is not None:
        x, scale = quantization.quantize(
            x, product.b.dtype, quantization.input_block(product.b_scale), product.options[BACKEND]
        )
    runtime.multiply(product._replace(a=x, a_scale=scale, out=z, out_dtype=z.dtype))


def run(
    product: Call, target: Tensor, criterion: Criterion, wanted: Sequence[bool], factors: Tensor | None = None
) -> tuple[Tensor, Gradients]:
    """The statistics of loss_rows.py, and the wanted gradients for its `factors`, which are not rounded to 16 bits."""
    x, weight, options = product.a, product.b, product.options
    (tokens, features), classes = x.shape, weight.shape[0]
    target, (statistics, gradients) = target.resolve_neg().contiguous(), empty_results(product, wanted)
    _check_layout("target", target, (tokens,), torch.int64, x)
    if factors is not None:
        _check_layout("the gradient of total and picked", factors, (2, tokens), statistics.dtype, x)
    if x.is_cpu and tokens:
        count_targets(target, criterion)
    if not tokens or not classes:
        statistics[0], statistics[1], statistics[2] = torch.finfo(statistics.dtype).min, -torch.inf, 0
        statistics.masked_fill_(target == criterion.ignore_index, 0)
        return statistics, [None if each is None else each.zero_() for each in gradients]

    dx, dw, db = gradients
    step, wide = chunk_rows(tokens, features, classes, x), statistics.dtype
    logits = _buffer(x, step, classes, _logits_dtype(x))
    slopes = logits if logits.dtype is x.dtype or not any(wanted) else _buffer(x, step, classes, x.dtype)
    if product.bias is not None and product.bias.dtype is not logits.dtype:
        product = product._replace(bias=product.bias.to(wide))
    if dx is not None and product.b_scale is not None:
        weight = quantization.dequantize(weight, product.b_scale, x.dtype)
    alpha = criterion.scale / loss_rows.gain_of(x.dtype)
    has_gradients, chunks = any(wanted), _chunks(step, (x, target, dx, statistics, factors), (0, 0, 0, 1, 1))
    for index, (rows, its_target, its_dx, its_statistics, its_factors) in enumerate(chunks):
        z, dz = (logits, slopes) if (count := rows.shape[0]) == step else (logits[:count], slopes[:count])
        _logits(product, rows, z)
        loss_rows.reduce(
            z, its_target, criterion, its_statistics, its_factors, dz if has_gradients else None, options[SM_LIMIT]
        )
        if dx is not None and product.format is not None:
            its_dx.copy_(packed_gradient.multiply(product._replace(a=dz, alpha=alpha, out_dtype=wide)))
        elif dx is not None:
            runtime.multiply(Call(dz, weight, out=its_dx, out_dtype=wide, alpha=alpha, options=options))
        if dw is not None:
            so_far = dw if index else None
            runtime.multiply(Call(dz.mT, rows, c=so_far, out=dw, out_dtype=wide, alpha=alpha, options=options))
        if db is not None:
            (db if index else db.zero_()).add_(dz.sum(0, dtype=wide), alpha=alpha)
    return statistics, gradients
