"""The family of mma_tile.cu: float64, and the problems of a list that are wide or unaligned."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from matmill._backends.cuda import tables
from matmill._backends.cuda.builder import MOST_GRID_X, Builder
from matmill._backends.cuda.costs import Costs, least_traffic, smooth_max, transfer_us
from matmill._backends.cuda.family import MOST_INDEX, Family, needs_no_decoding
from matmill._backends.cuda.nvrtc import KERNELS
from matmill._backends.hopper.tile_ring import ROW_BYTES
from matmill._plan.machine import Machine
from matmill._plan.operands import bytes_of
from matmill._plan.problem import Layout, Problem, ceil_div
from matmill._plan.slots import minimum

_FEW_TILES = 8  # of a list, for each multiprocessor

# The tile, its warps along M and N, the stages, and the blocks that fit a multiprocessor.
_FLOAT64 = [
    (128, 128, 2, 4, 4, 1),
    (64, 64, 2, 2, 4, 3),
    (64, 32, 2, 2, 6, 3),
    (32, 32, 2, 2, 6, 4),
]
_WIDE_GROUPS = _FLOAT64[1]
_NARROW_GROUPS = (128, 64, 4, 2, 2, 2)  # its copies pass through registers, so more stages would not help


@dataclass(frozen=True)
class MmaCosts(Costs):
    """The constants of mma_tile.cu in float64. A step is one stage of a tile."""

    launch_us: float  # The least time of the kernel.
    multiply_us: float  # A step for 64x64 results, on a multiprocessor that is kept busy.
    load_us: float  # Bringing a step's 128 rows and columns from the L2 cache.
    step_us: float  # What a step adds if no other block hides it.
    store_us: float  # The epilogue of 64x64 results.
    energy: float  # The share of the loads that a long product cannot hide, as it runs at the power limit.
    warming_us: float  # The time of a product that pays half of that.
    by_elements: float  # How many times longer the loads take without vectors.
    step_sharpness: float  # How well multiplying and loading overlap: see `smooth_max`.
    sharpness: float  # The same for those and memory.


def _panel(name: str, x: Layout, cut_order: str, usually_along_k: bool) -> dict[str, int]:
    """The constants of a factor that has K as its columns. In `cut_order`, groups may begin inside its vectors."""
    is_strided = x.order == "strided"
    along_k = (usually_along_k or x.bits == 8) if is_strided else x.order == "row_major"  # ldmatrix transposes no bytes
    vector = x.vector if x.whole_vectors and x.order != cut_order else 1
    return {f"{name}_ALONG_K": along_k, f"{name}_VECTOR": vector, f"{name}_IS_STRIDED": is_strided}


def _has_fast_float64(machine: Machine) -> bool:
    """The driver does not report this. Other Hopper GPUs, such as the H800 and the H20, may be far slower in it."""
    return any(name in machine.name for name in ("H100", "H200"))


def _shapes(problem: Problem, machine: Machine) -> Sequence[tuple[int, ...]]:
    """It leaves a list's aligned problems of 8 or 16 bits, or in TF32, to other kernels, which are as fast."""
    dtype, is_strided = problem.multiply_dtype, problem.a.order == problem.b.order == "strided"
    if dtype == "float64":
        return [_WIDE_GROUPS] if problem.has_tables else _FLOAT64
    if problem.form == "list" and dtype == "float32" and (is_strided or not problem.allow_tf32):
        return [_WIDE_GROUPS] if _has_fast_float64(machine) else []
    return (
        [_NARROW_GROUPS] if problem.form == "list" and is_strided and dtype in ("float16", "bfloat16", "int8") else []
    )


@dataclass(frozen=True)
class MmaTile(Family):
    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    stages: int
    blocks: int
    swap = False

    def __str__(self) -> str:
        return f"mma-{self.tile_m}x{self.tile_n}"

    @classmethod
    def candidates(cls, problem: Problem, machine: Machine) -> Iterator[Self]:
        if problem.form == "indexed" or problem.gate or problem.has_block_scales or not needs_no_decoding(problem):
            return
        for each in (cls(*shape) for shape in _shapes(problem, machine)):
            if max(problem.m, problem.n, problem.k) <= MOST_INDEX and each._tiles(problem) <= MOST_GRID_X:
                yield each

    def least_blocks(self, problem: Problem) -> int:
        return 1

    def accumulates_in_order(self) -> bool:
        return False

    def _is_triangle(self, problem: Problem) -> bool:
        return problem.symmetric and self.tile_m == self.tile_n

    def _tiles(self, problem: Problem) -> int:
        down, across = ceil_div(problem.m, self.tile_m), ceil_div(problem.n, self.tile_n)
        return problem.batches * (down * (down + 1) // 2 if self._is_triangle(problem) else down * across)

    def _together(self, problem: Problem, machine: Machine) -> int:
        """The blocks that may share a multiprocessor. With room to spare, the GPU does not spread them evenly."""
        if problem.form == "list":  # tiles that wait for a place go wherever the short ones have ended
            are_few = problem.m <= _FEW_TILES * machine.multiprocessors * self.tile_m * self.tile_n
            return 2 if are_few else self.blocks
        if problem.has_tables:
            return self.blocks
        return min(self.blocks, ceil_div(max(self._tiles(problem), 1), machine.multiprocessors))

    def microseconds(self, problem: Problem, machine: Machine) -> float:
        fit, tiles = MmaCosts.on(machine), max(self._tiles(problem), 1)
        each, together = ceil_div(tiles, machine.multiprocessors), self._together(problem, machine)
        steps, area = ceil_div(problem.k * problem.multiply_bits // 8, ROW_BYTES), self.tile_m * self.tile_n / 64**2
        waves = [(together, each // together), (each % together, 1)]  # the blocks in a wave, and how many such waves
        stalls = sum(count / blocks for blocks, count in waves if blocks) * fit.step_us
        multiplying = steps * (each * area * fit.multiply_us + stalls)
        loading = each * steps * (self.tile_m + self.tile_n) / 128 * fit.load_us
        loading *= 1 if problem.a.whole_vectors and problem.b.whole_vectors else fit.by_elements
        multiplying += loading * fit.energy * multiplying / (multiplying + fit.warming_us)
        storing = each * area * fit.store_us * (2 if self._is_triangle(problem) else 1)
        busy = smooth_max(fit.step_sharpness, multiplying, loading) + storing
        return fit.launch_us + smooth_max(fit.sharpness, busy, transfer_us(least_traffic(problem), machine))

    def _ring_bytes(self, problem: Problem) -> int:
        return self.stages * (self.tile_m + self.tile_n) * ROW_BYTES

    def _panels(self, problem: Problem) -> dict[str, int]:
        cut_order = {"ragged_rows": "column_major", "ragged_sum": "row_major"}.get(problem.form, "")
        of_b = _panel("B", problem.b.transposed(), cut_order if problem.form == "ragged_sum" else "", False)
        return _panel("A", problem.a, cut_order, True) | of_b | {"SHIFTED": False}

    def _shared_bytes(self, problem: Problem, machine: Machine) -> int:
        """Room for the ring and for the sums that reuse it, and so much that no further block fits beside these."""
        needed = max(self._ring_bytes(problem), bytes_of(problem.accumulator_dtype, self.tile_m * self.tile_n))
        return max(needed, machine.multiprocessor_shared_bytes // (self._together(problem, machine) + 1))

    def _depth(self, problem: Problem) -> int:
        """The longer instruction is 2% faster at 4096 cubed on an H100, but takes the last registers of that tile."""
        is_lean = problem.a.whole_vectors and problem.b.whole_vectors and not problem.sm_limit
        return 2 if self.tile_m < 128 or is_lean else 1

    def add_steps(self, builder: Builder) -> None:
        problem, out, threads = builder.problem, builder.problem.out, 32 * self.warps_m * self.warps_n
        found, tiles, _ = tables.prepare(builder, (self.tile_m, self.tile_n), triangle=self._is_triangle(problem))
        kernel = builder.kernel(
            KERNELS / "mma_tile.cu",
            TILE_M=self.tile_m,
            TILE_N=self.tile_n,
            WARPS_M=self.warps_m,
            WARPS_N=self.warps_n,
            THREADS=threads,
            STAGES=self.stages,
            BLOCKS=1 if problem.sm_limit else self.blocks,
            WIDE_DEPTH=self._depth(problem),
            OUT_VECTOR=min(16 // bytes_of(problem.accumulator_dtype), out.vector) if out.has_whole_rows else 1,
            TRIANGLE=self._is_triangle(problem),
            LOOPS=bool(problem.sm_limit),
            **self._panels(problem),
        )
        grid = (minimum(tiles, problem.sm_limit) if problem.sm_limit else tiles, 1, 1)
        arguments = {"a": builder.a.argument(), "b": builder.b.argument(), "result": builder.result, "tables": found}
        purpose = f"multiply {self.tile_m}x{self.tile_n} tiles{' of one triangle' * self._is_triangle(problem)}"
        shared_bytes = self._shared_bytes(problem, builder.machine)
        builder.steps.append(kernel.step(purpose, grid, threads, arguments, shared_bytes=shared_bytes))
