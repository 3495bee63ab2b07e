"""A fused layer has only first derivatives, for one gradient at a time, but the code that it replaces had all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from matmill._call.dispatch import AUTOGRAD, dispatch_level
from matmill._fused.layer import ABSENT, Gating, Weight
from matmill._ops.activations import ACTIVATIONS
from matmill._ops.autocast import autocast_dtype
from matmill._options import chosen, options
from matmill._torch_internals import is_legacy_batched


def gate_in_steps(gating: Gating, g: Tensor, u: Tensor) -> Tensor:
    activation, limit, alpha, offset, _ = gating
    if limit is not None:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    return (ACTIVATIONS[activation].apply(alpha * g) / alpha if activation else g) * (u + offset)


class _AllDerivatives(torch.autograd.Function):
    """It follows a fused layer's result. A gradient that the layer cannot take goes through separate steps instead."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, layer: Any, *tensors: Any) -> Tensor:
        """`tensors` are the inputs, and each weight's values and bias."""
        ctx.in_steps, weights = layer
        ctx.rest, ctx.options, ctx.autocast = [each[2:] for each in weights], chosen(), autocast_dtype(result)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        (gradient,), needs, is_recorded = gradients, ctx.needs_input_grad[2:], torch.is_grad_enabled()
        if gradient is None or not (is_recorded or is_legacy_batched(gradient)):
            return gradient, None, *[None] * len(needs)
        autocast = torch.autocast(gradient.device.type, ctx.autocast, enabled=ctx.autocast is not None)
        with torch.enable_grad(), options(**ctx.options), autocast:
            # An input may itself depend on the weights, but not on these views.
            tensors = [x.view_as(x) if wanted else x for x, wanted in zip(ctx.saved_tensors, needs, strict=True)]
            inputs, own = tensors[: -2 * len(ctx.rest)], tensors[-2 * len(ctx.rest) :]
            parts = zip(own[::2], own[1::2], ctx.rest, strict=True)
            result = ctx.in_steps(
                *inputs, *(ABSENT if b is None else Weight(b, bias, *rest) for b, bias, rest in parts)
            )
        sources = [each for each, wanted in zip(tensors, needs, strict=True) if wanted]
        found = iter(torch.autograd.grad(result, sources, gradient, create_graph=is_recorded))
        return None, None, *[next(found) if wanted else None for wanted in needs]


def with_all_derivatives(
    result: Tensor, in_steps: Callable[..., Tensor], gating: Gating, inputs: Sequence[Any], weights: Sequence[Weight]
) -> Any:
    """`in_steps(gating, *inputs, *weights)` computes the result without the fused layer."""
    if is_dynamo_compiling() or not result.requires_grad:
        return result
    tensors = (*inputs, *[x for weight in weights for x in weight[:2]])
    if dispatch_level(tensors) != AUTOGRAD:
        return result
    return _AllDerivatives.apply(result, (functools.partial(in_steps, gating), weights), *tensors)  # type: ignore[no-untyped-call]
