"""Fused layers with DTensors. As with the products, each rank runs the layer on its own shards, above autograd.

A dimension of the mesh may split the tokens, the hidden features between the products, or the experts.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from matmill._call.dispatch import OPERATOR, dispatch_level
from matmill._fused import autograd, checks
from matmill._fused.layer import (
    ABSENT,
    BLOCK,
    EXPERTS,
    GATED,
    TENSOR_NAMES,
    Layer,
    Weight,
    hidden_size,
    is_eight_bit,
    tensors,
    with_tensors,
)
from matmill._ops import distributed, quantized_linear
from matmill._ops.fake import Axis, is_one

HIDDEN, EXPERT = "hidden", "expert"  # an axis of the tokens is its number


def _axes(layer: Layer) -> list[list[Axis]]:
    """For each of the layer's tensors, what its dimensions stand for."""
    leading: list[Axis] = [EXPERT] if layer.kind == EXPERTS else []

    def of_weight(weight: Weight, rows: Axis, columns: Axis) -> list[list[Axis]]:
        whole = [*leading, rows, columns]
        return [whole, whole[:-1], [] if weight.scales is None else whole[len(whole) - weight.scales.dim() :], [], []]

    return [
        [*range(layer.x.dim() - 1), "input"], [0, "choice"], [0, "choice"], *of_weight(layer.gate, HIDDEN, "input"),
        *of_weight(layer.up, HIDDEN, "input"), *of_weight(layer.down, "output", HIDDEN),
    ]  # fmt: skip


def _can_split_hidden(layer: Layer) -> bool:
    """Shards would tear a joined weight's gate from its up, and might cut blocks of scales."""
    return layer.gating.joined is None and not any(
        scales is not None and scales.dim() >= -axis and scales.shape[axis] not in (1, values.shape[axis])
        for (values, _, scales, *_), axis in ((layer.gate, -2), (layer.up, -2), (layer.down, -1))
    )


def _choose_splits(layer: Layer, axes: list[list[Axis]]) -> list[Axis | None]:
    """For each dimension of the mesh, the axis along which x or a weight is sharded: that of the largest."""
    allowed = {*range(layer.x.dim() - 1), EXPERT, *([HIDDEN] if _can_split_hidden(layer) else [])}
    named = zip(TENSOR_NAMES, tensors(layer), axes, strict=True)
    factors = [(x, own) for name, x, own in named if name in ("x", "gate", "up", "down") and x is not None]
    splits: list[Axis | None] = []
    for index in range(layer.x.device_mesh.ndim):
        offers = {}
        for x, own in factors:
            d = distributed.split_dim(x.placements[index])
            if d is not None and not is_one(x.shape[d]) and own[d] in allowed:
                offers[own[d]] = x.numel()
        splits.append(max(offers, key=offers.__getitem__, default=None))
        allowed -= {EXPERT} & set(splits)  # the ids are shifted along one dimension only
    return splits


def _block(layer: Layer) -> Any:
    h = run(layer._replace(kind=GATED, down=ABSENT))
    call = layer.down.product(h, layer.options)
    return quantized_linear.multiply(call, OPERATOR) if is_eight_bit(layer.down) else distributed.multiply(call)


def run(layer: Layer) -> DTensor:
    if any(weight.format is not None for weight in (layer.gate, layer.up, layer.down)):
        raise NotImplementedError("a packed weight takes no DTensors; pack each rank's shard, and pass to_local()")
    distributed.check_mesh(zip(TENSOR_NAMES, tensors(layer), strict=True))
    checks.check(layer)
    if layer.kind == BLOCK:
        return _block(layer)  # type: ignore[no-any-return]
    x, axes, mesh = layer.x, _axes(layer), layer.x.device_mesh
    splits = _choose_splits(layer, axes)
    local = with_tensors(
        layer, [distributed.to_local(*each, splits) for each in zip(tensors(layer), axes, strict=True)]
    )
    for index, axis in enumerate(splits):
        if axis == EXPERT:  # those of other ranks are skipped
            share = -(-layer.gate.values.shape[0] // mesh.size(index))
            local = local._replace(expert_ids=local.expert_ids - share * mesh.get_local_rank(index))
        if axis == HIDDEN and (bias := local.down.bias) is not None:  # only the first rank adds it
            is_left_out = bias.new_full((), mesh.get_local_rank(index) > 0, dtype=torch.bool)
            local = local._replace(down=local.down._replace(bias=bias.masked_fill(is_left_out, 0)))

    def placement(axis: Axis | None) -> Any:
        if isinstance(axis, str):
            return Shard(x.dim() - 1) if layer.kind == GATED else Partial()
        return Replicate() if axis is None else Shard(axis)

    shape = (*x.shape[:-1], hidden_size(layer)) if layer.kind == GATED else x.shape
    placed = tuple(map(placement, splits))
    gradient = distributed.summed(placed)
    crossing = distributed.Crossing(mesh, shape, False, placed, gradient, placed, gradient)
    result = autograd.run(local, dispatch_level(tensors(local)))
    return distributed.distribute(result, crossing)  # type: ignore[no-any-return]
