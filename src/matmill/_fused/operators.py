"""Gives the fused layers' operators their kernels."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from matmill._call.dispatch import dispatch_level
from matmill._fused import autocast, autograd, backward, checks, fake, forward
from matmill._fused.layer import BLOCK, EXPERTS, GATED, Gradients, Layer, Weight, tensors
from matmill._fused.routing import distributed_for
from matmill._fused.schemas import BACKWARD, FORWARD, THROUGH_DOWN, arguments_of, layer_of
from matmill._ops import flops, registration, shortcut
from matmill._ops.autograd import Below, in_operator
from matmill._ops.batching import each_sample
from matmill._ops.schemas import ARGUMENTS, LIBRARY
from matmill._torch_internals import disable_autocast


def _operations(layer: Layer, rows: Any, uses: Sequence[int]) -> Any:
    """The layer has shapes for tensors. `uses` counts the products that each of gate, up and down takes part in."""
    sizes = [
        0 if values is None else values[-2] * (values[-1] if format is None else in_features)
        for values, *_, format, _, in_features in (layer.gate, layer.up, layer.down)
    ]
    return 2 * rows * sum(size * count for size, count in zip(sizes, uses, strict=True))


def _register_forward(kind: str, operator: Any) -> None:
    count, compute = len(ARGUMENTS[operator]), forward.PASSES[kind]

    def checked(way: Callable[[Layer, bool], Any], *arguments: Any) -> Any:
        layer, (for_gradients,) = layer_of(kind, arguments)
        checks.checked_gating(layer.gating)
        checks.check(layer)
        return way(layer, for_gradients)

    def differentiate(keys: Any, *arguments: Any) -> Any:
        layer, (for_gradients,) = layer_of(kind, arguments)
        if distributed := distributed_for(layer):
            return [distributed.run(layer)]
        needed = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors(layer))
        results = in_operator(autograd.record, layer, operator, keys, (*arguments[:-1], for_gradients or needed))
        return list(results if for_gradients else results[:1])

    def cast(*arguments: Any) -> Any:
        layer, rest = layer_of(kind, arguments)
        layer = autocast.cast(layer)
        with disable_autocast():
            return operator(*arguments_of(layer), *rest)

    def directly(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if keywords or len(arguments) != count:
            return None
        layer, (for_gradients,) = layer_of(kind, arguments)
        if dispatch_level(tensors(layer)):
            return None
        if kind != EXPERTS and not for_gradients and layer.out_dtype is None:
            down = layer.down if kind == BLOCK else None
            result = forward.unchecked(layer.x, layer.gate, layer.up, down, layer.gating, layer.options)
            if result is not None:
                return [result]
        checks.check(layer)
        return compute(layer, for_gradients)

    def operations(*shapes: Any, **_: Any) -> Any:
        """As if no assignment were skipped."""
        layer = layer_of(kind, shapes)[0]
        return _operations(layer, math.prod(layer.expert_ids if kind == EXPERTS else layer.x[:-1]), (1, 1, 1))

    kernels = functools.partial(checked, compute), functools.partial(checked, fake.results), differentiate
    registration.register_kernels(operator, *kernels, each_sample(operator))
    for key in registration.AUTOCAST_KEYS:
        LIBRARY.impl(operator, cast, key)
    shortcut.add(operator, directly)
    flops.add(operator, operations)


def register_undifferentiable(name: str, operator: Any, compute: Any, without_data: Any) -> None:
    """For an operator of the backward pass of the function `name`."""

    def record(arguments: Sequence[Any], below: Below) -> Any:
        result = autograd.Undifferentiable.apply(name, below, *arguments)
        return list(result) if isinstance(result, tuple) else result

    def differentiate(keys: Any, *arguments: Any) -> Any:
        return in_operator(record, arguments, operator, keys, arguments)

    def without_autocast(*arguments: Any) -> Any:
        with disable_autocast():
            return compute(*arguments)

    registration.register_kernels(operator, without_autocast, without_data, differentiate, each_sample(operator))


def _register_backward(kind: str, operator: Any) -> None:
    def parsed(arguments: Sequence[Any]) -> tuple[Layer, Gradients, Any, list[Tensor]]:
        layer, (wanted, change, *kept) = layer_of(kind, arguments)
        return layer, Gradients(*wanted), change, kept

    def compute(*arguments: Any) -> list[Tensor]:
        layer, wanted, change, kept = parsed(arguments)
        if kind == GATED:
            found = backward.gated_linear(layer, wanted, change)
        else:
            found = backward.experts(layer, wanted, change, kept)
        return [found[name] for name in itertools.compress(Gradients._fields, wanted)]

    def operations(*shapes: Any, **_: Any) -> Any:
        layer, wanted, change, _kept = parsed(shapes)
        uses = wanted.x + wanted.gate, wanted.x + wanted.up, any(wanted._replace(down_bias=False)) + wanted.down
        return _operations(layer, math.prod(layer.expert_ids) if kind == EXPERTS else change[0], uses)

    register_undifferentiable(kind, operator, compute, lambda *arguments: fake.gradients(*parsed(arguments)[:3]))
    flops.add(operator, operations)


def _through_down(change: Tensor, slopes: Tensor, *rest: Any) -> Tensor:
    return backward.through_down(change, Weight(*rest[:-4]), slopes.contiguous(), rest[-4:])


def register() -> None:
    for kind, operator in FORWARD.items():
        _register_forward(kind, operator)
    for kind, operator in BACKWARD.items():
        _register_backward(kind, operator)
    register_undifferentiable(BLOCK, THROUGH_DOWN, _through_down, lambda _, slopes, *__: slopes.new_empty(slopes.shape))
    flops.add(THROUGH_DOWN, lambda change, slopes, *_, **__: 2 * math.prod(change) * slopes[-1])
