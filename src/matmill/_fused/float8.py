"""Layers whose three products run in float8. torch.compile traces this file. docs/training.md has the recipe.

Each product has a scale for 1 x 128 of its first factor and for 128 x 128 of its second. The backward pass keeps a
product's input in float8, and quantizes the weight again, so it holds no copy of that. Experts keep their first input
as it is, since a row for each token is smaller than a float8 row for each assignment.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from matmill._call.both_ways import LINE, TILE, UNWANTED
from matmill._call.dispatch import needs_gradient
from matmill._fused import float8_steps as steps
from matmill._options import BACKEND, Passed, passed
from matmill._torch_internals import release_saved_tensors

Operand = Sequence[Tensor]  # codes and scales


def _times_weight(
    a: Operand, weights: Sequence[Any], transposed: bool, bias: Any, offsets: Any, dtype: torch.dtype, options: Passed
) -> Any:
    b = steps.weight(weights[0], weights[1], transposed, options[BACKEND])
    return steps.product(a[0], a[1], b[0], b[1], bias, offsets, dtype, *options)


def _weight_gradient(change: Operand, x: Operand, offsets: Any, dtype: torch.dtype, options: Passed) -> Any:
    """Both are transposed."""
    return steps.product(change[0], change[1], x[0], x[1], None, offsets, dtype, *options)


def _if(is_wanted: bool, sharing: int) -> int:
    return sharing if is_wanted else UNWANTED


class _Linear(torch.autograd.Function):
    """It is given x quantized too, as layers may share that."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, rows: Tensor, row_scales: Tensor, columns: Tensor,
        column_scales: Tensor, options: Passed,
    ) -> Any:  # fmt: skip
        ctx.save_for_backward(weight, columns, column_scales)
        ctx.options, ctx.bias_dtype = options, None if bias is None else bias.dtype
        y = _times_weight((rows, row_scales), (weight, None), False, bias, None, x.dtype, options)
        return _shaped(y, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (weight, *x), options, (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.options, ctx.needs_input_grad[:3]
        change = gradient.reshape(-1, gradient.shape[-1])
        dx = dw = db = None
        if of_x or of_weight:
            q = steps.operand(change, None, _if(of_x, LINE), _if(of_weight, LINE), options[BACKEND])
        if of_x:
            dx = _shaped(_times_weight(q, (weight, None), True, None, None, change.dtype, options), gradient)
        if of_weight:
            dw = _weight_gradient(q[2:], x, None, weight.dtype, options)
        if of_bias:
            db = change.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
        return dx, dw, db, None, None, None, None, None


def _shaped(rows: Tensor, like: Tensor) -> Any:
    """Autograd would not let a view be changed in place."""
    return torch.ops.aten._unsafe_view(rows, (*like.shape[:-1], rows.shape[1]))


class _Gated(torch.autograd.Function):
    """A gated block, or with `ids` experts, whose x is a matrix. Without `up`, the halves of `gate` are both weights.

    The weight of an assignment multiplies its hidden row, so the rows of the result need only be added up.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, up: Any, down: Tensor, weights: Any, ids: Any, activation: str | None,
        is_trained: tuple[bool, bool], options: Passed,
    ) -> Any:  # fmt: skip
        offsets = places = sources = factors = None
        if ids is not None:
            offsets, places, owners = steps.route(ids, gate.shape[0])
            sources = owners // ids.shape[1]
            factors = weights.reshape(-1).index_select(0, owners.clamp_min(0)).float().masked_fill(owners < 0, 0)
        keeps_x, columns = is_trained[0] and ids is not None, _if(is_trained[0] and ids is None, TILE)
        q = steps.operand(x.reshape(-1, x.shape[-1]), sources, LINE, columns, options[BACKEND])
        kept = (x, None) if keeps_x else q[2:]
        both = _times_weight(q, (gate, up), False, None, offsets, x.dtype, options)
        q = steps.gated(both, None, factors, activation, LINE, _if(is_trained[1], TILE), options[BACKEND])
        y = _times_weight(q, (down, None), False, None, offsets, x.dtype, options)
        ctx.save_for_backward(gate, up, down, both, offsets, places, sources, factors, *kept, q[2], q[3])
        ctx.activation, ctx.options, ctx.weights_dtype = activation, options, None if ids is None else weights.dtype
        return _shaped(y if ids is None else steps.combine(y, places), x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        gate, up, down, both, offsets, places, sources, factors, x, x_scales, *hidden = ctx.saved_tensors
        if not torch.compiler.is_dynamo_compiling():
            release_saved_tensors(ctx)
        (of_x, of_gate, of_up, of_down, of_weights), options = ctx.needs_input_grad[:5], ctx.options
        of_first, dtype, backend = of_gate or of_up, gradient.dtype, options[BACKEND]
        goes_on = of_x or of_first or of_weights
        dx = d_gate = d_up = d_down = d_weights = None
        change = gradient.reshape(-1, gradient.shape[-1])
        q = steps.operand(change, sources, _if(goes_on, LINE), _if(of_down, LINE), backend)
        if of_down:
            d_down = _weight_gradient(q[2:], hidden, offsets, down.dtype, options)
        del hidden
        if goes_on:
            change = _times_weight(q, (down, None), True, None, offsets, dtype, options)
            q = steps.gated(both, change, factors, ctx.activation, _if(of_x, LINE), _if(of_first, LINE), backend)
        del both, change
        if of_weights:
            d_weights = q[4][places].masked_fill(places < 0, 0).to(ctx.weights_dtype)
        if of_x:
            dx = _times_weight(q, (gate, up), True, None, offsets, dtype, options)
            dx = _shaped(dx if places is None else steps.combine(dx, places), gradient)
        if of_first:
            q = q[2:4]
            if sources is not None:
                x, x_scales = steps.operand(x, sources, UNWANTED, TILE, backend)[2:]
            d_gate = _weight_gradient(q, (x, x_scales), offsets, gate.dtype, options)
            if up is not None:
                d_gate, d_up = d_gate.chunk(2, -2)
        return dx, d_gate, d_up, d_down, d_weights, None, None, None, None


def linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any]) -> list[Any]:
    """Of one or more layers. A result has the type of x, and a bias has that or float32. A weight may have another."""
    options, columns = passed(), _if(needs_gradient(*weights), TILE)
    q = steps.operand(x.detach().reshape(-1, x.shape[-1]), None, LINE, columns, options[BACKEND])
    return [_Linear.apply(x, *own, *q, options) for own in zip(weights, biases, strict=True)]  # type: ignore[no-untyped-call]


def gated(
    x: Tensor,
    gate: Tensor,
    up: Tensor | None,
    down: Tensor,
    activation: str | None,
    ids: Any = None,
    weights: Any = None,
) -> Any:
    is_trained = needs_gradient(gate, up), needs_gradient(down)
    return _Gated.apply(x, gate, up, down, weights, ids, activation, is_trained, passed())  # type: ignore[no-untyped-call]
