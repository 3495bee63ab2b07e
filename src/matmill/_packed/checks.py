"""What the tensors and the settings of a packed weight must be."""

from numbers import Integral
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from matmill._call.arrays import Tensors
from matmill._call.decoding import CODE_BITS, WIDE_FLOATS
from matmill._plan.operands import FORMATS, Format


def one_of(choices: Any) -> str:
    *others, last = (str(each).removeprefix("torch.") for each in choices)
    return f"{', '.join(others)} or {last}" if others else last


def format_of(name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        error = ValueError if isinstance(name, str) else TypeError
        raise error(f"format is {name!r}, but must be {one_of(map(repr, FORMATS))}")
    return FORMATS[name]


def group_size_of(format: str, size: Any, k: int) -> int:
    """None is the format's default, and the row comes back as K."""
    choices = format_of(format).group_sizes
    sizes = [min(each or k, k) for each in choices]
    if size is None:
        return sizes[0]
    is_whole = isinstance(size, Integral) and not isinstance(size, bool)
    if not is_whole or min(size, k) not in sizes:
        wanted = one_of(each or f"the row ({k} or more)" for each in choices)
        raise (ValueError if is_whole else TypeError)(
            f"group_size is {size!r}, but the format {format!r} takes {wanted}"
        )
    return min(int(size), k)


def scale_dtypes(format: str) -> tuple[torch.dtype, ...]:
    own = FORMATS[format].scales
    return WIDE_FLOATS if own is None else (getattr(torch, own),)


def shape_of_scales(shape: tuple[int, ...], group_size: int) -> tuple[int, ...]:
    return *shape[:-1], -(-shape[-1] // max(group_size, 1))


def _refuse_numpy(name: str) -> NoReturn:
    raise TypeError(f"{name} is a NumPy array, but a packed weight takes tensors; use torch.as_tensor({name})")


def check_tensor(name: str, x: Any, dtypes: tuple[torch.dtype, ...]) -> None:
    if isinstance(x, np.ndarray):
        _refuse_numpy(name)
    Tensors.check_dense(name, x)
    Tensors.check_plain(name, x)
    if x.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {x.dtype}, but must be {one_of(dtypes)}")


def check_matrices(name: str, x: Any, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensor(name, x, dtypes)
    if x.dim() not in (2, 3):
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must be (N, K), or (G, N, K) for G experts")


def _check_range(name: str, x: Tensor, format: str) -> None:
    top = (1 << CODE_BITS[format]) - 1
    if top < 255 and x.numel() and not x.is_meta and (largest := int(x.max())) > top:
        raise ValueError(f"{name} holds {largest}, but the format {format!r} takes 0 to {top}, one to an element")


def check_parts(
    codes: Tensor, scales: Any, zeros: Any, global_scale: Any, format: str, group_size: int, in_features: int
) -> None:
    """`codes` may have one code or two to a byte."""
    shape, takes = (*codes.shape[:-1], in_features), FORMATS[format]
    groups, rows = shape_of_scales(shape, group_size), (*shape[:-1], 1)
    for name, x, is_taken, dtypes in (
        ("scales", scales, True, scale_dtypes(format)),
        ("zeros", zeros, takes.takes_zeros, (torch.uint8,)),
        ("global_scale", global_scale, takes.takes_global_scale, (torch.float32,)),
    ):
        if x is None and name != "scales":
            continue
        if not is_taken:
            raise ValueError(f"{name} is given, but the format {format!r} has none; pass None")
        check_tensor(name, x, dtypes)
        if x.device != codes.device:
            raise ValueError(f"codes is on {codes.device} and {name} is on {x.device}; move them to one device")
        if name == "global_scale":
            if x.dim() > len(rows) or any(a not in (1, b) for a, b in zip(x.shape[::-1], rows[::-1], strict=False)):
                raise ValueError(f"{name} has shape {tuple(x.shape)}, but must broadcast to {rows}")
        elif x.shape != groups:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but a weight of {shape} in groups of {group_size} needs {groups}"
            )


def check_codes(codes: Any, scales: Any, zeros: Any, global_scale: Any, format: Any, group_size: Any) -> int:
    """The arguments of `from_codes`. Returns the group size as it reads back."""
    format_of(format)
    check_matrices("codes", codes, (torch.uint8,))
    size = group_size_of(format, group_size, codes.shape[-1])
    check_parts(codes, scales, zeros, global_scale, format, size, codes.shape[-1])
    _check_range("codes", codes, format)
    if zeros is not None:
        _check_range("zeros", zeros, format)
    return size


def refuse_product(linear: bool, a: Any, transposed: bool, a_scale: Any) -> NoReturn:
    left, right = ("x", "weight") if linear else ("a", "b")
    if isinstance(a, np.ndarray):
        _refuse_numpy(left)
    Tensors.check_dense(left, a)
    if transposed == linear:
        wanted = "(..., N, K)" if linear else "(..., K, N)"
        raise ValueError(
            f"{right} is a packed weight that is {'' if transposed else 'not '}transposed, but it is only ever summed "
            f"along K, so it must be {wanted} here; pass {right}.mT, or {right}.dequantize() to sum along N"
        )
    raise TypeError(
        f"{right if a_scale is None else left}_scale is given, but {right} is a packed weight, which has its own "
        "scales; leave it out"
    )
