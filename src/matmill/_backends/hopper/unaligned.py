"""mma_tile.cu for dense 16-bit products with a thin side, whose large factor TMA could only read from a copy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from matmill._backends.cuda.builder import MOST_GRID_X, Builder
from matmill._backends.cuda.costs import Costs, copy_us, least_traffic, smooth_max, transfer_us
from matmill._backends.cuda.family import MOST_INDEX, needs_no_decoding
from matmill._backends.cuda.matrix import Matrix
from matmill._backends.hopper.mma_tile import MmaTile
from matmill._backends.hopper.tile_ring import ROW_BYTES, factors_by_size, tile_k
from matmill._plan.machine import Machine
from matmill._plan.problem import Layout, Problem, ceil_div

# Up to each thin side: the tile's long and thin sides, its warps along those, the stages, and the blocks that fit a
# multiprocessor. Where all the warps lie along the long side, each element of the large factor is picked out once.
_SMALLEST = (32, 32, 2, 2, 8, 3)
_SHAPES = {
    32: [(128, 32, 4, 1, 3, 3), (64, 32, 4, 1, 5, 3), _SMALLEST],
    64: [(128, 64, 4, 1, 4, 2), (64, 64, 2, 2, 4, 3), _SMALLEST],
    256: [(128, 128, 4, 1, 3, 2), (64, 64, 2, 2, 4, 3)],
}


@dataclass(frozen=True)
class UnalignedCosts(Costs):
    """The constants of mma_tile.cu with ShiftedPanels. A step is one stage of a tile."""

    launch_us: float  # The least time of the kernel.
    step_us: float  # What a step adds if no other block hides it.
    multiply_us: float  # A step for 64x64 results.
    line_us: float  # Bringing 64 lines of a factor, whatever their length.
    along_us: float  # What 64 unaligned rows along K add to that.
    across_us: float  # The same across K.
    pick_along_us: float  # What they add for each warp that picks out their elements.
    pick_across_us: float  # The same across K.
    tile_us: float  # Starting a tile, if no other block hides it.
    store_us: float  # The epilogue of 64x64 results.
    by_elements: float  # How many times longer that takes without vectors.
    padding: float  # The time that a copy of the thin factor adds, over that of the copy alone.
    sharpness: float  # How well all that overlaps with memory: see `smooth_max`.


def _padded(builder: Builder, x: Matrix, rows: int, columns: int) -> Matrix:
    """A copy that lies the same way."""
    if x.layout.order == "row_major":
        return builder.padded(x, columns)
    return builder.padded(x.transposed(), rows).transposed()


@dataclass(frozen=True)
class Unaligned(MmaTile):
    pads: bool  # whether the thin factor is first copied into aligned lines

    def __str__(self) -> str:
        return f"unaligned-{self.tile_m}x{self.tile_n}{'-padded' * self.pads}"

    @classmethod
    def candidates(cls, problem: Problem, machine: Machine) -> Iterator[Self]:
        is_plain = problem.form == "dense" and not (problem.gate or problem.symmetric or problem.sm_limit)
        if not (is_plain and problem.multiply_bits == 16 and needs_no_decoding(problem)):
            return
        (large, length), (thin, width) = factors_by_size(problem)
        if large.aligned or "strided" in (large.order, thin.order) or max(length, problem.k) > MOST_INDEX:
            return
        shapes = next((shapes for most, shapes in _SHAPES.items() if width <= most), [])
        for long, short, along, across, stages, blocks in shapes:
            tile = (short, long, across, along) if problem.m < problem.n else (long, short, along, across)
            # The widest tile has no registers to spare for picking out both factors.
            for pads in (False,) if thin.aligned else (True,) if short == 128 else (False, True):
                if (each := cls(*tile, stages, blocks, pads))._tiles(problem) <= MOST_GRID_X:
                    yield each

    def _sides(self, problem: Problem) -> list[tuple[Layout, int]]:
        """a and b as the kernel gets them, each with K as its columns, and with its rows in a tile."""
        a, b = problem.a, problem.b.transposed()
        if self.pads:
            a, b = (replace(a, aligned=True), b) if problem.m < problem.n else (a, replace(b, aligned=True))
        return [(a, self.tile_m), (b, self.tile_n)]

    def microseconds(self, problem: Problem, machine: Machine) -> float:
        fit, each = UnalignedCosts.on(machine), ceil_div(max(self._tiles(problem), 1), machine.multiprocessors)
        waves, area = ceil_div(each, self.blocks), self.tile_m * self.tile_n / 64**2
        step = area * fit.multiply_us
        for (x, rows), readers in zip(self._sides(problem), (self.warps_n, self.warps_m), strict=True):
            along_k = x.order == "row_major"
            step += fit.line_us * (rows / 64 if along_k else 1)
            bringing, picking = (fit.along_us, fit.pick_along_us) if along_k else (fit.across_us, fit.pick_across_us)
            step += 0 if x.aligned else rows / 64 * (bringing + readers * picking)
        steps, store = ceil_div(problem.k, tile_k(problem)), fit.store_us * area
        store *= 1 if problem.out.has_whole_rows else fit.by_elements
        busy = each * (steps * step + store) + waves * (steps * fit.step_us + fit.tile_us)
        copy = fit.padding * copy_us(problem, *factors_by_size(problem)[1], machine) if self.pads else 0
        return fit.launch_us + copy + smooth_max(fit.sharpness, busy, transfer_us(least_traffic(problem), machine))

    def _ring_bytes(self, problem: Problem) -> int:
        unaligned = [(x, rows) for x, rows in self._sides(problem) if not x.aligned]
        heads = sum(rows if x.order == "row_major" else tile_k(problem) for x, rows in unaligned)
        return self.stages * ((self.tile_m + self.tile_n) * ROW_BYTES + 16 * heads)

    def _panels(self, problem: Problem) -> dict[str, int]:
        vectors = {f"{name}_VECTOR": x.vector if x.aligned else 1 for name, x in (("A", problem.a), ("B", problem.b))}
        return super()._panels(problem) | vectors | {"SHIFTED": True}

    def add_steps(self, builder: Builder) -> None:
        problem = builder.problem
        if self.pads and problem.m < problem.n:
            builder.a = _padded(builder, builder.a, problem.m, problem.k)
        elif self.pads:
            builder.b = _padded(builder, builder.b, problem.k, problem.n)
        builder.problem = problem.with_operands(a=builder.a.layout, b=builder.b.layout)
        super().add_steps(builder)
