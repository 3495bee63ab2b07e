"""Gives each operator its kernels."""

from typing import Any

import torch

from matmill._call import packed_gradient
from matmill._call.call import Call
from matmill._call.dispatch import AUTOGRAD, dispatch_level
from matmill._ops import autocast, autograd, batching, compute, fake, flops, quantized_linear, shortcut
from matmill._ops.routing import distributed_for
from matmill._ops.schemas import (
    LIBRARY,
    PACKED_GRADIENT,
    PRODUCTS,
    QUANTIZE,
    QUANTIZED_LINEAR,
    dispatch,
    from_arguments,
    tensors,
)
from matmill._torch_internals import disable_autocast, next_key

AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastPrivateUse1")
# If only these are left to run and nothing needs a gradient, a second pass through the dispatcher is spared.
_DEVICE_KEYS = (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)


def register_kernels(operator: Any, compute: Any, fake: Any, differentiate: Any, batch: Any) -> None:
    LIBRARY.impl(operator, compute, "CompositeExplicitAutograd")
    LIBRARY.impl(operator, differentiate, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    torch.library.register_vmap(operator, batch, lib=LIBRARY)


def _register_product(operator: Any) -> None:
    def run(*arguments: Any) -> Any:
        return compute.multiply(from_arguments(operator, arguments))

    def run_without_data(*arguments: Any) -> Any:
        return fake.multiply(from_arguments(operator, arguments))

    def differentiate(keys: Any, *arguments: Any) -> Any:
        call = from_arguments(operator, arguments)
        if next_key(keys.raw_repr()) in _DEVICE_KEYS and autograd.level_of(call) < AUTOGRAD:
            return compute.multiply(call)
        if distributed := distributed_for(tensors(call)):
            return distributed.multiply(call)
        return autograd.in_operator(autograd.record, call, operator, keys, arguments)

    def batch(info: Any, dims: Any, *arguments: Any) -> Any:
        return batching.multiply(
            info.batch_size, from_arguments(operator, arguments), from_arguments(operator, tuple(dims))
        )

    def cast(*arguments: Any) -> Any:
        """For a graph that was recorded without autocast, and runs under it."""
        call = autocast.cast(from_arguments(operator, arguments))
        with disable_autocast():
            return dispatch(call)

    register_kernels(operator, run, run_without_data, differentiate, batch)
    for key in AUTOCAST_KEYS:
        LIBRARY.impl(operator, cast, key)


def _register_gradient() -> None:
    def call_of(arguments: Any) -> Call:
        return from_arguments(PACKED_GRADIENT, tuple(arguments))

    def differentiate(keys: Any, *arguments: Any) -> Any:
        return autograd.in_operator(autograd.record_gradient, call_of(arguments), PACKED_GRADIENT, keys, arguments)

    register_kernels(
        PACKED_GRADIENT,
        lambda *arguments: packed_gradient.multiply(call_of(arguments)),
        lambda *arguments: fake.multiply_gradient(call_of(arguments)),
        differentiate,
        lambda info, dims, *arguments: batching.multiply_gradient(info.batch_size, call_of(arguments), call_of(dims)),
    )


def _differentiate_quantize(keys: Any, *arguments: Any) -> Any:
    if next_key(keys.raw_repr()) in _DEVICE_KEYS and dispatch_level(arguments[:1]) < AUTOGRAD:
        return compute.quantize(*arguments)
    if distributed := distributed_for(arguments[:1]):
        return distributed.quantize(*arguments)
    return autograd.in_operator(autograd.record_quantize, arguments[0], QUANTIZE, keys, arguments)


def register() -> None:
    for operator in PRODUCTS:
        _register_product(operator)
    _register_gradient()
    register_kernels(QUANTIZE, compute.quantize, fake.quantize, _differentiate_quantize, batching.quantize)
    register_kernels(QUANTIZED_LINEAR, *quantized_linear.KERNELS)
    flops.register()
    shortcut.register()
