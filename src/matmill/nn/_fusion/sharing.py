"""Computes layers that share their input with one launch, or at least with one quantizing of that input.

It serves only calls that need no gradient, and no exported graph has its operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from matmill._api import linear, quantize
from matmill._call.decoding import WIDE_FLOATS
from matmill._call.dispatch import AUTOGRAD, DIRECT, dispatch_level
from matmill._ops import compute, quantized_linear, shortcut
from matmill._ops.schemas import LIBRARY
from matmill._options import passed
from matmill._torch_internals import is_exporting
from matmill.nn._fusion import side_by_side
from matmill.nn._fusion.operands import (
    Operands,
    are_dense,
    autocast_dtype,
    is_stored_transposed,
    is_transformed,
    needs_gradient,
    operands_of,
    packing_of,
    shape_of,
    weight_from,
)

MOST_ROWS = 128
LEAST_TO_QUANTIZE_ONCE = 1 << 17  # elements of the input; with fewer, the host's time for the separate steps is more

_NAME = LIBRARY.define(  # `tensors` has one layer's after another's, and `places` says which of its operands those are
    "shared_linear(Tensor x, Tensor[] tensors, int[] places, str? format, SymInt group_size, SymInt in_features, "
    "str? backend, bool? allow_tf32, bool batch_invariant, int? sm_limit) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
SHARED_LINEAR = getattr(torch.ops.matmill, _NAME).default  # the layers' results, side by side


def can_share(layers: Sequence[Any]) -> bool:
    """A weight that is stored as (K, N) cannot be joined, nor can one with a global scale."""
    is_joinable = not any(map(is_stored_transposed, layers)) and len(set(layers)) == len(layers)
    return is_joinable and _are_alike(layers, [operands_of(each) or () for each in layers])


def _together(x: Tensor, operands: Operands, packing: Sequence[Any], options: Any) -> Any:
    call = weight_from(operands, packing).product(x, options)
    return compute.multiply_eagerly(call) if operands[2] is None else quantized_linear.multiply(call, DIRECT)


def _empty_result(x: Tensor, tensors: Sequence[Tensor], places: Sequence[int], *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], sum(b.shape[0] for b in tensors[:: len(places)]))


def _operate(x: Tensor, tensors: Sequence[Tensor], places: Sequence[int], *settings: Any) -> Any:
    """A compiled graph cannot know where its weights will lie."""
    packing, options = settings[:3], settings[3:]
    if found := side_by_side.joined(tensors):
        return _together(x, found.operands, packing, options)
    result, each = _empty_result(x, tensors, places), iter(tensors)
    a, a_scale = compute.quantize(x, tensors[0].dtype, 1, None, *options) if 2 in places else (x, None)
    for out in result.unsafe_split_with_sizes([len(b) for b in tensors[:: len(places)]], -1):
        weight = weight_from(tuple(next(each) if place in places else None for place in range(6)), packing)
        compute.multiply(weight.product(a, options, a_scale)._replace(out=out))
    return result


def _directly(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return None if keywords or dispatch_level((arguments[0], *arguments[1])) else _operate(*arguments)


LIBRARY.impl(SHARED_LINEAR, _operate, "CompositeExplicitAutograd")
torch.library.register_fake(SHARED_LINEAR, _empty_result, lib=LIBRARY)
shortcut.add(SHARED_LINEAR, _directly)


def _is_known(condition: Any) -> bool:
    """A compiled graph with dynamic sizes gets no guard, which would narrow them."""
    if not is_dynamo_compiling():
        return condition  # type: ignore[no-any-return]
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def may_gain(x: Any) -> bool:
    """The first test, which most calls on the CPU or in training fail."""
    if type(x) is not Tensor or (x.requires_grad and torch.is_grad_enabled()) or x.is_nested:
        return False
    return x.is_cuda or "cpu" in side_by_side.DEVICES or _is_known(x.numel() >= LEAST_TO_QUANTIZE_ONCE)


def _takes(x: Tensor, operands: Operands, k: int) -> bool:
    """Whether the layer would multiply x as it is."""
    (b, bias, b_scale, scales, *_), dtype = operands, x.dtype
    has_type = b.dtype is dtype if b_scale is None and scales is None else dtype in WIDE_FLOATS
    has_types = has_type and (bias is None or bias.dtype is dtype) and autocast_dtype(x) in (None, dtype)
    return has_types and x.layout is torch.strided and x.dim() > 0 and x.shape[-1] == k


def _are_alike(layers: Sequence[Any], operands: Sequence[Operands]) -> bool:
    kinds = [
        [shape_of(layer)[1], *packing_of(layer), *[None if x is None else x.dtype for x in own]]
        for layer, own in zip(layers, operands, strict=True)
    ]
    return all(each == kinds[0] for each in kinds) and operands[0][-1] is None


def _results(x: Tensor, layers: Sequence[Any], takes_gaps: Sequence[bool]) -> Any:
    operands: list[Any] = [operands_of(each) for each in layers]
    if not all(operands):
        return None
    first, tensors, is_compiled = operands[0], side_by_side.tensors_of(operands), is_dynamo_compiling()
    if is_compiled:
        if is_exporting() or is_transformed() or needs_gradient(*tensors) or not are_dense(x, *tensors):
            return None
    elif dispatch_level((x, *tensors)) >= AUTOGRAD:
        return None
    packing, options = packing_of(layers[0]), passed()
    if not _takes(x, first, k := packing[2] or first[0].shape[-1]):
        return None

    is_batch_invariant = options[2]  # beside other layers, a row may get another plan, and so other bits
    if (
        not is_batch_invariant
        and (x.is_cuda or "cpu" in side_by_side.DEVICES)
        and _is_known(x.numel() <= MOST_ROWS * k)
    ):
        if not is_compiled and (found := side_by_side.joined(tensors)):
            parts = _together(x, found.operands, packing, options).unsafe_split_with_sizes(found.widths, -1)
            return [part if has_gaps else part.contiguous() for part, has_gaps in zip(parts, takes_gaps, strict=True)]
        if is_compiled and _are_alike(layers, operands):
            places = [place for place, each in enumerate(first) if each is not None]
            parts = SHARED_LINEAR(x, tensors, places, *packing, *options).split([b.shape[0] for b, *_ in operands], -1)
            return [part.clone(memory_format=torch.contiguous_format) for part in parts]
    if first[2] is None or not _is_known(x.numel() >= LEAST_TO_QUANTIZE_ONCE) or not _are_alike(layers, operands):
        return None
    q, scale = quantize(x, first[0].dtype)
    return [linear(q, b, bias, x_scale=scale, weight_scale=own, out_dtype=x.dtype) for b, bias, own, *_ in operands]


def shared(inputs: Sequence[Any], layers: Sequence[Any], takes_gaps: Sequence[bool]) -> Any:
    """Returns each layer's result, with None for the first few if their input is another; or None.

    A result is contiguous, unless `takes_gaps` says that the code needs no such thing.
    """
    x, start = inputs[-1], len(inputs) - 1
    while start and inputs[start - 1] is x:
        start -= 1
    results = _results(x, layers[start:], takes_gaps[start:]) if start < len(inputs) - 1 else None
    return None if results is None else [None] * start + results


def view(x: Any, /, *shape: Any, **keywords: Any) -> Any:
    """`x.view`, for a result that may have gaps between its rows."""
    if is_dynamo_compiling():
        return x.view(*shape, **keywords)
    try:
        return x.view(*shape, **keywords)
    except RuntimeError:
        return x.contiguous().view(*shape, **keywords)
