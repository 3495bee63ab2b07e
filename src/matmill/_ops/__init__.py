"""Calls that torch must see: for gradients, autocast, profiling, tracing, transforms and tensor subclasses.

torch.compile traces this file, `autocast.cast` and `schemas.dispatch`. It sees the rest as operators.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from matmill import _options
from matmill._call import arguments, lists, quantization
from matmill._call.arrays import Tensors
from matmill._call.call import Call, names
from matmill._call.dispatch import AUTOGRAD, OPERATOR, dispatch_level
from matmill._ops import autocast, autograd, compute, registration
from matmill._ops.routing import distributed_for
from matmill._ops.schemas import FACTORS, QUANTIZE, dispatch, is_grouped, tensors
from matmill._torch_internals import profiler_event

registration.register()


def _named(call: Call) -> list[tuple[str, Any]]:
    """Every array of the call."""
    pairs = zip(names(call), call, strict=False)
    given = [(name, x) for code, (name, x) in enumerate(pairs) if x is not None or code in FACTORS]
    if is_grouped(call):
        return [(f"{name}[{index}]", x) for name, items in given for index, x in enumerate(items)]
    return given


def _checked(call: Call) -> Call:
    """Refuses what an operator's schema would, in better words."""
    for name, x in _named(call):
        Tensors.check_dense(name, x)
    return arguments.checked_settings(call, Tensors)


def _operate(call: Call) -> Any:
    """In inference mode the operator's kernel for autograd, which takes DTensors apart, would be passed over."""
    distributed = None if is_dynamo_compiling() else distributed_for(tensors(call))
    return distributed.multiply(call) if distributed else dispatch(call)


def _into_out(call: Call, level: int) -> Any:
    """As in torch, autocast leaves a call with `out` alone."""
    named = _named(call)
    for name, x in named:
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name} needs a gradient, which a call with out does not give; leave out, or use torch.no_grad()"
            )
    if level != OPERATOR:
        return compute.multiply_eagerly(call)
    outs = [(name, x) for name, x in named if name.startswith("out")]
    dtype = call.out_dtype or outs[0][1].dtype
    for name, x in outs:
        if x.dtype != dtype:
            raise TypeError(f"{name} has dtype {x.dtype}, but the result has {dtype}; make them agree")
    device, functional = autocast.device_type(call), call._replace(out=None, out_dtype=dtype)
    if device is None:
        results = _operate(functional)
    else:
        with torch.autocast(device, enabled=False):
            results = _operate(functional)
    pairs = list(zip(outs, results if is_grouped(call) else [results], strict=True))
    for (name, x), result in pairs:
        if x.shape != result.shape or x.device != result.device:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)} on {x.device}, but must have the result's shape "
                f"{tuple(result.shape)} on {result.device}"
            )
    for (_, x), result in pairs:
        x.copy_(result)
    return call.out


def multiply(call: Call, level: int) -> Any:
    """Below the level of an operator, the runtime's own checks are all that most calls need."""
    has_floats = type(call.alpha) is float and type(call.beta) is float
    if level == OPERATOR or is_grouped(call) or call.b is None or not has_floats:
        call = _checked(call)
    if call.out is not None:
        return _into_out(call, level)
    if level == OPERATOR:
        return _operate(autocast.cast(call))
    call = autocast.cast_eagerly(call)
    return autograd.record(call) if level == AUTOGRAD else compute.multiply_eagerly(call)


def multiply_lists(call: Call) -> list[Any]:
    out, call = call.out, lists.with_tuples(call)
    results = multiply(call, dispatch_level(tuple(tensors(call))))
    return out if isinstance(out, list) else list(results)


def quantize(x: Any, dtype: Any, block: Any, level: int) -> Any:
    if level < AUTOGRAD:
        with profiler_event(QUANTIZE.name(), [x]):
            return quantization.quantize(x, dtype, block, _options.passed()[_options.BACKEND])
    rows, columns = quantization.check(Tensors, x, dtype, block)[1]
    distributed = None if is_dynamo_compiling() else distributed_for([x])
    return (distributed.quantize if distributed else QUANTIZE)(x, dtype, rows, columns, *_options.passed())
