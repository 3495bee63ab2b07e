"""What the fused layers' operators return, without data. Sizes may be symbols."""

from typing import Any

import torch
from torch import Tensor

from matmill._fused import backward, forward
from matmill._fused.layer import (
    BLOCK,
    EXPERTS,
    GATED,
    GRADIENT_PLACES,
    Gradients,
    Layer,
    hidden_size,
    inputs_of,
    tensors,
)
from matmill._ops.fake import is_transposed


def results(layer: Layer, for_gradients: bool) -> list[Tensor]:
    x, size = layer.x, hidden_size(layer)
    columns = size if layer.kind == GATED else layer.down.values.shape[-2]
    made = [x.new_empty(*x.shape[:-1], columns, dtype=layer.out_dtype)]
    if not for_gradients:
        return made
    slopes = forward.new_slopes(layer)
    if layer.kind == BLOCK:
        made.append(x.new_empty(*x.shape[:-1], size))
    if layer.kind == EXPERTS:
        made += [
            x.new_empty(shape, dtype=torch.int32) for shape in (layer.gate.values.shape[:1], layer.expert_ids.shape)
        ]
        made.append(x.new_empty(slopes.shape[0], size))
    return [*made, slopes]


def gradients(layer: Layer, wanted: Gradients, change: Tensor, _: Any, places: Tensor | None) -> backward.Found:
    def gradient(name: str, x: Tensor) -> Tensor:
        if name == "x":
            return change.new_empty((change if places is None else places).shape[0], inputs_of(layer.gate))
        return x.new_empty(x.mT.shape).mT if name in ("gate", "up") and is_transposed(x) else x.new_empty(x.shape)

    given = tensors(layer)
    named = zip(Gradients._fields, GRADIENT_PLACES, wanted, strict=True)
    return {name: gradient(name, given[place]) for name, place, is_wanted in named if is_wanted}


def through_experts(layer: Layer, wanted: Gradients, change: Tensor, *kept: Tensor) -> backward.Found:
    h, slopes = kept[2:]

    def result(name: str) -> Tensor:
        if name == "changes":
            return backward.new_changes(slopes, layer.gating.joined)
        if name == "change_rows":
            return change.new_empty(h.shape[0], change.shape[1])
        like: Tensor = {"expert_weights": layer.expert_weights, "down_bias": layer.down.bias, "weighted_h": h}[name]
        return like.new_empty(like.shape)

    return {name: result(name) for name, needed in backward.needed_through_experts(wanted).items() if needed}
