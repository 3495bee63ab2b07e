"""The loss of DTensors. Each rank takes its own tokens and classes, and only numbers for each token are joined."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from matmill._call.call import names
from matmill._call.loss_rows import losses_of
from matmill._fused import loss_autograd
from matmill._fused.loss_operators import Loss, differentiable
from matmill._ops import distributed
from matmill._ops.distributed import Crossing
from matmill._ops.fake import Axis, is_one

Splits = Sequence[Axis | None]  # for each dimension of the mesh: "n" for the classes, or a dimension of the target


def _split(x: DTensor, weight: DTensor, index: int) -> Axis | None:
    if distributed.split_dim(weight.placements[index]) == 0 and not is_one(weight.shape[0]):
        return "n"
    d = distributed.split_dim(x.placements[index])
    return d if d is not None and d < x.dim() - 1 and not is_one(x.shape[d]) else None


def _first_class(classes: Any, mesh: Any, splits: Splits) -> Any:
    """Of this rank. Shards are cut as by `torch.chunk`."""
    first = 0
    for index, place in enumerate(mesh.get_coordinate()):
        if splits[index] == "n":
            size = (classes + mesh.size(index) - 1) // mesh.size(index)
            before = torch.sym_min(size * place, classes)
            first, classes = first + before, torch.sym_min(size, classes - before)
    return first


def _crossing(mesh: Any, shape: Sequence[Any], axes: Sequence[Axis], splits: Splits) -> Crossing:
    placed = distributed.placements_of(shape, axes, splits)
    return Crossing(mesh, shape, False, placed, placed, placed, placed)


def _joined(part: Tensor, whole: Crossing, among: Sequence[bool], operation: str = "sum") -> Tensor:
    """The parts of the ranks along those dimensions of the mesh."""
    partial = tuple(Partial(operation) if joins else each for each, joins in zip(whole.local, among, strict=True))
    return distributed.localise(distributed.distribute(part, whole._replace(local=partial)), whole)  # type: ignore[no-any-return]


def reduced(loss: Loss, reduction: str) -> Any:
    product, target, criterion = loss
    if product.format is not None:
        raise NotImplementedError("a packed weight takes no DTensors; pass x.to_local() and target.to_local()")
    if not any(isinstance(each, DTensor) for each in differentiable(product)):
        raise TypeError("target is a DTensor and x is not; distribute x and weight over the same mesh")
    distributed.check_mesh(zip(names(product), product, strict=False))
    mesh, shape = product.a.device_mesh, target.shape
    if not isinstance(target, DTensor):
        target = DTensor.from_local(target, mesh, [Replicate()] * mesh.ndim)
    elif target.device_mesh != mesh:
        raise ValueError(f"x is on {mesh} and target is on {target.device_mesh}; use one mesh")

    splits, tokens = [_split(product.a, product.b, index) for index in range(mesh.ndim)], list(range(len(shape)))
    axes: dict[str, list[Axis]] = {"a": [*tokens, "k"], "b": ["n", "k"], "b_scale": ["n", "k"], "bias": ["n"]}
    parts = {name: distributed.to_local(getattr(product, name), own, splits) for name, own in axes.items()}
    own = distributed.to_local(target, tokens, splits)
    count = math.prod(own.shape)
    parts["a"] = parts["a"].reshape(count, product.a.shape[-1])
    criterion = criterion._replace(first=_first_class(criterion.classes, mesh, splits))
    local, is_counted = Loss(product._replace(**parts), own.reshape(count), criterion), own != criterion.ignore_index

    of_classes, of_tokens = [axis == "n" for axis in splits], [isinstance(axis, int) for axis in splits]
    each, scalar = _crossing(mesh, shape, tokens, splits), _crossing(mesh, (), (), splits)
    if any(of_classes):
        peak, total, picked = loss_autograd.statistics(local).view(3, *own.shape).unbind()
        highest = _joined(peak.detach(), each, of_classes, "max")
        sums = torch.stack([(peak.detach() - highest + total).exp(), picked])
        powers, picked = _joined(sums, _crossing(mesh, (2, *shape), ["k", *tokens], splits), of_classes).unbind()
        losses = ((highest - picked) + powers.log()).where(is_counted, 0)
    elif reduction == "none":
        losses = losses_of(loss_autograd.statistics(local)).view(own.shape)
    else:
        losses = loss_autograd.total(local)
    if reduction == "none":
        return distributed.distribute(losses, each)
    total = _joined(losses.sum(), scalar, of_tokens)
    if reduction == "mean":
        total = loss_autograd.mean(total, _joined(is_counted.sum(), scalar, of_tokens))
    return distributed.distribute(total, scalar)
