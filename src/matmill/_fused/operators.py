"""Gives the fused layers' operators their kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from matmill._call.dispatch import dispatch_level, needs_gradient
from matmill._fused import autocast, autograd, backward, checks, fake, forward
from matmill._fused.layer import BLOCK, EXPERTS, GATED, Gradients, Layer, Weight, tensors
from matmill._fused.routing import distributed_for
from matmill._fused.schemas import FORWARD, GATE_AND_UP, THROUGH_DOWN, THROUGH_EXPERTS, arguments_of, layer_of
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
        needed = needs_gradient(*tensors(layer))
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
        return autograd.Undifferentiable.apply(name, below, *arguments)

    def differentiate(keys: Any, *arguments: Any) -> Any:
        return in_operator(record, arguments, operator, keys, arguments)

    def without_autocast(*arguments: Any) -> Any:
        with disable_autocast():
            return compute(*arguments)

    registration.register_kernels(operator, without_autocast, without_data, differentiate, each_sample(operator))


def _register_backward(kind: str, operator: Any, needed: Any, compute: Any, without_data: Any, operations: Any) -> None:
    """The last three take the layer, the wanted gradients, and the arguments that follow."""

    def parsed(arguments: Sequence[Any]) -> tuple[Any, ...]:
        layer, (wanted, *rest) = layer_of(kind, arguments)
        return layer, Gradients(*wanted), *rest

    def results(way: Any, *arguments: Any) -> tuple[Tensor, ...]:
        layer, wanted, change, *rest = parsed(arguments)
        found = way(layer, wanted, change, *rest)
        return tuple(found[name] if is_needed else change.new_empty(0) for name, is_needed in needed(wanted).items())

    register_undifferentiable(kind, operator, *(functools.partial(results, way) for way in (compute, without_data)))
    flops.add(operator, lambda *shapes, **_: operations(*parsed(shapes)))


def _gate_and_up(layer: Layer, wanted: Gradients, changes: Tensor, *routes: Any) -> backward.Found:
    offsets, places = (None if each is None else each.contiguous() for each in routes)
    return backward.gated_linear(layer, wanted, changes, offsets, places)


def _gate_and_up_operations(layer: Layer, wanted: Gradients, changes: Any, *_: Any) -> Any:
    return _operations(layer, changes[0], (wanted.x + wanted.gate, wanted.x + wanted.up, 0))


def _through_experts(layer: Layer, wanted: Gradients, change: Tensor, *kept: Tensor) -> backward.Found:
    return backward.through_experts(layer, wanted, change, list(kept), layer.gating.joined)


def _through_experts_operations(layer: Layer, wanted: Gradients, *_: Any) -> Any:
    return _operations(layer, math.prod(layer.expert_ids), (0, 0, any(wanted._replace(down_bias=False))))


def _through_down(change: Tensor, slopes: Tensor, *rest: Any) -> Tensor:
    return backward.through_down(change, Weight(*rest[:-4]), slopes.contiguous(), rest[-4:])


def register() -> None:
    for kind, operator in FORWARD.items():
        _register_forward(kind, operator)
    _register_backward(
        GATED, GATE_AND_UP, backward.needed_of_gate_and_up, _gate_and_up, fake.gradients, _gate_and_up_operations
    )
    _register_backward(
        EXPERTS, THROUGH_EXPERTS, backward.needed_through_experts, _through_experts, fake.through_experts,
        _through_experts_operations,
    )  # fmt: skip
    register_undifferentiable(BLOCK, THROUGH_DOWN, _through_down, lambda _, slopes, *__: slopes.new_empty(slopes.shape))
    flops.add(THROUGH_DOWN, lambda change, slopes, *_, **__: 2 * math.prod(change) * slopes[-1])
