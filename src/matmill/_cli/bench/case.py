"""A dense product that the benchmark measures: its inputs, matmill's call, the check of its result, and its peers."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import matmill
from matmill._cli.bench import peers
from matmill._cli.bench.peers import Inputs, PeerMakers, Peers
from matmill._plan.operands import SCALE_BLOCK, bytes_of
from matmill._plan.problem import ceil_div
from matmill._tuner import timing

LAYOUTS = ("NN", "NT", "TN", "TT")
SCALES = ("rows", "blocks")
# A 16-bit result is rounded once. The others gather the rounding errors of their accumulators.
TOLERANCES = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 1e-5, "tf32": 4e-3, "float64": 1e-12}
TOLERANCES |= {"int32": 0, "int8": 2**-3}

_MOST_EAGER_SETS = 16  # each has hundreds of tensors
CPU_ROTATION_BYTES, MOST_CPU_SETS = 2**29, 64  # more than a server's last cache holds

Comparisons = Iterator[tuple[torch.Tensor, torch.Tensor, float]]


class WrongResultError(RuntimeError):
    pass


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
    # For "rows" of a and columns of b, for "blocks" of 1x128 in a and 128x128 in b, or for "runs" of 1x128 in both.
    scales: str | None = None
    batch_invariant: bool = False
    sm_limit: int | None = None
    symmetric: bool = False  # b is the transpose of a
    eager = False  # whether the host's time counts; if not, the calls are timed in a graph

    def __str__(self) -> str:
        alpha, beta = self.factors or (1, 0)
        notes = {
            "+bias+gelu": self.fused,
            f"alpha={alpha:g}": alpha != 1,
            f"beta={beta:g}": beta,
            f"stride {self.pitch}": self.pitch,
            "symmetric": self.symmetric,
            "TF32": self.allow_tf32,
            "+scales": self.scales == "rows",
            "+block scales": self.scales == "blocks",
            "+1x128 scales": self.scales == "runs",
            "invariant": self.batch_invariant,
            f"on {self.sm_limit} SMs": self.sm_limit,
        }
        words = [f"{size} of" for size in self.batch_shape] + [f"{self.m}x{self.n}x{self.k}", self.layout, self.dtype]
        return " ".join(words + [note for note, applies in notes.items() if applies])

    @property
    def gpu_rounds(self) -> int:
        return 25  # at the power limit the clock jumps by 10% between samples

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
        return self.batch * (self.m + self.n * (not self.symmetric)) * self.k * bytes_of(self.dtype)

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
        return ceil_div(self.k, SCALE_BLOCK) if self.scales == "runs" else 1, self.n

    def _scales(self, device: torch.device) -> dict[str, Any]:
        """As `quantize` lays them out, for a and for a weight."""
        steps, columns = self.b_scale_shape
        a, b = (torch.rand(*self.batch_shape, rows, steps, device=device) for rows in (self.m, columns))
        return {"a_scale": a.add_(1e-6), "b_scale": b.add_(1e-6).mT}

    def make_inputs(self, device: torch.device) -> Inputs:
        """Standard normal values, or integers from -20 to 19. A fused case is scaled to where gelu bends."""
        a = self._matrix(self.m, self.k, self.layout[0], self.dtype, device)
        b = a.mT if self.symmetric else self._matrix(self.k, self.n, self.layout[1], self.dtype, device)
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

    def input_sets(self, device: torch.device) -> list[Inputs]:
        """Enough for each to have left the cache before its next turn. On a CPU, only a large weight is copied."""
        if device.type == "cpu":
            x = self.make_inputs(device)
            is_weight = isinstance(x.b, torch.Tensor) and x.b.dim() == 2 and x.b.mT.is_contiguous()
            count = CPU_ROTATION_BYTES // max(x.b.nbytes, 1) if is_weight and not self.symmetric else 1
            return [x, *(x._replace(b=x.b.clone()) for _ in range(count - 1 if count <= MOST_CPU_SETS else 0))]
        count = timing.rotation(self.input_bytes, device)
        return [self.make_inputs(device) for _ in range(min(count, _MOST_EAGER_SETS) if self.eager else count)]

    def compilations(self, x: Inputs) -> dict[Hashable, Callable[[], object]]:
        """Calls that compile what its check and its peers need. Cases that need the same give the same key."""
        return {}

    def run(self, x: Inputs) -> Any:
        return matmill.matmul(x.a, x.b, **x.keywords)

    def plan(self, x: Inputs) -> tuple[str, bool]:
        """Its name, and whether it was tuned."""
        plan = matmill.explain(x.a, x.b, **x.keywords)
        return plan._configuration, plan._tuned

    def tune(self, x: Inputs) -> str:
        """Returns the name of the plan that it has stored."""
        return matmill.tune(x.a, x.b, **x.keywords)._configuration

    def _has_8bit_peer(self, device: torch.device) -> bool:
        """cuBLAS takes few layouts and sizes in these types."""
        if device.type != "cuda" or torch.version.hip or self.layout != "NT" or self.n % 16 or self.k % 16:
            return False
        if self.dtype == "int8":
            return not self.factors
        capability = torch.cuda.get_device_capability(device)
        takes_blocks = capability == (9, 0) and self.m % 4 == self.n % 128 == self.k % 512 == 0
        fits = self.batch == 1 and capability >= (8, 9) and (self.scales in (None, "rows") or takes_blocks)
        return self.dtype == "float8_e4m3fn" and fits

    def peers(self, sets: list[Inputs]) -> Peers:
        return peers.in_8_bits(sets) if self._has_8bit_peer(sets[0].a.device) else peers.dense(sets)

    def fallible_peers(self, sets: list[Inputs]) -> PeerMakers:
        """Further peers, without which the case is still measured. Making one may raise RuntimeError."""
        return {}

    def _comparisons(self, x: Inputs) -> Comparisons:
        """Results, what they should be, and the least size of a typical element."""
        expected = peers.reference(x)  # first, as the call may overwrite c
        yield self.run(x), expected, 1 if self.fused else self.k**0.5

    @property
    def tolerance(self) -> float:
        allowed = TOLERANCES[self.out_dtype]
        if self.allow_tf32 or self.dtype.startswith("float8"):  # the tensor cores keep fewer bits
            return max(allowed, TOLERANCES["tf32"])
        if self.dtype.endswith(("float16", "float32")) or self.scales:  # the accumulators are float32
            return max(allowed, TOLERANCES["float32"] * (1 if self.dtype == "float32" else 10))
        return allowed

    def check(self, x: Inputs) -> float:
        """The largest error of any element, relative to its own size plus that of a typical one."""
        errors = []
        for result, expected, least in self._comparisons(x):
            typical = expected.square().mean().sqrt().clamp_min(least)
            errors.append(((result - expected).abs_() / expected.abs_().add_(typical)).max())
        error, allowed = float(torch.stack(errors).max()), self.tolerance
        if not error <= allowed:
            raise WrongResultError(f"{self} is wrong: its error is {error:.2g}, where {allowed:.2g} is allowed")
        return error

    def errors(self, x: Inputs) -> list[float]:
        """The error that its check finds, and then any RMS errors."""
        return [self.check(x), *self.rms_errors(x)]

    def time(self, candidates: Peers, count: int, device: torch.device, rounds: int) -> dict[str, float]:
        """The microseconds of each candidate, on `count` sets of inputs."""
        return timing.compare(candidates, range(count), device, rounds, eager=self.eager)

    def peak_bytes(self, candidates: Peers, device: torch.device) -> dict[str, int]:
        """The most memory that each candidate takes beyond its inputs, where that is of interest."""
        return {}

    def rms_errors(self, x: Inputs) -> list[float]:
        """The RMS errors of matmill and of its peer in float8, relative to the size of the result."""
        if not self.dtype.startswith("float8") or not self._has_8bit_peer(x.a.device):
            return []
        expected, results = peers.reference(x), (self.run(x), peers.scaled_mm(peers.for_scaled_mm(x)))
        return [float((result - expected).double().norm() / expected.double().norm()) for result in results]
