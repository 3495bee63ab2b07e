"""`linear_cross_entropy`, from its checked arguments to the operator that graphs hold."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from matmill._call.arrays import sum_dtype
from matmill._call.call import Call
from matmill._call.dispatch import OPERATOR, dispatch_level, needs_gradient
from matmill._call.loss_chunks import count_targets
from matmill._call.loss_rows import Criterion, losses_of
from matmill._fused import loss_autograd, loss_checks
from matmill._fused.loss_operators import SHARED, Loss, arguments_of, differentiable, from_arguments, tensors_of
from matmill._ops import autocast, flops
from matmill._ops.registration import AUTOCAST_KEYS
from matmill._ops.routing import distributed_for
from matmill._ops.schemas import LIBRARY, OPTIONS, define
from matmill._torch_internals import after_autograd, below_autograd, disable_autocast, forward_state, has_transforms

LOSS = define(f"linear_cross_entropy({SHARED}, str reduction, {OPTIONS}) -> Tensor")


def _is_distributed(loss: Loss) -> bool:
    return distributed_for(tensors_of(loss)) is not None


def _reduced(loss: Loss, reduction: str) -> Tensor:
    is_plain = dispatch_level(tensors_of(loss)) != OPERATOR
    if not is_plain and _is_distributed(loss):
        from matmill._fused import loss_distributed

        return loss_distributed.reduced(loss, reduction)  # type: ignore[no-any-return]
    product, target, criterion = loss
    if (x := product.a).dim() != 2:
        tokens = math.prod(target.shape)
        loss = Loss(product._replace(a=x.reshape(tokens, x.shape[-1])), target.reshape(tokens), criterion)
    if reduction == "none":
        return losses_of(loss_autograd.statistics(loss)).view(target.shape)
    if reduction == "sum":
        return loss_autograd.total(loss)
    # Where the count can be read, a number saves the operations of `mean`, which take as long as a small loss.
    if is_plain and x.is_cpu and (count := count_targets(loss.target, criterion)):
        return loss_autograd.total(loss, count)
    return loss_autograd.mean(loss_autograd.total(loss), (target != criterion.ignore_index).sum())


def _cast(product: Call) -> Call:
    """An 8-bit layer takes its input as it comes."""
    return product if product.b_scale is not None else autocast.cast(product)


def cross_entropy(
    product: Call,
    target: Any,
    reduction: Any = "mean",
    ignore_index: Any = -100,
    label_smoothing: Any = 0.0,
    softcap: Any = None,
    scale: float = 1.0,
) -> Tensor:
    """Of the logits that a `linear` Call would give, times a positive `scale`. With a `b_scale`, x is quantized."""
    settings = loss_checks.checked_settings(reduction, ignore_index, label_smoothing, softcap)
    loss_checks.check_kinds(product, target)
    product = _cast(product)
    loss_checks.check_tensors(product, target)
    loss = Loss(product, target, Criterion(*settings, scale, 0, product.b.shape[0]))
    if not is_dynamo_compiling() and (
        dispatch_level((product.a, product.b, product.bias, target)) != OPERATOR
        or has_transforms()
        or _is_distributed(loss)
    ):
        return _reduced(loss, reduction)
    return LOSS(*arguments_of(loss, reduction))  # type: ignore[no-any-return]


def _run(*arguments: Any) -> Tensor:
    loss, reduction = from_arguments(arguments, 1)
    loss_checks.check_tensors(loss.product, loss.target)
    return _reduced(loss, reduction)


def _run_without_data(*arguments: Any) -> Tensor:
    (product, target, _), reduction = from_arguments(arguments, 1)
    return target.new_empty(target.shape if reduction == "none" else (), dtype=sum_dtype(product.a))  # type: ignore[no-any-return]


def _differentiate(keys: Any, *arguments: Any) -> Any:
    """Only a graph with a backward pass holds the inner operators."""
    loss, _ = from_arguments(arguments, 1)
    tensors = differentiable(loss.product)
    if needs_gradient(*tensors) or forward_state._current_level >= 0 or _is_distributed(loss):
        return _run(*arguments)
    with below_autograd():
        return LOSS.redispatch(after_autograd(keys), *arguments)


def _run_under_autocast(*arguments: Any) -> Any:
    """For a graph that was recorded without autocast."""
    loss, reduction = from_arguments(arguments, 1)
    loss = loss._replace(product=_cast(loss.product))
    with disable_autocast():
        return LOSS(*arguments_of(loss, reduction))


flops.add(LOSS, lambda x, weight, *_, **__: 2 * math.prod(x) * weight[0])
LIBRARY.impl(LOSS, _run, "CompositeExplicitAutograd")
LIBRARY.impl(LOSS, _differentiate, "Autograd", with_keyset=True)
torch.library.register_fake(LOSS, _run_without_data, lib=LIBRARY)
for _key in AUTOCAST_KEYS:
    LIBRARY.impl(LOSS, _run_under_autocast, _key)
