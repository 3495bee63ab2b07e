"""Plans for the stream kernel: a few rows against a large matrix, in any type, without block scales."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from matmill._backends.cuda.builder import MOST_GRID_X, MOST_GRID_YZ, Builder, Slices, ways_to_slice
from matmill._plan.plan import Step, words64
from matmill._plan.problem import Layout, Machine, Problem, ceil_div
from matmill._plan.slots import INNER, OUTER, K, count_of

MOST_ROWS = 8


def _is_k_major(b: Layout) -> bool:
    return b.order != "row_major"


def _copies_a(problem: Problem) -> bool:
    """Whether wide loads need that: along K, both operands must be aligned."""
    return _is_k_major(problem.b) and not (problem.a.aligned and problem.a.order == "row_major")


@dataclass(frozen=True)
class Block:
    """What one block of stream.cu covers."""

    rows: int
    columns: int
    k_major: bool
    vector: int  # the elements of one load
    unroll: int
    most_threads: int

    @classmethod
    def of(cls, problem: Problem, wide: bool) -> Self:
        rows, k_major = 1 if problem.m == 1 else 4 if problem.m <= 4 else MOST_ROWS, _is_k_major(problem.b)
        vector = 16 // problem.b.itemsize if wide else 1
        # Along K, as many lines as rows keep the reads of a from outnumbering those of b. Along N, a cache line.
        columns = max(4, rows) if k_major else 8 * vector if wide else 32
        unroll = (8 // columns if k_major else 4) * (1 if wide else 2)
        most_threads = {1: 512, 4: 256, MOST_ROWS: 128}[rows]  # two such blocks share a multiprocessor's registers
        if vector == 16:  # twice the elements to a load take twice the registers
            most_threads //= 2
        return cls(rows, columns, k_major, vector, unroll, most_threads)


@dataclass(frozen=True)
class Stream:
    """stream.cu. Without `wide` it loads single elements, and so takes any strides."""

    wide: bool
    threads: int
    swap: bool
    slices: Slices

    def __str__(self) -> str:
        return f"stream{'-narrow' * (not self.wide)}{'-swap' * self.swap}-threads{self.threads}{self.slices}"

    def blocks(self, problem: Problem) -> int:
        return problem.batches * ceil_div(problem.n, Block.of(problem, self.wide).columns) * self.slices.count

    def copies_a(self, problem: Problem) -> bool:
        return self.wide and _copies_a(problem)

    def add_steps(self, builder: Builder) -> None:
        problem, b, block = builder.problem, builder.b, Block.of(builder.problem, self.wide)
        a = builder.padded(builder.a, problem.k) if self.copies_a(problem) else builder.a
        kernel = builder.kernel(
            "gemv",
            ROWS=block.rows,
            COLUMNS=block.columns,
            K_MAJOR=block.k_major,
            WIDE=self.wide,
            UNROLL=block.unroll,
            MOST_THREADS=block.most_threads,
        )
        grid = (count_of(b.columns, block.columns), self.slices.count, OUTER * INNER)
        slicing = words64(*self.slices.of(K // (block.vector if block.k_major else 1)))
        arguments = (a.argument(), b.argument(), builder.result, slicing)
        builder.add_sliced(Step(f"stream {b.name} once", kernel, grid, self.threads, arguments), self.slices)


def candidates(problem: Problem, machine: Machine, swap: bool) -> Iterator[Stream]:
    """`problem` is already transposed, if `swap`."""
    # 16 elements to a load take more registers. And beyond 4 rows of single 16-bit loads, a copy and tiles are as fast.
    most_rows = 4 if problem.b.itemsize == 1 or (problem.b.itemsize == 2 and not problem.b.aligned) else MOST_ROWS
    fits_grid = problem.batches <= MOST_GRID_YZ and problem.n // 4 < MOST_GRID_X
    if problem.m > most_rows or not fits_grid or any(problem.scales_blocks):
        return
    for wide in [True] * problem.b.aligned + [False] * (not problem.b.aligned or _copies_a(problem)):
        block = Block.of(problem, wide)
        tiles = problem.batches * ceil_div(problem.n, block.columns)
        for threads in (64, 128, 256, 512):
            reach = threads * block.vector // (1 if block.k_major else block.columns)  # along K, in one pass
            # With one row there is little to add up at the end, and short-lived blocks keep the memory busiest.
            slow = block.rows == 1 and block.k_major and wide and threads < block.most_threads and problem.k > 3 * reach
            if threads <= block.most_threads and not slow and (threads == 64 or reach < 2 * problem.k):
                for slices in ways_to_slice(tiles, problem.k // (2 * reach), 8 * machine.multiprocessors):
                    yield Stream(wide, threads, swap, slices)
