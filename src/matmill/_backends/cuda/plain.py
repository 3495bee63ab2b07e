"""Plans for the plain kernel, which takes every product."""

from dataclasses import dataclass

from matmill._backends.cuda import tables
from matmill._backends.cuda.builder import MOST_GRID_X, Builder
from matmill._plan.plan import Step
from matmill._plan.slots import minimum

TILE = 32


@dataclass(frozen=True)
class Plain:
    """plain.cu."""

    swap = False

    def __str__(self) -> str:
        return "plain"

    def add_steps(self, builder: Builder) -> None:
        found, tiles, _ = tables.prepare(builder, (TILE, TILE))
        grid = (minimum(tiles, builder.problem.sm_limit or MOST_GRID_X), 1, 1)
        arguments = (builder.a.argument(), builder.b.argument(), builder.result, found)
        builder.steps.append(Step("multiply without tensor cores", builder.kernel("plain"), grid, 256, arguments))
