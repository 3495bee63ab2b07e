"""What the benchmark does with each kind of case: matmill's call, the check of its result, and its peers."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import matmill
from matmill._call.call import Call
from matmill._call.explain import explain
from matmill._cli.bench import cublas, peers
from matmill._cli.bench.grouped_cases import Experts, Listed
from matmill._cli.bench.peers import on_sets
from matmill._cli.bench.recorded import Recorded
from matmill._cli.bench.tile_case import SingleTile
from matmill._cli.shapes.case import Case, Inputs, Quantizing
from matmill._options import passed
from matmill.compat import wgmma

# A 16-bit result is rounded once. The others gather the rounding of their sums.
TOLERANCES = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 1e-5, "tf32": 4e-3, "float64": 1e-12}
TOLERANCES |= {"int32": 0, "int8": 2**-3}

Peers = dict[str, Callable[[int], object]]  # each takes the number of a set of inputs


class WrongResultError(Exception):
    pass


class Product:
    eager = False  # whether the host's time counts, or the calls are timed in a graph

    def __init__(self, case: Case) -> None:
        self.case = case

    def run(self, x: Inputs) -> Any:
        return matmill.matmul(x.a, x.b, **x.keywords)

    def peers(self, sets: list[Inputs]) -> Peers:
        return peers.peers_of(self.case, sets)

    def plan(self, x: Inputs) -> tuple[str, bool]:
        """Its name, and whether it was tuned."""
        plan = matmill.explain(x.a, x.b, **x.keywords)
        return plan._configuration, plan._tuned

    def _comparisons(self, x: Inputs) -> Iterator[tuple[torch.Tensor, torch.Tensor, float]]:
        """Results, what they should be, and the least size of a typical element."""
        expected = peers.reference(x)
        yield self.run(x), expected, 1 if self.case.fused else self.case.k**0.5

    def check(self, x: Inputs) -> float:
        """The largest error of any element, relative to its own size plus that of a typical one."""
        errors = []
        for result, expected, least in self._comparisons(x):
            typical = expected.square().mean().sqrt().clamp_min(least)
            errors.append(((result - expected).abs_() / expected.abs_().add_(typical)).max())
        error, allowed = float(torch.stack(errors).max()), TOLERANCES[self.case.out_dtype]
        if self.case.allow_tf32 or self.case.dtype.startswith("float8"):  # the tensor cores keep fewer bits
            allowed = max(allowed, TOLERANCES["tf32"])
        elif self.case.dtype.endswith(("float16", "float32")) or self.case.scales:  # float32 sums
            allowed = max(allowed, TOLERANCES["float32"] * (1 if self.case.dtype == "float32" else 10))
        if not error <= allowed:
            raise WrongResultError(f"{self.case} is wrong: its error is {error:.2g}, where {allowed:.2g} is allowed")
        return error

    def rms_errors(self, x: Inputs) -> list[float]:
        """Of matmill and of its peer in float8, relative to the size of the result."""
        if not self.case.dtype.startswith("float8") or not peers.has_8bit_peer(self.case, x.a.device):
            return []
        expected, results = peers.reference(x), (self.run(x), peers.scaled_mm(peers.for_scaled_mm(x)))
        return [float((result - expected).double().norm() / expected.double().norm()) for result in results]


class Replay(Product):
    def peers(self, sets: list[Inputs]) -> Peers:
        x = sets[0]
        by_rows = all(each.dim() == 2 for each in (x.a, x.b)) and x.keywords.keys() == {
            "a_scale",
            "b_scale",
            "out_dtype",
        }
        by_rows = by_rows and (x.keywords["a_scale"].shape, x.keywords["b_scale"].shape) == (
            (len(x.a), 1),
            (1, self.case.n),
        )
        if by_rows and x.a.is_contiguous() and x.b.mT.is_contiguous() and x.a.dtype == x.b.dtype:
            return super().peers(sets)
        return peers.in_a_type_of_theirs({"torch.matmul + epilogue": peers.unfused}, self.case, sets)

    def rms_errors(self, x: Inputs) -> list[float]:
        return []

    def _comparisons(self, x: Inputs) -> Iterator[tuple[torch.Tensor, torch.Tensor, float]]:
        expected = peers.reference(x)
        if self.case.out_dtype == "int8":
            expected = expected.round_().clamp_(-128, 127)
        yield self.run(x), expected, 1


class Quantization(Product):
    def run(self, x: Inputs) -> Any:
        return matmill.quantize(x.a, **x.keywords)

    def peers(self, sets: list[Inputs]) -> Peers:
        return {"PyTorch's operators": on_sets(peers.quantized, sets)}

    def plan(self, x: Inputs) -> tuple[str, bool]:
        return "quantize", False

    def check(self, x: Inputs) -> float:
        pairs = zip(self.run(x), peers.quantized(x), strict=True)
        if not all(torch.equal(ours.float(), theirs.float()) for ours, theirs in pairs):
            raise WrongResultError(f"{self.case} is wrong: it differs from the same steps in PyTorch")
        return 0


class List(Product):
    eager = True  # making the table is part of the work

    def run(self, x: Inputs) -> Any:
        return matmill.grouped_matmul(x.a, x.b, **x.keywords)  # type: ignore[arg-type]

    def peers(self, sets: list[Inputs]) -> Peers:
        multiply = torch._int_mm if self.case.dtype == "int8" else torch.mm

        def loop(x: Inputs) -> None:
            for a, b, out in zip(x.a, x.b, x.keywords["out"], strict=True):
                multiply(a, b, out=out)

        found: Peers = {f"a loop of torch.{multiply.__name__}": on_sets(loop, sets)}
        if sets[0].a[0].is_cuda and not torch.version.hip and self.case.dtype != "int8":
            ready = [cublas.grouped(list(x.a), list(x.b), x.keywords["out"]) for x in sets]
            found["cuBLAS's grouped call"] = lambda number: ready[number]()
        return found

    def plan(self, x: Inputs) -> tuple[str, bool]:
        return "list", False

    def _comparisons(self, x: Inputs) -> Iterator[tuple[torch.Tensor, torch.Tensor, float]]:
        for a, b, result in zip(x.a, x.b, self.run(x), strict=True):
            yield result, peers.reference(Inputs(a, b, {})), len(b) ** 0.5


class Ragged(Product):
    def run(self, x: Inputs) -> Any:
        return matmill.ragged_matmul(x.a, x.b, **x.keywords)

    def peers(self, sets: list[Inputs]) -> Peers:
        return {"torch._grouped_mm": on_sets(lambda x: torch._grouped_mm(x.a, x.b, x.keywords["offsets"]), sets)}

    def plan(self, x: Inputs) -> tuple[str, bool]:
        return explain(Call(x.a, x.b, **x.keywords, options=passed()))._configuration, False

    def _comparisons(self, x: Inputs) -> Iterator[tuple[torch.Tensor, torch.Tensor, float]]:
        result = self.run(x)
        for group, (begin, end) in enumerate(itertools.pairwise([0, *x.keywords["offsets"].tolist()])):
            if x.b.dim() == 2:
                yield result[group], x.a[:, begin:end].float() @ x.b[begin:end].float(), 1
            elif end > begin:
                yield result[begin:end], x.a[begin:end].float() @ x.b[group].float(), 1


class Instruction(Product):
    def __init__(self, case: SingleTile) -> None:
        self.case, self.eager = case, case.eager

    def run(self, x: Inputs) -> Any:
        return torch.ops.wgmma.wgmma(x.keywords["a"], x.keywords["b"])

    def peers(self, sets: list[Inputs]) -> Peers:
        return {"torch.mm": on_sets(lambda x: torch.mm(x.a, x.b), sets)}

    def plan(self, x: Inputs) -> tuple[str, bool]:
        return "single tile" if x.a.is_cuda else "emulated", False

    def _comparisons(self, x: Inputs) -> Iterator[tuple[torch.Tensor, torch.Tensor, float]]:
        yield wgmma.unpack_result(self.run(x)), peers.reference(Inputs(x.a, x.b, {})), self.case.k**0.5


_TRIALS: dict[type, Callable[[Any], Product]] = {
    Case: Product,
    Recorded: Replay,
    Quantizing: Quantization,
    Listed: List,
    Experts: Ragged,
    SingleTile: Instruction,
}


def trial_of(case: Case) -> Product:
    return _TRIALS[type(case)](case)
