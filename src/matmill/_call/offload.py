"""NumPy arrays under `options(device=...)`: copied to that device, computed there as tensors, and copied back."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from matmill import _native, _options
from matmill._call.arrays import DTYPE_NAMES, TORCH_DTYPES, NumpyArrays

_ARRAYS = {"a", "b", "c", "x", "weight", "bias", "out", "offsets", "a_scale", "b_scale", "x_scale", "weight_scale"}


def device() -> torch.device | None:
    chosen: torch.device | None = _options.current("device")
    return None if chosen is None or chosen.type == "cpu" else chosen


def _to_tensor(name: str, x: Any, target: torch.device) -> Any:
    if isinstance(x, list | tuple):
        if name == "out" and len({id(item) for item in x}) < len(x):
            raise ValueError("out has the same array twice; each result needs its own memory")
        return [_to_tensor(f"{name}[{index}]", item, target) for index, item in enumerate(x)]
    view = NumpyArrays.view(name, x)
    dtype = TORCH_DTYPES[DTYPE_NAMES.index(x.dtype.name)]
    if name.startswith("out"):
        if _native.overlaps_itself(view):
            raise ValueError(f"{name} has strides that make it overlap itself; each element needs its own memory")
        return torch.empty(x.shape, dtype=dtype, device=target)
    if not x.flags.writeable or any(stride < 0 or stride % x.itemsize for stride in x.strides):  # torch takes none
        x = np.array(x, order="K")
    return torch.from_numpy(x.view(f"i{x.itemsize}")).to(target).view(dtype)


def _to_array(x: Any, out: Any = None) -> Any:
    if isinstance(x, list | tuple):
        arrays = [_to_array(item, out and out[index]) for index, item in enumerate(x)]
        return out if isinstance(out, list) else type(x)(arrays)
    array = NumpyArrays.allocate(tuple(x.shape), TORCH_DTYPES.index(x.dtype))[0]
    torch.from_numpy(array.view(f"i{array.itemsize}")).view(x.dtype).copy_(x)
    if out is None:
        return array
    out[...] = array
    return out


def ask(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Calls the function with tensors for the arrays."""
    target = device()
    assert target is not None
    if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"options(device={str(target)!r}) is set, but PyTorch sees {torch.cuda.device_count()} GPUs")
    moved = dict(arguments)
    for name, value in arguments.items():
        if value is not None and name in _ARRAYS:
            moved[name] = _to_tensor(name, value, target)
        elif value is not None and name.endswith("dtype"):
            with contextlib.suppress(TypeError):  # the function says what would do
                moved[name] = TORCH_DTYPES[NumpyArrays.dtype_code(value)]
    with torch._C._DisableAutocast():
        return function(**moved)


def arguments_of(function: Callable[..., Any], variables: dict[str, Any]) -> dict[str, Any]:
    """From the function's `locals()`."""
    return {name: variables[name] for name in inspect.signature(function).parameters}


def run(function: Callable[..., Any], variables: dict[str, Any]) -> Any:
    """As `ask`, from the function's `locals()`, and brings the result back: into `out`, if there is one."""
    arguments = arguments_of(function, variables)
    return _to_array(ask(function, arguments), arguments.get("out"))
