"""Runs each family of GPU kernels on small, awkward sizes and checks the results, for NVIDIA's compute-sanitizer.

    python tools/sanitize.py  # once without it, which compiles the kernels
    compute-sanitizer --tool memcheck --error-exitcode 1 python tools/sanitize.py [WORD ...]

The other tools are racecheck and synccheck. With words, only the cases whose names have one of them run. Every tensor
has an allocation of its own, which ends with its last element. Values and references are made on the CPU, so that
hardly any kernel runs but matmill's.

racecheck holds a thread at barrier.cluster.wait until the others wait there too, where the GPU only needs them to have
arrived. A producer waits there after its loads. So racecheck hangs if a cluster's slice of K has more steps than the
ring has stages, and the cases with such clusters are short.
"""

import argparse
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import matmill
from matmill import _native
from matmill._backends.cuda import dequantizer, nvrtc
from matmill._call.arguments import described
from matmill._call.quantization import scale_shape
from matmill._cli.shapes.record import Record, Stored
from matmill._fused import float8
from matmill._plan.machine import Machine
from matmill._plan.operands import SCALE_BLOCK
from matmill._plan.plan import Plan
from matmill._plan.problem import Problem, Quantization, problem_of
from matmill._planner import loading, ranking
from matmill.compat import wgmma

BF16, F32, F64, I8, E4M3 = torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.float8_e4m3fn
Block = tuple[int | None, int | None]
Tensors = dict[str, Tensor]


def whole_numbers(shape: tuple[int, ...], dtype: torch.dtype, layout: str = "N") -> Tensor:
    """`layout` is "N" for rows or "T" for columns, which start on 16 elements unless it has "u". "e" repeats one."""
    if "T" in layout:
        return whole_numbers((*shape[:-2], shape[-1], shape[-2]), dtype, layout.replace("T", "N")).mT
    if "e" in layout:
        return whole_numbers((1, shape[-1]), dtype, layout.replace("e", "")).expand(shape)
    pitch = shape[-1] + (0 if "u" in layout else -shape[-1] % 16)
    return torch.randint(-3, 4, (*shape[:-1], pitch)).to(dtype)[..., : shape[-1]]


def stored(x: Tensor) -> Stored:
    return Stored(str(x.dtype).removeprefix("torch."), tuple(x.shape), x.stride())


def moved(x: Tensor, device: str) -> Tensor:
    return x.as_strided((stored(x).span,), (1,)).to(device, copy=True).as_strided(x.shape, x.stride())


def dequantized(x: Tensor, scale: Tensor | None) -> Tensor:
    if scale is None:
        return x.double()
    for axis in (-2, -1):
        if scale.shape[axis] not in (1, x.shape[axis]):
            scale = scale.repeat_interleave(SCALE_BLOCK, axis).narrow(axis, 0, x.shape[axis])
    return x.double() * scale


@dataclass(frozen=True)
class Product:
    name: str
    plan: str  # a pattern for the name of one of the planner's candidates
    sizes: tuple[int, int, int]
    layouts: str = "N T N"  # of a, b and out
    dtype: torch.dtype = BF16
    form: str = "dense"  # or "rows", "sum" or "list"
    addends: tuple[str, ...] = ()
    blocks: tuple[Block, Block] | None = None  # of the scales
    sm_limit: int = 0  # so that a block takes several tiles
    symmetric: bool = False

    def tensors(self, shrink: int = 0) -> Tensors:
        (m, n, k), layouts = (size - shrink for size in self.sizes), self.layouts.split()
        ends = [0, 1, 70, 70, (m if self.form == "rows" else k) - 3]
        b_groups, out_groups = ((len(ends),) if self.form == form else () for form in ("rows", "sum"))
        out_dtype = BF16 if self.dtype.itemsize == 1 else self.dtype
        found = {
            "a": whole_numbers((m, k), self.dtype, layouts[0]),
            "b": whole_numbers((*b_groups, k, n), self.dtype, layouts[1]),
            "out": whole_numbers((*out_groups, m, n), out_dtype, layouts[2]),
        }
        found |= {"b": found["a"].mT} if self.symmetric else {}
        shapes = {"c": (m, n), "bias": (*b_groups, n)}
        found |= {name: whole_numbers(shapes[name], out_dtype) for name in self.addends}
        for name, block in zip("ab", self.blocks or (), strict=False):
            found[f"{name}_scale"] = torch.randint(-1, 2, scale_shape(found[name].shape, block)).exp2()
        return found | ({"offsets": torch.tensor(ends, dtype=torch.int32)} if b_groups or out_groups else {})

    def record(self) -> Record:
        function = {"dense": "matmul", "list": "grouped_matmul"}.get(self.form, "ragged_matmul")
        arrays: dict[str, Any] = {name: stored(x) for name, x in self.tensors().items()}
        return Record.of(function, arrays, backend=backend_of(self), sm_limit=self.sm_limit, symmetric=self.symmetric)

    def expected(self, x: Tensors) -> Tensor:
        a, b = (dequantized(x[name], x.get(f"{name}_scale")) for name in "ab")
        if "offsets" not in x:
            return a @ b + sum(x[name].double() for name in self.addends)
        groups = [slice(*ends) for ends in itertools.pairwise([0, *x["offsets"].tolist()])]
        if self.form == "sum":
            return torch.stack([a[:, group] @ b[group] for group in groups])
        result = a.new_zeros(x["out"].shape)
        for index, group in enumerate(groups):
            result[group] = a[group] @ b[index] + (x["bias"][index] if self.addends else 0)
        return result

    def is_right(self, device: str) -> bool:
        problems = [self.tensors(shrink) for shrink in ((0, 16, 48) if self.form == "list" else (0,))]
        there: list[dict[str, Any]] = [{name: moved(x, device) for name, x in each.items()} for each in problems]
        with matmill.options(sm_limit=self.sm_limit or None):
            if self.form == "list":
                lists: dict[str, Any] = {name: [each[name] for each in there] for name in there[0]}
                matmill.grouped_matmul(**lists)
            elif self.form == "dense":
                matmill.matmul(**there[0] | ({"b": there[0]["a"].mT} if self.symmetric else {}))
            else:
                matmill.ragged_matmul(**there[0])
        results = (moved(each["out"], "cpu") for each in there)
        return all(torch.equal(x, self.expected(each).to(x.dtype)) for x, each in zip(results, problems, strict=True))


@dataclass(frozen=True)
class PackedProduct:
    """With the plan "dequantize", it only writes the weight out."""

    name: str
    plan: str
    sizes: tuple[int, int, int]
    format: str = "int4"
    is_ragged: bool = False
    sm_limit: int = 0

    def tensors(self) -> dict[str, Any]:
        (m, n, k), ends = self.sizes, [0, 1, 20, 20, self.sizes[0] - 3]
        weight = matmill.pack(whole_numbers((*([len(ends)] if self.is_ragged else []), n, k), BF16), self.format)
        offsets = {"offsets": torch.tensor(ends, dtype=torch.int32)} if self.is_ragged else {}
        return {"a": whole_numbers((m, k), BF16), "b": weight.mT} | offsets

    def problem(self) -> Any:
        x = self.tensors()
        call = x.pop("b")._product(False, x.pop("a"), **x)
        problem = problem_of(_native.signature(described(call))[0])
        return replace(problem, backend=backend_of(self), sm_limit=self.sm_limit)

    def is_right(self, device: str) -> bool:
        here = self.tensors()
        there = {name: x.to(device) if name == "b" else moved(x, device) for name, x in here.items()}
        if self.plan == "dequantize":
            return torch.equal(there["b"].dequantize().cpu(), here["b"].dequantize())
        multiply: Any = matmill.ragged_matmul if self.is_ragged else matmill.matmul
        with matmill.options(sm_limit=self.sm_limit or None):
            result = multiply(**there).cpu().double()
        values = here | {"b": here["b"].dequantize(torch.float64), "out": result}
        expected = Product(self.name, self.plan, self.sizes).expected(values)
        return bool((result - expected).norm() <= 2**-8 * expected.norm())


@dataclass(frozen=True)
class Quantizer:
    name: str
    plan: str
    shape: tuple[int, int]
    block: Block
    layout: str = "N"

    def record(self) -> Record:
        q, scale = Stored.contiguous("int8", *self.shape), scale_shape(self.shape, self.block)
        arrays: dict[str, Any] = {"a": stored(whole_numbers(self.shape, BF16, self.layout)), "out": q}
        arrays["a_scale"] = Stored.contiguous("float32", *scale)
        return Record.of("quantize", arrays, block=self.block, backend=backend_of(self))

    def is_right(self, device: str) -> bool:
        x = whole_numbers(self.shape, BF16, self.layout)
        q, scale = (each.cpu() for each in matmill.quantize(moved(x, device), I8, self.block))
        return bool(((dequantized(q, scale) - x).abs() <= 3 / 127 * 0.501).all())


@dataclass(frozen=True)
class FusedLayer:
    """Experts, or the loss. The plan is that of the gated product, and the other products take their cheapest."""

    name: str
    plan: str
    tokens: int
    format: str = ""
    with_gradients: bool = False
    others: tuple[str, ...] = ()  # the kernels that it launches, and that compute no product

    def results(self, device: str) -> list[Tensor]:
        torch.manual_seed(0)
        x, weights, gate, up, down = (
            (torch.randn(shape) / 8).to(device, BF16).requires_grad_(self.with_gradients)
            for shape in ((self.tokens, 288), (self.tokens, 3), (5, 72, 288), (5, 72, 288), (5, 288, 72))
        )
        ids = (torch.arange(3 * self.tokens) * 3 % 7 - 1).view(-1, 3).to(device)
        if not self.plan:
            y = matmill.linear_cross_entropy(x, gate[0, :67], ids[:, 0], ignore_index=-1)
        else:
            pair = [matmill.pack(w.cpu(), self.format).to(device) if self.format else w for w in (gate, up)]
            y = matmill.experts(x, ids, weights, pair[0], pair[1], down)
        return [y, *(torch.autograd.grad(y, (x, gate), y.detach()) if self.with_gradients else ())]

    def is_right(self, device: str) -> bool:
        with matmill.options(backend="cpu"):
            expected = self.results("cpu")
        pairs = zip(self.results(device), expected, strict=True)
        return all((x.cpu().float() - y.float()).norm() <= 2**-6 * y.float().norm() for x, y in pairs)


@dataclass(frozen=True)
class Float8Experts(FusedLayer):
    def results(self, device: str) -> list[Tensor]:
        torch.manual_seed(0)
        shapes = (self.tokens, 136), (self.tokens, 3), (5, 144, 136), (5, 136, 72)
        x, weights, both, down = leaves = [(torch.randn(each) / 8).to(device, BF16).requires_grad_() for each in shapes]
        ids = (torch.arange(3 * self.tokens) * 3 % 7 - 1).view(-1, 3).to(device)
        y = float8.gated(x, both, None, down, "silu", ids, weights)
        return [y, *torch.autograd.grad(y, leaves, x.detach())]


class SingleTile:
    name, plan = "single_tile", "single tile"

    def is_right(self, device: str) -> bool:
        a, b = whole_numbers((64, 16), BF16), whole_numbers((16, 256), BF16)
        result = torch.ops.wgmma.wgmma(wgmma.pack_a(a).to(device), wgmma.pack_b(b).to(device))
        return torch.equal(wgmma.unpack_result(result.cpu()).double(), a.double() @ b.double())


Case = Product | PackedProduct | Quantizer | FusedLayer | SingleTile
BOTH, BIAS = ("c", "bias"), ("bias",)
ROWS_AND_COLUMNS: tuple[Block, Block] = ((1, None), (None, 1))
SQUARES: tuple[Block, Block] = ((1, 128), (128, 128))
RUNS: tuple[Block, Block] = ((1, 128), (128, 1))
CASES: list[Case] = [
    Product("plain", "plain", (33, 35, 37), "Tu Nu Nu", addends=BOTH),
    Product("gemv", r"stream-threads\d+", (1, 37, 1031), addends=BIAS),
    Product("gemv narrow", r"stream-narrow-threads\d+", (3, 37, 301), "Nu Nu Nu"),
    Product("gemv cluster", r"stream-threads\d+-split3", (3, 67, 1031), "N N N"),
    Product("gemv workspace reduce", r"stream-threads\d+-split2x4", (3, 5, 8201), addends=BIAS),
    Product("tile_split", "tile-128x64", (131, 67, 203), "T N Nu", addends=BOTH),
    Product("tile_split cluster", "tile-64x16-swap-split3", (13, 131, 459)),
    Product("tile_split workspace reduce", "tile-64x16-swap-split2x4", (13, 67, 1091)),
    Product("tile_split narrow boxes", "tile-64x32-swap", (24, 131, 203), "T T N"),
    Product("tile_split block scales", "tile-64x64-split2", (67, 67, 523), dtype=I8, blocks=RUNS),
    Product("persistent", "persistent-128x256", (259, 264, 331), addends=BOTH, sm_limit=2),
    Product(
        "persistent slices reduce", "persistent-128x256-cluster2x1-slices3", (256, 200, 1603), addends=BOTH, sm_limit=6
    ),
    Product("persistent clusters", "persistent-128x96-cluster2x2-slices2", (248, 184, 1091), "T N N", sm_limit=10),
    Product("persistent producers", "persistent-64x80-pingpong", (131, 232, 1031), "N N N", sm_limit=2),
    Product("persistent mirror", "persistent-128x256-pairs-triangle", (520, 520, 131), sm_limit=2, symmetric=True),
    Product("persistent mirror unaligned", "persistent-128x64-triangle", (259, 259, 67), "N T Nu", symmetric=True),
    Product("persistent pairs", "persistent-128x256-pairs", (259, 264, 331), "T N N", sm_limit=2),
    Product("persistent pingpong", "persistent-128x128-pingpong", (259, 264, 203), addends=BIAS, sm_limit=2),
    Product("persistent pingpong pairs", "persistent-128x128-pingpong-pairs", (259, 137, 203), "N T Nu", sm_limit=2),
    Product("persistent swapped", r"persistent-128x\d+-swap", (133, 264, 331), "N N N", addends=BIAS, sm_limit=2),
    Product("persistent swapped pingpong", r"persistent-128x\d+-pingpong-pairs-swap", (393, 264, 203), sm_limit=2),
    Product("persistent swapped tall", r"persistent-256x\d+-swap", (264, 520, 331), "T T N", sm_limit=2),
    Product("persistent block scales", "persistent-128x128", (259, 136, 395), dtype=E4M3, blocks=SQUARES, sm_limit=2),
    Product("persistent column scales", "persistent-128x128", (259, 136, 395), dtype=I8, blocks=RUNS, sm_limit=2),
    Product("float32", "bf16x6-128x96-pairs", (259, 136, 75), "T N N", F32, addends=BOTH, sm_limit=2),
    Product("float32 swapped", "bf16x6-128x128-swap", (131, 264, 75), "Nu T N", F32, addends=BIAS, sm_limit=2),
    Product("pad", "tile-64x64", (67, 69, 71), "Nu Nu Nu"),
    Product("transpose", "tile-64x64", (67, 131, 139), "Tu N N", I8, blocks=ROWS_AND_COLUMNS),
    Product("ragged rows", "persistent-128x128-pingpong", (259, 136, 75), form="rows", addends=BIAS, sm_limit=3),
    Product("ragged sum", "persistent-128x128-pingpong", (131, 136, 203), "T N N", form="sum", sm_limit=3),
    Product("ragged plain", "plain", (77, 35, 37), "Nu Nu Nu", form="rows"),
    Product("list", "persistent-.*", (144, 176, 208), form="list", addends=BIAS, sm_limit=3),
    Product("list plain", "plain", (51, 53, 55), "Nu Nu Nu", form="list"),
    Product("mma_tile", "mma-128x128", (134, 138, 86), "N N N", F64, addends=BOTH, sm_limit=3),
    Product("mma_tile triangle", "mma-32x32", (67, 67, 131), "Tu N Nu", F64, symmetric=True),
    Product("mma_tile ragged", "mma-64x64", (77, 36, 38), dtype=F64, form="rows"),
    Product("mma_tile unaligned along", "unaligned-128x64", (131, 37, 395), "Nu Tu Nu", addends=BOTH),
    Product("mma_tile unaligned across", "unaligned-128x128-padded", (83, 139, 267), "Tu Nu Nu"),
    Product("mma_tile unaligned repeated row", "unaligned-128x64", (267, 40, 301), "Nue N N"),
    Product("mma_tile unaligned repeated column", "unaligned-128x64", (267, 40, 301), "Tue N N"),
    Product("mma_tile list", "mma-128x64", (131, 67, 139), "Nu Tu Nu", form="list", sm_limit=3),
    PackedProduct("packed_rows", "decode-rows-8x32-by2", (3, 67, 4131)),
    PackedProduct("packed_rows cluster", "decode-rows-16x64-slabs2-by2-split2", (13, 67, 1040), "fp8"),
    PackedProduct("packed_rows ragged", "decode-rows-16x48-by1", (29, 67, 416), "mxfp4", is_ragged=True),
    PackedProduct("packed_tile", "decode-tile-256x128-by1-pairs", (259, 328, 672), "nvfp4", sm_limit=2),
    PackedProduct("packed_tile cluster", "decode-tile-64x64-ways2-by1-split2", (61, 67, 2016), "nf4"),
    PackedProduct("packed_tile ragged", "decode-tile-64x64-by1", (159, 72, 203), "int8", is_ragged=True, sm_limit=3),
    PackedProduct("packed plain", "plain", (33, 35, 137)),
    PackedProduct("dequantize", "dequantize", (1, 35, 160)),
    PackedProduct("dequantize narrow", "dequantize", (1, 35, 137), "nvfp4"),
    FusedLayer("experts gemv", r"stream-threads\d+", 2, others=("combine",)),
    FusedLayer("experts tile_split", "tile-64x16-swap-split2", 2),
    FusedLayer("experts packed_rows", "decode-rows-8x32-by2", 2, "mxfp4"),
    FusedLayer("experts packed_tile", "decode-tile-64x64-by1", 131, "int4"),
    FusedLayer("experts persistent", "persistent-128x128-pingpong", 131, "", True, ("route", "gather", "through_gate")),
    FusedLayer("loss", "", 35, "", True, ("cross_entropy", "rescale")),
    Float8Experts("float8 experts", "", 259, others=("quantize_both",)),
    Quantizer("quantize_rows", "rows", (3, 1031), (1, None)),
    Quantizer("quantize_rows blocks", "rows", (3, 1031), (1, 128), "Nu"),
    Quantizer("quantize_tiles", "tiles", (131, 139), (128, 128)),
    Quantizer("quantize_tiles phases", "tiles", (131, 139), (None, None), "Tu"),
    SingleTile(),
    Product("triton product", "triton-16bit-16x64x128", (35, 67, 139), addends=BOTH),
    Product("triton persistent", "triton-16bit-128x256x64", (131, 264, 139)),
    Product("triton float32", "triton-float32-32x64x32", (35, 67, 71), "Tu Nu Nu", F32),
    Product("triton ragged", "triton-16bit-16x64x128", (77, 67, 75), form="rows"),
    Quantizer("triton quantizer", "triton-.*", (35, 139), (1, None)),
]


def backend_of(case: Case) -> str:
    return "triton" if case.plan.startswith("triton") else "hopper"


def pick(case: Case, problem: Problem | Quantization, machine: Machine) -> Plan:
    if case.plan == "dequantize":
        return dequantizer.plan(problem, machine)  # type: ignore[arg-type]
    if isinstance(case, FusedLayer) and not (isinstance(problem, Problem) and problem.gate):
        return ranking.cheapest(problem, machine)
    if isinstance(problem, Quantization):
        plan = ranking.cheapest(problem, machine)
        builders: dict[str, Any] = {plan._configuration: lambda: plan}
    else:
        builders = ranking.ranked(problem, machine)
    for name in sorted(builders):
        if re.fullmatch(case.plan, name):
            return builders[name]()  # type: ignore[no-any-return]
    raise LookupError(f"{case.name}: no plan matches {case.plan}; there are {', '.join(builders)}")


def planned(machine: Machine, cases: list[Case]) -> Iterator[Plan]:
    """Those that are known without a GPU."""
    for case in cases:
        if isinstance(case, SingleTile):
            yield wgmma._plan()
        elif not isinstance(case, FusedLayer):
            yield pick(case, case.problem() if isinstance(case, PackedProduct) else case.record().problem(), machine)


def missing_from(plans: list[Plan]) -> set[str]:
    """The kernels that none of these has. The probe only measures the memory's speed, for the benchmark."""
    ours = {path.stem for path in nvrtc.KERNELS.parents[1].glob("*/kernels/*.cu")} - {"probe"}
    return (ours | {"product", "quantize"}) - {step.kernel.name for plan in plans for step in plan._steps}


@contextmanager
def forced(case: Case) -> Iterator[list[Plan]]:
    """Makes calls take the case's plan. Afterwards, the list has the plans that they ran."""
    ran: list[Plan] = []
    _native.forget_programs()
    with (
        mock.patch.object(ranking, "choose", lambda *arguments: pick(case, *arguments)),
        mock.patch.object(loading, "load", wraps=loading.load) as load,
        matmill.options(backend=backend_of(case)),
    ):
        yield ran
    ran += [call.args[0] for call in load.call_args_list]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    words = parser.parse_args().words
    cases = [case for case in CASES if not words or any(word in case.name for word in words)]
    if not cases:
        parser.error(f"no case has such a name; there are: {', '.join(case.name for case in CASES)}")
    if not torch.cuda.is_available():
        parser.error("it needs an H100 or an H200")
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # read at the first allocation
    torch.manual_seed(0)
    torch.empty(1, device="cuda")
    if torch.cuda.memory_reserved():
        parser.error("torch caches its memory, which would hide faults; set PYTORCH_NO_CUDA_MEMORY_CACHING=1")
    loading.load_kernels(planned(loading.machine_of(0), cases), 0)  # in parallel
    plans, wrong = [], []
    for case in cases:
        print(case.name, end=": ", flush=True)
        with forced(case) as ran:
            if not case.is_right("cuda"):
                wrong.append(case.name)
        print(*(plan._configuration for plan in ran), "WRONG" if case.name in wrong else "right", flush=True)
        plans += ran
    if wrong:
        raise SystemExit(f"wrong results: {', '.join(wrong)}")
    if not words and (missing := missing_from(plans)):
        raise SystemExit(f"never launched: {', '.join(sorted(missing))}")
    print(f"{len(cases)} cases are right")


if __name__ == "__main__":
    main()
