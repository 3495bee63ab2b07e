"""Autograd's nodes. An eager call makes one itself; otherwise the operator does, as torch's own operators do.

`torch.library.register_autograd` would do neither forward mode, where it drops tangents, nor `torch.func`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad
from torch.autograd.function import _SingleLevelFunction

from matmill._call.dispatch import AUTOGRAD, DISPATCHER, watcher
from matmill._ops import compute, derivatives
from matmill._ops.schemas import TENSORS, Product, dispatch, grouped, is_grouped, problems, tensors

Below = Callable[[], Any]  # what an operator does once autograd has seen it


def run(p: Product) -> Any:
    """Computes a product in the cheapest way that shows it to its watcher."""
    level = watcher(*(tensors(p) if is_grouped(p) else p[:TENSORS]))
    return dispatch(p) if level == DISPATCHER else record(p) if level == AUTOGRAD else compute.multiply(p)


def _one_at_a_time(p: Product) -> Any:
    return [dispatch(each) for each in problems(p)] if is_grouped(p) else dispatch(p)


def _runner(ctx: Any, gradients: Sequence[Any]) -> derivatives.Run:
    """Some tensors of a backward pass have a plain type but no memory: those that a finished transform saved, lazy
    zeros, and those of `is_grads_batched`, whose vmap takes no lists."""
    runner = run if ctx.eager else dispatch
    for x in gradients:
        if x is not None and torch._C._functorch.is_legacy_batchedtensor(x):
            return _one_at_a_time
        if x is not None and (not torch._C._has_storage(x) or x._is_zerotensor()):
            runner = dispatch
    return runner


def _primals(saved: Sequence[Any]) -> list[Any]:
    return [x if x is None else forward_ad.unpack_dual(x, level=0).primal for x in saved]


@contextlib.contextmanager
def _forward_mode() -> Iterator[None]:
    """torch turns it off for `jvp`, which would hide the tangent's products from any outer `torch.func.jvp`."""
    with forward_ad._set_fwd_grad_enabled(True), torch._C._DisableAutocast():
        yield


def _pieces(items: Sequence[Any], length: int) -> list[Sequence[Any]]:
    return [items[start : start + length] for start in range(0, len(items), length)]


class _Node(_SingleLevelFunction):
    """A Function would hand a transform's tensors to torch.func. This acts on one level; `Below` does the rest."""

    apply: Callable[..., Any]
    _compiled_autograd_key = staticmethod(Function._compiled_autograd_key)


class Matmul(_Node):
    """A dense or a ragged product. Its inputs are the product's tensors, its other fields, and a `Below` or None."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.settings, below = inputs[TENSORS:]
        ctx.eager, p = below is None, Product._make(inputs[:TENSORS] + ctx.settings)
        result = below() if below else compute.multiply(p)
        ctx.likes, kept = derivatives.remember(p, result, ctx.needs_input_grad)
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(False)
        if below:
            ctx.save_for_forward(*p[:TENSORS], result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if gradients[0] is None:
            return (None,) * (TENSORS + 2)
        *kept, result = ctx.saved_tensors
        p = Product(*kept, *ctx.settings)
        with torch._C._DisableAutocast():
            found = derivatives.gradients(_runner(ctx, gradients), p, result, gradients[0], ctx.likes)
        return *found, None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        with _forward_mode():
            *primals, result = _primals(ctx.saved_tensors)
            return derivatives.tangent(dispatch, Product(*primals, *ctx.settings), result, tangents[:TENSORS])


class GroupedMatmul(_Node):
    """The same, with the tensors of one problem after another."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.settings, below = inputs[-2:]
        ctx.eager, items = below is None, [Product(*each, *ctx.settings) for each in _pieces(inputs[:-2], TENSORS)]
        results = below() if below else compute.multiply(grouped(items))
        needs = _pieces(ctx.needs_input_grad[:-2], TENSORS)
        ctx.likes, kept = zip(*map(derivatives.remember, items, results, needs), strict=True)
        ctx.save_for_backward(*(x for each in kept for x in each))
        ctx.set_materialize_grads(False)
        if below:
            ctx.save_for_forward(*(x for p, y in zip(items, results, strict=True) for x in (*p[:TENSORS], y)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        items = {
            index: (Product(*kept, *ctx.settings), result, gradients[index], ctx.likes[index])
            for index, (*kept, result) in enumerate(_pieces(ctx.saved_tensors, TENSORS + 1))
            if gradients[index] is not None and any(ctx.likes[index])
        }
        with torch._C._DisableAutocast():
            each = derivatives.grouped_gradients(_runner(ctx, gradients), list(items.values())) if items else []
        found = [None] * (len(gradients) * TENSORS + 2)
        for index, four in zip(items, each, strict=True):
            found[index * TENSORS : index * TENSORS + 4] = four
        return tuple(found)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        with _forward_mode():
            pairs = zip(_pieces(_primals(ctx.saved_tensors), TENSORS + 1), _pieces(tangents, TENSORS), strict=False)
            return tuple(
                derivatives.tangent(dispatch, Product(*primals, *ctx.settings), result, its)
                for (*primals, result), its in pairs
            )


class Quantize(_Node):
    """Only so that a tangent is noticed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, below: Below) -> Any:
        return below()

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("x has a tangent, which quantize does not have; pass x.detach()")


_matmul, _grouped_matmul, _quantize = Matmul.apply, GroupedMatmul.apply, Quantize.apply  # looked up once


def check(p: Product) -> None:
    """The runtime itself refuses scales on wider operands, and a float addend to an int32 result."""
    if (p.a.itemsize == 1 or p.out_dtype is torch.int8) and torch.is_grad_enabled():
        derivatives.check(p, [x is not None and x.requires_grad for x in p[:TENSORS]], "needs a gradient")


def record(p: Product, below: Below | None = None) -> Any:
    if not is_grouped(p):
        check(p)
        return _matmul(*p[:TENSORS], p[TENSORS:], below)
    items = list(problems(p))
    for each in items:
        check(each)
    return list(_grouped_matmul(*(x for each in items for x in each[:TENSORS]), p[TENSORS:], below))


def check_quantize(x: Tensor) -> None:
    if x.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "x needs a gradient, which quantize does not have; call it under torch.no_grad(), or pass x.detach()"
        )


def record_quantize(x: Tensor, below: Below) -> Any:
    check_quantize(x)
    return _quantize(x, below)


def in_operator(recorder: Callable[[Any, Below], Any], subject: Any, operator: Any, keys: Any, arguments: Any) -> Any:
    """An operator's kernel for autograd."""
    backward, forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def below() -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def below_this_level() -> Any:
        """A Function turns both modes off, but outer transforms have yet to see the call."""
        with torch.set_grad_enabled(backward), forward_ad._set_fwd_grad_enabled(forward):
            return below()

    if not backward and not forward:
        return below()
    if not torch._C._are_functorch_transforms_active():
        return recorder(subject, below)
    with enable_single_level_autograd_function():
        return recorder(subject, below_this_level)
