"""Lists and prices the tilings of the Triton kernels. It does not import Triton."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matmill._backends.cuda import tables
from matmill._backends.cuda.builder import Builder
from matmill._backends.hopper import costs
from matmill._backends.triton import compiler
from matmill._plan.plan import Plan, Step, words64
from matmill._plan.problem import OPERANDS, PHASES, SCALE_BLOCK, Layout, Machine, Problem, Quantization, ceil_div
from matmill._plan.slots import ALPHA, BETA, INNER, MATRICES, OUTER, TILES, K, M, N, Value, count_of, minimum

_LAUNCH_US = 2.5
_LARGEST = {"int8": 127.0, "float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
_ONE = {"int32": 1, "float32": 0x3F80 << 16, "float64": 0x3FF0 << 48}  # its bits
_LONGEST_ROW = 16384  # that the quantizer holds whole


@dataclass(frozen=True)
class Tiling:
    method: str  # a key of _TILINGS
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int
    stages: int
    together: int
    rate: float  # TFLOPS on a full H100; only estimated for 8bit, int32 and the 16-row tile of 16bit
    slices: int = 1  # of K, whose partial sums go through the workspace

    def __str__(self) -> str:
        together = f"-by{self.together}" * (self.together > 1)
        return f"triton-{self.method}-{self.tile_m}x{self.tile_n}x{self.tile_k}{together}" + f"-split{self.slices}" * (
            self.slices > 1
        )


# By the method of multiplying: the tile, warps, the most stages, the blocks that share a multiprocessor, and the rate.
_TILINGS = {
    "16bit": [
        (128, 256, 64, 8, 3, 1, 680),
        (128, 128, 64, 4, 3, 2, 650),
        (128, 128, 64, 4, 5, 1, 590),
        (128, 64, 128, 8, 4, 1, 400),
        (16, 64, 128, 4, 4, 1, 70),
    ],
    "8bit": [(128, 128, 64, 8, 3, 1, 300), (16, 64, 128, 4, 3, 1, 50)],
    "int32": [(64, 64, 32, 4, 2, 1, 20)],
    "float32": [(128, 128, 16, 8, 3, 1, 43), (32, 64, 32, 4, 3, 1, 37)],
    "bf16x6": [(128, 128, 32, 8, 3, 1, 78), (64, 64, 32, 4, 3, 1, 50)],
    "tf32": [(256, 128, 32, 8, 3, 1, 145), (32, 64, 32, 4, 3, 1, 95)],
    "float64": [(64, 64, 16, 2, 3, 4, 52), (64, 32, 16, 2, 3, 2, 46), (16, 32, 32, 4, 3, 1, 23)],
}


def takes(machine: Machine) -> bool:
    """Whether there is a Triton for this NVIDIA GPU."""
    try:
        compiler.triton_version()
    except RuntimeError:
        return False
    return machine.capability >= 80


def _methods(problem: Problem, machine: Machine) -> list[str]:
    if problem.a.dtype != "float32":
        return [{1: "8bit", 2: "16bit"}.get(problem.a.itemsize, problem.a.dtype)]
    if machine.capability < 80:  # TF32 and split products are NVIDIA's, from Ampere on
        return ["float32"]
    if problem.batch_invariant:  # whether a split product is computed again depends on the other rows of its tile
        return ["tf32" if problem.allow_tf32 else "float32"]
    # Six bfloat16 products beat one in float32 only on the data-centre GPUs, whose tensor cores are 15 times faster.
    return ["float32"] + (["tf32"] if problem.allow_tf32 else ["bf16x6"] * (machine.capability in (80, 90, 100)))


def _tile_count(tiling: Tiling, problem: Problem) -> int:
    return problem.batches * ceil_div(problem.m, tiling.tile_m) * ceil_div(problem.n, tiling.tile_n)


def _ways_to_slice(tiling: Tiling, problem: Problem, machine: Machine) -> list[int]:
    """Only where tiles are few. The slices take the outer batch axis, and a CUDA kernel adds them up."""
    fits = problem.form == "dense" and problem.batch[0] == 1 and not (problem.a_scale or problem.b_scale)
    if not fits or not machine.capability or not problem.m * problem.n:
        return [1]
    most = min(3 * machine.multiprocessors // _tile_count(tiling, problem), problem.k // (4 * tiling.tile_k))
    return [1, *(count for count in (2, 3, 4, 6, 8, 12, 16, 32, 64) if count <= most)]


def candidates(problem: Problem, machine: Machine) -> list[Tiling]:
    """Each with as many stages as fit the shared memory. The last of a method is the smallest, and always stays."""
    found = []
    for method in _methods(problem, machine):
        for m, n, k, warps, stages, together, rate in _TILINGS[method]:
            # Split products and decoded float8 go through shared memory once more, and so does the result.
            stage_bytes = (m + n) * k * problem.a.itemsize
            fitting = machine.shared_bytes // stage_bytes - (2 if method in ("8bit", "bf16x6", "int32") else 0)
            fits = fitting >= 2 and m * n * problem.out.itemsize <= machine.shared_bytes
            if fits or (m, n) == _TILINGS[method][-1][:2]:
                found.append(Tiling(method, m, n, k, warps, max(1, min(stages, fitting)), together, rate))
    if problem.batch_invariant:  # another tiling may use other instructions, so every size gets a middling one
        return [found[(len(found) - 1) // 2]]
    return [replace(each, slices=count) for each in found for count in _ways_to_slice(each, problem, machine)]


def microseconds(tiling: Tiling, problem: Problem, machine: Machine) -> float:
    problem = problem.typical()
    tiles = _tile_count(tiling, problem) * tiling.slices
    step = 2 * tiling.tile_m * tiling.tile_n * tiling.tile_k / (tiling.rate * 1e6 / 132)
    if tiling.method == "float32" and problem.b.order == "column_major":  # its reads of shared memory collide
        step *= 5
    steps = ceil_div(problem.k, tiling.tile_k * tiling.slices) + 4 / tiling.together  # the pipeline and the epilogue
    size = problem.batches * ((problem.m + problem.n) * problem.k * problem.a.itemsize)
    each = ceil_div(tiles, machine.multiprocessors * tiling.together) * tiling.together
    busy = steps * max(each * step, 1.0 if tiling.method == "bf16x6" else 0.3)  # or a lone block's latency
    adding = costs.adding_up(problem, tiling.slices, machine)
    return _LAUNCH_US + math.hypot(busy, size / machine.bandwidth * 1e6) + adding


def _vector(x: Layout | None) -> int:
    """Unless it knows this, the compiler neither widens loads nor overlaps them with the products."""
    return 16 // x.itemsize if x and x.aligned else 1


def _known_sizes(problem: Problem) -> tuple[int, ...]:
    multiples = dict.fromkeys("mnk", 1)
    for x, axes in ((problem.a, "mk"), (problem.b, "kn"), (problem.out, "mn")):
        if x.whole_vectors:
            axis = axes[x.order == "row_major"]
            multiples[axis] = max(multiples[axis], _vector(x))
    return tuple(multiples.values())


def _kernel(
    name: str,
    machine: Machine,
    layouts: Sequence[Layout | None],
    sizes: tuple[int, ...],
    warps: int,
    stages: int,
    **choices: Any,
) -> compiler.Kernel:
    """`layouts` are those of a, b, c, bias and out, and `sizes` what m, n and k are multiples of."""
    layouts = [*layouts, None, None, None]
    choices["UNITS"] = tuple({"column_major": 0, "row_major": 1}.get(x.order, -1) if x else -1 for x in layouts)
    choices["VECTORS"] = (*map(_vector, layouts), *sizes)
    dtypes, aligned = tuple(x.dtype if x else "float32" for x in layouts), tuple(bool(x and x.aligned) for x in layouts)
    dtypes = (*dtypes[:-1], "int64" if choices.get("FORM") == "list" else "int32")
    return compiler.Kernel(name, machine.capability, dtypes, aligned, tuple(choices.items()), warps, stages)


def _tiles(tile_m: int, tile_n: int) -> Value:
    return count_of(M, tile_m) * count_of(N, tile_n) * OUTER * INNER


def _step(
    purpose: str,
    kernel: compiler.Kernel,
    tiles: Value,
    factors: tuple[Value, Value],
    matrices: Mapping[str, Sequence[Value]] = MATRICES,
    most_blocks: int = 0,
) -> Step:
    values: list[Value] = [
        *(matrices[name][0] for name in OPERANDS),
        *(stride for name in OPERANDS for stride in matrices[name][1:]),
        *(INNER, M, N, K, tiles, *factors),
        *[0] * compiler.HIDDEN_PARAMETERS,
    ]
    grid = (minimum(tiles, most_blocks) if most_blocks else tiles, 1, 1)
    return Step(purpose, kernel, grid, 32 * kernel.warps, tuple(map(words64, values)), dependent=False)


def _grains(problem: Problem) -> tuple[int, ...]:
    lines = (problem.a_scale and problem.a_scale.rows, problem.b_scale and problem.b_scale.columns)
    a, b = (SCALE_BLOCK if grain == "block" else 1 if grain else 0 for grain in lines)
    a_blocks, b_blocks = problem.scales_blocks
    return a * a_blocks, b * b_blocks, a * (not a_blocks), b * (not b_blocks)


def _words(problem: Problem) -> tuple[int, ...]:
    present = [name for name in OPERANDS[:-1] if getattr(problem, name)]
    return (*(4 + 3 * present.index(name) if name in present else 0 for name in OPERANDS[:-1]), problem.entry_words)


def _product(tiling: Tiling, problem: Problem, machine: Machine) -> compiler.Kernel:
    precision = tiling.method if tiling.method in ("tf32", "bf16x6") else "ieee"
    return _kernel(
        "product",
        machine,
        (problem.a, problem.b, problem.c, problem.bias, problem.out),
        _known_sizes(problem),
        tiling.warps,
        tiling.stages,
        TILE_M=tiling.tile_m,
        TILE_N=tiling.tile_n,
        TILE_K=tiling.tile_k,
        HAS_C=problem.c is not None,
        HAS_BIAS=problem.bias is not None,
        A_TYPE=problem.a.dtype,
        B_TYPE=problem.b.dtype,
        SUM=problem.sum_dtype,
        REAL=problem.epilogue_dtype,
        PRECISION="scaled blocks" if any(problem.scales_blocks) else precision,
        GRAINS=_grains(problem),
        ACTIVATION=problem.activation,
        FORM=problem.form,
        WORDS=_words(problem),
        SLICE=tiling.slices > 1,
        LOOPS=bool(problem.sm_limit),
    )


def _add_whole(builder: Builder, tiling: Tiling, purpose: str) -> None:
    problem, tile = builder.problem, (tiling.tile_m, tiling.tile_n)
    tiles, matrices = _tiles(*tile), dict[str, Sequence[Value]](MATRICES)
    if problem.form == "ragged_rows":  # each group, and the rows past the last, may end with a part of a tile
        tiles = (M // tiling.tile_m + INNER + 1) * count_of(N, tiling.tile_n)
    elif problem.form == "list":  # Triton's own launcher brings the table itself, and runs only the last step
        tiles, matrices["offsets"] = TILES, (tables.upload(builder, tile)[0], 0, 0, 0, 0)
    kernel = _product(tiling, problem, builder.machine)
    builder.steps.append(_step(purpose, kernel, tiles, (ALPHA, BETA), matrices, problem.sm_limit))


def _add_slices(builder: Builder, tiling: Tiling, purpose: str) -> None:
    """The kernel sees a batch of products without an epilogue."""
    problem, a, b = builder.problem, builder.a, builder.b
    sums = Layout(problem.sum_dtype, "row_major", False, False, False, (False, False, False, False))
    bare = replace(problem, c=None, bias=None, out=sums, activation="none", epilogue_dtype=problem.sum_dtype)
    terms, partials = (
        count_of(K, tiling.tile_k * tiling.slices) * tiling.tile_k,
        builder.reserve_partials(tiling.slices),
    )
    matrices = MATRICES | {
        "a": (a.data, a.column * terms, a.inner, a.row, a.column),
        "b": (b.data, b.row * terms, b.inner, b.row, b.column),
        "out": (partials, INNER * M * N, M * N, N, 1),
    }
    kernel, tiles = _product(tiling, bare, builder.machine), _tiles(tiling.tile_m, tiling.tile_n) * tiling.slices
    purpose = f"{purpose}, with K in {tiling.slices} slices"
    builder.steps.append(_step(purpose, kernel, tiles, (_ONE[problem.sum_dtype], terms), matrices, problem.sm_limit))
    builder.add_up(partials, tiling.slices)


def build(tiling: Tiling, problem: Problem, machine: Machine) -> Plan:
    builder, purpose = Builder(problem, machine, swap=False), f"multiply {tiling.tile_m}x{tiling.tile_n} tiles"
    (_add_slices if tiling.slices > 1 else _add_whole)(builder, tiling, purpose)
    return builder.plan("triton", problem, tiling)


def build_quantization(problem: Quantization, machine: Machine) -> Plan:
    by_row, by_column = problem.scale.rows == "element", problem.scale.columns == "element"
    tile_m, tile_n = 32 if by_row else SCALE_BLOCK, 32 if by_column else SCALE_BLOCK
    if problem.is_by_rows and problem.x.order != "column_major":
        tile_n = min(max(1 << (problem.n - 1).bit_length(), SCALE_BLOCK), _LONGEST_ROW)
        tile_m = max(1, 2048 // tile_n) if by_row else 1
    kernel = _kernel(
        "quantize",
        machine,
        (problem.x, None, None, None, problem.q),
        (1, 16 if problem.q.whole_vectors and problem.q.order == "row_major" else 1, 1),
        8 if tile_m * tile_n > 4096 else 4,
        1,
        TILE_M=tile_m,
        TILE_N=tile_n,
        BY_ROW=by_row,
        BY_COLUMN=by_column,
        TYPE=problem.q.dtype,
        LARGEST=_LARGEST[problem.q.dtype],
    )
    steps = (
        _step(phase, kernel, _tiles(tile_m, tile_n), (PHASES.index(phase), 0))
        for phase in problem.phases(tile_m, tile_n)
    )
    return Plan("triton", str(problem), f"triton-{tile_m}x{tile_n}", tuple(steps))
