"""The tile families, after a copy of the smaller factor to lie along K, although TMA could read it in place."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from matmill._backends.cuda.builder import Builder
from matmill._backends.cuda.costs import Costs, copy_us
from matmill._backends.cuda.family import Family
from matmill._backends.hopper.tile_persistent import Persistent
from matmill._backends.hopper.tile_ring import factors_by_size, is_k_major
from matmill._backends.hopper.tile_split import Split
from matmill._plan.machine import Machine
from matmill._plan.problem import Problem


@dataclass(frozen=True)
class CopyFirstCosts(Costs):
    """The constant of the copy."""

    exposed: float  # The share of its time that counts, as the next kernel prefetches the larger factor meanwhile.


def _after_copy(problem: Problem) -> Problem:
    x, _ = factors_by_size(problem)[1]
    x = replace(x, order="row_major", aligned=True, on_cache_lines=True)
    return problem.with_operands(a=x) if problem.m < problem.n else problem.with_operands(b=x.transposed())


@dataclass(frozen=True)
class CopyFirst(Family):
    rest: Family
    swap: bool

    def __str__(self) -> str:
        return f"{self.rest}-packed"

    @classmethod
    def candidates(cls, problem: Problem, machine: Machine) -> Iterator[Self]:
        """It may pay where runs across K straddle cache lines, or are short, and many tiles read each of them."""
        x, rows = factors_by_size(problem)[1]
        is_slow = not is_k_major(x) and (not x.on_cache_lines or rows < 64)
        if problem.form == "dense" and not problem.gate and is_slow and 4 * rows <= max(problem.m, problem.n):
            for family in (Split, Persistent):
                yield from (cls(rest, rest.swap) for rest in family.candidates(_after_copy(problem), machine))

    def least_blocks(self, problem: Problem) -> int:
        return self.rest.least_blocks(problem)

    def accumulates_in_order(self) -> bool:
        return self.rest.accumulates_in_order()

    def microseconds(self, problem: Problem, machine: Machine) -> float:
        copy = CopyFirstCosts.on(machine).exposed * copy_us(problem, *factors_by_size(problem)[1], machine)
        return copy + self.rest.microseconds(_after_copy(problem), machine)

    def add_steps(self, builder: Builder) -> None:
        problem = builder.problem
        if problem.m < problem.n:
            builder.a = builder.padded(builder.a, problem.k)
        else:
            builder.b = builder.padded(builder.b.transposed(), problem.k).transposed()
        builder.problem = _after_copy(problem)
        self.rest.add_steps(builder)
