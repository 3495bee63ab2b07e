"""The W8A8 and batched bfloat16 products of ROCm's aiter, on any device that `matmill.matmul` takes.

Weights are stored as (N, K). `splitK` is a hint that matmill's planner does not need. Unlike aiter's batched kernels,
these apply the bias. Faults raise RuntimeError, as there; an unsupported `dtype` in a batched `_CK` function raises
AssertionError.
"""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import matmill

__all__ = [
    "batched_gemm_a8w8",
    "batched_gemm_a8w8_CK",
    "batched_gemm_bf16",
    "batched_gemm_bf16_CK",
    "dtypes",
    "gemm_a8w8",
    "gemm_a8w8_CK",
]

dtypes = SimpleNamespace(
    bf16=torch.bfloat16, fp16=torch.float16, fp32=torch.float32, i8=torch.int8, fp8=torch.float8_e4m3fn
)

_RESULTS = (torch.bfloat16, torch.float16)
_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)  # the float8 types of an MI300
_EIGHT_BITS = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2, *_FNUZ)


def _check_dtype(
    name: str, dtype: object, allowed: tuple[torch.dtype, ...], error: type[Exception] = RuntimeError
) -> None:
    if dtype not in allowed:
        raise error(f"{name} is {dtype}, but must be {' or '.join(map(str, allowed))}")


def _check_tensor(name: str, x: object, allowed: tuple[torch.dtype, ...]) -> None:
    if not isinstance(x, Tensor):
        raise RuntimeError(f"{name} is a {type(x).__name__}, but must be a torch.Tensor")
    _check_dtype(f"the dtype of {name}", x.dtype, allowed)


def _scale(name: str, scale: Tensor, operand: Tensor, result: torch.dtype) -> Tensor:
    """aiter reads one scale for each row, in order, whatever the tensor's shape."""
    _check_tensor(name, scale, (torch.float32, result))
    rows = tuple(operand.shape[:-1])
    if scale.numel() not in (math.prod(rows), 1):
        raise RuntimeError(
            f"{name} has shape {tuple(scale.shape)}, but needs a scale for each row of its operand, as in "
            f"{(*rows, 1)} or {(*rows[:-1], 1, rows[-1])}, or one for all"
        )
    return scale.reshape(() if scale.numel() == 1 else (*rows, 1)).float()


def _fnuz_product(
    x: Tensor, weight: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Reading the bits as matmill's float8 would make the largest value NaN, and NaN zero. float16 holds them all."""
    if torch.int8 in (x.dtype, weight.dtype):
        raise TypeError(f"x has dtype {x.dtype} and weight has {weight.dtype}, but both must be float8, or both int8")
    result = matmill.linear(x.half(), weight.half(), out_dtype=torch.float32).mul_(x_scale * w_scale.reshape(-1))
    if bias is not None:
        _check_tensor("bias", bias, (torch.float32, dtype))
        result.add_(bias)
    return result.to(dtype)


def _product(
    rank: int,
    operand_types: tuple[torch.dtype, ...],
    x: Tensor,
    weight: Tensor,
    scales: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    result: Tensor | torch.dtype,
) -> Tensor:
    _check_tensor("XQ", x, operand_types)
    _check_tensor("WQ", weight, operand_types)
    if x.dim() != rank or weight.dim() != rank or x.shape[:-2] != weight.shape[:-2] or x.shape[-1] != weight.shape[-1]:
        batch = "B, " if rank == 3 else ""
        raise RuntimeError(
            f"XQ has shape {tuple(x.shape)} and WQ has shape {tuple(weight.shape)}, "
            f"but they must be ({batch}M, K) and ({batch}N, K)"
        )
    out, dtype = (result, result.dtype) if isinstance(result, Tensor) else (None, result)
    _check_dtype("dtype", dtype, _RESULTS)
    x_scale: Any = scales and _scale("x_scale", scales[0], x, dtype)
    w_scale: Any = scales and _scale("w_scale", scales[1], weight, dtype)
    try:
        if x.dtype in _FNUZ or weight.dtype in _FNUZ:
            return _fnuz_product(x, weight, x_scale, w_scale, bias, dtype)
        return matmill.linear(x, weight, bias, x_scale=x_scale, weight_scale=w_scale, out=out, out_dtype=dtype)
    except (TypeError, ValueError) as error:
        raise RuntimeError(f"{error} (x is XQ, and weight is WQ)") from error


def gemm_a8w8(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    splitK: int | None = None,
) -> Tensor:
    """(M, K) by (N, K) in int8 or float8, with scales of (M, 1) and (N, 1), and a bias of (N,) or (1, N)."""
    return _product(2, _EIGHT_BITS, XQ, WQ, (x_scale, w_scale), bias, dtype)


gemm_a8w8_CK = gemm_a8w8


def batched_gemm_a8w8_CK(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    splitK: int | None = None,
) -> Tensor:
    """(B, M, K) by (B, N, K) in int8, with scales of (B, M, 1) and (B, 1, N). The bias broadcasts to (B, M, N)."""
    _check_dtype("dtype", dtype, _RESULTS, AssertionError)
    return _product(3, (torch.int8,), XQ, WQ, (x_scale, w_scale), bias, dtype)


def batched_gemm_a8w8(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    splitK: int | None = 0,
) -> Tensor:
    """`batched_gemm_a8w8_CK`, into `out`."""
    _check_tensor("out", out, _RESULTS)
    return _product(3, (torch.int8,), XQ, WQ, (x_scale, w_scale), bias, out)


def batched_gemm_bf16_CK(
    XQ: Tensor, WQ: Tensor, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16, splitK: int | None = None
) -> Tensor:
    """(B, M, K) by (B, N, K) in bfloat16. The bias broadcasts to (B, M, N)."""
    _check_dtype("dtype", dtype, _RESULTS, AssertionError)
    return _product(3, (torch.bfloat16,), XQ, WQ, None, bias, dtype)


def batched_gemm_bf16(
    XQ: Tensor, WQ: Tensor, out: Tensor, bias: Tensor | None = None, splitK: int | None = 0
) -> Tensor:
    """`batched_gemm_bf16_CK`, into `out`."""
    _check_tensor("out", out, _RESULTS)
    return _product(3, (torch.bfloat16,), XQ, WQ, None, bias, out)
