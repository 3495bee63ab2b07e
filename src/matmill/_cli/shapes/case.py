"""The products that the benchmark measures."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from matmill._plan.operands import SCALE_BLOCK, bytes_of
from matmill._plan.problem import ceil_div

LAYOUTS = ("NN", "NT", "TN", "TT")
SCALES = ("rows", "blocks")


class Inputs(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    keywords: dict[str, Any]  # of matmill.matmul


@dataclass(frozen=True)
class Case:
    """M x N x K. In `layout`, T means that the operand is stored transposed: NT has `b` as (N, K), like a weight."""

    m: int
    n: int
    k: int
    dtype: str = "bfloat16"
    layout: str = "NT"
    batch: int = 1
    fused: bool = False  # with a bias and gelu_tanh
    factors: tuple[float, float] | None = None  # alpha and beta of c = alpha * a @ b + beta * c, in place
    pitch: int | None = None  # the row stride of all three, if it is not their length
    allow_tf32: bool = False
    backend: str | None = None
    scales: str | None = None  # one for each row of a and column of b, or "blocks" of 1x128 in a and 128x128 in b
    batch_invariant: bool = False
    sm_limit: int | None = None

    def __str__(self) -> str:
        alpha, beta = self.factors or (1, 0)
        notes = {
            "+bias+gelu": self.fused,
            f"alpha={alpha:g}": alpha != 1,
            f"beta={beta:g}": beta,
            f"stride {self.pitch}": self.pitch,
            "TF32": self.allow_tf32,
            "+scales": self.scales == "rows",
            "+block scales": self.scales == "blocks",
            "invariant": self.batch_invariant,
            f"on {self.sm_limit} SMs": self.sm_limit,
        }
        words = [f"{size} of" for size in self.batch_shape] + [f"{self.m}x{self.n}x{self.k}", self.layout, self.dtype]
        return " ".join(words + [note for note, applies in notes.items() if applies])

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return (self.batch,) if self.batch > 1 else ()

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `matmill.options`."""
        return {name: getattr(self, name) for name in ("backend", "allow_tf32", "batch_invariant", "sm_limit")}

    @property
    def out_dtype(self) -> str:
        if self.scales or self.dtype.startswith("float8"):
            return "bfloat16"
        return "int32" if self.dtype == "int8" else self.dtype

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def input_bytes(self) -> int:
        return self.batch * (self.m + self.n) * self.k * bytes_of(self.dtype)

    @property
    def bytes(self) -> int:
        passes = 2 if self.factors and self.factors[1] else 1
        return self.input_bytes + passes * self.batch * self.m * self.n * bytes_of(self.out_dtype)

    def _matrix(self, rows: int, columns: int, letter: str, dtype: str, device: torch.device) -> torch.Tensor:
        if letter == "T":
            return self._matrix(columns, rows, "N", dtype, device).mT
        shape, wanted = (*self.batch_shape, rows, self.pitch or columns), getattr(torch, dtype)
        if dtype.startswith("int"):
            return torch.randint(-20, 20, shape, dtype=wanted, device=device)[..., :columns]
        drawn = torch.float16 if dtype.startswith("float8") else wanted
        return torch.randn(shape, dtype=drawn, device=device).to(wanted)[..., :columns]

    @property
    def b_scale_shape(self) -> tuple[int, int]:
        if self.scales == "blocks":
            return ceil_div(self.k, SCALE_BLOCK), ceil_div(self.n, SCALE_BLOCK)
        return 1, self.n

    def _scales(self, device: torch.device) -> dict[str, Any]:
        """As `quantize` lays them out, for a and for a weight."""
        steps, columns = self.b_scale_shape
        a, b = (torch.rand(*self.batch_shape, rows, steps, device=device) for rows in (self.m, columns))
        return {"a_scale": a.add_(1e-6), "b_scale": b.add_(1e-6).mT}

    def make_inputs(self, device: torch.device) -> Inputs:
        """Standard normal values, or integers from -20 to 19. In a fused case the sums lie where gelu bends."""
        a = self._matrix(self.m, self.k, self.layout[0], self.dtype, device)
        b = self._matrix(self.k, self.n, self.layout[1], self.dtype, device)
        if self.scales:
            fused = {"bias": self._matrix(1, self.n, "N", self.out_dtype, device), "activation": "gelu_tanh"}
            return Inputs(a, b, self._scales(device) | (fused if self.fused else {}))
        if self.fused:
            bias = torch.randn(self.n, dtype=a.dtype, device=device)
            return Inputs(a, b.mul_(self.k**-0.5), {"bias": bias, "activation": "gelu_tanh"})
        if self.factors:
            c = self._matrix(self.m, self.n, "N", self.out_dtype, device)
            return Inputs(a, b, {"c": c, "out": c, "alpha": self.factors[0], "beta": self.factors[1]})
        return Inputs(a, b, {})


@dataclass(frozen=True)
class Quantizing(Case):
    """`quantize` of an M x N matrix, which is `a` of its inputs. K is 0."""

    to: str = "int8"
    block: tuple[int | None, int | None] = (1, None)

    def __str__(self) -> str:
        return f"{self.m}x{self.n} {self.dtype} to {self.to} by {self.block}"

    @property
    def input_bytes(self) -> int:
        return self.m * self.n * bytes_of(self.dtype)

    @property
    def bytes(self) -> int:
        rows, columns = (ceil_div(size, each or size) for size, each in zip((self.m, self.n), self.block, strict=True))
        return self.input_bytes + self.m * self.n + 4 * rows * columns

    def make_inputs(self, device: torch.device) -> Inputs:
        x = self._matrix(self.m, self.n, self.layout[0], self.dtype, device)
        return Inputs(x, x, {"dtype": getattr(torch, self.to), "block": self.block})
