"""The family of plain.cu, which takes any sizes and strides, on any NVIDIA GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from matmill._backends.cuda import packed, tables
from matmill._backends.cuda.builder import MOST_GRID_X, Builder
from matmill._backends.cuda.costs import Costs
from matmill._backends.cuda.family import Family, needs_no_decoding
from matmill._backends.cuda.nvrtc import KERNELS
from matmill._plan.machine import Machine
from matmill._plan.problem import Problem, ceil_div
from matmill._plan.slots import minimum

TILE = 32
_TERMS_AT_ONCE = 8  # a short last step is rounded up to a multiple of these
_WIDE_RIGHT = '#include "prelude.cuh"\nusing Right = Matrix<const InB>;\n'
_PACKED_RIGHT = '#include "packed.cuh"\nusing Right = Packed;\n'


@dataclass(frozen=True)
class PlainCosts(Costs):
    """The constants of plain.cu."""

    tile_us: float  # Starting and storing a tile, for each block on a multiprocessor.
    step_us: float  # The same for a step.
    lone_step_us: float  # The least time of a step, if no other block hides its latency.


@dataclass(frozen=True)
class Plain(Family):
    swap = False

    def __str__(self) -> str:
        return "plain"

    @classmethod
    def candidates(cls, problem: Problem, machine: Machine) -> Iterator[Self]:
        blocks_fit = all(size % TILE == 0 for size in problem.k_group_sizes if size)
        if problem.scales or (needs_no_decoding(problem) and blocks_fit):
            yield cls()

    def least_blocks(self, problem: Problem) -> int:
        return 1

    def accumulates_in_order(self) -> bool:
        return False

    def microseconds(self, problem: Problem, machine: Machine) -> float:
        fit, blocks = PlainCosts.on(machine), problem.batches * ceil_div(problem.m, TILE) * ceil_div(problem.n, TILE)
        steps = ceil_div(problem.k, _TERMS_AT_ONCE) * _TERMS_AT_ONCE / TILE
        crowded = ceil_div(blocks, machine.multiprocessors) * (fit.tile_us + steps * fit.step_us)
        return machine.chip.rates.launch_us + max(crowded, fit.tile_us + steps * fit.lone_step_us)

    def add_steps(self, builder: Builder) -> None:
        found, tiles, _ = tables.prepare(builder, (TILE, TILE))
        grid = (minimum(tiles, builder.problem.sm_limit or MOST_GRID_X), 1, 1)
        a_group, b_group = (size or TILE for size in builder.problem.k_group_sizes)
        right = _PACKED_RIGHT if builder.problem.scales else _WIDE_RIGHT
        terms = {"A_GROUP_K": a_group, "B_GROUP_K": b_group, "TERMS_AT_ONCE": _TERMS_AT_ONCE}
        kernel = builder.kernel(KERNELS / "plain.cu", ("right.h", right), **terms)
        b = packed.weight_argument(builder.problem) if builder.problem.scales else builder.b.argument()
        arguments = {"a": builder.a.argument(), "b": b, "result": builder.result, "tables": found}
        builder.steps.append(kernel.step("multiply without tensor cores", grid, 256, arguments))
