"""Plans for the stream kernel: a few rows against a large matrix, in any type."""

from collections.abc import Iterator
from dataclasses import dataclass

from matmill._backends.hopper.steps import MOST_GRID_X, MOST_GRID_YZ, Builder, Slices, ways_to_slice
from matmill._plan import Step, words64
from matmill._problem import Layout, Machine, Problem, ceil_div
from matmill._slots import INNER, OUTER, K, count_of

MOST_ROWS = 8


def is_k_major(b: Layout) -> bool:
    return b.order != "row_major"


def columns_of(b: Layout) -> int:
    """Of one block: a few lines that it reads along K, or what a cache line or a warp covers along N."""
    return 4 if is_k_major(b) else 128 // b.itemsize if b.aligned else 32


def vector_of(b: Layout) -> int:
    """The elements of one load."""
    return 16 // b.itemsize if b.aligned else 1


def unroll_of(b: Layout) -> int:
    return (2 if is_k_major(b) else 4) * (1 if b.aligned else 2)


def copies_a(problem: Problem) -> bool:
    """Wide loads along K need both operands aligned. `a` is small, so it is worth a copy."""
    return is_k_major(problem.b) and problem.b.aligned and not (problem.a.aligned and problem.a.order == "row_major")


def most_threads(rows: int) -> int:
    return 512 if rows == 1 else 256 if rows <= 4 else 128


@dataclass(frozen=True)
class Stream:
    """stream.cu, for products of at most `rows` rows."""

    rows: int
    threads: int
    swap: bool
    slices: Slices

    def __str__(self) -> str:
        return f"stream-{self.rows}{'-swap' * self.swap}-threads{self.threads}{self.slices}"

    def add_steps(self, builder: Builder) -> None:
        problem, b = builder.problem, builder.b
        a = builder.padded(builder.a, problem.k) if copies_a(problem) else builder.a
        kernel = builder.kernel(
            "stream",
            ROWS=self.rows,
            COLUMNS=columns_of(problem.b),
            K_MAJOR=is_k_major(problem.b),
            WIDE=problem.b.aligned,
            UNROLL=unroll_of(problem.b),
            MOST_THREADS=most_threads(self.rows),
        )
        grid = (count_of(b.columns, columns_of(problem.b)), self.slices.count, OUTER * INNER)
        slicing = words64(*self.slices.of(K // (vector_of(problem.b) if is_k_major(problem.b) else 1)))
        arguments = (a.argument(), b.argument(), builder.result, slicing)
        builder.add_sliced(Step(f"stream {b.name} once", kernel, grid, self.threads, arguments), self.slices)


def candidates(problem: Problem, machine: Machine, swap: bool) -> Iterator[Stream]:
    """`problem` is already transposed, if `swap`."""
    blocks = ceil_div(problem.n, columns_of(problem.b))
    most_rows = MOST_ROWS if problem.b.itemsize > 1 else 4  # 16 elements to a load take more registers
    if problem.m > most_rows or problem.batches > MOST_GRID_YZ or blocks > MOST_GRID_X:
        return
    rows = 1 if problem.m == 1 else 4 if problem.m <= 4 else MOST_ROWS
    for threads in (64, 128, 256, 512):
        if threads > most_threads(rows):
            break
        # The length of K that the block covers in one pass.
        reach = threads * vector_of(problem.b) // (1 if is_k_major(problem.b) else columns_of(problem.b))
        if threads == 64 or reach < 2 * problem.k:
            for slices in ways_to_slice(
                blocks * problem.batches, problem.k // (2 * reach), 8 * machine.multiprocessors
            ):
                yield Stream(rows, threads, swap, slices)
