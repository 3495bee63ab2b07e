"""The loss's autograd functions, which are made of its inner operators. Their x is a matrix.

A sum of losses computes its gradients with the logits, and the backward pass only scales them. Where each token has a
gradient of its own, the backward pass computes the logits again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from matmill._call import loss_chunks, loss_rows
from matmill._call.arrays import Tensors
from matmill._call.dispatch import OPERATOR, dispatch_level
from matmill._call.loss_rows import losses_of
from matmill._fused.loss_operators import (
    BACKWARD,
    FORWARD,
    TENSORS,
    Loss,
    arguments_of,
    differentiable,
    from_arguments,
    tensors_of,
)
from matmill._ops.autograd import Node
from matmill._torch_internals import (
    disable_autocast,
    forward_state,
    has_transforms,
    is_legacy_batched,
    is_sole_owner,
    release_saved_tensors,
)

_NONE_WANTED = [False] * 3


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


def _final(gradients: Sequence[Any], *causes: Tensor) -> Sequence[Any]:
    if not torch.is_grad_enabled():
        return gradients
    return [x if x is None else _Final.apply(x, *causes) for x in gradients]


def _over(x: Tensor, count: int) -> Tensor:
    return x if count == 1 else x / count


def _compute(loss: Loss, wanted: Sequence[bool], count: int = 1) -> tuple[Tensor, Tensor, Sequence[Tensor | None]]:
    """The results of FORWARD, with the sum over `count`.

    The operator costs as much as a small loss, and so is called only if torch must see it.
    """
    if dispatch_level(tensors_of(loss)):
        statistics, total, *sums = FORWARD(*arguments_of(loss, list(wanted)))
        return statistics, _over(total, count), [x if wants else None for x, wants in zip(sums, wanted, strict=True)]
    statistics, gradients = loss_chunks.run(loss.product, loss.target, loss.criterion, wanted)
    return statistics, loss_rows.add_losses(statistics, count), gradients


class _Statistics(_Function):
    """Its inputs are the tensors of `arguments_of`, and a function that puts other tensors before its settings."""

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _compute(*from_arguments(inputs[-1](inputs[:TENSORS], _NONE_WANTED), 1))[0]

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


def _factor(gradient: Tensor, count: int) -> Any:
    """As `loss_rows.rescale` takes it. Only the CPU has a count other than 1."""
    gradient = Tensors.view("the gradient", gradient)
    return gradient.item() / count if gradient.is_cpu else gradient.detach()


class _Sum(Node):
    """Of the losses, over a count. Its other inputs are those that `differentiable` gives. No transform sees it.

    The statistics are a second result only for `_final`, as the caller may change the first in place.
    """

    @staticmethod
    def forward(ctx: Any, loss: Loss, count: int, *tensors: Any) -> Any:
        statistics, total, sums = _compute(loss, ctx.needs_input_grad[2:], count)
        ctx.count, ctx.dtypes = count, [None if x is None else x.dtype for x in tensors]
        ctx.save_for_backward(*sums, statistics)
        ctx.set_materialize_grads(False)
        return total, statistics

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if (gradient := gradients[0]) is None:
            return (None,) * len(ctx.needs_input_grad)
        *sums, statistics = ctx.saved_tensors
        if dispatch_level((gradient, *sums)) == OPERATOR or is_legacy_batched(gradient):
            with torch.no_grad():
                factor = _over(gradient, ctx.count)
                found = [x if x is None else (x * factor).to(dtype) for x, dtype in zip(sums, ctx.dtypes, strict=True)]
        else:
            factor, is_last = _factor(gradient, ctx.count), release_saved_tensors(ctx)
            found = []
            for dtype in ctx.dtypes:
                x = sums.pop(0)
                if is_own := is_last and x is not None and x.dtype is dtype:
                    x = x.detach()  # so that a hook that has kept the very same tensor counts as another owner
                found.append(x if x is None else loss_rows.rescale(x, factor, dtype, is_own and is_sole_owner(x)))
        return None, None, *_final(found, statistics, gradient)

    jvp = staticmethod(_Function.jvp)


def statistics(loss: Loss) -> Tensor:
    """Those of _call/loss_rows.py. Whatever is made of them must depend on peak and total only through their sum."""
    options = loss.product.options
    settings = arguments_of(loss)[TENSORS : -len(options)]
    return _Statistics.apply(*tensors_of(loss), lambda tensors, *own: (*tensors, *settings, *own, *options))


def total(loss: Loss, count: int = 1) -> Tensor:
    """The sum of the losses, over `count`. Under a transform, a tensor does not tell whether it needs a gradient."""
    if has_transforms():
        return _over(losses_of(statistics(loss)).sum(), count)
    if torch.is_grad_enabled() or forward_state._current_level >= 0:  # a tangent is refused there
        return _Sum.apply(loss, count, *differentiable(loss.product))[0]  # type: ignore[no-any-return]
    return _compute(loss, _NONE_WANTED, count)[1]


def mean(total: Tensor, count: Tensor) -> Tensor:
    """Of no tokens it is NaN, with gradients of zero."""
    return (total / count.clamp_min(1)).masked_fill(count == 0, torch.nan)
