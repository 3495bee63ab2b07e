"""Which tensors a converted layer multiplies on matmill. It gives any other to PyTorch, as the original layer did."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, strided
from torch.fx import Proxy

from matmill._call.arrays import ORDINARY_TENSORS
from matmill._torch_internals import has_dispatch_modes

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# These subclasses stand for dense tensors, and take matmill's operators. Names spare us their private modules.
_STAND_INS = ("DTensor", "AsyncCollectiveTensor", "FakeTensor", "FunctionalTensor")

is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_making_graph() -> bool:
    """Whether make_fx is recording."""
    if torch.compiler.is_dynamo_compiling() or not has_dispatch_modes():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def can_multiply(*tensors: Any) -> bool:
    """The first is the input. Any other may be None."""
    for each in tensors:
        if each is None:
            continue
        if type(each) not in ORDINARY_TENSORS:
            if isinstance(each, Proxy):
                return True
            if not isinstance(each, Tensor) or type(each).__name__ not in _STAND_INS:
                return False
        if each.layout is not strided:
            return False
    x = tensors[0]
    return x is not None and not x.is_nested and x.dtype in FLOATS


def fault_of(parameter: Tensor) -> str | None:
    """Why a module with this parameter cannot be converted."""
    if type(parameter) not in ORDINARY_TENSORS and type(parameter).__name__ != "DTensor":
        return f"a parameter is a {type(parameter).__name__}"
    if parameter.layout != strided:
        return "a parameter is sparse"
    return None if parameter.dtype in FLOATS else f"a parameter has dtype {parameter.dtype}"


def place_of(tensor: Tensor) -> Hashable:
    """Tied tensors have one place, even where load_state_dict(assign=True) has made them two Parameters."""
    address = tensor.data_ptr() if type(tensor) in ORDINARY_TENSORS and tensor.layout == strided else 0
    return (tensor.device, address) if address else id(tensor)
