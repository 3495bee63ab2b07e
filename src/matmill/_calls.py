"""From the arguments of a public function to a call of the native runtime, which checks shapes and devices."""

from numbers import Real
from typing import Any

import numpy as np
import torch

from matmill import _native, _options
from matmill._arrays import Kind, NumpyArrays, Tensors

Call = tuple[Any, ...]

_ACTIVATION_CODES = {name if code else None: code for code, name in enumerate(_native.ACTIVATIONS)}


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a real number")
    return float(value)


def _activation_code(activation: Any) -> int:
    if not isinstance(activation, str) or activation not in _ACTIVATION_CODES:
        error = ValueError if isinstance(activation, str) else TypeError
        raise error(f"activation is {activation!r}, but must be one of {', '.join(map(repr, _ACTIVATION_CODES))}")
    return _ACTIVATION_CODES[activation]


def _check_backend(backend: str, name: str, x: Any) -> None:
    device = x.device.type if isinstance(x, torch.Tensor) else "cpu"
    wanted = "cpu" if backend == "cpu" else "cuda"
    if device != wanted:
        raise ValueError(f"{name} is on {device}, but backend={backend!r} takes tensors on {wanted}; move them there")


def parse(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    bias: Any = None,
    activation: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    linear: bool = False,
) -> tuple[Kind, Call]:
    """The kind of the arrays, and the tuple that `_native` takes. With `linear`, b is stored as (N, K)."""
    kind: Kind = NumpyArrays if isinstance(a, np.ndarray) else Tensors
    kind.check_context()
    view = kind.view
    call = (
        view("x" if linear else "a", a),
        view("weight" if linear else "b", b),
        None if c is None else view("c", c),
        None if bias is None else view("bias", bias),
        None if out is None else view("out", out),
        None if out_dtype is None else kind.dtype_code(out_dtype),
        alpha if type(alpha) is float else _number("alpha", alpha),
        beta if type(beta) is float else _number("beta", beta),
        0 if activation is None else _activation_code(activation),
        linear,
    )
    if (backend := _options.current("backend")) is not None:
        _check_backend(backend, "x" if linear else "a", a)
    return kind, call


def run(kind: Kind, call: Call, out: Any, program: _native.Program | None = None) -> Any:
    """Runs a parsed call, with its cached plan unless `program` is given."""
    result = _native.multiply(call, kind.allocate, program)
    if out is None:
        return result
    kind.deliver(out, result)  # `result` is None, unless writing to `out` directly would have changed an input
    return out


def _find_program(signature: tuple[Any, ...]) -> _native.Program:
    from matmill import _planning  # only a GPU product needs the planner, so importing matmill does not load it

    return _planning.find_program(signature)


_native.connect(torch.Tensor.__dlpack_c_exchange_api__, _find_program, torch.get_num_threads)
