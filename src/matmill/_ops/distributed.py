"""DTensors: each rank multiplies its own shards, and DTensor does all the communication.

The calls are taken apart above autograd, so the backward pass is made of the local products' gradients. Only a
process that has a DTensor loads this module.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from matmill import _native
from matmill._call import quantization
from matmill._call.call import Call, names
from matmill._ops import autograd, fake
from matmill._ops.activations import ACTIVATIONS
from matmill._ops.fake import Axis, is_one, is_transposed
from matmill._ops.schemas import QUANTIZE, is_grouped, problems
from matmill._plan.operands import OPERANDS

Placements = tuple[Placement, ...]


class Crossing(NamedTuple):
    """How a tensor and its gradient pass between a DTensor and this rank's part of it."""

    mesh: Any
    shape: Sequence[Any]
    transposed: bool
    local: Placements  # what this rank's part stands for
    local_gradient: Placements  # and the gradient of that part
    whole: Placements  # where a DTensor that is made of the part goes
    whole_gradient: Placements

    def of_gradient(self) -> "Crossing":
        return Crossing(*self[:3], self.local_gradient, self.local, self.whole_gradient, self.whole)


def _moved(x: DTensor, placements: Placements) -> DTensor:
    return x if tuple(x.placements) == placements else x.redistribute(placements=placements)


class _ToLocal(torch.autograd.Function):
    """Unlike `DTensor.to_local`, it can be differentiated twice."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, crossing: Crossing) -> Tensor:
        ctx.crossing = crossing
        local: Any = _moved(x, crossing.local).to_local()
        return (local.wait() if hasattr(local, "wait") else local).detach()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return distribute(gradients[0], ctx.crossing.of_gradient()), None


class _FromLocal(torch.autograd.Function):
    """Unlike `DTensor.from_local` in some versions, it sums a partial gradient of a partial result."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, crossing: Crossing) -> DTensor:
        ctx.crossing, shape = crossing, torch.Size(crossing.shape)
        local = local.mT.contiguous().mT if crossing.transposed else local.contiguous()
        order = [*range(len(shape) - 2), -1, -2] if crossing.transposed else range(len(shape))
        strides, step = [1] * len(shape), 1
        for d in reversed(order):
            strides[d], step = step, step * torch.sym_max(shape[d], 1)
        x = DTensor.from_local(local.detach(), crossing.mesh, crossing.local, shape=shape, stride=tuple(strides))
        return _moved(x, crossing.whole)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return localise(gradients[0], ctx.crossing.of_gradient()), None


localise: Callable[[Any, Crossing], Any] = _ToLocal.apply
distribute: Callable[[Any, Crossing], Any] = _FromLocal.apply


def summed(placements: Sequence[Placement]) -> Placements:
    return tuple(Replicate() if each.is_partial() else each for each in placements)


def split_dim(placement: Placement) -> int | None:
    """Strided shards and partial sums are first put together."""
    return placement.dim if type(placement) is Shard else None


def placements_of(shape: Sequence[Any], axes: Sequence[Axis], splits: Sequence[Axis | None]) -> Placements:
    """`splits` has the axis that each dimension of the mesh splits. A tensor is whole where it broadcasts."""
    own = {axis: d for d, axis in enumerate(axes) if not is_one(shape[d])}
    return tuple(Shard(own[axis]) if axis in own else Replicate() for axis in splits)


def to_local(x: Any, axes: Sequence[Axis], splits: Sequence[Axis | None]) -> Any:
    if not isinstance(x, DTensor):
        return x
    local = placements_of(x.shape, axes, splits)
    # Where every rank has all of x and does other work with it, its gradient is the sum of theirs.
    gradient = tuple(
        Partial() if axis is not None and each.is_replicate() else each
        for each, axis in zip(local, splits, strict=True)
    )
    own = tuple(x.placements)
    pairs = zip(own, local, gradient, summed(own), strict=True)
    returned = tuple(stays if before == after else back for before, after, stays, back in pairs)
    return localise(x, Crossing(x.device_mesh, x.shape, is_transposed(x), local, gradient, own, returned))


def _keeps_blocks(length: Any, parts: int) -> bool:
    """Whether equal shards of it start where blocks of scales do."""
    return bool(length % (parts * _native.SCALE_BLOCK) == 0)


def _choose_splits(call: Call, axes: dict[str, list[Axis]]) -> list[Axis | None]:
    """For each dimension of the mesh, the axis that an operand has split there; the larger one's, if both have."""
    operands = [(call.a, axes["a"]), (call.b, axes["b"])]
    lengths = {axis: n for x, own in operands for axis, n in zip(own, x.shape, strict=True) if not is_one(n)}
    blocked = {
        axis
        for name, own in axes.items()
        for axis, size in zip(own, getattr(call, name).shape, strict=True)
        if OPERANDS[name].role == "scale" and not is_one(size) and size != lengths[axis]
    }
    mesh = call.a.device_mesh
    splits: list[Axis | None] = []
    for index in range(mesh.ndim):
        offers = {}
        for x, own in operands:
            d = split_dim(x.placements[index])
            if d is not None and not is_one(x.shape[d]):
                parts = math.prod(mesh.size(i) for i, axis in enumerate([*splits, own[d]]) if axis == own[d])
                if own[d] not in blocked or _keeps_blocks(x.shape[d], parts):
                    offers[own[d]] = x.numel()
        splits.append(max(offers, key=offers.__getitem__, default=None))
    return splits


def check_mesh(named: Iterable[tuple[str, Any]]) -> None:
    given = [(name, x) for name, x in named if x is not None]
    leader, first = next((name, x) for name, x in given if isinstance(x, DTensor))
    for name, x in given:
        if isinstance(x, DTensor) and x.device_mesh != first.device_mesh:
            raise ValueError(f"{leader} is on {first.device_mesh} and {name} is on {x.device_mesh}; use one mesh")
        if not isinstance(x, DTensor) and (x.dim() > 0 or x.requires_grad):
            raise TypeError(f"{leader} is a DTensor and {name} is not; distribute it over the same mesh")


def _epilogue(total: Tensor, call: Call, dtype: torch.dtype) -> Tensor:
    if call.c is not None:  # at beta = 0 it is not read, but has a gradient
        c = call.c if call.beta else call.c.masked_fill(call.c.new_ones((), dtype=torch.bool), 0)
        total = total + c.to(total.dtype) * (call.beta if total.is_floating_point() else int(call.beta))
    if call.bias is not None:
        total = total + call.bias
    if call.activation is not None:
        total = ACTIVATIONS[call.activation].apply(total)
    return (total.round().clamp(-128, 127) if dtype == torch.int8 else total).to(dtype)


def multiply(call: Call) -> Any:
    if is_grouped(call):
        return [multiply(each) for each in problems(call)]
    if call.format is not None:
        raise NotImplementedError("a packed weight takes no DTensors; pack each rank's shard, and pass to_local()")
    if call.offsets is not None:
        raise NotImplementedError("ragged_matmul takes no DTensors; give each rank its own groups, by to_local()")
    check_mesh(zip(names(call), call, strict=False))
    dtype, shape = fake.result_dtype(call), fake.result_shape(call)
    autograd.check(call)
    axes, mesh = fake.axes(call), call.a.device_mesh
    splits = _choose_splits(call, axes)
    outer = [None if axis == "k" else axis for axis in splits]
    addends = [name for name in axes if OPERANDS[name].role == "addend"]  # they follow the sum over K
    local = call._replace(
        **{name: to_local(getattr(call, name), own, outer if name in addends else splits) for name, own in axes.items()}
    )

    placed = placements_of(shape, fake.result_axes(call), splits)
    partial = tuple(Partial() if axis == "k" else each for each, axis in zip(placed, splits, strict=True))
    whole = Crossing(mesh, shape, False, placed, placed, placed, placed)
    if "k" not in splits or (not addends and call.activation is None and dtype != torch.int8):
        return distribute(autograd.run(local), whole._replace(local=partial, whole=partial))

    # The epilogue follows the sum, which has the type that a kernel's epilogue would have.
    wide = dtype if dtype == torch.int32 else torch.float32
    if torch.float64 in (call.a.dtype, dtype) or (
        dtype == torch.int8 and call.a_scale is None and call.b_scale is None
    ):
        wide = torch.float64
    part = autograd.run(local._replace(**dict.fromkeys(addends), activation=None, out_dtype=wide))
    total = localise(distribute(part, whole._replace(local=partial)), whole)
    return distribute(_epilogue(total, local, dtype), whole)


def quantize(x: DTensor, dtype: torch.dtype, rows: int | None = 1, columns: int | None = None, *options: Any) -> Any:
    """Shards that would cut a block are gathered, so q and the scale are what one device would give."""
    autograd.check_quantize(x)
    fake.check_quantize(x, dtype, rows, columns)
    mesh, extents = x.device_mesh, [*[1] * x.dim(), rows, columns][-x.dim() :]
    splits: list[Axis | None] = []
    for placement in x.placements:
        d = split_dim(placement)
        if d is not None and extents[d] != 1:
            parts = math.prod(mesh.size(i) for i, axis in enumerate([*splits, d]) if axis == d)
            d = d if extents[d] is not None and _keeps_blocks(x.shape[d], parts) else None
        splits.append(d)
    dims = range(x.dim())
    q, scale = QUANTIZE(to_local(x, dims, splits), dtype, rows, columns, *options)

    def distributed(local: Tensor, shape: Sequence[Any], whole: Placements | None) -> Any:
        placed = placements_of(shape, dims, splits)
        return distribute(local, Crossing(mesh, shape, False, placed, placed, whole or placed, placed))

    scale_shape = quantization.scale_shape(x.shape, (rows, columns))
    return distributed(q, x.shape, summed(x.placements)), distributed(scale, scale_shape, None)
