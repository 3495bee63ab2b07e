"""Autograd's node for the fused layers. An eager call makes one itself; otherwise the layer's operator does."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from matmill import _torch_internals as internals
from matmill._call.call import Call
from matmill._call.dispatch import AUTOGRAD, OPERATOR, dispatch_level
from matmill._fused import backward, checks, forward
from matmill._fused.backward import Found
from matmill._fused.layer import (
    ABSENT,
    BLOCK,
    EXPERTS,
    GATED,
    GRADIENT_PLACES,
    TENSOR_NAMES,
    Gradients,
    Layer,
    of_gate_and_up,
    tensors,
    with_tensors,
)
from matmill._fused.schemas import COMBINE, FORWARD, GATE_AND_UP, GATHER, THROUGH_DOWN, THROUGH_EXPERTS, arguments_of
from matmill._ops import autograd, derivatives
from matmill._ops.autograd import Below, Node
from matmill._ops.fake import is_transposed

_TENSORS = len(TENSOR_NAMES)
_NO_TENSORS = (None,) * _TENSORS


def refuse_second_derivative(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} has only first derivatives, but its gradient is being differentiated; for higher ones, write the "
        "layer with matmill.linear or matmill.ragged_matmul"
    )


def refuse_tangent(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} has no forward-mode derivatives; use reverse mode, or write the layer with matmill.linear or "
        "matmill.ragged_matmul"
    )


def eagerly(layer: Layer, for_gradients: bool) -> list[Tensor]:
    """Without an operator, so a profiler must be given the operator's event, and autocast must be kept out."""
    if not internals.profiler_state._is_profiler_enabled and not internals.has_autocast():
        return forward.PASSES[layer.kind](layer, for_gradients)
    given = [x for x in tensors(layer) if x is not None]
    with internals.profiler_event(f"matmill::{layer.kind}", given), internals.disable_autocast():
        return forward.PASSES[layer.kind](layer, for_gradients)


def _matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _named(needed: dict[str, bool], results: Sequence[Tensor]) -> Found:
    return {name: x for name, x in zip(needed, results, strict=True) if needed[name]}


class _Pass:
    """One backward pass. Unless it is `direct`, torch must see it, and it is made of operators that change no input."""

    def __init__(self, ctx: Any, gradients: Sequence[Any]) -> None:
        saved = ctx.saved_tensors
        self.layer, self.kept, self.wanted = with_tensors(ctx.layer, saved), list(saved[_TENSORS:]), ctx.wanted
        self.run = autograd.runner(ctx, gradients)
        self.direct = self.run is autograd.run and dispatch_level((gradients[0], *saved)) < AUTOGRAD
        self.is_last = self.direct and internals.release_saved_tensors(ctx)

    def _may_overwrite(self, slopes: Tensor) -> bool:
        """A hook on saved tensors may have kept the slopes, or have given them back in another form."""
        return self.is_last and slopes.is_contiguous() and internals.is_sole_owner(slopes)

    def _by_operator(
        self, x: Any, wanted: Gradients, changes: Tensor, offsets: Any = None, places: Any = None
    ) -> Found:
        if not any(wanted):
            return {}
        layer = self.layer._replace(kind=GATED, x=x)
        found = GATE_AND_UP(*arguments_of(layer), list(wanted), changes, offsets, places)
        return _named(backward.needed_of_gate_and_up(wanted), found)

    def _gate_and_up(self, changes: Tensor) -> Found:
        x, wanted = None if self.layer.x is None else _matrix(self.layer.x), of_gate_and_up(self.wanted)
        if not self.direct:
            return self._by_operator(x, wanted, changes)
        with internals.profiler_event(GATE_AND_UP.name(), [changes]):
            layer = self.layer._replace(kind=GATED, x=x, down=ABSENT)
            return backward.gated_linear(layer, wanted, changes, may_alias=True)

    def gated_linear(self, change: Tensor, dtype: torch.dtype) -> Found:
        slopes, change = self.kept.pop(), _matrix(change).unsqueeze(1)
        changes = (slopes.mul_(change) if self._may_overwrite(slopes) else slopes * change).to(dtype)
        del slopes
        return self._gate_and_up(changes)

    def _down(self, change: Tensor, h: Tensor | None) -> Found:
        down = self.layer.down
        given = {"b": down.values if self.wanted.down else None, "bias": down.bias if self.wanted.down_bias else None}
        metadata = {
            n: derivatives.Metadata(x.shape, x.dtype, is_transposed(x)) for n, x in given.items() if x is not None
        }
        call = Call(None if h is None else _matrix(h), linear=True, options=self.layer.options)
        found = Call(*derivatives.gradients(self.run, call, change, change, metadata))
        return {"down": found.b, "down_bias": found.bias}

    def gated_block(self, change: Tensor, dtype: torch.dtype) -> Found:
        change, down, options = _matrix(change), self.layer.down, self.layer.options
        found = self._down(change, self.kept.pop(0))  # which frees h
        if not any(of_gate_and_up(self.wanted)):
            return found
        slopes = self.kept.pop().contiguous()
        if self.direct:
            with internals.profiler_event(THROUGH_DOWN.name(), [change, slopes]):
                changes = backward.through_down(change, down, slopes, options, self._may_overwrite(slopes))
        else:
            changes = THROUGH_DOWN(change, slopes, *down, *options)
        del slopes
        return found | self._gate_and_up(changes)

    def _experts_by_operators(self, change: Tensor) -> Found:
        """The steps of `backward.experts`. What takes much memory lies between operators, where a compiler frees it."""
        layer, wanted, (offsets, places, *_) = self.layer, self.wanted, self.kept
        results = THROUGH_EXPERTS(*arguments_of(layer._replace(x=None)), list(wanted), change, *self.kept)
        found = _named(backward.needed_through_experts(wanted), results)
        if (changes := found.pop("changes", None)) is not None:
            only_x = Gradients(wanted.x, *[False] * (len(wanted) - 1))
            if layer.gating.joined is None:
                found |= self._by_operator(None, only_x, changes, offsets, places)
            rows = GATHER(layer.x, places) if wanted.gate or wanted.up else None
            found |= self._by_operator(rows, of_gate_and_up(wanted)._replace(x=False), changes, offsets)
            if layer.gating.joined is not None and wanted.x:
                found["x"] = COMBINE(self._by_operator(None, only_x, changes, offsets)["x"], places, None)
        if wanted.down:
            factors = found.pop("change_rows"), found.pop("weighted_h")
            found["down"] = backward.weight_gradient(layer.down.values, *factors, layer.options, offsets, self.run)
        return found

    def experts(self, change: Tensor, dtype: torch.dtype) -> Found:
        if not self.direct:
            return self._experts_by_operators(change)
        in_place = self._may_overwrite(self.kept[-1])
        with internals.profiler_event(THROUGH_EXPERTS.name(), [change]):
            return backward.experts(self.layer, self.wanted, change, self.kept, in_place)


_PASSES: dict[str, Callable[[_Pass, Tensor, torch.dtype], Found]] = {
    GATED: _Pass.gated_linear,
    BLOCK: _Pass.gated_block,
    EXPERTS: _Pass.experts,
}


class FusedLayer(Node):
    """Its inputs are a layer's tensors, the layer, and a `Below` or None.

    What the backward pass reads is among its outputs, so that a second derivative leads back here, and is refused.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        (layer, below), needs = inputs[_TENSORS:], ctx.needs_input_grad
        results = below() if below else eagerly(layer, True)
        ctx.eager, ctx.layer = below is None, with_tensors(layer, _NO_TENSORS)
        ctx.shape, ctx.dtype = layer.x.shape, layer.x.dtype
        ctx.wanted = wanted = Gradients(*[needs[place] for place in GRADIENT_PLACES])
        kept: list[Any] = results[1:]
        if layer.kind == BLOCK and kept and not wanted.down:
            kept[0] = None
        ctx.save_for_backward(layer.x if wanted.gate or wanted.up else None, *inputs[1:_TENSORS], *kept)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if any(each is not None for each in gradients[1:]):
            refuse_second_derivative(ctx.layer.kind)
        ordered: list[Any] = [None] * (_TENSORS + 2)
        if gradients[0] is not None:
            with internals.disable_autocast():
                found = _PASSES[ctx.layer.kind](_Pass(ctx, gradients), gradients[0], ctx.dtype)
            for name, place in zip(Gradients._fields, GRADIENT_PLACES, strict=True):
                ordered[place] = found.get(name)
            if ctx.wanted.x and len(ctx.shape) != 2:
                ordered[0] = ordered[0].view(ctx.shape)
        return tuple(ordered)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        refuse_tangent(ctx.layer.kind)


def record(layer: Layer, below: Below | None = None) -> Any:
    """Returns what the layer's forward pass does."""
    if torch.is_grad_enabled() and not (layer.gate.scales is layer.up.scales is layer.down.scales is None):
        checks.check_differentiable(layer)
    return FusedLayer.apply(*tensors(layer), layer, below)


def run(layer: Layer, level: int) -> Any:
    """The result of a layer that has been checked, by the way that its dispatch level asks for."""
    if level == OPERATOR:
        return FORWARD[layer.kind](*arguments_of(layer), False)[0]
    return (record(layer) if level == AUTOGRAD else eagerly(layer, False))[0]


class Undifferentiable(Node):
    """For an operator of a backward pass. Its inputs are a name for errors, a `Below`, and the operator's arguments."""

    @staticmethod
    def forward(ctx: Any, name: str, below: Below, *_: Any) -> Any:
        ctx.layer_name = name
        return below()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        refuse_second_derivative(ctx.layer_name)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        refuse_tangent(ctx.layer_name)
