"""Experts with any function between their two products. Each step is an operator of its own, with a gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from matmill._call import expert_rows
from matmill._call.arrays import Tensors
from matmill._call.call import Call
from matmill._call.dispatch import AUTOGRAD, dispatch_level
from matmill._fused import autocast, checks
from matmill._fused.forward import with_bias_for
from matmill._fused.layer import Weight, is_eight_bit
from matmill._fused.schemas import COMBINE, GATHER, ROUTE
from matmill._ops import multiply, quantized_linear, registration, routing
from matmill._ops.autograd import Below, Node, forward_mode, in_operator, primals_of
from matmill._ops.batching import each_sample
from matmill._options import passed


def _route(ids: Tensor, experts: int) -> Any:
    return tuple(expert_rows.route(Tensors.view("expert_ids", ids, is_packed=True), experts))


def _gather(x: Tensor, places: Tensor) -> Tensor:
    return expert_rows.gather(Tensors.view("x", x), places.contiguous())


def _combine(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    rows = Tensors.view("rows", rows).contiguous()
    aligned = rows.clone() if rows.data_ptr() % 16 else rows
    weights = None if weights is None else Tensors.view("expert_weights", weights)
    return expert_rows.combine(aligned, places, weights, rows.dtype)


class _Gather(Node):
    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, below: Below) -> Any:
        ctx.save_for_backward(places)
        ctx.save_for_forward(places)
        return below()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return COMBINE(gradients[0], *ctx.saved_tensors, None), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        with forward_mode():
            return GATHER(tangents[0], *ctx.saved_tensors)


class _Combine(Node):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, weights: Tensor | None, below: Below) -> Any:
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, places, weights)
        ctx.save_for_forward(rows, places, weights)
        return below()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        (rows, places, weights), of_rows, of_weights = ctx.saved_tensors, None, None
        is_used = torch.arange(places.numel(), device=places.device) < (places >= 0).sum()  # the skipped come last
        changes = GATHER(gradients[0], places).masked_fill(~is_used[:, None], 0)
        own = places.clamp_min(0).long()
        if ctx.needs_input_grad[0] and weights is None:
            of_rows = changes
        elif ctx.needs_input_grad[0]:
            factors = weights.new_zeros(places.numel() + 1).scatter(0, (places + 1).long().flatten(), weights.flatten())
            of_rows = (changes * factors[1:, None]).to(changes.dtype)
        if ctx.needs_input_grad[2]:
            dots = (changes.to(torch.promote_types(rows.dtype, torch.float32)) * rows).sum(1)
            of_weights = dots[own].masked_fill(places < 0, 0).to(weights.dtype)
        return of_rows, None, of_weights, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        with forward_mode():
            (rows, places, weights), (of_rows, _, of_weights, _) = primals_of(ctx.saved_tensors), tangents
            found = COMBINE(of_rows, places, weights)
            return found if of_weights is None else found + COMBINE(rows, places, of_weights)


def _register(operator: Any, compute: Any, fake: Any, node: Any) -> None:
    def differentiate(keys: Any, *arguments: Any) -> Any:
        return in_operator(lambda _, below: node(*arguments, below), None, operator, keys, arguments)

    registration.register_kernels(operator, compute, fake, differentiate, each_sample(operator))


_register(
    ROUTE,
    _route,
    lambda ids, experts: (ids.new_empty(experts, dtype=torch.int32), ids.new_empty(ids.shape, dtype=torch.int32)),
    lambda ids, experts, below: below(),
)
_register(GATHER, _gather, lambda x, places: x.new_empty(places.numel(), x.shape[1]), _Gather.apply)
_register(COMBINE, _combine, lambda rows, places, _: rows.new_empty(places.shape[0], rows.shape[1]), _Combine.apply)


def multiply_by(weight: Weight, call: Call) -> Any:
    """A product with this weight, which torch sees if it must. An 8-bit one first quantizes its input."""
    return (quantized_linear.multiply if is_eight_bit(weight) else multiply)(call, dispatch_level(call))


def _product(rows: Tensor, weight: Weight, offsets: Tensor) -> Any:
    call = with_bias_for(weight, rows.dtype).product(rows, passed(), offsets=offsets)._replace(linear=False)
    if weight.format is None:
        call = call._replace(b=call.b.mT, b_scale=None if call.b_scale is None else call.b_scale.mT)
    return multiply_by(weight, call)


def _checked_rows(name: str, rows: Any, count: Any, columns: Any, like: Tensor) -> Any:
    checks.check_dense(f"the result of {name}", rows, like.device)
    if tuple(rows.shape) != (count, columns):
        raise ValueError(f"the result of {name} has shape {tuple(rows.shape)}, but must be {(count, columns)}")
    return rows.to(like.dtype)


def experts(
    x: Any,
    ids: Any,
    weights: Any,
    up: Weight,
    down: Weight,
    between: Callable[[Tensor], Tensor],
    after: Callable[[Tensor], Tensor] | None = None,
) -> Any:
    """As `entries.experts`, for experts that compute `after(linear(between(linear(x, up)), down))`.

    The two functions get a row for each assignment, sorted by expert, and must treat each row by itself. Those of
    skipped assignments are zeros.
    """
    if (dtype := autocast.dtype_for(x)) is not None:
        x, weights = autocast.factor(x, dtype), autocast.elementwise(weights, dtype)
        up, down = autocast.weight(up, dtype), autocast.weight(down, dtype)
    checks.check_input(x)
    first, last = checks.checked_shape("up", up, x, 3), checks.checked_shape("down", down, x, 3)
    checks.check_routing(x, ids, weights, first[0])
    checks.check_inputs_of("up", first, x)
    if last[0] != first[0]:
        raise ValueError(f"up has shape {first} and down has shape {last}, but they must have as many experts")
    checks.check_bias("up", up, x)
    checks.check_bias("down", down, x)
    given = (x, ids, weights, up.values, down.values)
    if not torch.compiler.is_dynamo_compiling() and routing.distributed_for(given):
        raise NotImplementedError(
            "experts without a fused gate take no DTensors; give each rank its own, by to_local()"
        )

    is_direct = dispatch_level(given[:3]) < AUTOGRAD
    offsets, places = (_route if is_direct else ROUTE)(ids, first[0])
    rows = _product((_gather if is_direct else GATHER)(x, places), up, offsets)
    rows = _product(_checked_rows("the gate", between(rows), places.numel(), last[2], x), down, offsets)
    if after is not None:
        rows = _checked_rows("the last function", after(rows), places.numel(), last[1], x)
    return (_combine if dispatch_level((rows, places, weights)) < AUTOGRAD else COMBINE)(rows, places, weights)
