"""The peers in cuBLAS that PyTorch does not expose. They use the library and the handle that PyTorch has loaded."""

import ctypes
import functools
from collections.abc import Callable, Iterable

import torch

_NO_TRANSPOSE, _TRANSPOSE, _INT8, _INT32, _COMPUTE_INT32, _DEFAULT_ALGORITHM = 0, 1, 3, 10, 72, -1
# The codes of a type and of the arithmetic for it.
_FLOATS = {torch.float16: (2, 68), torch.float32: (0, 68), torch.float64: (1, 70)}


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


def grouped(a: list[torch.Tensor], b: list[torch.Tensor], out: list[torch.Tensor]) -> Callable[[], None]:
    """A function that sets each `out` to a @ b in one call, with all its tables ready. The matrices are contiguous."""
    count, (kind, arithmetic) = len(a), _FLOATS[a[0].dtype]

    def numbers(values: Iterable[int], scalar: type = ctypes.c_int) -> object:
        return (scalar * count)(*values)  # type: ignore[operator]

    m, k, n = numbers(map(len, a)), numbers(map(len, b)), numbers(x.shape[1] for x in b)
    scalar = ctypes.c_double if a[0].dtype == torch.float64 else ctypes.c_float
    alpha, beta, as_is = numbers([1] * count, scalar), numbers([0] * count, scalar), numbers([_NO_TRANSPOSE] * count)
    tables = torch.tensor([[x.data_ptr() for x in matrices] for matrices in (a, b, out)], device=a[0].device)
    of_a, of_b, of_out = (ctypes.c_void_p(table.data_ptr()) for table in tables)
    function, handle = _library().cublasGemmGroupedBatchedEx, ctypes.c_void_p(torch.cuda.current_blas_handle())
    arguments = (handle, as_is, as_is, n, m, k, alpha, of_b, kind, n, of_a, kind, k, beta, of_out, kind, n, count)
    sizes = numbers([1] * count)

    def run(_keeps_alive: object = tables) -> None:
        if status := function(*arguments, sizes, arithmetic):
            raise RuntimeError(f"cuBLAS refused a grouped product in {a[0].dtype}: status {status}")

    return run
