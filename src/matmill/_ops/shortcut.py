"""Lets a graph's call of an operator pass the dispatcher by, where that would only hand it on to the device's kernel.

The dispatcher converts every argument to C++ and back, which takes several times as long as a small product.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from matmill._call import packed_gradient, runtime
from matmill._call.call import Call
from matmill._call.dispatch import dispatch_level
from matmill._native import call_of_operator, quantize_and_multiply
from matmill._ops import autograd, compute, quantized_linear
from matmill._ops.schemas import (
    ARGUMENTS,
    GROUPED,
    MATMUL,
    PACKED,
    PACKED_GRADIENT,
    PLACES,
    QUANTIZE,
    QUANTIZED_LINEAR,
    RAGGED,
    from_arguments,
)
from matmill._torch_internals import intercept_calls, thread_adds_dispatch_keys

# From the arguments and the keywords to the result, or to None if torch must see the call.
Directly = Callable[[tuple[Any, ...], dict[str, Any]], Any]
_QUANTIZE_ARGUMENTS = frozenset(ARGUMENTS[QUANTIZE])


def _single_product(operator: Any, needed: str, multiply: Callable[[Call], Any] = runtime.multiply) -> Directly:
    """`needed` is the field without which its Call would be that of another operator."""
    places, place = PLACES[operator], Call._fields.index(needed)

    def directly(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        call = call_of_operator(places, arguments, keywords)
        fits = isinstance(call.a, Tensor) and call[place] is not None
        return multiply(call) if fits and not dispatch_level(call) else None

    return directly


def _grouped_product(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    call = from_arguments(GROUPED, arguments, **keywords)
    return compute.multiply(call) if call.a and isinstance(call.a[0], Tensor) and not autograd.level_of(call) else None


def _quantize(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    is_direct = arguments and isinstance(arguments[0], Tensor) and not dispatch_level(arguments[:1])
    fits = is_direct and _QUANTIZE_ARGUMENTS.issuperset(keywords)
    return compute.quantize(*arguments, **keywords) if fits else None


def _quantized_linear(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    call = quantized_linear.call_of(*arguments, **keywords)
    return None if dispatch_level(call) else quantize_and_multiply(call)


def add(operator: Any, directly: Directly) -> None:
    def call(dispatcher: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            return operator(*arguments, **keywords)
        try:
            result = None if thread_adds_dispatch_keys() else directly(arguments, keywords)
        except (TypeError, RuntimeError):  # the dispatcher unwraps a tensor that has no memory, or words the error
            result = None
        return dispatcher(*arguments, **keywords) if result is None else result

    intercept_calls(operator, call)


def register() -> None:
    add(MATMUL, _single_product(MATMUL, "b"))
    add(RAGGED, _single_product(RAGGED, "offsets"))
    add(PACKED, _single_product(PACKED, "format"))
    add(PACKED_GRADIENT, _single_product(PACKED_GRADIENT, "format", packed_gradient.multiply))
    add(GROUPED, _grouped_product)
    add(QUANTIZE, _quantize)
    add(QUANTIZED_LINEAR, _quantized_linear)
