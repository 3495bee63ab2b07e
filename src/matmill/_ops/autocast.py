"""Autocast: operands of 16 or 32 bits take its type."""

from typing import Any

import torch

from matmill._call.call import Call
from matmill._ops.schemas import FACTORS, is_grouped
from matmill._plan.operands import OPERANDS

_HALVES = (torch.float16, torch.bfloat16)
_ELEMENTWISE = tuple(code for code, operand in enumerate(OPERANDS.values()) if operand.is_elementwise)


def device_type(call: Call) -> str | None:
    """That of the product, if autocast is on there."""
    if not torch._C._is_any_autocast_enabled():
        return None
    first = call.a[0] if is_grouped(call) else call.a
    device = "cuda" if first.is_cuda else first.device.type
    return device if device != "meta" and torch.is_autocast_enabled(device) else None


def cast(call: Call) -> Call:
    device = device_type(call)
    if device is None or (call.a[0] if is_grouped(call) else call.a).dtype not in (*_HALVES, torch.float32):
        return call
    dtype = torch.get_autocast_dtype(device)

    def factor(x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return [factor(each) for each in x]
        return x.to(dtype) if x.dtype != dtype and x.dtype in (*_HALVES, torch.float32) else x

    def elementwise(x: Any) -> Any:
        """float32 goes with any result, so nothing is rounded."""
        if isinstance(x, (list, tuple)):
            return [elementwise(each) for each in x]
        return x.float() if x is not None and x.dtype in _HALVES and x.dtype != (call.out_dtype or dtype) else x

    fields = list(call)
    for code in FACTORS:
        fields[code] = factor(fields[code])
    for code in _ELEMENTWISE:
        fields[code] = elementwise(fields[code])
    return Call(*fields)
