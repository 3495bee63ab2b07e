"""The offsets of a ragged product, which kernels read as int32."""

from typing import Any

import numpy as np
import torch

from matmill._call.arrays import NumpyArrays, kind_of

_INTEGERS = (torch.int8, torch.int16, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_LAST_END = 2**31 - 1


def int32_offsets(a: Any, b: Any, offsets: Any) -> Any:
    """An end that int32 cannot hold must not wrap around into one that looks right."""
    kind = kind_of(a, b)
    if isinstance(offsets, kind.ARRAY) and offsets.dtype == kind.INT32:
        return offsets
    sizes = () if torch.compiler.is_compiling() else (*getattr(a, "shape", ()), *getattr(b, "shape", ()))
    if any(type(size) is int and size > _LAST_END for size in sizes):
        raise ValueError("offsets reach only to 2^31 - 1, but an operand has a longer axis; multiply it in parts")
    if isinstance(offsets, np.ndarray) and kind is NumpyArrays and offsets.dtype.kind in "iu":
        return offsets.astype(np.int64).clip(-_LAST_END, _LAST_END).astype(np.int32)
    if isinstance(offsets, torch.Tensor) and kind is not NumpyArrays and offsets.dtype in _INTEGERS:
        return offsets.long().clamp(-_LAST_END, _LAST_END).int()
    what = f"has dtype {offsets.dtype}" if isinstance(offsets, kind.ARRAY) else f"is a {type(offsets).__name__}"
    raise TypeError(f"offsets {what}, but must be a {kind.ARRAY.__name__} of integers, with the end of each group")
