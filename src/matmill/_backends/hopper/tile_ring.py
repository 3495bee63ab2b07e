"""Plans for the main loop of both tile kernels: TMA and wgmma, for operands of 8 and 16 bits and for TF32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from matmill._backends.cuda.builder import Builder, Operand
from matmill._backends.cuda.nvrtc import Kernel
from matmill._backends.hopper.instructions import Wgmma
from matmill._plan.plan import Argument, words32
from matmill._plan.problem import SCALE_BLOCK, Layout, Problem, ceil_div
from matmill._plan.slots import INNER, OUTER, WORKSPACE, K, Value, count_of, divisor

LINE_BYTES = 128  # of a stage, for each row of a and each column of b
SHARED_BYTES = 233472  # of a multiprocessor
BLOCK_OVERHEAD_BYTES = 1024  # what the system takes of them for each block
BARRIER_BYTES = 512
OVERRUN, OVERRUN_LINES = 63, 8  # how far a box may run past its line, and through how many more: see `Maps`
PREFETCH_BYTES = 7 << 20  # over the whole GPU: 6% faster at 16x4096x4096 on an H100, and twice as much is slower


def takes(problem: Problem) -> bool:
    """The tile kernels count in 32 bits."""
    most_tiles = problem.batches * ceil_div(problem.m, 32) * ceil_div(problem.n, 8)
    fits = max(problem.m, problem.n, problem.k, most_tiles) <= 2**31 - 1024
    return fits and (problem.a.itemsize <= 2 or problem.allow_tf32)


def tile_k(problem: Problem) -> int:
    return LINE_BYTES // problem.a.itemsize


def is_k_major(layout: Layout) -> bool:
    """Whether the kernel reads an operand, given with K as its columns, along K. The other way takes only 16 bits."""
    return layout.order != "column_major" or layout.itemsize != 2


def in_parts(problem: Problem) -> bool:
    """Whether the sums leave the tensor cores after each stage: to be scaled, or as float8 sums keep few bits there."""
    return any(problem.scales_blocks) or problem.a.dtype.startswith("float8")


def scales_each_column(problem: Problem) -> bool:
    return bool(problem.b_scale and problem.scales_blocks[1] and problem.b_scale.columns == "element")


@dataclass(frozen=True)
class Ring:
    """The shared memory of tile_ring.cuh."""

    stage_bytes: int
    scale_bytes: int

    @classmethod
    def of(cls, problem: Problem, tile_m: int, tile_n: int) -> Self:
        return cls((tile_m + tile_n) * LINE_BYTES, 4 * tile_n * scales_each_column(problem))

    def head_bytes(self, stages: int) -> int:
        """Of the barriers and the scales. The stages that follow start on 1024 bytes, for their swizzle."""
        return ceil_div(BARRIER_BYTES + stages * self.scale_bytes, 1024) * 1024

    def stages_within(self, room: int) -> int:
        most = room // self.stage_bytes
        return next((s for s in range(most, 0, -1) if self.head_bytes(s) + s * self.stage_bytes <= room), 0)


def needs_copy(layout: Layout) -> bool:
    return not layout.aligned or is_k_major(layout) != (layout.order == "row_major")


def tensor_map(
    x: Operand, problem: Problem, box_rows: Value, overrun: int = 0, box_bytes: int = LINE_BYTES
) -> Argument:
    """Describes aligned, contiguous rows to the copy engine, in boxes of `box_rows` lines, which may run on."""
    itemsize, (outer, inner) = x.layout.itemsize, x.batch
    pitch = x.row * itemsize
    outer_stride, inner_stride = (
        pitch if size == 1 or repeats else stride * itemsize
        for size, repeats, stride in zip(problem.batch, x.layout.repeats[:2], (x.outer, x.inner), strict=True)
    )
    sizes, box = (x.columns + overrun, x.rows, inner, outer), (box_bytes // itemsize, box_rows)
    return Argument("tensor_map", (itemsize, x.data, *sizes, pitch, inner_stride, outer_stride, *box))


def _model_map(itemsize: int, box_rows: Value) -> Argument:
    """One of a single element, which list_upload.cu points at each problem's operand."""
    return Argument(
        "tensor_map", (itemsize, WORKSPACE, 1, 1, 1, 1, *[LINE_BYTES] * 3, LINE_BYTES // itemsize, box_rows)
    )


class Mainloop:
    """The arguments and constants of tile_ring.cuh. Making one adds any padding copies to the plan.

    Of the kernel's `tile`, `used` rows and columns are used. If `swapped`, tiles are walked and paired as those of the
    transposed product, and the columns are dealt out evenly at launch, as a plan serves a range of them.
    """

    def __init__(
        self, builder: Builder, tile: tuple[int, int], used: tuple[int, int], sharers: int = 1, swapped: bool = False
    ) -> None:
        self._builder, self._tile, self._used, self._swapped = builder, tile, used, swapped
        problem = builder.problem
        a, b = self._operands = (builder.a, builder.b.transposed())  # each with K as its columns
        self._sharers = (sharers, 1) if swapped else (1, sharers)  # of a, and of b
        self._width: Value = used[1]
        if swapped and is_k_major(b.layout):
            self._width = count_of(b.rows, 8 * sharers * ceil_div(problem.n, used[1] * sharers)) * 8
        unit = 8 if is_k_major(b.layout) else min(64, tile[1])
        self.ring = Ring.of(problem, tile[0], ceil_div(used[1], unit) * unit)
        self.k_steps = count_of(K, tile_k(problem))
        self._short_lines = 0 if problem.form != "ragged_rows" else 16 if tile[0] == 64 else 64
        self.maps = [*self._maps(0, used[0]), *self._maps(1, self._width)]
        self._counts = (count_of(a.rows, used[0] * self._sharers[1]), count_of(b.rows, self._width * self._sharers[0]))
        self.tiles: Value = self._counts[0] * self._counts[1] * OUTER * INNER

    def _maps(self, side: int, used: Value) -> tuple[Argument, Argument]:
        """The `Maps` of a or b, of which a tile uses `used` lines."""
        problem, x = self._builder.problem, self._operands[side]
        k_major, length = is_k_major(x.layout), (problem.m, problem.n)[side]
        lines, box = x if k_major else x.transposed(), (used if k_major else tile_k(problem)) // self._sharers[side]
        if problem.form == "list":
            return (_model_map(x.layout.itemsize, box),) * 2
        if needs_copy(x.layout):
            lines = self._builder.padded(lines, problem.k if k_major else length)
        if k_major:
            edge = (self._short_lines, 0)[side] or x.rows - (x.rows - 1) // box * box
            return tensor_map(lines, problem, box), tensor_map(lines, problem, edge)
        # Shorter lines would overlap many times over, which is twice as slow as their overhang.
        overrun = OVERRUN * (min(length, self._tile[side]) >= 64)
        box_bytes = min(LINE_BYTES, self._tile[side] * x.layout.itemsize)
        return tensor_map(lines, problem, box, overrun, box_bytes), tensor_map(lines, problem, box, 0, box_bytes)

    def kernel(self, name: str, consumers: int, pingpong: bool, widths: Sequence[int], **choices: int | str) -> Kernel:
        """`widths` are those of its instructions."""
        (tile_m, tile_n), problem = self._tile, self._builder.problem
        a_k_major, b_k_major = (is_k_major(x.layout) for x in self._operands)
        part_n = min(tile_n, SCALE_BLOCK) if in_parts(problem) else tile_n
        slabs = tile_m // 64 // (1 if pingpong else consumers)
        wgmma = Wgmma(problem.a.dtype, problem.b.dtype, a_k_major, b_k_major)
        return self._builder.kernel(
            name,
            wgmma.stage([part_n] if in_parts(problem) else widths, slabs),
            CONSUMERS=consumers,
            PINGPONG=pingpong,
            LEAST_N=widths[0],
            TILE_M=tile_m,
            TILE_N=tile_n,
            A_K_MAJOR=a_k_major,
            B_K_MAJOR=b_k_major,
            IN_PARTS=in_parts(problem),
            PART_N=part_n,
            B_SCALE_BY_COLUMN=scales_each_column(problem),
            SWAPPED=self._swapped,
            SHORT_LINES=self._short_lines,
            **choices,
        )

    def schedule(self, stages: int, running_blocks: int) -> Argument:
        """A `Schedule`."""
        problem, (used_m, used_n), (a_sharers, b_sharers) = self._builder.problem.typical(), self._used, self._sharers
        cluster_m, cluster_n = used_m * b_sharers, used_n * a_sharers
        (down, across), height = (self._counts[::-1], cluster_n) if self._swapped else (self._counts, cluster_m)
        band = max(1, round(math.sqrt(running_blocks * used_m * used_n) / height))  # a wave covers a square
        result_bytes = problem.batches * problem.m * problem.n * problem.out.itemsize
        last_band = (down - 1) // band
        divisors = (INNER, down * across, across * band, band, down - last_band * band)
        readers = [  # of each element, unless the operand is broadcast
            ceil_div(length, size) * (problem.distinct(x) == problem.batches)
            for x, length, size in ((problem.a, problem.n, cluster_n), (problem.b, problem.m, cluster_m))
        ]
        own_lines = zip((used_m / a_sharers, used_n / b_sharers), readers, strict=True)
        step_bytes = running_blocks * LINE_BYTES * sum(lines / count for lines, count in own_lines if count)
        evicts = 2 * result_bytes <= self._builder.machine.l2_bytes  # else 10% slower, at 16 of 128x8192x1024 in int8
        return words32(
            self.tiles,
            *(word for value in divisors for word in divisor(value)),
            last_band,
            across - 1,
            used_m,
            self._width,
            self.k_steps,
            stages,
            self.ring.stage_bytes,
            K - (tile_k(problem) - 1 + OVERRUN_LINES),
            self.ring.head_bytes(stages),
            *readers,
            *(int(evicts and count == 1) for count in readers),
            min(8, stages, int(PREFETCH_BYTES / step_bytes)) if step_bytes else 0,
            4 if 1 in readers and stages > 10 else 1,  # 1% faster at 16x28672x4096; it starves a shorter ring
            *(size - 1 for x in self._operands for size in x.batch),
        )
