"""From the arguments of a public function to a call of the native runtime, which checks shapes and devices."""

import os
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch

from matmill import _native, _options
from matmill._arrays import TORCH_DTYPES, Kind, NumpyArrays, Tensors
from matmill._backends.triton import UnknownConventionError
from matmill._options import Passed

Array = TypeVar("Array", torch.Tensor, np.ndarray[Any, Any])
Call = tuple[Any, ...]  # the arrays of OPERANDS, and then what settings() lists, which ends with the options
LINEAR = -2
NO_OPTIONS = (0, False, False, 0)

_NDARRAY = np.ndarray
_NVIDIA = torch.version.hip is None  # ROCm's devices are called "cuda" too
_TRITON = _native.BACKENDS.index("triton")
_ACTIVATION_CODES = {name if code else None: code for code, name in enumerate(_native.ACTIVATIONS)}


def _number(name: str, value: Any) -> float:
    if not isinstance(value, (Real, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a real number")
    return float(value)


def _activation_code(activation: Any) -> int:
    if not isinstance(activation, str) or activation not in _ACTIVATION_CODES:
        error = ValueError if isinstance(activation, str) else TypeError
        raise error(f"activation is {activation!r}, but must be one of {', '.join(map(repr, _ACTIVATION_CODES))}")
    return _ACTIVATION_CODES[activation]


def _backend_code(backend: str, name: str, x: Any) -> int:
    device = x.device.type if isinstance(x, torch.Tensor) else "numpy"
    if backend == "cpu":
        fits, wanted = device in ("cpu", "numpy"), "on the CPU"
    elif backend == "hopper":
        fits, wanted = device == "cuda" and _NVIDIA, "on an NVIDIA GPU"
    else:
        fits = device != "numpy" and (device != "cpu" or os.environ.get("TRITON_INTERPRET") == "1")
        wanted = "on a GPU, or on the CPU with TRITON_INTERPRET=1"
    if not fits:
        place = "is a NumPy array" if device == "numpy" else f"is on {device}"
        raise ValueError(f"{name} {place}, but backend={backend!r} takes tensors {wanted}")
    return _native.BACKENDS.index(backend)


def options_for(name: str, x: Any, options: Passed | None = None) -> tuple[int, bool, bool, int]:
    """The `Options` of native/runtime/call.h, for a call whose first array is `x`. By default, from the thread's."""
    takes_tf32 = x.dtype is torch.float32 and not x.is_cpu
    options = options or _options.passed()
    if options is _options.UNSET and not takes_tf32:
        return NO_OPTIONS
    backend, allow_tf32, batch_invariant, sm_limit = options
    return (
        0 if backend is None else _backend_code(backend, name, x),
        takes_tf32 and (torch.backends.cuda.matmul.fp32_precision == "tf32" if allow_tf32 is None else allow_tf32),
        batch_invariant,
        sm_limit or 0,
    )


def scale_rule(name: str, operand: Any, k_is_last: bool) -> str:
    shape = tuple(operand.shape)
    return _native.scale_rule(name, (0, 0, _native.CPU, shape, shape), k_is_last)


def scale_view(kind: Kind, name: str, operand: Any, k_is_last: bool, scale: Any, suffix: str = "") -> Any:
    """The runtime checks the rest, but cannot read what is no array of a type that it knows."""
    own_name = f"{name}_scale{suffix}"
    is_array = isinstance(scale, kind.ARRAY)
    if is_array and scale.dtype == kind.FLOAT32:
        return kind.view(own_name, scale)
    if operand.itemsize > 1:
        raise TypeError(
            f"{own_name} is given, but {name}{suffix} has dtype {operand.dtype}; only int8 and float8 take scales"
        )
    if isinstance(scale, np.generic) and kind is NumpyArrays:
        raise TypeError(f"{own_name} is a NumPy scalar, not an array; pass np.asarray({own_name}, np.float32)")
    what = f"has dtype {scale.dtype}" if is_array else f"is a {type(scale).__name__}, not a {kind.ARRAY.__name__}"
    raise TypeError(f"{own_name} {what}; {scale_rule(name + suffix, operand, k_is_last)}")


def settings(
    kind: Kind,
    a: Any,
    alpha: Any,
    beta: Any,
    activation: Any,
    out_dtype: Any,
    linear: bool,
    options: Passed | None = None,
) -> Call:
    """What follows the arrays in a call."""
    return (
        None if out_dtype is None else kind.dtype_code(out_dtype),
        alpha if type(alpha) is float else _number("alpha", alpha),
        beta if type(beta) is float else _number("beta", beta),
        0 if activation is None else _activation_code(activation),
        linear,
        NO_OPTIONS if a is None else options_for("x" if linear else "a", a, options),
    )


def parse(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    bias: Any = None,
    activation: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    linear: bool = False,
    offsets: Any = None,
    options: Passed | None = None,
) -> tuple[Kind, Call]:
    """The kind of the arrays, and the tuple that `_native` takes. With `linear`, b is stored as (N, K)."""
    kind: Kind = NumpyArrays if isinstance(a, _NDARRAY) else Tensors
    view = kind.view
    arrays = (
        view("x" if linear else "a", a),
        view("weight" if linear else "b", b),
        None if c is None else view("c", c),
        None if bias is None else view("bias", bias),
        None if out is None else view("out", out),
        None if a_scale is None else scale_view(kind, "x" if linear else "a", a, True, a_scale),
        None if b_scale is None else scale_view(kind, "weight" if linear else "b", b, linear, b_scale),
        None if offsets is None else view("offsets", offsets),
    )
    return kind, arrays + settings(kind, a, alpha, beta, activation, out_dtype, linear, options)


def is_native(call: Call) -> bool:
    """Whether the native runtime can run it. Otherwise it is for Triton's own launcher."""
    a = call[0]
    return type(a) is tuple or (call[-1][0] != _TRITON if a.is_cpu else a.is_cuda and _NVIDIA)


def run(kind: Any, call: Call, out: Array | None, program: _native.Program | None = None) -> Array:
    """Runs a parsed call, with its cached plan unless `program` is given."""
    result: Any
    try:
        result = _native.multiply(call, kind.allocate, program) if is_native(call) else _run_by_triton(call)
    except UnknownConventionError:
        result = _run_by_triton(call)
    if out is None:
        return result  # type: ignore[no-any-return]
    kind.deliver(out, result)  # `result` is None, unless writing to `out` directly would have changed an input
    return out


def _run_by_triton(call: Call) -> torch.Tensor | None:
    from matmill._backends.triton import launcher

    return launcher.multiply(call)


def _find_program(signature: tuple[Any, ...]) -> _native.Program:
    from matmill import _planning  # only a GPU product needs the planner, so importing matmill does not load it

    return _planning.find_program(signature)


_native.connect(torch.Tensor.__dlpack_c_exchange_api__, TORCH_DTYPES, _find_program, torch.get_num_threads)
