"""Remembers the halves of joined weights, as to cut them at each call costs the host more than fusing saves.

What is remembered keeps no memory alive. It is found by address and layout, so it is right for whatever lies there.
"""

from typing import Any

import torch
from torch import Tensor

from matmill._fused import pairs
from matmill._fused.layer import WEIGHT_TENSORS, Weight
from matmill._torch_internals import borrowed_storage

_MOST = 4096
_known: dict[tuple[Any, ...], tuple[Weight, Weight]] = {}


def _borrowed(x: Tensor) -> Tensor:
    own = x.untyped_storage()
    storage = borrowed_storage(own.data_ptr(), x.device, own.nbytes())
    return torch.empty(0, dtype=x.dtype, device=x.device).set_(storage, x.storage_offset(), x.shape, x.stride())


def _can_borrow(x: Tensor, rows: int) -> bool:
    """The halves of a scale for blocks of rows may be copies."""
    return bool(x.untyped_storage().nbytes()) and not x.is_neg() and (x.numel() == 1 or len(x) == rows)


def halves_for_now(weight: Weight, joined: str) -> tuple[Weight, Weight]:
    """Only for the runtime to read, while the caller has the weight. Its tensors are ordinary and strided."""
    tensors: tuple[Any, ...] = weight[:WEIGHT_TENSORS]
    packing = weight[WEIGHT_TENSORS:]
    layout = [None if x is None else (x.data_ptr(), x.shape, x.stride(), x.dtype) for x in tensors]
    if found := _known.get(key := (joined, packing, weight.values.device, *layout)):
        return found
    if borrowed_storage is None or not all(x is None or _can_borrow(x, len(weight.values)) for x in tensors):
        return pairs.halves(weight, joined)
    if len(_known) >= _MOST:
        _known.clear()
    borrowed: list[Any] = [None if x is None else _borrowed(x) for x in tensors]
    found = _known[key] = pairs.halves(Weight(*borrowed, *packing), joined)
    return found
