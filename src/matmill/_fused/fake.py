"""What the fused layers' operators return, without data. Sizes may be symbols."""

import itertools

import torch
from torch import Tensor

from matmill._fused import forward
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


def gradients(layer: Layer, wanted: Gradients, change: Tensor) -> list[Tensor]:
    def gradient(name: str, x: Tensor) -> Tensor:
        if name == "x":
            return change.new_empty(change.shape[0], inputs_of(layer.gate))
        return (
            x.new_empty(x.mT.shape).mT if name in ("gate", "up", "down") and is_transposed(x) else x.new_empty(x.shape)
        )

    given = tensors(layer)
    named = zip(Gradients._fields, (given[place] for place in GRADIENT_PLACES), strict=True)
    return list(itertools.starmap(gradient, itertools.compress(named, wanted)))
