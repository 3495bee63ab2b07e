"""The operators under `vmap`. Each gets its tensors with one more dimension, or without, and says where that is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from matmill._call.call import ARRAYS, Call, with_arrays
from matmill._ops import fake
from matmill._ops.schemas import QUANTIZE, dispatch, dispatch_gradient, is_grouped, problems


def _sample(x: Tensor, dim: int | None) -> Tensor:
    """What the caller sees of it, without data."""
    return x.new_empty([size for d, size in enumerate(x.shape) if d != dim], device="meta")


def _with(call: Call, dims: Call, function: Any) -> Call:
    pairs = zip(call[:ARRAYS], dims, strict=False)
    return with_arrays(call, [None if x is None else function(x, dim) for x, dim in pairs])


def _dense(count: int, call: Call, dims: Call) -> Any:
    """The new dimension becomes the first batch axis of one product."""
    sample = _with(call, dims, _sample)
    fake.result_dtype(sample)  # so that an error names the caller's shapes
    result = fake.result_axes(sample)
    batch = [axis for axis in result if isinstance(axis, int)]
    spread = {}
    for name, own in fake.axes(sample).items():
        x, dim, matrix = getattr(call, name), getattr(dims, name), fake.matrix_axes(name, call)
        x = x.unsqueeze(0) if dim is None else x.movedim(dim, 0)
        spread[name] = x[(slice(None), *(slice(None) if axis in own else None for axis in (*batch, *matrix)))]
    if dims.a is None and dims.b is None:
        spread["a"] = spread["a"].expand(count, *spread["a"].shape[1:])
    missing = [d for d, axis in ((-2, "m"), (-1, "n")) if axis not in result]
    product = dispatch(call._replace(**spread))
    return product.squeeze(missing) if missing else product


def _ragged(count: int, call: Call, dims: Call, run: Any = dispatch, without_data: Any = fake.multiply) -> Any:
    """The groups take up the kernels' batch axis, so each sample has its own call."""
    if count == 0:
        result = without_data(_with(call, dims, _sample))
        return call.a.new_empty((0, *result.shape), dtype=result.dtype)
    parts = [_with(call, dims, lambda x, dim, i=i: x if dim is None else x.select(dim, i)) for i in range(count)]
    return torch.stack([run(part) for part in parts])


def multiply(count: int, call: Call, dims: Call) -> tuple[Any, Any]:
    if is_grouped(call):
        return [_dense(count, *pair) for pair in zip(problems(call), problems(dims), strict=True)], [0] * len(call.a)
    return (_dense if call.offsets is None else _ragged)(count, call, dims), 0


def multiply_gradient(count: int, call: Call, dims: Call) -> tuple[Any, Any]:
    if call.offsets is None and all(dim is None for dim in dims[1:ARRAYS]):
        return dispatch_gradient(call._replace(a=call.a.movedim(dims.a, 0))), 0
    return _ragged(count, call, dims, dispatch_gradient, fake.multiply_gradient), 0


def each_sample(operator: Any) -> Callable[..., Any]:
    """The rule that calls the operator once for each sample. Without any, one of zeros gives the results' shapes."""

    def part(x: Any, dim: Any, index: int) -> Any:
        if not isinstance(dim, int):
            return x
        return x.select(dim, index) if x.shape[dim] else x.new_zeros(_sample(x, dim).shape)

    def batch(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        count, pairs = info.batch_size, list(zip(arguments, dims, strict=False))
        results = [operator(*(part(x, dim, index) for x, dim in pairs)) for index in range(max(count, 1))]
        if isinstance(results[0], Tensor):
            return torch.stack(results)[:count], 0
        kind = type(results[0])
        return kind(torch.stack(each)[:count] for each in zip(*results, strict=True)), kind([0] * len(results[0]))

    return batch


def quantize(info: Any, dims: Sequence[Any], x: Tensor, *rest: Any) -> tuple[Any, Any]:
    fake.check_quantize(_sample(x, dims[0]), *rest)
    x = x.movedim(dims[0], 0)
    if x.dim() > 2:
        return QUANTIZE(x, *rest), (0, 0)
    q, scale = QUANTIZE(x.unsqueeze(1), *rest)  # a vector is a row
    return (q.squeeze(1), scale.squeeze(1)), (0, 0)
