"""Autocast: operands of 16 or 32 bits take its type."""

from typing import Any

import torch

from matmill._ops.schemas import Product, is_grouped

_HALVES = (torch.float16, torch.bfloat16)


def device_type(p: Product) -> str | None:
    """That of the product, if autocast is on there."""
    if not torch._C._is_any_autocast_enabled():
        return None
    first = p.a[0] if is_grouped(p) else p.a
    device = "cuda" if first.is_cuda else first.device.type
    return device if device != "meta" and torch.is_autocast_enabled(device) else None


def cast(p: Product) -> Product:
    device = device_type(p)
    if device is None or (p.a[0] if is_grouped(p) else p.a).dtype not in (*_HALVES, torch.float32):
        return p
    dtype = torch.get_autocast_dtype(device)

    def operand(x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return [operand(each) for each in x]
        return x.to(dtype) if x.dtype != dtype and x.dtype in (*_HALVES, torch.float32) else x

    def addend(x: Any) -> Any:
        """float32 goes with any result, so nothing is rounded."""
        if isinstance(x, (list, tuple)):
            return [addend(each) for each in x]
        return x.float() if x is not None and x.dtype in _HALVES and x.dtype != (p.out_dtype or dtype) else x

    return Product(operand(p.a), operand(p.b), addend(p.c), addend(p.bias), *p[4:])
