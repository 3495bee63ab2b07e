"""The fused layers' forward passes, on real tensors that have been checked.

Each returns its result, followed under `for_gradients` by the new tensors that its backward pass reads.
"""

import math
from typing import Any

import torch
from torch import Tensor

from matmill import _native
from matmill._call import expert_rows, quantization, runtime
from matmill._call.arrays import Tensors
from matmill._call.call import Call, Gate
from matmill._fused import pairs
from matmill._fused.layer import BLOCK, EXPERTS, GATED, WEIGHT_TENSORS, Gating, Layer, Weight, hidden_size, is_eight_bit
from matmill._options import BACKEND, BATCH_INVARIANT, SM_LIMIT, Passed

_MOST_INDEXED = 64  # assignments
# About as many bytes can be read in the time that it takes to sort the rows.
_SPARE_BYTES_ON_GPU, _SPARE_BYTES_ON_CPU = 24_000_000, 2_000_000


def _quantized(x: Tensor, weight: Weight, options: Passed) -> tuple[Tensor, Tensor]:
    return quantization.quantize(x, weight.values.dtype, quantization.input_block(weight.scales), options[BACKEND])


def with_bias_for(weight: Weight, dtype: torch.dtype) -> Weight:
    """A product takes a bias of its result's type, or float32."""
    bias = weight.bias
    if bias is None or bias.dtype is dtype or bias.dtype is torch.float32:
        return weight
    return weight._replace(bias=bias.to(torch.promote_types(dtype, torch.float32)))


def _multiply(call: Call, weight: Weight) -> Any:
    """For an 8-bit weight it quantizes a, unless that comes with its scale."""
    if weight.scales is None or weight.format is not None or call.a_scale is not None:
        return runtime.multiply(call)
    if call.out_dtype is call.a.dtype and (result := _native.quantize_and_multiply(call)) is not None:
        return result
    q, scale = _quantized(call.a, weight, call.options)
    return runtime.multiply(call._replace(a=q, a_scale=scale))


def _gated(
    layer: Layer, x: Tensor, slopes: Tensor | None, offsets: Any = None, indexed: bool = False, x_scale: Any = None
) -> Any:
    (activation, limit, alpha, offset, joined), options = layer.gating, layer.options
    dtype = layer.out_dtype or layer.x.dtype
    gate, up = pairs.alike(layer.gate, layer.up) if joined is None else pairs.halves(layer.gate, joined)
    if gate.bias is not None:
        gate, up = with_bias_for(gate, dtype), with_bias_for(up, dtype)
    second = Gate(up.product(None, options), limit, alpha, offset, slopes)
    return _multiply(gate.product(x, options, x_scale, offsets, dtype, activation, second, indexed), gate)


def _down(layer: Layer, h: Tensor, offsets: Any = None, indexed: bool = False) -> Any:
    down = with_bias_for(layer.down, h.dtype)
    return _multiply(down.product(h, layer.options, None, offsets, h.dtype, None, None, indexed), down)


def _would_broadcast(weight: Weight) -> bool:
    return bool(weight.bias.shape != weight.values.shape[:1])


def unchecked(x: Any, gate: Weight, up: Weight, down: Weight | None, gating: Gating, options: Passed) -> Any:
    """The result of a gated product or a block without gradients, with little but the runtime's own checks.

    Returns None for any that is wrong or out of the ordinary. The longer way prepares those, or words the error.
    """
    activation, limit, alpha, offset, joined = gating
    try:
        if joined is not None and up.values is None and up.bias is None:
            gate, up = pairs.halves(gate, joined)
        elif joined is not None or gate[WEIGHT_TENSORS:] != up[WEIGHT_TENSORS:]:
            return None
        if not isinstance(x, Tensor) or (gate.bias is not None and _would_broadcast(gate)):
            return None
        dtype, second = x.dtype, Gate(up.product(None, options), limit, alpha, offset)
        h = _multiply(gate.product(x, options, None, None, dtype, activation, second), gate)
        if down is None:
            return h
        if down.values.dim() != 2 or (down.bias is not None and _would_broadcast(down)):
            return None
        return _multiply(down.product(h, options, None, None, dtype), down)
    except (TypeError, ValueError, AttributeError):
        return None


def new_slopes(layer: Layer) -> Tensor:
    rows = layer.expert_ids.numel() if layer.kind == EXPERTS else math.prod(layer.x.shape[:-1])
    return layer.x.new_empty(rows, 2, hidden_size(layer), dtype=layer.out_dtype)  # type: ignore[no-any-return]


def gated_linear(layer: Layer, for_gradients: bool) -> list[Tensor]:
    x, slopes = layer.x, new_slopes(layer) if for_gradients else None
    if x.dim() <= 2 or (x.numel() and x.is_contiguous()):
        h = _gated(layer, x, slopes)
    else:  # its rows must lie at one stride, and are copied if they do not
        h = _gated(layer, x.flatten(0, -2), slopes)
        h.resize_(*x.shape[:-1], h.shape[1])  # autograd would not let a view be changed in place
    return [h] if slopes is None else [h, slopes]


def gated_block(layer: Layer, for_gradients: bool) -> list[Tensor]:
    kept = gated_linear(layer, for_gradients)
    y = _down(layer, kept[0])
    return [y, *kept] if for_gradients else [y]


def _is_indexed(layer: Layer) -> bool:
    """Whether each assignment may read its expert by itself, because few of them are expected to share one.

    Those kernels have neither the same bits for any batch, nor a limit on their blocks.
    """
    (tokens, choices), experts = layer.expert_ids.shape, layer.gate.values.shape[0]
    if layer.options[BATCH_INVARIANT] or layer.options[SM_LIMIT] or not experts or tokens * choices > _MOST_INDEXED:
        return False
    repeats = tokens * choices - experts * (1 - max(1 - choices / experts, 0) ** tokens)
    size = layer.gate.values.nbytes * (1 if layer.gating.joined else 2) + layer.down.values.nbytes
    return bool(repeats * size <= experts * (_SPARE_BYTES_ON_CPU if layer.x.is_cpu else _SPARE_BYTES_ON_GPU))


def _sorted_hidden(layer: Layer, routes: expert_rows.Routes, slopes: Tensor | None) -> Any:
    x, scale = Tensors.view("x", layer.x), None
    if is_eight_bit(layer.gate):
        x, scale = _quantized(x, layer.gate, layer.options)
        scale = expert_rows.gather(scale, routes.places)
    x = expert_rows.gather(x, routes.places)
    return _gated(layer, x, slopes, routes.offsets, x_scale=scale)


def experts(layer: Layer, for_gradients: bool) -> list[Tensor]:
    dtype, count = layer.x.dtype, layer.gate.values.shape[0]
    ids = Tensors.view("expert_ids", layer.expert_ids, is_packed=True)
    weights = Tensors.view("expert_weights", layer.expert_weights)
    if not for_gradients and _is_indexed(layer):
        rows = _down(layer, _gated(layer, layer.x, None, ids, indexed=True), ids, indexed=True)
        return [expert_rows.combine(rows, ids, weights, dtype, count)]
    routes, slopes = expert_rows.route(ids, count), new_slopes(layer) if for_gradients else None
    h = _sorted_hidden(layer, routes, slopes)
    rows, kept = _down(layer, h, routes.offsets), [] if slopes is None else [*routes, h, slopes]
    del h
    return [expert_rows.combine(rows, routes.places, weights, dtype), *kept]


PASSES = {GATED: gated_linear, BLOCK: gated_block, EXPERTS: experts}
