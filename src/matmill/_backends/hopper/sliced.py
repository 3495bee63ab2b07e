"""The persistent kernel on slices of K, for long sums whose large tiles would leave much of the GPU idle.

The slices are a batch of products without an epilogue, whose results reduce.cu adds up in order. They all have the same
length, so the blocks of one slice keep in step, and share what they read.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from matmill._backends.cuda.builder import Builder
from matmill._backends.cuda.costs import Costs, result_bytes, transfer_us
from matmill._backends.cuda.family import LONG_SUM, SLIGHT_GAIN, SPARE, Family
from matmill._backends.hopper.persistent_tilings import of_slices
from matmill._backends.hopper.tile_float32 import Float32
from matmill._backends.hopper.tile_persistent import Persistent
from matmill._backends.hopper.tile_ring import is_k_major, tile_k
from matmill._plan.machine import Machine
from matmill._plan.problem import Layout, Problem, ceil_div

_COUNTS = (2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 13, 16, 22, 32)
_LEAST_STEPS = 8  # of a slice
_LEAST_FILL = 0.7  # of the one wave


@dataclass(frozen=True)
class SlicedCosts(Costs):
    """The constants of the step that adds up the slices."""

    adding_us: float  # Its least time.
    partials: float  # What a byte of the partial sums costs, beside one that passes through memory.


def _slices_of(problem: Problem, count: int) -> Problem:
    """The batch of products that gives the partial sums."""
    out = Layout(problem.accumulator_dtype, "row_major", True, True, problem.out.on_cache_lines)
    k = ceil_div(problem.k, count * tile_k(problem)) * tile_k(problem)
    slices = replace(problem.without_epilogue(), batch=(count, problem.batch[1]), k=k, symmetric=False)
    return slices.with_operands(out=out)


@dataclass(frozen=True)
class Sliced(Family):
    tiling: Persistent | Float32
    count: int
    swap = False

    def __str__(self) -> str:
        return f"{self.tiling}-slices{self.count}"

    @classmethod
    def candidates(cls, problem: Problem, machine: Machine) -> Iterator[Self]:
        is_plain = problem.form == "dense" and not (problem.gate or problem.scales or problem.has_block_scales)
        has_rows = problem.out.has_whole_rows and problem.out.bits <= 32
        if not (is_plain and has_rows and problem.batch[0] == 1):
            return
        fewest = problem.batches * ceil_div(problem.m, 128) * ceil_div(problem.n, 256)
        most = min(machine.multiprocessors // fewest, problem.k // (_LEAST_STEPS * tile_k(problem)))
        for count in (each for each in _COUNTS if each <= most):
            slices, tilings = _slices_of(problem, count), list[Persistent | Float32]()
            if min(problem.m, problem.n) > 64:
                tilings += (Persistent(**vars(each)) for each in of_slices(slices, machine))
            if not problem.symmetric:  # in slices, sums of bfloat16 thirds would not come out symmetric
                tilings += Float32.candidates(slices, machine)
            for tiling in tilings:
                if _LEAST_FILL <= tiling.tiles(tiling.oriented(slices)) / machine.multiprocessors <= 1:
                    yield cls(tiling, count)

    def least_blocks(self, problem: Problem) -> int:
        return self.tiling.cluster_size

    def accumulates_in_order(self) -> bool:
        return False

    def surcharge(self, problem: Problem) -> float:
        if not is_k_major(problem.a):  # then M is no count of tokens, and one weight has only one M
            return 1
        has_no_room = problem.k <= LONG_SUM or (self.tiling.shape.most_n == 64 and problem.n > 1024)
        return SPARE if has_no_room else SLIGHT_GAIN

    def microseconds(self, problem: Problem, machine: Machine) -> float:
        """It leaves out the margin of `Float32.price`, as slices win most of the close choices that it would change."""
        fit, slices = SlicedCosts.on(machine), _slices_of(problem, self.count)
        size = fit.partials * result_bytes(slices) + result_bytes(problem) * (2 if problem.c else 1)
        return (
            self.tiling.microseconds(self.tiling.oriented(slices), machine) + fit.adding_us + transfer_us(size, machine)
        )

    def add_steps(self, builder: Builder) -> None:
        with builder.in_slices(_slices_of(builder.problem, self.count), self.tiling.swap):
            self.tiling.add_steps(builder)
