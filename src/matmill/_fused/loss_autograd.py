"""The loss's two inner operators, and the autograd functions that are made of them. Their x is a matrix.

A sum of losses computes its gradients with the logits, and the backward pass only scales them. Where each token has a
gradient of its own, the backward pass computes the logits again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from matmill._call import loss_chunks, loss_rows
from matmill._call.arrays import Tensors
from matmill._call.call import Call
from matmill._call.dispatch import OPERATOR, dispatch_level
from matmill._call.loss_rows import Criterion
from matmill._ops import flops
from matmill._ops.schemas import LIBRARY, OPTIONS, define
from matmill._torch_internals import (
    disable_autocast,
    forward_state,
    has_transforms,
    is_sole_owner,
    release_saved_tensors,
)


class Loss(NamedTuple):
    product: Call  # of `linear`
    target: Tensor
    criterion: Criterion


# Each of the three operators begins with these arguments.
TENSORS = 8
SHARED = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? weight_scale, Tensor? scales, Tensor? zeros, "
    "Tensor? global_scale, str? format, SymInt group_size, SymInt in_features, int ignore_index, "
    "float label_smoothing, float? softcap, float scale, SymInt first_class, SymInt classes"
)
_SHARED_COUNT = SHARED.count(",") + 1
# The statistics, the sum of the losses, and its unrounded gradients. One that is not wanted is empty.
FORWARD = define(f"loss_forward({SHARED}, bool[] wanted, {OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
# The gradients, from those of the statistics.
BACKWARD = define(f"loss_backward({SHARED}, bool[] wanted, Tensor gradient, {OPTIONS}) -> (Tensor, Tensor, Tensor)")


def arguments_of(loss: Loss, *own: Any) -> tuple[Any, ...]:
    p = loss.product
    tensors = p.a, p.b, p.bias, loss.target, p.b_scale, p.scales, p.zeros, p.global_scale
    return *tensors, p.format, p.group_size, p.in_features, *loss.criterion, *own, *p.options


def from_arguments(arguments: Sequence[Any], count: int) -> tuple[Any, ...]:
    """The Loss, and the `count` arguments that are the operator's own. torch leaves out options with their defaults."""
    x, weight, bias, target, weight_scale, scales, zeros, global_scale = arguments[:TENSORS]
    format, size, k, *rest = arguments[TENSORS:_SHARED_COUNT]
    given = arguments[_SHARED_COUNT + count :]
    product = Call(
        x, weight, bias=bias, b_scale=weight_scale, scales=scales, zeros=zeros, global_scale=global_scale, linear=True,
        format=format, group_size=size, in_features=k, options=(*given, *Call().options[len(given) :]),
    )  # fmt: skip
    return Loss(product, target, Criterion(*rest)), *arguments[_SHARED_COUNT : _SHARED_COUNT + count]


def differentiable(product: Call) -> tuple[Any, ...]:
    return product.a, product.b, product.bias


def losses_of(statistics: Tensor) -> Tensor:
    peak, total, picked = statistics.unbind()
    return (peak - picked) + total


def _or_empty(gradients: loss_chunks.Gradients, beside: Tensor) -> list[Tensor]:
    return [beside.new_empty(0) if each is None else each for each in gradients]


def _forward(compute: Any, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    loss, wanted = from_arguments(arguments, 1)
    statistics, gradients = compute(*loss, wanted)
    return statistics, losses_of(statistics).sum(), *_or_empty(gradients, statistics)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    loss, wanted, gradient = from_arguments(arguments, 2)
    factors, power = gradient[1:].contiguous(), gradient.new_ones(())
    if loss.product.a.dtype is torch.float16 and factors.numel():  # whose range is too short for any but these
        power = torch.ldexp(power, torch.frexp(factors.abs().amax()).exponent.clamp_(-126, 127))
        factors = factors / power
    _, gradients = loss_chunks.run(loss.product, loss.target, loss.criterion, wanted, factors)
    pairs = zip(gradients, differentiable(loss.product), strict=True)
    rounded = [None if sums is None else loss_rows.rescale(sums, power, x.dtype, True) for sums, x in pairs]
    return tuple(_or_empty(rounded, gradient))


def _backward_without_data(*arguments: Any) -> tuple[Tensor, ...]:
    loss, wanted, gradient = from_arguments(arguments, 2)
    pairs = zip(differentiable(loss.product), wanted, strict=True)
    return tuple(_or_empty([x.new_empty(x.shape) if wants else None for x, wants in pairs], gradient))


def _results_without_data(product: Call, target: Tensor, criterion: Criterion, wanted: Sequence[bool]) -> Any:
    return loss_chunks.empty_results(product, wanted)


def _operations(x: Any, weight: Any, *rest: Any, **_: Any) -> Any:
    """For the flop counter, which gives shapes: the logits, and the gradients of x and the weight."""
    return 2 * x[0] * x[1] * weight[0] * (1 + sum(rest[_SHARED_COUNT - 2][:2]))


flops.add(FORWARD, _operations)
flops.add(BACKWARD, _operations)
LIBRARY.impl(FORWARD, lambda *arguments: _forward(loss_chunks.run, arguments), "CompositeExplicitAutograd")
LIBRARY.impl(BACKWARD, _backward, "CompositeExplicitAutograd")
torch.library.register_fake(FORWARD, lambda *arguments: _forward(_results_without_data, arguments), lib=LIBRARY)
torch.library.register_fake(BACKWARD, _backward_without_data, lib=LIBRARY)


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"linear_cross_entropy has no {what}; use F.cross_entropy of matmill.linear(x, weight, bias) for that"
    )


class _Function(torch.autograd.Function):
    apply: Callable[..., Tensor]
    generate_vmap_rule = True

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        _refuse("forward-mode derivatives")


class _Final(_Function):
    """Ties a gradient to what it depends on, so that differentiating it is an error and not a silent zero."""

    @staticmethod
    def forward(gradient: Tensor, *causes: Tensor) -> Tensor:
        return gradient.view_as(gradient)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """It keeps nothing."""

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        _refuse("second derivatives")


def _final(gradients: Sequence[Any], *causes: Tensor) -> list[Any]:
    return [_Final.apply(x, *causes) if x is not None and torch.is_grad_enabled() else x for x in gradients]


def _compute(inputs: Sequence[Any], wanted: Sequence[bool]) -> Any:
    """The results of FORWARD, which costs as much as a small loss, and so is called only if torch must see it."""
    arguments = inputs[-1](inputs[:TENSORS], wanted)
    return FORWARD(*arguments) if dispatch_level(tuple(inputs[:TENSORS])) else _forward(loss_chunks.run, arguments)


class _Statistics(_Function):
    """Its inputs are the tensors of `arguments_of`, and a function that puts other tensors before its settings."""

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _compute(inputs, [False] * 3)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:TENSORS], output)
        ctx.arguments = inputs[-1]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        *tensors, statistics = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[:3])
        with torch.no_grad(), disable_autocast():
            found = BACKWARD(*ctx.arguments(tensors, wanted, gradients[0]))
        found = [x if wants else None for x, wants in zip(found, wanted, strict=True)]
        return *_final(found, statistics, gradients[0]), *[None] * (TENSORS - 2)


def _scaled(sums: Tensor, factor: Tensor, dtype: torch.dtype, is_last: bool) -> Tensor:
    """A hook on saved tensors may have kept the sums."""
    if dispatch_level((sums, factor)) == OPERATOR:
        return (sums * factor).to(dtype)
    return loss_rows.rescale(sums, Tensors.view("the gradient", factor), dtype, is_last and is_sole_owner(sums))


class _Sum(torch.autograd.Function):
    """Its inputs are those of `_Statistics`. No transform sees it."""

    apply: Callable[..., Tensor]

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        wanted = list(ctx.needs_input_grad[:3])
        _, total, *sums = _compute(inputs, wanted)
        ctx.dtypes = [x.dtype if wants else None for x, wants in zip(inputs, wanted, strict=False)]
        ctx.save_for_backward(*sums, total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        *sums, total = ctx.saved_tensors
        if is_last := dispatch_level(tuple(sums)) != OPERATOR and release_saved_tensors(ctx):
            sums = [x.detach() for x in sums]  # so that whoever holds the same tensors counts as another owner
        with torch.no_grad():
            pairs = zip(sums, ctx.dtypes, strict=True)
            found = [dtype and _scaled(x, gradients[0], dtype, is_last) for x, dtype in pairs]
        return *_final(found, total, gradients[0]), *[None] * (TENSORS - 2)

    jvp = staticmethod(_Function.jvp)


def _inputs(loss: Loss) -> tuple[Any, ...]:
    arguments, options = arguments_of(loss), loss.product.options
    settings = arguments[TENSORS:_SHARED_COUNT]
    return *arguments[:TENSORS], lambda tensors, *own: (*tensors, *settings, *own, *options)


def statistics(loss: Loss) -> Tensor:
    """Those of _call/loss_rows.py. Whatever is made of them must depend on peak and total only through their sum."""
    return _Statistics.apply(*_inputs(loss))


def total(loss: Loss) -> Tensor:
    """The sum of the losses. Under a transform, a tensor does not tell whether it needs a gradient."""
    if has_transforms():
        return losses_of(statistics(loss)).sum()
    if torch.is_grad_enabled() or forward_state._current_level >= 0:  # a tangent is refused there
        return _Sum.apply(*_inputs(loss))
    return _compute(_inputs(loss), [False] * 3)[1]  # type: ignore[no-any-return]


def mean(total: Tensor, count: Tensor) -> Tensor:
    """Of no tokens it is NaN, with gradients of zero."""
    return (total / count.clamp_min(1)).masked_fill(count == 0, torch.nan)
