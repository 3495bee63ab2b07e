"""Computes layers that share their input with one launch, or at least with one quantizing of that input.

It serves only calls that need no gradient, and no exported graph has its operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from matmill._api import linear, quantize
from matmill._call.arrays import ORDINARY_TENSORS
from matmill._call.call import Call
from matmill._call.dispatch import AUTOGRAD, dispatch_level
from matmill._ops import compute, quantized_linear, shortcut
from matmill._ops.schemas import LIBRARY
from matmill._options import passed
from matmill._torch_internals import is_exporting
from matmill.nn._fusion import side_by_side
from matmill.nn._fusion.operands import (
    autocast_dtype,
    is_transformed,
    needs_gradient,
    operands_of,
    packing_of,
    shape_of,
)

MOST_ROWS = 128
LEAST_TO_QUANTIZE_ONCE = 1 << 17  # elements of the input; with fewer, the host's time for the separate steps is more

_NAME = LIBRARY.define(
    "shared_linear(Tensor x, Tensor[] b, Tensor[] bias, Tensor[] b_scale, Tensor[] scales, Tensor[] zeros, "
    "str? format, SymInt group_size, SymInt in_features, str? backend, bool? allow_tf32, int? sm_limit) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
SHARED_LINEAR = getattr(torch.ops.matmill, _NAME).default  # the layers' results, side by side
_Columns = Sequence[Sequence[Tensor]]  # for each of five operands, every layer's; or none


def can_share(layers: Sequence[Any]) -> bool:
    """A weight that is stored as (K, N) cannot be joined, nor can one with a global scale."""
    kinds = {
        (type(x), shape_of(x)[1], packing_of(x), *(each is not None and each.dtype for each in operands_of(x) or ()))
        for x in layers
    }
    first = layers[0]
    is_joinable = not getattr(first, "_transposed", False) and first._buffers.get("global_scale") is None
    return len(kinds) == 1 and len(set(layers)) == len(layers) and is_joinable


def _call(x: Tensor, operands: Sequence[Any], packing: Sequence[Any], options: Any, **more: Any) -> Call:
    (b, bias, b_scale, scales, zeros), (format, group_size, in_features) = operands, packing
    return Call(
        x, b, bias=bias, b_scale=b_scale, scales=scales, zeros=zeros, linear=True, format=format, group_size=group_size,
        in_features=in_features, options=options, **more,
    )  # fmt: skip


def _together(x: Tensor, columns: _Columns, packing: Sequence[Any], options: Any) -> Any:
    """None unless the layers' tensors lie side by side."""
    operands = []
    for parts in columns:
        operands.append(side_by_side.joined(parts) if parts else None)
        if parts and operands[-1] is None:
            return None
    call = _call(x, operands, packing, options)
    return compute.multiply_eagerly(call) if call.b_scale is None else quantized_linear.multiply(call, 0)


def _empty_result(x: Tensor, b: Sequence[Tensor], *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], sum(each.shape[0] for each in b))


def _operate(x: Tensor, *arguments: Any) -> Any:
    """A compiled graph cannot know where its weights will lie."""
    columns, packing, (backend, allow_tf32, sm_limit) = arguments[:5], arguments[5:8], arguments[8:]
    options = backend, allow_tf32, False, sm_limit
    if (result := _together(x, columns, packing, options)) is not None:
        return result
    result = _empty_result(x, columns[0])
    a, a_scale = compute.quantize(x, columns[0][0].dtype, 1, None, backend) if columns[2] else (x, None)
    for place, out in enumerate(result.unsafe_split_with_sizes([len(b) for b in columns[0]], -1)):
        operands = [parts[place] if parts else None for parts in columns]
        compute.multiply(_call(a, operands, packing, options, a_scale=a_scale, out=out))
    return result


def _directly(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    tensors = (arguments[0], *(x for parts in arguments[1:6] for x in parts))
    return None if keywords or dispatch_level(tensors) else _operate(*arguments)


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


def _takes(x: Tensor, tensors: list[Any], columns: _Columns, k: int) -> bool:
    """Whether the layers would multiply x as it is, with nothing that must see each product."""
    if is_dynamo_compiling():
        is_ordinary = all(type(each) in ORDINARY_TENSORS for each in tensors) and x.layout is torch.strided
        if not is_ordinary or is_exporting() or is_transformed() or needs_gradient(*tensors):
            return False
    elif dispatch_level((x, *tensors)) >= AUTOGRAD or x.layout is not torch.strided:
        return False
    b, bias, b_scale, scales, _ = columns
    dtype = x.dtype
    if autocast_dtype(x) not in (None, dtype):
        return False
    has_type = dtype in (torch.bfloat16, torch.float16, torch.float32) if b_scale or scales else b[0].dtype is dtype
    return has_type and all(each.dtype is dtype for each in bias) and x.dim() > 0 and x.shape[-1] == k


def shared(inputs: Sequence[Any], layers: Sequence[Any], takes_gaps: Sequence[bool]) -> Any:
    """Returns each layer's result, with None for the first few if their input is another; or None.

    A result is contiguous, unless `takes_gaps` says that the code needs no such thing.
    """
    x, start = inputs[-1], len(inputs) - 1
    while start and inputs[start - 1] is x:
        start -= 1
    operands: list[Any] = [operands_of(each) for each in layers[start:]]
    if len(operands) < 2 or not all(operands):
        return None
    packing, (backend, allow_tf32, is_batch_invariant, sm_limit) = packing_of(layers[-1]), passed()
    columns = [[each for each in parts if each is not None] for parts in zip(*operands, strict=True)]
    is_alike = all(len(parts) in (0, len(operands)) for parts in columns) and not columns.pop()
    k = packing[2] or columns[0][0].shape[-1]
    if not is_alike or any(packing_of(each) != packing for each in layers[start:-1]):
        return None
    if not _takes(x, [each for parts in columns for each in parts], columns, k):
        return None
    # With other layers, a row may get another plan, and so other bits.
    if (
        not is_batch_invariant
        and (x.is_cuda or "cpu" in side_by_side.DEVICES)
        and _is_known(x.numel() <= MOST_ROWS * k)
    ):
        sizes = [b.shape[0] for b in columns[0]]
        if is_dynamo_compiling():
            whole = SHARED_LINEAR(x, *columns, *packing, backend, allow_tf32, sm_limit)
            return [None] * start + [
                part.clone(memory_format=torch.contiguous_format) for part in whole.split(sizes, -1)
            ]
        if (whole := _together(x, columns, packing, (backend, allow_tf32, False, sm_limit))) is not None:
            parts = zip(whole.unsafe_split_with_sizes(sizes, -1), takes_gaps[start:], strict=True)
            return [None] * start + [part if has_gaps else part.contiguous() for part, has_gaps in parts]
    b, _, b_scale, *_ = columns
    if b_scale and all(each.dtype is b[0].dtype for each in b) and _is_known(x.numel() >= LEAST_TO_QUANTIZE_ONCE):
        q, scale = quantize(x, b[0].dtype)
        return [None] * start + [
            linear(q, weight, bias, x_scale=scale, weight_scale=weight_scale, out_dtype=x.dtype)
            for weight, bias, weight_scale, *_ in operands
        ]
    return None


def view(x: Any, /, *shape: Any, **keywords: Any) -> Any:
    """`x.view`, for a result that may have gaps between its rows."""
    if is_dynamo_compiling():
        return x.view(*shape, **keywords)
    try:
        return x.view(*shape, **keywords)
    except RuntimeError:
        return x.contiguous().view(*shape, **keywords)
