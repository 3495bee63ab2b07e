"""The peers in cuBLAS that PyTorch does not expose. They use the library and the handle that PyTorch has loaded."""

import ctypes
import functools

import torch

_NO_TRANSPOSE, _TRANSPOSE, _INT8, _INT32, _COMPUTE_INT32, _DEFAULT_ALGORITHM = 0, 1, 3, 10, 72, -1


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).split('.')[0]}")


def int8_batched(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a @ b in int32, with no scaling. a is contiguous, and so is b's transpose."""
    (*batch, m, k), n = a.shape, b.shape[-1]
    out = a.new_empty(*batch, m, n, dtype=torch.int32)

    def matrix(x: torch.Tensor, dtype: int, pitch: int, stride: int) -> tuple[object, ...]:
        return ctypes.c_void_p(x.data_ptr()), dtype, pitch, ctypes.c_longlong(stride)

    status = _library().cublasGemmStridedBatchedEx(
        ctypes.c_void_p(torch.cuda.current_blas_handle()),
        *(_TRANSPOSE, _NO_TRANSPOSE, n, m, k),  # its matrices are column-major, so it computes the transpose
        ctypes.byref(ctypes.c_int(1)),
        *matrix(b, _INT8, k, n * k),
        *matrix(a, _INT8, k, m * k),
        ctypes.byref(ctypes.c_int(0)),
        *matrix(out, _INT32, n, m * n),
        *(out.numel() // (m * n), _COMPUTE_INT32, _DEFAULT_ALGORITHM),
    )
    if status != 0:
        raise RuntimeError(f"cuBLAS refused an int8 product of {tuple(a.shape)} by {tuple(b.shape)}: status {status}")
    return out
