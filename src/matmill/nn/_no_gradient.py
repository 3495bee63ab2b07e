"""The product of a quantized layer. It runs in every gradient mode, and fails only if a derivative is asked for."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from matmill._api import linear, matmul, quantize
from matmill._call.frozen import thawed
from matmill._ops import autograd
from matmill._ops.schemas import LIBRARY
from matmill.nn._inputs import is_making_graph, is_tracing


def _product(x: Tensor, qweight: Tensor, weight_scale: Tensor, bias: Tensor | None, guard: Any = None) -> Tensor:
    if weight_scale.dtype is not torch.float32:
        raise TypeError(
            f"a quantized layer's weight_scale has been cast to {weight_scale.dtype}; if by FSDP's mixed precision, "
            "leave param_dtype unset, or put qweight and weight_scale in ignored_params"
        )
    dtype = x.dtype
    if bias is not None and bias.dtype is not dtype:  # as under autocast
        bias = bias.float()
    q, scale = quantize(x, qweight.dtype)
    if guard is None:
        return linear(q, qweight, bias, x_scale=scale, weight_scale=weight_scale, out_dtype=dtype)
    return matmul(q, qweight.mT, c=guard, beta=0.0, bias=bias, a_scale=scale, b_scale=weight_scale.mT, out_dtype=dtype)


def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "a quantized layer has no gradient; to train it, or any layer before it, convert the model without `quantize`"
    )


def _keep_shapes(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.shapes = [x.shape if isinstance(x, Tensor) else None for x in inputs]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The first input is x and the second the bias. The others never need a gradient."""
    never = torch.ops.matmill.refuse_gradient(gradient)
    return tuple(None if shape is None or index > 1 else never.expand(shape) for index, shape in enumerate(ctx.shapes))


def _guard(x: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(())


# An operator, so that torch.compile can trace a backward pass that may never run.
torch.library.define("matmill::refuse_gradient", "(Tensor gradient) -> Tensor")
torch.library.impl("matmill::refuse_gradient", "default", _refuse)
torch.library.register_fake("matmill::refuse_gradient", lambda gradient: gradient.new_empty(()))

# A recorded graph keeps no autograd.Function. There x is detached, and the product gets this scalar as a `c` that it
# never reads, so that a backward pass cannot pass over the layer in silence. Graphs store the schema.
torch.library.define("matmill::gradient_guard", "(Tensor x, Tensor? bias) -> Tensor")
torch.library.impl("matmill::gradient_guard", "default", _guard)
torch.library.register_fake("matmill::gradient_guard", _guard)


class _Guard(autograd.Node):
    """`torch.library.register_autograd` would give a tangent of zeros under torch.func."""

    backward, jvp = staticmethod(_backward), staticmethod(_refuse)

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, below: autograd.Below) -> Any:
        _keep_shapes(ctx, (x, bias, below), None)
        return below()


def _differentiate_guard(keys: Any, *inputs: Any) -> Any:
    operator = torch.ops.matmill.gradient_guard.default
    return autograd.in_operator(lambda given, below: _Guard.apply(*given, below), inputs, operator, keys, inputs)


LIBRARY.impl("gradient_guard", _differentiate_guard, "Autograd", with_keyset=True)


class _Compiled(torch.autograd.Function):
    generate_vmap_rule = True
    setup_context = staticmethod(_keep_shapes)
    backward = staticmethod(_backward)

    @staticmethod
    def forward(x: Tensor, bias: Tensor | None, qweight: Tensor, weight_scale: Tensor) -> Tensor:
        return _product(x, qweight, weight_scale, bias)


class _Eager(_Compiled):
    """torch.compile cannot trace a Function that has a jvp."""

    backward = jvp = staticmethod(_refuse)  # type: ignore[assignment]


def _recorded(x: Tensor, qweight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    """For a graph, which may run in any gradient mode. Decomposing one drops `detach`, but not a view as integers."""
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}
    detached = x.detach() if is_tracing() else x.view(integers[x.dtype.itemsize]).view(x.dtype)
    return _product(detached, qweight, weight_scale, bias, torch.ops.matmill.gradient_guard(x, bias))


def _is_exporting() -> bool:
    return is_exporting()


# Traced by torch.compile, PyTorch 2.11's own function always says yes. With this mark it is called instead of traced.
# `torch.compiler.assume_constant_result` sets the same mark, but imports the whole compiler.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def quantized_linear(x: Tensor, qweight: Any, weight_scale: Any, bias: Tensor | None) -> Any:
    if _is_exporting() or is_tracing():
        return _recorded(x, qweight, weight_scale, bias)
    if is_making_graph():
        with thawed(qweight, weight_scale):
            return _recorded(x, qweight, weight_scale, bias)
    if torch.is_grad_enabled():
        return (_Compiled if is_dynamo_compiling() else _Eager).apply(x, bias, qweight, weight_scale)  # type: ignore[no-untyped-call]
    return _product(x, qweight, weight_scale, bias)


# Pickled graphs store this name, so it is the same in every release.
quantized_linear.__module__ = "matmill._quantised_layer"
quantized_linear.__name__ = quantized_linear.__qualname__ = "quantised_linear"
