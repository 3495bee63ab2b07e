"""Whether torch must see a call. If not, it goes straight to the native runtime, which reads only memory."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from matmill._call.arrays import PLAIN_TENSORS

# Each asks for more than the one before. Only the last needs an operator, which costs several small products' time.
NOBODY, AUTOCAST, AUTOGRAD, DISPATCHER = range(4)

# Looked up once, as every call asks them.
_dispatch_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled
_transforms, _tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing
_any_autocast = torch._C._is_any_autocast_enabled


def watcher(first: Any, *others: Any) -> int:
    """Who is recording or rewriting what happens to these arguments. Any but the first may be None."""
    if is_dynamo_compiling() or type(first) not in PLAIN_TENSORS:
        return DISPATCHER if isinstance(first, Tensor) else NOBODY
    if (
        first.is_meta
        or _dispatch_modes()
        or _transforms()
        or _tracing()
        or forward_ad._current_level >= 0
        or (_function_modes() and any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()))
    ):
        return DISPATCHER
    gradients = is_grad_enabled()
    needed = gradients and first.requires_grad
    for x in others:
        if x is not None:
            if type(x) not in PLAIN_TENSORS:
                return DISPATCHER if isinstance(x, Tensor) else NOBODY  # the direct way refuses it
            if gradients and x.requires_grad:
                needed = True
    return AUTOGRAD if needed else AUTOCAST if _any_autocast() else NOBODY
