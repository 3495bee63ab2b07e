"""A tile plan that first copies its smaller operand to lie along K, although the copy engine could read it in place."""

from dataclasses import dataclass, replace

from matmill._backends.cuda.builder import Builder
from matmill._backends.hopper.tile_persistent import Persistent
from matmill._backends.hopper.tile_ring import is_k_major
from matmill._backends.hopper.tile_split import Split
from matmill._plan.problem import Layout, Problem


def smaller_operand(problem: Problem) -> tuple[Layout, int]:
    """With K as its columns, and the number of its rows."""
    return (problem.a, problem.m) if problem.m < problem.n else (problem.b.transposed(), problem.n)


def after_copy(problem: Problem) -> Problem:
    x = replace(smaller_operand(problem)[0], order="row_major", aligned=True, on_cache_lines=True)
    return replace(problem, a=x) if problem.m < problem.n else replace(problem, b=x.transposed())


@dataclass(frozen=True)
class Packed:
    rest: Persistent | Split

    @property
    def swap(self) -> bool:
        return self.rest.swap

    def __str__(self) -> str:
        return f"{self.rest}-packed"

    def add_steps(self, builder: Builder) -> None:
        problem = builder.problem
        if problem.m < problem.n:
            builder.a = builder.padded(builder.a, problem.k)
        else:
            builder.b = builder.padded(builder.b.transposed(), problem.k).transposed()
        builder.problem = after_copy(problem)
        self.rest.add_steps(builder)


def may_pay(problem: Problem) -> bool:
    """Where lines across K straddle those of the cache, or are short, and many tiles read each of them."""
    x, rows = smaller_operand(problem)
    is_slow = not is_k_major(x) and (not x.on_cache_lines or rows < 64)
    return problem.form == "dense" and is_slow and 4 * rows <= max(problem.m, problem.n)
