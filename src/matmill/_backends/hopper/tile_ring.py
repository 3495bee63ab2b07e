"""Plans for the main loop of both tile kernels: TMA and wgmma, for operands of 8 and 16 bits and for TF32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from matmill._backends.cuda.builder import Builder
from matmill._backends.cuda.family import MOST_INDEX, needs_no_decoding
from matmill._backends.cuda.nvrtc import Kernel
from matmill._backends.cuda.tma import tensor_map
from matmill._backends.hopper import KERNELS
from matmill._backends.hopper.instructions import Wgmma
from matmill._plan.operands import SCALE_BLOCK, bytes_of
from matmill._plan.plan import Argument, struct
from matmill._plan.problem import Layout, Problem, ceil_div
from matmill._plan.slots import INNER, OUTER, WORKSPACE, K, Value, count_of, divisor

ROW_BYTES = 128  # of a stage, for each row of a and each column of b
BARRIER_BYTES = 512
OVERRUN, OVERRUN_ROWS = 63, 8  # how far a box may run past the end of its row, and through how many more: see `Maps`
_PROMOTED_N = 128  # the columns of one wgmma, where its product is promoted


def takes(problem: Problem) -> bool:
    """Whether the types suit: TMA can bring both factors as stored, and a stage is one group of any block scales."""
    in_stages = all(size == tile_k(problem) for size in problem.k_group_sizes if size)
    return needs_no_decoding(problem) and in_stages and (problem.multiply_bits <= 16 or problem.allow_tf32)


def fits_32_bits(problem: Problem) -> bool:
    most_tiles = problem.batches * ceil_div(problem.m, 32) * ceil_div(problem.n, 8)
    return max(problem.m, problem.n, problem.k, most_tiles) <= MOST_INDEX


def factors_by_size(problem: Problem) -> list[tuple[Layout, int]]:
    """The larger factor and the smaller one, each with K as its columns, and with the number of its rows."""
    a, b = (problem.a, problem.m), (problem.b.transposed(), problem.n)
    return [b, a] if problem.m < problem.n else [a, b]


def tile_k(problem: Problem) -> int:
    """The terms in a stage."""
    return 8 * ROW_BYTES // problem.multiply_bits


def is_k_major(layout: Layout) -> bool:
    """Whether the kernel reads an operand, given with K as its columns, along K. The other way takes only 16 bits."""
    return (layout.order != "column_major" and not layout.interleaved) or layout.bits != 16


def pairing(problem: Problem) -> str:
    """A `Pairing` of prelude.cuh."""
    if problem.parts == 1:
        return "UNPAIRED"
    return "NEIGHBOURS" if any(x.interleaved and x.bits == 16 for x in (problem.a, problem.b)) else "HALVES"


def promotes(problem: Problem) -> bool:
    """Whether each stage's product is added to float32 accumulators outside the tensor cores.

    Block scales need that, and so does float8, for which the tensor cores accumulate with few bits.
    """
    return problem.has_block_scales or problem.multiply_dtype.startswith("float8")


def scales_each_column(problem: Problem) -> bool:
    return bool(problem.b_scale and problem.b_scale.rows and problem.b_scale.columns == 1)


@dataclass(frozen=True)
class Ring:
    """The shared memory of tile_ring.cuh."""

    stage_bytes: int
    scales: tuple[int, int] = (0, 0)  # how many block scales of a and of b come with a stage

    @classmethod
    def of(cls, problem: Problem, tile_m: int, tile_n: int) -> Self:
        """Narrow tiles start sooner if consumers load their own scales, which they can unless each column has one."""
        stage_bytes, (of_a, of_b) = (tile_m + tile_n) * ROW_BYTES, problem.k_group_sizes
        if tile_n <= _PROMOTED_N and not scales_each_column(problem):
            return cls(stage_bytes)
        columns = max(32, tile_n) if scales_each_column(problem) else tile_n // SCALE_BLOCK
        return cls(stage_bytes, (tile_m if of_a else 0, columns if of_b else 0))

    @property
    def scale_bytes(self) -> int:
        return ceil_div(sum(self.scales), 4) * 16

    @property
    def scales_per_warp(self) -> int:
        """Three warps can bring scales. Two for the rows are 3% faster than one, at 4096x7168x4096 on an H100."""
        return 64 if self.scales[1] < 32 else 128

    @property
    def scale_warps(self) -> int:
        return sum(ceil_div(count, self.scales_per_warp) for count in self.scales)

    def head_bytes(self, stages: int) -> int:
        """The bytes of the barriers and the scales. The stages that follow start on 1024 bytes, for their swizzle."""
        return ceil_div(BARRIER_BYTES + stages * self.scale_bytes, 1024) * 1024

    def shared_bytes(self, stages: int) -> int:
        return self.head_bytes(stages) + stages * self.stage_bytes

    def stages_within(self, room: int) -> int:
        most = room // self.stage_bytes
        return next((s for s in range(most, 0, -1) if self.shared_bytes(s) <= room), 0)


def needs_copy(layout: Layout, k_major: bool | None = None) -> bool:
    """Whether TMA needs a copy of a factor that is read along K or across it, by default as `is_k_major` says."""
    k_major = is_k_major(layout) if k_major is None else k_major
    if layout.interleaved:
        return k_major
    return not layout.aligned or k_major != (layout.order == "row_major")


def _model_map(itemsize: int, box_rows: Value) -> Argument:
    """A tensor map of a single element, which list_upload.cu copies and points at each problem's operand."""
    return Argument("tensor_map", (itemsize, WORKSPACE, 1, 1, 1, 1, *[ROW_BYTES] * 3, ROW_BYTES // itemsize, box_rows))


class Mainloop:
    """The arguments and constants of tile_ring.cuh. Making one adds any padding copies to the plan.

    Of the kernel's `tile`, `used` rows and columns are used. A `cluster` has so many tiles down and across. If
    `swapped`, tiles are walked and clustered as those of the transposed product, and the columns are dealt out evenly
    at launch, as a plan serves a range of them.
    """

    def __init__(
        self,
        builder: Builder,
        tile: tuple[int, int],
        used: tuple[int, int],
        cluster: tuple[int, int] = (1, 1),
        swapped: bool = False,
    ) -> None:
        self._builder, self._tile, self._used, self._swapped = builder, tile, used, swapped
        problem = builder.problem
        self._pairing = pairing(problem)
        self._operands = builder.a, builder.b.transposed()  # each with K as its columns
        b = self._operands[1]
        self._multicast = cluster if swapped else cluster[::-1]  # the blocks that a load of each goes to
        self._width: Value = used[1]
        if swapped and is_k_major(b.layout):
            self._width = count_of(b.rows, 8 * cluster[0] * ceil_div(problem.n, used[1] * cluster[0])) * 8
        unit = 8 if is_k_major(b.layout) else min(64, tile[1])
        self.ring = Ring.of(problem, tile[0], tile[1] if problem.parts > 1 else ceil_div(used[1], unit) * unit)
        self.k_steps = count_of(K, tile_k(problem) * builder.slices)
        self._short_rows = 0 if problem.form != "ragged_rows" else 16 if tile[0] == 64 else 64
        maps = (*self._maps(0, used[0]), *self._maps(1, self._width))
        self.maps = dict(zip(("a_whole", "a_edge", "b_whole", "b_edge"), maps, strict=True))
        self._counts = (
            count_of(builder.rows, used[0] * self._multicast[1]),
            count_of(builder.columns, self._width * self._multicast[0]),
        )
        self.tiles: Value = self._counts[0] * self._counts[1] * OUTER * builder.slices * INNER

    def _is_k_major(self, side: int) -> bool:
        return is_k_major(self._operands[side].layout)

    def _maps(self, side: int, used: Value) -> tuple[Argument, Argument]:
        """The `Maps` of a or b, of which a tile uses `used` rows or columns."""
        problem, x = self._builder.problem, self._operands[side]
        k_major, length = self._is_k_major(side), (problem.m, problem.n)[side]
        matrix, box = x if k_major else x.transposed(), (used if k_major else tile_k(problem)) // self._multicast[side]
        if problem.form == "list":
            return (_model_map(bytes_of(x.layout.dtype), box),) * 2
        if needs_copy(x.layout, k_major):
            matrix = self._builder.padded(matrix, problem.k if k_major else length)
        if x.name == "b" and self._pairing == "HALVES":
            box = used // 2 if k_major else tile_k(problem)
            return tensor_map(matrix.part(0), box), tensor_map(matrix.part(1), box)
        if x.name == "b" and self._pairing == "NEIGHBOURS":
            matrix = matrix.interleaved()
        if k_major:
            edge = self._short_rows if self._short_rows and side == 0 else x.rows - (x.rows - 1) // box * box
            return tensor_map(matrix, box), tensor_map(matrix, edge)
        # Shorter rows would overlap many times over, which is twice as slow as their overhang.
        overrun = OVERRUN if min(length, self._tile[side]) >= 64 else 0
        box_bytes = min(ROW_BYTES, bytes_of(x.layout.dtype, self._tile[side]))
        return tensor_map(matrix, box, overrun, box_bytes), tensor_map(matrix, box, 0, box_bytes)

    def kernel(self, name: str, consumers: int, pingpong: bool, widths: Sequence[int], **choices: int | str) -> Kernel:
        """`widths` are those that a tile may have. Halves stay where they are, and so take the widest instruction."""
        (tile_m, tile_n), problem = self._tile, self._builder.problem
        a_k_major, b_k_major = self._is_k_major(0), self._is_k_major(1)
        wgmma_n = min(tile_n, _PROMOTED_N) if promotes(problem) else tile_n
        slabs = tile_m // 64 // (1 if pingpong else consumers)
        wgmma = Wgmma(problem.a.dtype, problem.b.dtype, a_k_major, b_k_major)
        holds_a = scales_each_column(problem) and tile_n > wgmma_n
        compiled = [wgmma_n] if promotes(problem) or self._pairing == "HALVES" else widths
        return self._builder.kernel(
            KERNELS / name,
            wgmma.from_registers(wgmma_n) if holds_a else wgmma.stage(compiled, slabs),
            CONSUMERS=consumers,
            PINGPONG=pingpong,
            LEAST_N=widths[0],
            TILE_M=tile_m,
            TILE_N=tile_n,
            A_K_MAJOR=a_k_major,
            B_K_MAJOR=b_k_major,
            PROMOTES=promotes(problem),
            WGMMA_N=wgmma_n,
            HOLDS_A=holds_a,
            ROW_SCALES=self.ring.scales[0],
            COLUMN_SCALES=self.ring.scales[1],
            SCALES_PER_WARP=self.ring.scales_per_warp,
            SCALE_WARPS=self.ring.scale_warps,
            PAIRING=self._pairing,
            SWAPPED=self._swapped,
            SHORT_ROWS=self._short_rows,
            **{"PRODUCERS": 1} | choices,
        )

    def schedule(self, stages: int, running_blocks: int) -> Argument:
        """A `Schedule`. Its tiles are walked in bands of rows, so that a wave covers about a square."""
        problem, machine = self._builder.problem.typical(), self._builder.machine
        (used_m, used_n), (a_multicast, b_multicast) = self._used, self._multicast
        cluster_m, cluster_n = used_m * b_multicast, used_n * a_multicast
        (down, across), height = (self._counts[::-1], cluster_n) if self._swapped else (self._counts, cluster_m)
        band = max(1, round(math.sqrt(running_blocks * used_m * used_n) / height))
        last_band = (down - 1) // band
        readers = [  # the clusters that read each element, or 0 if the factor is broadcast
            ceil_div(length, size) if problem.distinct(x) == problem.batches else 0
            for x, length, size in ((problem.a, problem.n, cluster_n), (problem.b, problem.m, cluster_m))
        ]
        own_rows = zip((used_m / a_multicast, used_n / b_multicast), readers, strict=True)
        step_bytes = running_blocks * ROW_BYTES * sum(rows / count for rows, count in own_rows if count)
        # Evicting beside a larger result is 10% slower, at 16 of 128x8192x1024 in int8 on an H100.
        evicts = 2 * bytes_of(problem.out.dtype, problem.batches * problem.m * problem.n) <= machine.l2_bytes
        return struct(
            32,
            tiles=self.tiles,
            inner=divisor(INNER),
            per_matrix=divisor(down * across),
            per_band=divisor(across * band),
            band_rows=divisor(band),
            last_band_rows=divisor(down - last_band * band),
            last_band=last_band,
            last_column=across - 1,
            used_m=used_m,
            used_n=self._width,
            k_steps=self.k_steps,
            stages=stages,
            stage_bytes=self.ring.stage_bytes,
            exact_from=K - (tile_k(problem) - 1 + OVERRUN_ROWS),
            head_bytes=self.ring.head_bytes(stages),
            readers_a=readers[0],
            readers_b=readers[1],
            evicts_a=int(evicts and readers[0] == 1),
            evicts_b=int(evicts and readers[1] == 1),
            prefetch_steps=min(8, stages, int(machine.chip.prefetch_bytes / step_bytes)) if step_bytes else 0,
            burst=4 if 1 in readers and stages > 10 else 1,  # 1% faster at 16x28672x4096; it starves a shorter ring
            last_a=self._operands[0].last_batch,
            last_b=self._operands[1].last_batch,
        )
