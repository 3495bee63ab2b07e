"""What the arguments of `linear_cross_entropy` must be. torch.compile traces these checks."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from matmill._call.arguments import number
from matmill._call.call import Call
from matmill._call.decoding import WIDE_FLOATS
from matmill._fused import checks

REDUCTIONS = ("mean", "sum", "none")


def checked_settings(reduction: Any, ignore_index: Any, label_smoothing: Any, softcap: Any) -> tuple[int, float, Any]:
    """The last three, in Python's own types."""
    if not (isinstance(reduction, str) and reduction in REDUCTIONS):
        error = ValueError if isinstance(reduction, str) else TypeError
        raise error(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, (int, Integral, torch.SymInt)):
        raise TypeError(f"ignore_index is a {type(ignore_index).__name__}, but must be a whole number")
    if not -(2**63) <= (ignore_index := int(ignore_index)) < 2**63:
        raise ValueError(f"ignore_index is {ignore_index}, but must fit into int64")
    if type(label_smoothing) is not float:
        label_smoothing = number("label_smoothing", label_smoothing)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}, but must be from 0 to 1")
    if softcap is not None and not 2.0**-64 <= (softcap := number("softcap", softcap)) <= 2.0**64:
        rule = "from 2^-64 to 2^64" if 0 < softcap < math.inf else "positive and finite"
        raise ValueError(f"softcap is {softcap}, but must be None, or {rule}")
    return ignore_index, label_smoothing, softcap


def check_kinds(product: Call, target: Any) -> None:
    checks.check_dense("x", product.a)
    device = product.a.device
    checks.check_dense("weight", product.b, device)
    checks.check_dense("target", target, device)
    if product.bias is not None:
        checks.check_dense("bias", product.bias, device)


def _check_dtypes(product: Call, target: Tensor) -> None:
    dtype, weight, bias = product.a.dtype, product.b, product.bias
    is_wide = product.format is None and product.b_scale is None
    if dtype not in WIDE_FLOATS and not (is_wide and dtype is torch.float64):
        others = "float32 or float64" if is_wide else "or float32, as weight is quantized"
        raise TypeError(f"x has dtype {dtype}, but must be float16, bfloat16, {others}")
    if is_wide and weight.dtype is not dtype:
        raise TypeError(
            f"x has dtype {dtype} and weight has dtype {weight.dtype}; convert one, so that both have the same dtype"
        )
    if bias is not None and bias.dtype not in (dtype, torch.float32):
        raise TypeError(f"bias has dtype {bias.dtype}, but must have that of x ({dtype}) or float32")
    if target.dtype is not torch.int64:
        raise TypeError(f"target has dtype {target.dtype}, but must be int64, with the index of each token's class")


def check_tensors(product: Call, target: Tensor) -> None:
    """After autocast."""
    _check_dtypes(product, target)
    x, bias = product.a, product.bias
    shape = tuple(product.b.shape) if product.format is None else (*product.b.shape[:-1], product.in_features)
    checks.check_input(x)
    if len(shape) != 2 or shape[0] == 0:
        raise ValueError(f"weight has shape {shape}, but must be (classes, features), with at least one class")
    checks.check_inputs_of("weight", shape, x)
    if target.dim() != x.dim() - 1 or target.shape != x.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but x of {tuple(x.shape)} needs {tuple(x.shape[:-1])}"
        )
    if bias is not None and tuple(bias.shape) != shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but weight of {shape} needs {shape[:1]}")
