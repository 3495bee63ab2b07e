"""From the arguments of a public function to a call of the native runtime, which checks shapes and devices."""

import os
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch

from matmill import _native, _options
from matmill._backends.triton import UnknownConventionError
from matmill._call.arrays import EMPTY_ON_CPU, PLAIN_TENSORS, TORCH_DTYPES, Kind, NumpyArrays, Tensors
from matmill._options import Passed
from matmill._plan.problem import OPERANDS, OUT

Array = TypeVar("Array", torch.Tensor, np.ndarray[Any, Any])
# Both have the arrays of OPERANDS, and then out_dtype, alpha, beta, activation, linear and the options. They are plain
# tuples, as a named one is slow to make.
Arguments = tuple[Any, ...]  # as the user gave them
Call = tuple[Any, ...]  # as the runtime reads them
NO_OPTIONS = (0, False, False, 0)

_LINEAR_NAMES = ("x", "weight", "c", "bias", "out", "x_scale", "weight_scale", "offsets")
_A_SCALE = OPERANDS.index("a_scale")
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


def _scale_view(kind: Kind, name: str, operand: Any, k_is_last: bool, scale: Any, suffix: str) -> Any:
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


def names(linear: bool) -> tuple[str, ...]:
    """What the caller calls each of OPERANDS."""
    return _LINEAR_NAMES if linear else OPERANDS


def view(kind: Kind, arrays: Sequence[Any], operand: int, linear: bool, suffix: str = "") -> Any:
    """What the runtime is to read for one of `arrays`, which are in the order of OPERANDS."""
    if (side := operand - _A_SCALE) in (0, 1):
        return _scale_view(kind, names(linear)[side], arrays[side], side == 0 or linear, arrays[operand], suffix)
    return kind.view(names(linear)[operand] + suffix, arrays[operand])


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


def _convert(arguments: Arguments) -> tuple[Kind, Call]:
    *arrays, out_dtype, alpha, beta, activation, linear, options = arguments
    kind: Kind = NumpyArrays if isinstance(arrays[0], np.ndarray) else Tensors
    views = [None if x is None and at >= 2 else view(kind, arrays, at, linear) for at, x in enumerate(arrays)]
    return kind, (*views, *settings(kind, arrays[0], alpha, beta, activation, out_dtype, linear, options))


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
    offsets: Any = None,
) -> tuple[Kind, Call]:
    """For the arguments of `matmul` or `ragged_matmul`: the kind of the arrays, and the tuple that `_native` takes."""
    return _convert((a, b, c, bias, out, a_scale, b_scale, offsets, out_dtype, alpha, beta, activation, False, None))


def is_native(call: Call, first: Any = None) -> bool:
    """Whether the native runtime can run it. That goes by its first array, which a call with lists must name."""
    a, (backend, *_) = call[0] if first is None else first, call[-1]
    return type(a) is tuple or (backend != _TRITON if a.is_cpu else a.is_cuda and _NVIDIA)


def launch(function: str, call: Call, *arguments: Any, first: Any = None) -> Any:
    """Calls this function of the native runtime if that can run the call, or else its namesake in Triton's launcher."""
    try:
        if is_native(call, first):
            return getattr(_native, function)(call, *arguments)
    except UnknownConventionError:
        pass

    from matmill._call import triton_launcher

    return getattr(triton_launcher, function)(call, *arguments)


def run(kind: Any, call: Call, out: Array | None, program: _native.Program | None = None) -> Array:
    """Runs a parsed call, with its cached plan unless `program` is given."""
    result = launch("multiply", call, kind.allocate, program)
    if out is None:
        return result  # type: ignore[no-any-return]
    kind.deliver(out, result)  # `result` is None, unless writing to `out` directly would have changed an input
    return out


def _convert_and_run(arguments: Arguments) -> Any:
    return run(*_convert(arguments), arguments[OUT])


def _find_program(signature: tuple[Any, ...]) -> _native.Program:
    from matmill._planner import ranking  # only a GPU product needs the planner, so importing matmill does not load it

    return ranking.find_program(signature)


_native.connect(
    torch.Tensor.__dlpack_c_exchange_api__,
    TORCH_DTYPES,
    PLAIN_TENSORS,
    EMPTY_ON_CPU,
    _find_program,
    torch.get_num_threads,
)
_native.connect_shortcut(_options.UNSET, options_for, torch.autograd.graph.increment_version, _convert_and_run)
