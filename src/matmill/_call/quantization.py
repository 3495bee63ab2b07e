"""From the arguments of `quantize` to a call of the native runtime, and from 8-bit weights back to wide ones."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matmill import _native
from matmill._call import arguments, runtime
from matmill._call.arrays import DTYPE_NAMES, TORCH_DTYPES, Kind, Tensors, kind_of
from matmill._call.call import QuantizeCall
from matmill._plan.operands import SCALE_BLOCK
from matmill._plan.problem import BLOCK_EXTENTS

SMALLEST_SCALE = 2.0**-126  # so that it has a reciprocal, and a block of zeros stays zeros

_SOURCES = ("float16", "bfloat16", "float32", "float64")
_TORCH_SOURCES = {TORCH_DTYPES[DTYPE_NAMES.index(name)] for name in _SOURCES}
_TARGETS = ("int8", "float8_e4m3fn", "float8_e5m2")
_FLOAT32 = DTYPE_NAMES.index("float32")


def _target_code(kind: Kind, dtype: Any) -> int:
    try:
        if DTYPE_NAMES[code := kind.dtype_code(dtype)] in _TARGETS:
            return code
    except TypeError:
        pass
    prefix = "torch." if kind is Tensors else ""
    raise TypeError(f"dtype is {dtype!r}, but must be one of {', '.join(prefix + name for name in _TARGETS)}")


def _is_extent(x: Any) -> bool:
    return x is None or type(x) is int or isinstance(x, np.integer)


def _group_sizes(block: Any) -> tuple[int | None, int | None]:
    numbers = isinstance(block, (tuple, list)) and len(block) == 2 and _is_extent(block[0]) and _is_extent(block[1])
    if not numbers or block[0] not in BLOCK_EXTENTS or block[1] not in BLOCK_EXTENTS or block[0] == block[1] == 1:
        raise (ValueError if numbers else TypeError)(
            f"block is {block!r}, but must be a pair of 1, 128 or None for the whole dimension, other than (1, 1), "
            "such as (1, None), (None, 1), (1, 128), (128, 128) or (None, None)"
        )
    return block[0] and int(block[0]), block[1] and int(block[1])


def _blocks(length: int, extent: Any) -> int:
    return 1 if extent is None else (length + int(extent) - 1) // int(extent)


def scale_shape(shape: tuple[int, ...], block: Any) -> tuple[int, ...]:
    *batch, columns = shape
    if batch:  # a vector is a row
        batch[-1] = _blocks(batch[-1], block[0])
    return *batch, _blocks(columns, block[1])


def check(kind: Kind, x: Any, dtype: Any, block: Any) -> tuple[int, tuple[int | None, int | None]]:
    """Returns the code of `dtype`, and `block` in Python's own integers."""
    if kind is Tensors:
        Tensors.check_dense("x", x)
    if x.dtype not in _TORCH_SOURCES and str(x.dtype) not in _SOURCES:
        raise TypeError(f"x has dtype {x.dtype}, but must be one of {', '.join(_SOURCES)}")
    found = _target_code(kind, dtype), _group_sizes(block)
    if not x.ndim:
        raise ValueError("x has shape (), but needs at least one dimension")
    return found


def prepare(x: Any, dtype: Any, block: Any, backend: str | None = None) -> tuple[Any, Any, QuantizeCall]:
    """A new q and scale, and the call that fills them."""
    kind = kind_of(x)
    code, block = check(kind, x, dtype, block)
    source = kind.view("x", x)
    arguments.check_backend(backend, "x", x)
    q, q_view = kind.empty(x, x.shape, code)
    scale, scale_view = kind.empty(x, scale_shape(x.shape, block), _FLOAT32)
    return q, scale, QuantizeCall(source, q_view, scale_view, block, backend)


def quantize(x: Any, dtype: Any, block: Any, backend: str | None) -> tuple[Any, Any]:
    if backend is None and (found := _native.quantize_ordinary(x, dtype, block)):
        return found
    q, scale, call = prepare(x, dtype, block, backend)
    if 0 in x.shape:
        scale[...] = SMALLEST_SCALE
    elif not (arguments.is_native(x, backend) and _native.quantize(call)):
        runtime.triton_launcher().quantize(call)
    return q, scale


def input_block(weight_scale: Tensor, k_is_last: bool = True) -> tuple[int, int | None]:
    """How an 8-bit layer quantizes its input: by rows, and in blocks along K if its weight has those."""
    has_blocks = weight_scale.dim() > 1 and weight_scale.shape[-1 if k_is_last else -2] > 1
    return 1, SCALE_BLOCK if has_blocks else None


def dequantize(qweight: Tensor, weight_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Every float type holds the 8-bit values exactly, so it rounds once, and needs little other memory."""
    values, scale = qweight.to(dtype, copy=True), torch.atleast_2d(weight_scale)
    if scale.shape[-2] not in (1, values.shape[-2]):
        scale = scale.repeat_interleave(SCALE_BLOCK, -2)[..., : values.shape[-2], :]
    if scale.shape[-1] in (1, values.shape[-1]):
        return values.mul_(scale)
    whole = values.shape[-1] // SCALE_BLOCK
    values[..., : whole * SCALE_BLOCK].unflatten(-1, (whole, SCALE_BLOCK)).mul_(scale[..., :whole, None])
    if whole < scale.shape[-1]:
        values[..., whole * SCALE_BLOCK :].mul_(scale[..., whole:])
    return values
