"""A gate and its up: cut out of one joined weight, made alike for a kernel, or found to lie in one storage."""

from typing import Any

import torch
from torch import Tensor

from matmill._call.decoding import CODE_BITS
from matmill._fused.layer import HALVES, INTERLEAVED, WEIGHT_TENSORS, Weight
from matmill._plan.operands import SCALE_BLOCK


def split(x: Tensor, axis: int, joined: str) -> Any:
    """The gate's part and the up's, as views."""
    return x.chunk(2, axis) if joined == HALVES else torch.unflatten(x, axis, (x.shape[axis] // 2, 2)).unbind(axis)


def side_by_side(pairs: Tensor, joined: str) -> Tensor:
    """From (M, 2, N) to (M, 2N), in the order of a joined weight's rows."""
    return (pairs if joined == HALVES else pairs.mT).flatten(1)


def _split_rows(x: Any, rows: int, joined: str) -> Any:
    """Of a tensor with a row for each of the weight's, for each block of them, or for all."""
    if x is None or x.dim() < 2 or x.shape[-2] == 1:
        return x, x
    if x.shape[-2] != rows and (joined == INTERLEAVED or rows % (2 * SCALE_BLOCK)):
        x = x.repeat_interleave(SCALE_BLOCK, -2)[..., :rows, :]
    return split(x, -2, joined)


def halves(weight: Weight, joined: str) -> tuple[Weight, Weight]:
    values = split(weight.values, -2, joined)
    biases = (None, None) if weight.bias is None else split(weight.bias, -1, joined)
    if weight.scales is None:
        return Weight(values[0], biases[0]), Weight(values[1], biases[1])
    rows, packing = weight.values.shape[-2], weight[WEIGHT_TENSORS:]
    gate, up = zip(values, biases, *[_split_rows(x, rows, joined) for x in weight[2:WEIGHT_TENSORS]], strict=True)
    return Weight(*gate, *packing), Weight(*up, *packing)


def _alike(x: Any, y: Any, neutral: float) -> tuple[Any, Any]:
    """`neutral` is the value that a missing tensor stands for."""
    if x is y:
        return x, y
    if x is None or y is None:
        x, y = (torch.full_like(y, neutral), y) if x is None else (x, torch.full_like(x, neutral))
    if x.is_neg() or y.is_neg():
        x, y = x.resolve_neg(), y.resolve_neg()
    if x.dtype is not y.dtype:
        dtype = torch.promote_types(x.dtype, y.dtype)
        x, y = x.to(dtype), y.to(dtype)
    if x.shape != y.shape:
        x, y = torch.broadcast_tensors(x, y)
    return (x, y) if x.stride() == y.stride() else (x.contiguous(), y.contiguous())


def alike(gate: Weight, up: Weight) -> tuple[Weight, Weight]:
    """A kernel finds each of the up's tensors at a distance from the gate's, so the two need one type and layout."""
    first, second = gate.values, up.values
    is_plain = gate.scales is None and gate.bias is up.bias and first.is_neg() == second.is_neg()
    if is_plain and first.stride() == second.stride():
        return gate, up
    middle = 0 if gate.format is None else 1 << CODE_BITS[gate.format] - 1
    first, second = zip(*map(_alike, gate, up, (0, 0, 1, middle, 1)), strict=True)
    return Weight(*first, *gate[WEIGHT_TENSORS:]), Weight(*second, *gate[WEIGHT_TENSORS:])


def in_one_storage(gate: Weight, up: Weight) -> tuple[Weight, str] | None:
    """The joined weight and its kind, if two wide ones are its halves, or its even and odd rows."""
    first, second = gate.values, up.values
    if gate.scales is not None or not first.numel() or first.stride() != second.stride():
        return None
    apart = second.storage_offset() - first.storage_offset()
    if apart <= 0 or first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return None
    (*experts, n, k), (*outer, row, column) = first.shape, first.stride()
    if (apart != n * row and 2 * apart != row) or first.is_neg() != second.is_neg():
        return None
    joined, step = (HALVES, row) if apart == n * row else (INTERLEAVED, apart)
    return Weight(first.as_strided((*experts, 2 * n, k), (*outer, step, column))), joined
