"""Calls that torch must see: for gradients, autocast, tracing, transforms and tensor subclasses.

torch.compile traces this file, `autocast.cast` and `schemas.dispatch`. It sees the rest as operators.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from matmill import _options
from matmill._call import arguments, quantization
from matmill._call.arrays import Tensors
from matmill._call.dispatch import AUTOCAST, DISPATCHER, watcher
from matmill._call.lists import as_tuples
from matmill._ops import autocast, autograd, compute, registration
from matmill._ops.routing import distributed_for
from matmill._ops.schemas import QUANTIZE, TENSORS, Product, dispatch, is_grouped, names, tensors
from matmill._plan.problem import OUT

__all__ = ["Product", "multiply", "multiply_lists", "quantize"]

registration.register()


def _named(p: Product, out: Any) -> list[tuple[str, Any]]:
    """Every array of the call, with `out` last."""
    pairs = zip((*names(p), "out"), (*p[:TENSORS], out), strict=True)
    given = [(name, x) for index, (name, x) in enumerate(pairs) if x is not None or index < 2]
    if is_grouped(p):
        return [(f"{name}[{index}]", x) for name, items in given for index, x in enumerate(items)]
    return given


def _checked(p: Product, out: Any) -> Product:
    """Refuses what an operator's schema would, in better words."""
    for name, x in _named(p, out):
        Tensors.check_dense(name, x)
    alpha, beta = arguments.settings(Tensors, None, p.alpha, p.beta, p.activation, p.out_dtype, p.linear)[1:3]
    return p._replace(alpha=alpha, beta=beta)


def _operate(p: Product) -> Any:
    """In inference mode the operator's kernel for autograd, which takes DTensors apart, would be passed over."""
    distributed = None if is_dynamo_compiling() else distributed_for(tensors(p))
    return distributed.multiply(p) if distributed else dispatch(p)


def _into(out: Any, p: Product, level: int) -> Any:
    """As in torch, autocast leaves a call with `out` alone."""
    named = _named(p, out)
    for name, x in named:
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name} needs a gradient, which a call with out does not give; leave out, or use torch.no_grad()"
            )
    if level != DISPATCHER:
        return compute.multiply(p, out)
    outs = [(name, x) for name, x in named if name.startswith("out")]
    dtype = p.out_dtype or outs[0][1].dtype
    for name, x in outs:
        if x.dtype != dtype:
            raise TypeError(f"{name} has dtype {x.dtype}, but the result has {dtype}; make them agree")
    device = autocast.device_type(p)
    if device is None:
        results = _operate(p._replace(out_dtype=dtype))
    else:
        with torch.autocast(device, enabled=False):
            results = _operate(p._replace(out_dtype=dtype))
    pairs = list(zip(outs, results if is_grouped(p) else [results], strict=True))
    for (name, x), result in pairs:
        if x.shape != result.shape or x.device != result.device:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)} on {x.device}, but must have the result's shape "
                f"{tuple(result.shape)} on {result.device}"
            )
    for (_, x), result in pairs:
        x.copy_(result)
    return out


def multiply(p: Product, out: Any, level: int) -> Any:
    """`level` is the call's watcher. Below an operator's, the runtime's own checks are all that most calls need."""
    if level == DISPATCHER or is_grouped(p) or p.b is None or type(p.alpha) is not float or type(p.beta) is not float:
        p = _checked(p, out)
    if out is not None:
        return _into(out, p, level)
    p = autocast.cast(p)
    return _operate(p) if level == DISPATCHER else compute.multiply(p) if level == AUTOCAST else autograd.record(p)


def multiply_lists(lists: tuple[Any, ...], alpha: Any, beta: Any, activation: Any, out_dtype: Any) -> list[Any]:
    a, b, c, bias, out, a_scale, b_scale = as_tuples(lists)
    p = Product(a, b, c, bias, a_scale, b_scale, None, alpha, beta, activation, out_dtype, False, *_options.passed())
    results = multiply(p, out, watcher(*tensors(p), *(out or ())))
    return lists[OUT] if isinstance(lists[OUT], list) else list(results)


def quantize(x: Any, dtype: Any, block: Any) -> Any:
    quantization.check(Tensors, x, dtype, block)
    rows, columns = (None if extent is None else int(extent) for extent in block)
    distributed = None if is_dynamo_compiling() else distributed_for([x])
    return (distributed.quantize if distributed else QUANTIZE)(x, dtype, rows, columns, *_options.passed())
