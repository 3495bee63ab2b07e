"""The product of an 8-bit layer, which first quantizes x. Its derivatives ignore that rounding.

Its Call has the wide x as `a`, and no `a_scale`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from matmill import _native
from matmill._call.call import ARRAYS, Call
from matmill._call.dispatch import AUTOGRAD, OPERATOR
from matmill._call.quantization import dequantize, input_block
from matmill._ops import autograd, batching, compute, derivatives, fake
from matmill._ops.activations import ACTIVATIONS
from matmill._ops.routing import distributed_for
from matmill._ops.schemas import QUANTIZED_LINEAR, dispatch, tensors
from matmill._torch_internals import disable_autocast, forward_state, profiler_event


def call_of(
    x: Tensor,
    qweight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    backend: str | None = None,
    allow_tf32: bool | None = None,
    batch_invariant: bool = False,
    sm_limit: int | None = None,
    offsets: Tensor | None = None,
    activation: str | None = None,
) -> Call:
    """From the operator's arguments. With `offsets`, the weight and its scale are oriented as in `ragged_matmul`."""
    options = backend, allow_tf32, batch_invariant, sm_limit
    return Call(
        x,
        qweight,
        bias=bias,
        b_scale=weight_scale,
        offsets=offsets,
        activation=activation,
        linear=offsets is None,
        options=options,
    )


def _in_two_steps(way: Any, call: Call) -> Any:
    """`way` is the module that quantizes and multiplies tensors of this kind."""
    if call.b_scale.dtype is not torch.float32:
        raise TypeError(
            f"a quantized layer's weight_scale has been cast to {call.b_scale.dtype}; if by FSDP's mixed precision, "
            "leave param_dtype unset, or put qweight and weight_scale in ignored_params"
        )
    dtype, bias = call.a.dtype, call.bias
    if bias is not None and bias.dtype is not dtype:  # as under autocast
        bias = bias.float()
    q, scale = way.quantize(call.a, call.b.dtype, *input_block(call.b_scale, call.linear), *call.options)
    return way.multiply(call._replace(a=q, a_scale=scale, bias=bias, out_dtype=dtype))


def directly(call: Call) -> Any:
    try:
        result = _native.quantize_and_multiply(call)
    except TypeError:  # the two steps word it better
        result = None
    return _in_two_steps(compute, call) if result is None else result


def _eagerly(call: Call) -> Any:
    with profiler_event(QUANTIZED_LINEAR.name(), tensors(call)):
        return directly(call)


def _refuse_weight(changes: Sequence[bool], what: str) -> None:
    if (changing := Call(*changes)).b or changing.b_scale:
        raise NotImplementedError(f"a quantized layer's qweight or weight_scale {what}, but has none; freeze them")


class QuantizedLinear(autograd.Node):
    """Its inputs are those of `autograd.Matmul`. It keeps only the 8-bit weight, and not x."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        call, result, _ = autograd.forward_product(ctx, inputs, _eagerly)
        ctx.save_for_backward(call.b, call.b_scale, call.offsets)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if (gradient := gradients[0]) is None:
            return (None,) * (ARRAYS + 2)
        _refuse_weight(ctx.needs_input_grad[:ARRAYS], "needs a gradient")
        qweight, weight_scale, offsets = ctx.saved_tensors
        with disable_autocast():
            weight = dequantize(qweight, weight_scale, gradient.dtype) if "a" in ctx.wanted else None
            call = Call(None, weight, *[None] * (ARRAYS - 2), *ctx.settings)._replace(offsets=offsets)
            found = derivatives.gradients(autograd.runner(ctx, gradients), call, gradient, gradient, ctx.wanted)
        return *found, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        _refuse_weight([x is not None for x in tangents[:ARRAYS]], "has a tangent")
        with autograd.forward_mode():
            *primals, result = autograd.primals_of(ctx.saved_tensors)
            call = Call(*primals, *ctx.settings)
            call = call._replace(b=dequantize(call.b, call.b_scale, result.dtype), b_scale=None)
            return derivatives.tangent(dispatch, call, result, tangents[:ARRAYS])


def _record(call: Call, below: autograd.Below | None = None) -> Any:
    return QuantizedLinear.apply(*call[:ARRAYS], call[ARRAYS:], below)


def _distributed(call: Call) -> Any:
    """Returns None without DTensors."""
    way = distributed_for(tensors(call))
    return way and _record(call, lambda: _in_two_steps(way, call))


def multiply(call: Call, level: int) -> Any:
    """For a call that torch must see. In inference mode the operator would not take DTensors apart."""
    if level != OPERATOR:
        return _record(call) if level == AUTOGRAD else _eagerly(call)
    if not is_dynamo_compiling() and (result := _distributed(call)) is not None:
        return result
    return QUANTIZED_LINEAR(call.a, call.b, call.b_scale, call.bias, *call.options, call.offsets, call.activation)


def _differentiate(keys: Any, *arguments: Any) -> Any:
    call = call_of(*arguments)
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors(call))
    if call.activation and (needs_gradient or forward_state._current_level >= 0):  # the node knows no activation
        return ACTIVATIONS[call.activation].apply(multiply(call._replace(activation=None), OPERATOR))
    result = _distributed(call)
    return autograd.in_operator(_record, call, QUANTIZED_LINEAR, keys, arguments) if result is None else result


def _batch(info: Any, dims: Sequence[Any], x: Tensor, *rest: Any) -> Any:
    if all(dim is None for dim in dims[1:]) and call_of(x, *rest).offsets is None:
        return QUANTIZED_LINEAR(x.movedim(dims[0], 0), *rest), 0
    return batching.each_sample(QUANTIZED_LINEAR)(info, dims, x, *rest)


# For real tensors, for fake ones, for autograd and for vmap.
KERNELS: tuple[Callable[..., Any], ...] = (
    lambda *arguments: directly(call_of(*arguments)),
    lambda *arguments: _in_two_steps(fake, call_of(*arguments)),
    _differentiate,
    _batch,
)


def _refuse_gradient(gradient: Tensor) -> NoReturn:
    raise NotImplementedError("this graph was recorded when a quantized layer had no gradient; record it again")


# Backward graphs of the first release name this operator.
torch.library.define("matmill::refuse_gradient", "(Tensor gradient) -> Tensor")
torch.library.impl("matmill::refuse_gradient", "default", _refuse_gradient)
torch.library.register_fake("matmill::refuse_gradient", lambda gradient: gradient.new_empty(()))
