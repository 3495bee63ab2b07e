"""Computes layers that share their input with one launch, or at least with one quantizing of that input.

But for training in float8, it serves only calls that need no gradient. No exported graph has its operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from matmill._api import linear, quantize
from matmill._call.decoding import WIDE_FLOATS
from matmill._call.dispatch import AUTOGRAD, DIRECT, dispatch_level, needs_gradient
from matmill._call.quantization import input_block
from matmill._ops import compute, quantized_linear, shortcut
from matmill._ops.autocast import autocast_dtype
from matmill._ops.schemas import LIBRARY
from matmill._options import BATCH_INVARIANT, passed
from matmill._torch_internals import is_exporting, profiler_state
from matmill.nn import _float8
from matmill.nn._eight_bit import EightBit
from matmill.nn._fusion import side_by_side
from matmill.nn._fusion.operands import (
    B_SCALE,
    OPERAND_COUNT,
    Operands,
    is_stored_transposed,
    multiply_directly,
    operands_of,
    packing_of,
    scale_block,
    shape_of,
    weight_from,
)
from matmill.nn._inputs import are_dense, is_transformed

MOST_ROWS = 4096  # where no copy follows; to copy the results costs more than a launch saves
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
    if not profiler_state._is_profiler_enabled and (result := multiply_directly(call)) is not None:
        return result
    return compute.multiply_eagerly(call) if operands[B_SCALE] is None else quantized_linear.multiply(call, DIRECT)


def _empty_result(x: Tensor, tensors: Sequence[Tensor], places: Sequence[int], *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], sum(b.shape[0] for b in tensors[:: len(places)]))


def _operate(x: Tensor, tensors: Sequence[Tensor], places: Sequence[int], *settings: Any) -> Any:
    """A compiled graph cannot know where its weights will lie, nor always how many rows there are."""
    packing, options = settings[:3], settings[3:]
    if x.numel() <= MOST_ROWS * x.size(-1) and (found := side_by_side.joined(tensors)):
        return _together(x, found.operands, packing, options)
    result, each = _empty_result(x, tensors, places), iter(tensors)
    a, a_scale = x, None
    if B_SCALE in places:
        a, a_scale = compute.quantize(x, tensors[0].dtype, *input_block(tensors[places.index(B_SCALE)]), *options)
    for out in result.unsafe_split_with_sizes([len(b) for b in tensors[:: len(places)]], -1):
        weight = weight_from(tuple(next(each) if place in places else None for place in range(OPERAND_COUNT)), packing)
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
        [shape_of(layer)[1], *packing_of(layer), *[None if x is None else x.dtype for x in own], scale_block(own)]
        for layer, own in zip(layers, operands, strict=True)
    ]
    return all(each == kinds[0] for each in kinds) and operands[0][-1] is None


def _are_served(x: Tensor, layers: Sequence[Any], operands: Sequence[Any]) -> bool:
    if not all(operands):
        return False
    first, tensors = operands[0], side_by_side.tensors_of(operands)
    if is_dynamo_compiling():
        if is_exporting() or is_transformed() or needs_gradient(*tensors) or not are_dense(x, *tensors):
            return False
    elif dispatch_level((x, *tensors)) >= AUTOGRAD:
        return False
    return _takes(x, first, packing_of(layers[0])[2] or first[0].shape[-1]) and _are_alike(layers, operands)


def _in_one_launch(x: Tensor, layers: Sequence[Any], takes_gaps: Sequence[bool], options: Any) -> Any:
    """The host's time decides the speed of a small call, so most checks of x are left to the runtime."""
    if x.numel() > (MOST_ROWS if all(takes_gaps) else 1) * x.shape[-1]:
        return None
    operands: list[Any] = [*map(operands_of, layers)]
    if not all(operands):
        return None
    tensors = side_by_side.tensors_of(operands)
    if (level := dispatch_level((x, *tensors))) >= AUTOGRAD or not (found := side_by_side.joined(tensors)):
        return None
    packing = packing_of(layers[0])
    whole = None if level else multiply_directly(weight_from(found.operands, packing).product(x, options))
    if whole is None:
        if not _takes(x, found.operands, packing[2] or tensors[0].shape[-1]):
            return None
        whole = _together(x, found.operands, packing, options)
    return whole.unsafe_split_with_sizes(found.widths, -1)


def _in_one_operator(x: Tensor, layers: Sequence[Any], options: Any) -> Any:
    """Inductor fuses the copies into whatever reads them."""
    operands: list[Any] = [operands_of(each) for each in layers]
    if not _are_served(x, layers, operands) or _is_known(x.numel() > MOST_ROWS * x.size(-1)):
        return None
    places = [place for place, each in enumerate(operands[0]) if each is not None]
    whole = SHARED_LINEAR(x, side_by_side.tensors_of(operands), places, *packing_of(layers[0]), *options)
    parts = whole.split([b.shape[0] for b, *_ in operands], -1)
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]


def _with_one_quantizing(x: Tensor, layers: Sequence[Any]) -> Any:
    operands: list[Any] = [operands_of(each) for each in layers]
    if not _are_served(x, layers, operands):
        return None
    q, scale = quantize(x, operands[0][0].dtype, input_block(operands[0][B_SCALE]))
    return [linear(q, b, bias, x_scale=scale, weight_scale=own, out_dtype=x.dtype) for b, bias, own, *_ in operands]


def may_gain_in_float8(x: Any) -> bool:
    return _float8.has_tokens(x) or may_gain(x)


def _in_float8(x: Tensor, layers: Sequence[Any]) -> Any:
    operands: list[Any] = [operands_of(each) for each in layers]
    if not all(operands) or not all(each._in_float8 for each in layers):
        return None
    return _float8.side_by_side(x, [each[0] for each in operands], [each[1] for each in operands])


def shared(inputs: Sequence[Any], layers: Sequence[Any], takes_gaps: Sequence[bool]) -> Any:
    """Returns each layer's result, with None for the first few if their input is another; or None.

    A result is contiguous, unless `takes_gaps` says that the code needs no such thing of any.
    """
    x = inputs[-1]
    for each in inputs:
        if each is not x:
            rest = shared(inputs[1:], layers[1:], takes_gaps[1:]) if len(inputs) > 2 else None
            return None if rest is None else [None, *rest]
    for layer in layers:
        if layer._in_float8 and _float8.has_tokens(x):
            return _in_float8(x, layers)
    options = passed()
    is_batch_invariant = options[BATCH_INVARIANT]  # beside other layers, a row may get another plan, and so other bits
    if not is_batch_invariant and (x.is_cuda or "cpu" in side_by_side.DEVICES) and x.ndim:
        if is_dynamo_compiling():
            parts = _in_one_operator(x, layers, options)
        else:
            parts = _in_one_launch(x, layers, takes_gaps, options)
        if parts is not None:
            return parts
    is_worth_it = isinstance(layers[0], EightBit) and _is_known(x.numel() >= LEAST_TO_QUANTIZE_ONCE)
    return _with_one_quantizing(x, layers) if is_worth_it else None


def view(x: Any, /, *shape: Any, **keywords: Any) -> Any:
    """`x.view`, for a result that may have gaps between its rows."""
    if is_dynamo_compiling():
        return x.view(*shape, **keywords)
    try:
        return x.view(*shape, **keywords)
    except RuntimeError:
        return x.contiguous().view(*shape, **keywords)
