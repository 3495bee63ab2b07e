"""The derivatives of the products, as more products. `run` computes one, so that it can be differentiated again."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from matmill._ops.activations import ACTIVATIONS
from matmill._ops.fake import is_one, is_turned
from matmill._ops.schemas import OPTIONS, TENSORS, Product, grouped, names

Run = Callable[[Product], Any]


class Like(NamedTuple):
    """What a gradient must know of its tensor, which need not be kept."""

    shape: torch.Size
    dtype: torch.dtype
    turned: bool


Likes = Sequence[Like | None]  # for a, b, c and bias; None where no gradient is needed


def check(p: Product, changing: Sequence[bool], what: str) -> None:
    """Refuses a derivative by a tensor that has none."""
    for index, changes in enumerate(changing):
        if changes and (index >= 4 or p[index].itemsize == 1):
            raise NotImplementedError(f"{names(p)[index]} {what}, which a quantized product does not have; detach it")
        if changes and p.out_dtype in (torch.int8, torch.int32):
            raise NotImplementedError(
                f"{names(p)[index]} {what}, which an integer result cannot give; detach it, or ask for a float result"
            )


def _needs_input(activation: str) -> bool:
    return not ACTIVATIONS[activation].slope_from_result


def remember(p: Product, result: Tensor, needs: Sequence[bool]) -> tuple[Likes, tuple[Any, ...]]:
    """What `gradients` will need: the likes, and the tensors of the product that it reads followed by the result."""
    likes = [Like(x.shape, x.dtype, is_turned(x)) if needed else None for x, needed in zip(p, needs[:4], strict=False)]
    if p.activation is not None and _needs_input(p.activation):
        return likes, (*p[:TENSORS], None)
    a, b = p.a if needs[1] else None, p.b if needs[0] else None
    return likes, (a, b, None, None, None, None, p.offsets, result if p.activation else None)


def before_activation(p: Product, dtype: torch.dtype) -> Product:
    """What the activation saw was never stored, so it is computed again."""
    return p._replace(activation=None, out_dtype=dtype)


def _folded(x: Tensor, batch: Sequence[Any], rank: int) -> Tensor:
    """Joins to the rows each batch axis that `batch` lacks or has only once, so that the product sums over it."""
    if not batch:
        return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    x = x.expand(*[1] * (rank - x.dim()), *x.shape)
    extra = rank - 2 - len(batch)
    summed = [d for d in range(rank - 2) if d < extra or is_one(batch[d - extra])]
    kept = [1 if d in summed else x.shape[d] for d in range(extra, rank - 2)]
    rows = math.prod(x.shape[d] for d in summed) * x.shape[-2]
    order = [d for d in range(rank - 2) if d not in summed] + summed
    return x.permute(*order, rank - 2, rank - 1).reshape(*kept, rows, x.shape[-1])


def _product_for(like: Like, x: Tensor, y: Tensor, p: Product) -> Product:
    """`x.mT @ y`, summed over what the operand was broadcast along; transposed if the operand is."""
    if like.turned:
        x, y = y, x
    rank = max(x.dim(), y.dim())
    if rank > 2 and p.offsets is None:
        batch = like.shape[:-2]
        if len(batch) < rank - 2 or any(map(is_one, batch)):
            x, y = _folded(x, batch, rank), _folded(y, batch, rank)
    return Product(x.mT, y, None, None, None, None, p.offsets, p.alpha, 1.0, None, like.dtype, False, *p[OPTIONS:])


def _operand_products(p: Product, gradient: Tensor, likes: Likes) -> tuple[Product | None, Product | None]:
    a, b, like_a, like_b = p.a, p.b, likes[0], likes[1]
    like = like_a or like_b
    if like is None:
        return None, None
    if gradient.dtype != like.dtype:
        gradient = gradient.to(like.dtype)
    # A vector becomes a matrix. Of each operand there is the tensor, or its like, or both.
    if len((like_b or b).shape) == 1:
        b, gradient = None if b is None else b.unsqueeze(0 if p.linear else 1), gradient.unsqueeze(-1)
    if len((like_a or a).shape) == 1:
        a, gradient = None if a is None else a.unsqueeze(0), gradient.unsqueeze(-2)
    return (
        like_a and _product_for(like_a, gradient.mT, b if p.linear else b.mT, p),
        like_b and (_product_for(like_b, gradient, a, p) if p.linear else _product_for(like_b, a, gradient, p)),
    )


def _shaped(result: Tensor, like: Like) -> Tensor:
    return result.mT if like.turned else result.view(like.shape) if len(like.shape) == 1 else result


def _addend_gradient(gradient: Tensor, like: Like, factor: float) -> Tensor:
    if factor == 0:  # it was not read
        return gradient.new_zeros(like.shape, dtype=like.dtype)
    extra = gradient.dim() - len(like.shape)
    summed = [d for d in range(gradient.dim()) if d < extra or is_one(like.shape[d - extra])]
    dtype = torch.promote_types(gradient.dtype, like.dtype if factor == 1 else torch.float32)
    total = gradient.sum(summed, dtype=dtype).view(like.shape) if summed else gradient.to(dtype)
    return (total if factor == 1 else total * factor).to(like.dtype)


def _addend_gradients(run: Run, p: Product, gradient: Tensor, likes: Likes) -> list[Any]:
    c, bias = likes[2], likes[3]
    if bias and p.offsets is not None:  # the sum of each group's rows
        ones = gradient.new_ones(gradient.shape[0], 1)
        return [None, run(_product_for(bias._replace(turned=False), ones, gradient, p))[:, 0]]
    return [c and _addend_gradient(gradient, c, p.beta), bias and _addend_gradient(gradient, bias, 1)]


def _through_activation(run: Run, p: Product, result: Tensor, change: Tensor) -> Tensor:
    if p.activation is None:
        return change
    before = run(before_activation(p, change.dtype)) if _needs_input(p.activation) else result
    return ACTIVATIONS[p.activation].times_slope(change, before)


def gradients(run: Run, p: Product, result: Tensor, gradient: Tensor, likes: Likes) -> list[Any]:
    """Those of a, b, c and bias. The gradients of each ragged form are the other two forms."""
    gradient = _through_activation(run, p, result, gradient)
    pairs = zip(_operand_products(p, gradient, likes), likes, strict=False)
    operands = [product and like and _shaped(run(product), like) for product, like in pairs]
    return operands + _addend_gradients(run, p, gradient, likes)


def grouped_gradients(run: Run, items: Sequence[tuple[Product, Tensor, Tensor, Likes]]) -> list[list[Any]]:
    """`gradients` for each problem, with one grouped product for all those of a, and one for those of b."""
    ps, before, changes, likes = (list(column) for column in zip(*items, strict=True))
    if activation := ps[0].activation:
        if _needs_input(activation):
            before = run(before_activation(grouped(ps), changes[0].dtype))
        changes = list(map(ACTIVATIONS[activation].times_slope, changes, before))
    found = [[None, None, *_addend_gradients(run, *each)] for each in zip(ps, changes, likes, strict=True)]
    products = list(map(_operand_products, ps, changes, likes))
    for side in (0, 1):
        if needed := {index: product for index, pair in enumerate(products) if (product := pair[side])}:
            for index, result in zip(needed, run(grouped(list(needed.values()))), strict=True):
                found[index][side] = _shaped(result, likes[index][side])
    return found


def tangent(run: Run, p: Product, result: Tensor, tangents: Sequence[Any]) -> Tensor:
    """Of the result, from those of the product's tensors."""
    check(p, [x is not None for x in tangents], "has a tangent")
    a, b, c, bias = tangents[:4]
    bare = before_activation(p, result.dtype)._replace(c=None, bias=None)
    terms = [run(bare._replace(**{name: x})) for name, x in (("a", a), ("b", b)) if x is not None]
    if c is not None and p.beta != 0:
        terms.append(c * p.beta)
    if bias is not None and p.offsets is not None:  # a row for each group
        terms.append(run(bare._replace(a=bias.new_ones(p.a.shape[0], 1), b=bias[:, None], a_scale=None, b_scale=None)))
    elif bias is not None:
        terms.append(bias)
    return _through_activation(run, p, result, sum(terms, torch.zeros_like(result)).to(result.dtype))
