"""From the arguments of `quantize` to a call of the native runtime."""

from typing import Any

import numpy as np

from matmill._call import arguments
from matmill._call.arrays import DTYPE_NAMES, Kind, NumpyArrays, Tensors
from matmill._options import Passed
from matmill._plan.problem import BLOCK_EXTENTS

SMALLEST_SCALE = 2.0**-126  # so that it has a reciprocal, and a block of zeros stays zeros

_SOURCES = ("float16", "bfloat16", "float32", "float64")
_TARGETS = ("int8", "float8_e4m3fn", "float8_e5m2")
_FLOAT32 = DTYPE_NAMES.index("float32")


def _target_code(kind: Kind, dtype: Any) -> int:
    try:
        if DTYPE_NAMES[code := kind.dtype_code(dtype)] in _TARGETS:
            return code
    except TypeError:
        pass
    prefix = "torch." * (kind is Tensors)
    raise TypeError(f"dtype is {dtype!r}, but must be one of {', '.join(prefix + name for name in _TARGETS)}")


def _is_extent(x: Any) -> bool:
    return x is None or type(x) is int or isinstance(x, np.integer)


def _grains(block: Any) -> tuple[int, int]:
    numbers = isinstance(block, (tuple, list)) and len(block) == 2 and _is_extent(block[0]) and _is_extent(block[1])
    if not numbers or block[0] not in BLOCK_EXTENTS or block[1] not in BLOCK_EXTENTS or block[0] == block[1] == 1:
        raise (ValueError if numbers else TypeError)(
            f"block is {block!r}, but must be a pair of 1, 128 or None for the whole dimension, other than (1, 1), "
            "such as (1, None), (None, 1), (1, 128), (128, 128) or (None, None)"
        )
    return BLOCK_EXTENTS.index(block[0]), BLOCK_EXTENTS.index(block[1])


def _blocks(length: int, extent: Any) -> int:
    return 1 if extent is None else (length + int(extent) - 1) // int(extent)


def scale_shape(shape: tuple[int, ...], block: Any) -> tuple[int, ...]:
    *batch, columns = shape
    if batch:  # a vector is a row
        batch[-1] = _blocks(batch[-1], block[0])
    return *batch, _blocks(columns, block[1])


def check(kind: Kind, x: Any, dtype: Any, block: Any) -> tuple[int, tuple[int, int]]:
    """Returns the code of `dtype`, and the grains of the scale."""
    if kind is Tensors:
        Tensors.check_dense("x", x)
    if str(x.dtype).removeprefix("torch.") not in _SOURCES:
        raise TypeError(f"x has dtype {x.dtype}, but must be one of {', '.join(_SOURCES)}")
    found = _target_code(kind, dtype), _grains(block)
    if not x.ndim:
        raise ValueError("x has shape (), but needs at least one dimension")
    return found


def parse(x: Any, dtype: Any, block: Any, passed: Passed | None = None) -> tuple[Any, Any, arguments.Call]:
    """A new q and scale, and the call that fills them."""
    kind: Kind = NumpyArrays if isinstance(x, np.ndarray) else Tensors
    code, grains = check(kind, x, dtype, block)
    source = kind.view("x", x)
    options = (arguments.options_for("x", x, passed)[0], *arguments.NO_OPTIONS[1:])  # only the back end matters
    q, q_view = kind.empty(x, x.shape, code)
    scale, scale_view = kind.empty(x, scale_shape(x.shape, block), _FLOAT32)
    return q, scale, (source, None, None, None, q_view, scale_view, None, None, *grains, options)


def quantize(x: Any, dtype: Any, block: Any, options: Passed | None = None) -> tuple[Any, Any]:
    q, scale, call = parse(x, dtype, block, options)
    if 0 in x.shape:
        scale[...] = SMALLEST_SCALE
    else:
        arguments.launch("quantize", call)
    return q, scale
