"""Whether torch must see a call. If not, it goes straight to the native runtime, which reads only memory."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from matmill import _native
from matmill._torch_internals import (
    DeviceContext,
    forward_state,
    function_modes,
    has_autocast,
    has_dispatch_modes,
    has_function_modes,
    has_transforms,
    is_tracing,
    profiler_state,
)

# Each asks for more than the one before. Only the last needs an operator, which costs several small products' time.
DIRECT, PROFILER, AUTOCAST, AUTOGRAD, OPERATOR = range(5)

_inspect, (_REQUIRES_GRAD, _NEEDS_OPERATOR, _NOT_A_TENSOR) = _native.inspect, range(1, 4)


def needs_gradient(*tensors: Any) -> bool:
    return is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def dispatch_level(arrays: tuple[Any, ...]) -> int:
    """How much of torch must see a Call, or one with these arrays. Any but the first may be None."""
    if is_dynamo_compiling():
        return OPERATOR if isinstance(arrays[0], Tensor) else DIRECT
    finding = _inspect(arrays)
    if finding == _NOT_A_TENSOR and not isinstance(arrays[0], Tensor):
        return DIRECT
    if (
        finding == _NEEDS_OPERATOR
        or has_dispatch_modes()
        or has_transforms()
        or is_tracing()
        or forward_state._current_level >= 0
        or (has_function_modes() and any(type(mode) is not DeviceContext for mode in function_modes()))
    ):
        return OPERATOR
    if finding == _REQUIRES_GRAD and is_grad_enabled():
        return AUTOGRAD
    if finding == _NOT_A_TENSOR:  # the direct way refuses such an array
        return DIRECT
    return AUTOCAST if has_autocast() else PROFILER if profiler_state._is_profiler_enabled else DIRECT
