"""Whether torch must see a call. If not, it goes straight to the native runtime, which reads only memory."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from matmill import _native

# Each asks for more than the one before. Only the last needs an operator, which costs several small products' time.
DIRECT, AUTOCAST, AUTOGRAD, OPERATOR = range(4)

# Looked up once, as every call asks them.
_dispatch_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled
_transforms, _tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing
_any_autocast = torch._C._is_any_autocast_enabled
_inspect, (_REQUIRES_GRAD, _NEEDS_OPERATOR, _NOT_A_TENSOR) = _native.inspect, range(1, 4)


def dispatch_level(arrays: tuple[Any, ...]) -> int:
    """How much of torch must see a Call, or one with these arrays. Any but the first may be None."""
    if is_dynamo_compiling():
        return OPERATOR if isinstance(arrays[0], Tensor) else DIRECT
    finding = _inspect(arrays)
    if finding == _NOT_A_TENSOR and not isinstance(arrays[0], Tensor):
        return DIRECT
    if (
        finding == _NEEDS_OPERATOR
        or _dispatch_modes()
        or _transforms()
        or _tracing()
        or forward_ad._current_level >= 0
        or (_function_modes() and any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()))
    ):
        return OPERATOR
    if finding == _REQUIRES_GRAD and is_grad_enabled():
        return AUTOGRAD
    return AUTOCAST if _any_autocast() and finding != _NOT_A_TENSOR else DIRECT  # the direct way refuses such an array
