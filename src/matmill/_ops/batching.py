"""The operators under `vmap`. Each gets its tensors with one more dimension, or without, and says where that is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from matmill._ops import fake
from matmill._ops.schemas import QUANTIZE, TENSORS, Product, dispatch, is_grouped, problems


def _sample(x: Tensor, dim: int | None) -> Tensor:
    """What the caller sees of it, without data."""
    return x.new_empty([size for d, size in enumerate(x.shape) if d != dim], device="meta")


def _with(p: Product, dims: Product, function: Any) -> Product:
    changed = [None if x is None else function(x, dim) for x, dim in zip(p[:TENSORS], dims, strict=False)]
    return Product._make([*changed, *p[TENSORS:]])


def _dense(count: int, p: Product, dims: Product) -> Any:
    """The new dimension becomes the first batch axis of one product."""
    sample = _with(p, dims, _sample)
    fake.result_dtype(sample)  # so that an error names the caller's shapes
    result = fake.result_axes(sample)
    batch = [axis for axis in result if isinstance(axis, int)]
    b = "nk" if p.linear else "kn"
    spread = []
    for x, dim, own, matrix in zip(p, dims, fake.axes(sample), ("mk", b, "mn", "mn", "mk", b), strict=False):
        if x is not None:
            x = x.unsqueeze(0) if dim is None else x.movedim(dim, 0)
            x = x[(slice(None), *(slice(None) if axis in own else None for axis in (*batch, *matrix)))]
        spread.append(x)
    if dims.a is None and dims.b is None:
        spread[0] = spread[0].expand(count, *spread[0].shape[1:])
    missing = [d for d, axis in ((-2, "m"), (-1, "n")) if axis not in result]
    product = dispatch(Product._make([*spread, None, *p[TENSORS:]]))
    return product.squeeze(missing) if missing else product


def _ragged(count: int, p: Product, dims: Product) -> Any:
    """The groups take up the kernels' batch axis."""
    if count == 0:
        result = fake.multiply(_with(p, dims, _sample))
        return p.a.new_empty((0, *result.shape), dtype=result.dtype)
    parts = [_with(p, dims, lambda x, dim, i=i: x if dim is None else x.select(dim, i)) for i in range(count)]
    return torch.stack([dispatch(part) for part in parts])


def multiply(count: int, p: Product, dims: Product) -> tuple[Any, Any]:
    if is_grouped(p):
        return [_dense(count, *pair) for pair in zip(problems(p), problems(dims), strict=True)], [0] * len(p.a)
    return (_dense if p.offsets is None else _ragged)(count, p, dims), 0


def quantize(info: Any, dims: Sequence[Any], x: Tensor, *rest: Any) -> tuple[Any, Any]:
    fake.check_quantize(_sample(x, dims[0]), *rest)
    x = x.movedim(dims[0], 0)
    if x.dim() > 2:
        return QUANTIZE(x, *rest), (0, 0)
    q, scale = QUANTIZE(x.unsqueeze(1), *rest)  # a vector is a row
    return (q.squeeze(1), scale.squeeze(1)), (0, 0)
