"""`GemmOp` of TileOPs, in its form of April 2026, on any device that `matmill.matmul` takes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

import matmill

__all__ = ["GemmOp"]


class _Gemm:
    """The default kernel class. It has no device until its first call, so until then it assumes the best one."""

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        dtype: torch.dtype,
        trans_a: bool = False,
        trans_b: bool = False,
        tune: bool = False,
    ) -> None:
        self._shapes = ((k, m) if trans_a else (m, k), (n, k) if trans_b else (k, n))
        self._transposed = (trans_a, trans_b)
        self._dtype = dtype
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if tune:
            self.autotune()

    def _orient(self, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return a.mT if self._transposed[0] else a, b.mT if self._transposed[1] else b

    def _stand_ins(self, make: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        return self._orient(*(make(shape, dtype=self._dtype, device=self._device) for shape in self._shapes))

    @property
    def config(self) -> dict[str, str]:
        plan = matmill.explain(*self._stand_ins(torch.empty))
        return {"backend": plan.backend, "plan": plan._configuration}

    def autotune(self) -> None:
        generator = torch.Generator(self._device)  # the caller's random numbers stay as they would have been

        def random(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
            return torch.randn(shape, device=device, generator=generator).to(dtype)

        matmill.tune(*self._stand_ins(random))

    def __call__(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        self._device = a.device
        return matmill.matmul(*self._orient(a, b))


class _Gemv(_Gemm):
    """An n x k matrix times a vector, which comes first."""

    def __init__(self, n: int, k: int, dtype: torch.dtype, tune: bool = False) -> None:
        super().__init__(1, n, k, dtype, trans_b=True, tune=tune)


class GemmOp:
    """`op(a, b)` returns the [m, n] product, summed in float32.

    `a` is [m, k], or [k, m] with `trans_a`; `b` is [k, n], or [n, k] with `trans_b`. With `tune`, the constructor calls
    `autotune()`. `kernel_map` may replace the kernel classes, under the keys "gemm_kernel" and "gemv_kernel".
    """

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        trans_a: bool = False,
        trans_b: bool = False,
        dtype: torch.dtype = torch.float16,
        kernel_map: Mapping[str, Any] | None = None,
        tune: bool = False,
    ) -> None:
        if min(m, n, k) < 0:
            raise ValueError(f"m, n and k are {m}, {n} and {k}, but none may be negative")
        self.M, self.N, self.K = m, n, k
        self.trans_a, self.trans_b, self.dtype = trans_a, trans_b, dtype
        self.kernel_map: dict[str, Any] = {"gemm_kernel": _Gemm, "gemv_kernel": _Gemv, **(kernel_map or {})}
        self.use_gemv_kernel = not trans_a and (m if trans_b else n) == 1
        self.gemv_mode = ("lhs_row" if trans_b else "rhs_col") if self.use_gemv_kernel else ""
        if self.use_gemv_kernel:
            self.kernel = self.kernel_map["gemv_kernel"](m * n, k, dtype, tune=tune)
        else:
            self.kernel = self.kernel_map["gemm_kernel"](m, n, k, dtype, trans_a=trans_a, trans_b=trans_b, tune=tune)

    def _check(self, name: str, x: torch.Tensor, rows: int, columns: int, transposed: bool) -> None:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, but must be a torch.Tensor")
        if x.dtype != self.dtype:
            raise TypeError(f"{name} has dtype {x.dtype}, but this GemmOp was made for {self.dtype}")
        shape = (columns, rows) if transposed else (rows, columns)
        if x.shape != shape:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but this GemmOp was made for {shape}")

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        self._check("a", a, self.M, self.K, self.trans_a)
        self._check("b", b, self.K, self.N, self.trans_b)
        if not self.use_gemv_kernel:
            return self.kernel(a, b)  # type: ignore[no-any-return]
        vector, matrix = (a, b) if self.gemv_mode == "lhs_row" else (b, a)
        return self.kernel(vector.reshape(self.K), matrix).reshape(self.M, self.N)  # type: ignore[no-any-return]

    def __call__(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return self.forward(a, b)

    def autotune(self) -> None:
        """Times the candidate plans for this shape, and keeps the fastest, as `matmill.tune` does."""
        self.kernel.autotune()
