"""The loss's two inner operators, and the arguments that they share with the outer one. Their x is a matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from matmill._call import loss_chunks, loss_rows
from matmill._call.call import Call
from matmill._call.loss_rows import Criterion
from matmill._ops import batching, flops
from matmill._ops.schemas import LIBRARY, OPTIONS, define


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
    return *tensors_of(loss), p.format, p.group_size, p.in_features, *loss.criterion, *own, *p.options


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


def tensors_of(loss: Loss) -> tuple[Any, ...]:
    p = loss.product
    return p.a, p.b, p.bias, loss.target, p.b_scale, p.scales, p.zeros, p.global_scale


def differentiable(product: Call) -> tuple[Any, ...]:
    return product.a, product.b, product.bias


def _or_empty(gradients: loss_chunks.Gradients, beside: Tensor) -> list[Tensor]:
    return [beside.new_empty(0) if each is None else each for each in gradients]


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    loss, wanted = from_arguments(arguments, 1)
    statistics, gradients = loss_chunks.run(loss.product, loss.target, loss.criterion, wanted)
    return statistics, loss_rows.add_losses(statistics), *_or_empty(gradients, statistics)


def _forward_without_data(*arguments: Any) -> tuple[Tensor, ...]:
    loss, wanted = from_arguments(arguments, 1)
    statistics, gradients = loss_chunks.empty_results(loss.product, wanted)
    return statistics, statistics.new_empty(()), *_or_empty(gradients, statistics)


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


def _operations(x: Any, weight: Any, *rest: Any, **_: Any) -> Any:
    """For the flop counter, which gives shapes: the logits, and the gradients of x and the weight."""
    return 2 * x[0] * x[1] * weight[0] * (1 + sum(rest[_SHARED_COUNT - 2][:2]))


for _operator, _run, _run_without_data in (
    (FORWARD, _forward, _forward_without_data),
    (BACKWARD, _backward, _backward_without_data),
):
    flops.add(_operator, _operations)
    LIBRARY.impl(_operator, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _run_without_data, lib=LIBRARY)
    torch.library.register_vmap(_operator, batching.each_sample(_operator), lib=LIBRARY)
