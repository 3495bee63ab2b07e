"""From the arguments of `quantize` to a call of the native runtime."""

import functools
from typing import Any

import numpy as np
import torch

from matmill import _calls, _native
from matmill._arrays import DTYPE_NAMES, Kind, NumpyArrays, Tensors
from matmill._backends.triton import UnknownConventionError
from matmill._options import Passed
from matmill._problem import BLOCK_EXTENTS, SCALE_BLOCK

SMALLEST_SCALE = 2.0**-126  # so that it has a reciprocal, and a block of zeros stays zeros

_SOURCES = ("float16", "bfloat16", "float32", "float64")
_TARGETS = ("int8", "float8_e4m3fn", "float8_e5m2")
_FLOAT32 = DTYPE_NAMES.index("float32")
_COMMON_BLOCKS = ((1, None), (1, SCALE_BLOCK))


def _target_code(kind: Kind, dtype: Any) -> int:
    try:
        if DTYPE_NAMES[code := kind.dtype_code(dtype)] in _TARGETS:
            return code
    except TypeError:
        pass
    prefix = "torch." * (kind is Tensors)
    raise TypeError(f"dtype is {dtype!r}, but must be one of {', '.join(prefix + name for name in _TARGETS)}")


def _grains(block: Any) -> tuple[int, int]:
    is_pair = isinstance(block, tuple | list) and len(block) == 2
    numbers = is_pair and all(each is None or type(each) is int or isinstance(each, np.integer) for each in block)
    if not numbers or block[0] not in BLOCK_EXTENTS or block[1] not in BLOCK_EXTENTS or block[0] == block[1] == 1:
        raise (ValueError if numbers else TypeError)(
            f"block is {block!r}, but must be a pair of 1, 128 or None for the whole dimension, other than (1, 1), "
            "such as (1, None), (None, 1), (1, 128), (128, 128) or (None, None)"
        )
    return BLOCK_EXTENTS.index(block[0]), BLOCK_EXTENTS.index(block[1])


def scale_shape(shape: tuple[int, ...], block: Any) -> tuple[int, ...]:
    pairs = zip(shape[-2:], block[-len(shape) :], strict=True)  # a vector is a row
    return (
        *shape[:-2],
        *(1 if extent is None else (length + int(extent) - 1) // int(extent) for length, extent in pairs),
    )


def check(kind: Kind, x: Any, dtype: Any, block: Any) -> tuple[int, tuple[int, int]]:
    """Returns the code of `dtype`, and the grains of the scale."""
    if kind is Tensors:
        Tensors.check_dense("x", x)
    if str(x.dtype).removeprefix("torch.") not in _SOURCES:
        raise TypeError(f"x has dtype {x.dtype}, but must be one of {', '.join(_SOURCES)}")
    found = _target_code(kind, dtype), _grains(block)
    if not x.shape:
        raise ValueError("x has shape (), but needs at least one dimension")
    return found


@functools.lru_cache(maxsize=1024, typed=True)
def _settings(source: Any, shape: Any, dtype: Any, rows: Any, columns: Any) -> tuple[int, tuple[int, int], Any]:
    """What `check` gives for such a tensor, and the shape of its scale. A quantised layer asks at every step."""
    like = torch.empty(shape, dtype=source, device="meta")
    return *check(Tensors, like, dtype, (rows, columns)), scale_shape(shape, (rows, columns))


def parse(x: Any, dtype: Any, block: Any, passed: Passed | None = None) -> tuple[Any, Any, _calls.Call]:
    """A new q and scale, and the call that fills them."""
    kind: Kind = NumpyArrays if isinstance(x, np.ndarray) else Tensors
    if kind is Tensors and type(dtype) is torch.dtype and type(block) is tuple and block in _COMMON_BLOCKS:
        Tensors.check_dense("x", x)
        code, grains, shape = _settings(x.dtype, x.shape, dtype, *block)
    else:
        (code, grains), shape = check(kind, x, dtype, block), scale_shape(x.shape, block)
    source = kind.view("x", x)
    options = (_calls.options_for("x", x, passed)[0], *_calls.NO_OPTIONS[1:])  # only the back end matters
    (q, q_view), (scale, scale_view) = (
        kind.empty(x, x.shape, code),
        kind.empty(x, shape, _FLOAT32),
    )
    return q, scale, (source, None, None, None, q_view, scale_view, None, None, *grains, options)


def run(call: _calls.Call) -> None:
    """Runs a parsed call that is not empty."""
    try:
        if _calls.is_native(call):
            return _native.quantize(call)
    except UnknownConventionError:
        pass
    from matmill._backends.triton import launcher

    return launcher.quantize(call)


def quantize(x: Any, dtype: Any, block: Any, options: Passed | None = None) -> tuple[Any, Any]:
    q, scale, call = parse(x, dtype, block, options)
    if 0 in x.shape:
        scale[...] = SMALLEST_SCALE
    else:
        run(call)
    return q, scale
