"""Plans for split.cuh, which cuts K into slices."""

from collections.abc import Iterator
from dataclasses import dataclass

from matmill._backends.cuda.builder import RESULTS, Builder
from matmill._backends.cuda.nvrtc import Kernel
from matmill._plan.plan import Argument, struct
from matmill._plan.problem import Problem
from matmill._plan.slots import INNER, Address, M, N, Value


@dataclass(frozen=True)
class Slices:
    """How K is split: among the blocks of a cluster, and then among clusters, through the workspace."""

    cluster: int = 1
    clusters: int = 1

    @property
    def count(self) -> int:
        return self.cluster * self.clusters

    def of(self, steps: Value) -> dict[str, Value]:
        """A `Slicing` of split.cuh."""
        each = steps // self.count
        return {"each": each, "longer": steps - each * self.count}

    def __str__(self) -> str:
        return "" if self.count == 1 else f"-split{self.cluster}" + (f"x{self.clusters}" if self.clusters > 1 else "")


def ways_to_slice(problem: Problem, tiles: int, most_slices: int, most_blocks: int) -> Iterator[Slices]:
    """Clusters of up to 8 blocks, and several clusters only where those would leave most of the GPU idle."""
    yield Slices()
    most = min(most_slices, most_blocks // tiles)
    yield from (Slices(cluster) for cluster in (2, 3, 4, 6, 8) if cluster <= most)
    if problem.form == "dense" and not problem.gate:
        yield from (Slices(2, clusters) for clusters in (4, 8, 16, 32, 64, 128, 256) if 2 * clusters <= most)


def add_sliced(
    builder: Builder,
    slices: Slices,
    kernel: Kernel,
    purpose: str,
    grid: tuple[Value, Value],
    threads: int,
    arguments: dict[str, Argument],
    shared_bytes: int = 0,
) -> None:
    """Adds the kernel's step, with the slices between the two axes of `grid`, and any step that must add them up."""
    first, stride = Address(), RESULTS if slices.clusters > 1 else 0
    if slices.clusters > 1:
        first = Address(builder.reserve_partials(slices.clusters), INNER * M * N, M * N, builder.out.columns, 1)
    if slices.count > 1:
        purpose += f", with K in {slices.count} slices"
    arguments = arguments | {"partials": struct(64, first=first, stride=stride)}
    whole_grid = (grid[0], slices.count, grid[1])
    builder.steps.append(kernel.step(purpose, whole_grid, threads, arguments, (1, slices.cluster), shared_bytes))
    if slices.clusters > 1:
        builder.reduce(first.data, slices.clusters)
