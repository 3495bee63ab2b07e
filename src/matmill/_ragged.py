"""`ragged_matmul`: straight to the native runtime, or through its `torch.library` operator where torch must see it."""

from typing import Any

import torch
from torch import Tensor

from matmill import _calls, _options
from matmill._arrays import PLAIN_TENSORS, NumpyArrays, Tensors

# Exported graphs store this schema: it may only gain arguments at its end, with defaults.
_LIBRARY = torch.library.Library("matmill", "FRAGMENT")
_LIBRARY.define(
    "ragged_matmul(Tensor a, Tensor b, Tensor offsets, Tensor? bias=None, str? activation=None, Tensor? a_scale=None, "
    "Tensor? b_scale=None, ScalarType? out_dtype=None, str? backend=None, bool? allow_tf32=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
)
_OPERATOR = torch.ops.matmill.ragged_matmul.default
_SLOPES = {  # of each activation, times the gradient
    "relu": lambda gradient, x: torch.ops.aten.threshold_backward(gradient, x, 0),
    "gelu": lambda gradient, x: torch.ops.aten.gelu_backward(gradient, x),
    "gelu_tanh": lambda gradient, x: torch.ops.aten.gelu_backward(gradient, x, approximate="tanh"),
    "silu": lambda gradient, x: (
        gradient * x.sigmoid() * (1 + x * (-x).sigmoid())
        if torch.is_grad_enabled()
        else torch.ops.aten.silu_backward(gradient, x)
    ),
}


def _directly(
    a: Any, b: Any, offsets: Any, bias: Any, activation: Any, a_scale: Any, b_scale: Any, out: Any, out_dtype: Any
) -> Any:
    kind, call = _calls.parse(a, b, None, 1.0, 1.0, bias, activation, a_scale, b_scale, out, out_dtype, False, offsets)
    return _calls.run(kind, call, out)


def _compute(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    allow_tf32: bool | None = None,
) -> Any:
    with _options.options(backend=backend, allow_tf32=allow_tf32), torch._C._DisableAutocast(), torch.no_grad():
        return _directly(a, b, offsets, bias, activation, a_scale, b_scale, None, out_dtype)


def _fake(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *_: Any,
) -> Tensor:
    """The runtime checks the rest when the product runs."""
    if (a.dim(), b.dim()) not in ((2, 3), (2, 2), (3, 2)) or offsets.dim() != 1:
        raise ValueError(
            f"a, b and offsets have {a.dim()}, {b.dim()} and {offsets.dim()} dimensions, which is no ragged product"
        )
    for name, x in {"b": b, "offsets": offsets, "bias": bias, "a_scale": a_scale, "b_scale": b_scale}.items():
        if x is not None and x.device != a.device:
            raise ValueError(f"a is on {a.device} and {name} is on {x.device}; move all the tensors to one device")
    if a.dtype != b.dtype and not all(x.is_floating_point() and x.itemsize == 1 for x in (a, b)):
        raise TypeError(f"a has dtype {a.dtype} and b has dtype {b.dtype}; convert one, so that both have the same")
    for x in (x for x in (a, b) if x.dim() == 3):
        torch._check_value(x.shape[0] == offsets.shape[0], lambda: "each group needs one matrix and one offset")
    torch._check_value(a.shape[-1] == b.shape[-2], lambda: f"a has shape {a.shape}, but b has shape {b.shape}")
    unscaled_integers = a.dtype == torch.int8 and a_scale is None and b_scale is None
    default = a.dtype if a.itemsize > 1 else torch.int32 if unscaled_integers else torch.bfloat16
    groups = offsets.shape if a.dim() == b.dim() else ()
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=out_dtype or default)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, offsets, bias, ctx.activation, a_scale, b_scale, _, *ctx.options = inputs
    quantised = {
        "a": a if a.itemsize == 1 else None,
        "b": b if b.itemsize == 1 else None,
        "a_scale": a_scale,
        "b_scale": b_scale,
    }
    for name, x in quantised.items():
        if x is not None and x.requires_grad:
            raise NotImplementedError(f"{name} needs a gradient, which a quantised product does not have; detach it")
    ctx.save_for_backward(a, b, offsets, bias, a_scale, b_scale, output if ctx.activation == "relu" else None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of each form are the other two."""
    a, b, offsets, bias, a_scale, b_scale, output = ctx.saved_tensors

    def product(x: Tensor, y: Tensor, like: Tensor) -> Tensor:
        """Laid out like its operand, which spares autograd a copy."""
        turn = like.stride(-2) == 1 and like.stride(-1) != 1
        result: Tensor = _OPERATOR(
            *((y.mT, x.mT) if turn else (x, y)), offsets, None, None, None, None, like.dtype, *ctx.options
        )
        return result.mT if turn else result

    if ctx.activation:  # what the activation saw was never stored, so it is computed again
        before = (
            output
            if output is not None
            else _OPERATOR(a, b, offsets, bias, None, a_scale, b_scale, gradient.dtype, *ctx.options)
        )
        gradient = _SLOPES[ctx.activation](gradient, before)
    count = len(ctx.needs_input_grad)  # torch leaves out the last arguments where they have their defaults
    needs_a, needs_b, _, needs_bias = (*ctx.needs_input_grad, False)[:4]
    narrow = gradient.to(a.dtype) if needs_a or needs_b else gradient
    gradients = (
        product(narrow, b.mT, a) if needs_a else None,
        product(a.mT, narrow, b) if needs_b else None,
        None,
        product(gradient.new_ones(1, gradient.shape[0]), gradient, bias[:, None])[:, 0] if needs_bias else None,
    )
    return (*gradients, *[None] * count)[:count]


_LIBRARY.impl("ragged_matmul", _compute, "CompositeExplicitAutograd")
torch.library.register_fake(_OPERATOR, _fake, lib=_LIBRARY)
torch.library.register_autograd(_OPERATOR, _backward, setup_context=_save, lib=_LIBRARY)


def _is_watched(tensors: list[Any]) -> bool:
    """Whether torch is recording or rewriting what happens to these."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    if torch._C._are_functorch_transforms_active():
        return False  # the direct way refuses these
    gradients = torch.is_grad_enabled()
    return any(type(x) not in PLAIN_TENSORS or x.is_meta or (gradients and x.requires_grad) for x in tensors)


def _autocast(x: Any, device: str) -> Any:
    eligible = x.is_floating_point() and x.itemsize in (2, 4)
    return x.to(torch.get_autocast_dtype(device)) if eligible else x


def multiply(
    a: Any, b: Any, offsets: Any, bias: Any, activation: Any, a_scale: Any, b_scale: Any, out: Any, out_dtype: Any
) -> Any:
    kind = NumpyArrays if isinstance(a, NumpyArrays.ARRAY) else Tensors
    if not isinstance(offsets, kind.ARRAY) or str(offsets.dtype).removeprefix("torch.") != "int32":
        what = f"has dtype {offsets.dtype}" if isinstance(offsets, kind.ARRAY) else f"is a {type(offsets).__name__}"
        raise TypeError(f"offsets {what}, but must be an int32 {kind.ARRAY.__name__} with the end of each group")
    given = [a, b, offsets, *(x for x in (bias, a_scale, b_scale) if x is not None)]
    if out is not None and torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in given):
        raise NotImplementedError("out is given, but an argument needs a gradient; leave out, or use torch.no_grad()")
    if isinstance(out, Tensor) and not out.is_meta and torch.is_autocast_enabled(out.device.type):
        raise NotImplementedError("out is given, so autocast cannot choose the result's type; leave out")
    if out is not None or not all(isinstance(x, Tensor) for x in given):
        return _directly(a, b, offsets, bias, activation, a_scale, b_scale, out, out_dtype)
    if not a.is_meta and torch.is_autocast_enabled(device := a.device.type):
        a, b = _autocast(a, device), _autocast(b, device)
        if bias is not None and bias.itemsize == a.itemsize == 2:
            bias = bias.float()  # which goes with any result
    elif not _is_watched(given):
        return _directly(a, b, offsets, bias, activation, a_scale, b_scale, None, out_dtype)
    _calls.settings(Tensors, None, 1.0, 1.0, activation, out_dtype, False)  # for its messages
    options = (_options.current("backend"), _options.current("allow_tf32"))
    return _OPERATOR(a, b, offsets, bias, activation, a_scale, b_scale, out_dtype, *options)
