"""Plans for the tile kernel: TMA and wgmma, for operands of 8 and 16 bits and for TF32."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from matmill._backends.hopper import tables
from matmill._backends.hopper.compiler import Kernel, wgmma
from matmill._backends.hopper.steps import Builder, Operand, Slices, ways_to_slice
from matmill._plan import Argument, Step, words32, words64
from matmill._problem import SCALE_BLOCK, Layout, Machine, Problem, ceil_div
from matmill._slots import INNER, OUTER, WORKSPACE, K, Value, count_of, divisor, minimum

LINE_BYTES = 128  # of a stage, for each row of a and each column of b
SHARED_BYTES = 233472  # of a multiprocessor
BLOCK_OVERHEAD_BYTES = 1024  # what the system takes of them for each block
BARRIER_BYTES = 512
STORE_BUFFER_BYTES = 32768
OVERRUN, OVERRUN_LINES = 63, 8  # how far a box may run past its line, and through how many more: see `Maps`
PREFETCH_BYTES = 7 << 20  # over the whole GPU: 6% faster at 16x4096x4096 on an H100, and twice as much is slower


def tile_k(problem: Problem) -> int:
    return LINE_BYTES // problem.a.itemsize


def is_k_major(layout: Layout, tile: int) -> bool:
    """Whether the kernel reads an operand, given with K as its columns, along K.

    The other way takes 16-bit elements, in boxes of 64.
    """
    return layout.order != "column_major" or tile % 64 != 0 or layout.itemsize != 2


def in_parts(problem: Problem) -> bool:
    """Whether the sums leave the tensor cores after each stage: to be scaled, or as float8 sums keep few bits there."""
    return any(problem.scales_blocks) or problem.a.dtype.startswith("float8")


def scales_each_column(problem: Problem) -> bool:
    return bool(problem.b_scale and problem.scales_blocks[1] and problem.b_scale.columns == "element")


@dataclass(frozen=True)
class _Ring:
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


def needs_copy(layout: Layout, tile: int) -> bool:
    return not layout.aligned or is_k_major(layout, tile) != (layout.order == "row_major")


def stores_by_tma(problem: Problem) -> bool:
    """The copy engine stores whole 16 bytes, so it would write past the end of any other row."""
    return problem.out.whole_vectors and problem.out.order == "row_major" and problem.form != "list"


def _tensor_map(x: Operand, problem: Problem, box_rows: Value, overrun: int = 0) -> Argument:
    """Describes aligned, contiguous rows to the copy engine, in boxes of `box_rows` lines, which may run on."""
    itemsize, (outer, inner) = x.layout.itemsize, x.batch
    pitch = x.row * itemsize
    outer_stride, inner_stride = (
        pitch if size == 1 or repeats else stride * itemsize
        for size, repeats, stride in zip(problem.batch, x.layout.repeats[:2], (x.outer, x.inner), strict=True)
    )
    sizes, box = (x.columns + overrun, x.rows, inner, outer), (LINE_BYTES // itemsize, box_rows)
    return Argument("tensor_map", (itemsize, x.data, *sizes, pitch, inner_stride, outer_stride, *box))


def has_widths(problem: Problem, pingpong: bool) -> bool:
    """Whether one kernel also takes tiles that are 16, 32 or 48 columns narrower."""
    return pingpong and problem.form in ("dense", "ragged_rows") and problem.out.itemsize > 1


def _model_map(itemsize: int, box_rows: int) -> Argument:
    """One of a single element, which list_upload.cu points at each problem's operand."""
    return Argument(
        "tensor_map", (itemsize, WORKSPACE, 1, 1, 1, 1, *[LINE_BYTES] * 3, LINE_BYTES // itemsize, box_rows)
    )


class _Mainloop:
    """The arguments and constants of tile_ring.cuh. Making one adds any padding copies to the plan."""

    def __init__(self, builder: Builder, tile: tuple[int, int], used: tuple[int, int], sharers: int) -> None:
        self._builder, self._tile, self._used, self._sharers = builder, tile, used, sharers
        problem = builder.problem
        self._operands = (builder.a, builder.b.transposed())  # each with K as its columns
        self._k_major = [is_k_major(x.layout, size) for x, size in zip(self._operands, tile, strict=True)]
        self.ring = _Ring.of(problem, tile[0], (used if self._k_major[1] else tile)[1])
        self.k_steps = count_of(K, tile_k(problem))
        self.maps: list[Argument] = []
        for side, (x, k_major) in enumerate(zip(self._operands, self._k_major, strict=True)):
            lines = x if k_major else x.transposed()
            if needs_copy(x.layout, tile[side]):
                lines = builder.padded(lines, problem.k if k_major else (problem.m, problem.n)[side])
            # Shorter lines would overlap many times over, which is twice as slow as their overhang.
            runs_on = not k_major and (problem.m, problem.n)[side] >= 64
            box = (used[side] if k_major else tile_k(problem)) // (1, sharers)[side]
            edge = x.rows - (x.rows - 1) // box * box if k_major else box
            if k_major and side == 0 and problem.form == "ragged_rows":
                edge = 16 if box == 64 else 64  # SHORT_LINES
            if problem.form == "list":
                self.maps += [_model_map(x.layout.itemsize, box)] * 2
            else:
                self.maps += [
                    _tensor_map(lines, problem, box, OVERRUN * runs_on),
                    _tensor_map(lines, problem, edge),
                ]
        self._tiles_m = count_of(builder.out.rows, used[0] * sharers)
        self._tiles_n = count_of(builder.out.columns, used[1])
        self.tiles: Value = self._tiles_m * self._tiles_n * OUTER * INNER

    def kernel(self, name: str, consumers: int, pingpong: bool, **choices: int | str) -> Kernel:
        (tile_m, tile_n), (a_k_major, b_k_major) = self._tile, self._k_major
        problem = self._builder.problem
        part_n = min(tile_n, SCALE_BLOCK) if in_parts(problem) else tile_n
        widths = range(part_n, part_n - (64 if has_widths(problem, pingpong) else 16), -16)
        return self._builder.kernel(
            name,
            wgmma(problem.a.dtype, problem.b.dtype, widths, a_k_major, b_k_major),
            WIDTHS=len(widths),
            TILE_M=tile_m,
            TILE_N=tile_n,
            CONSUMERS=consumers,
            PINGPONG=pingpong,
            A_K_MAJOR=a_k_major,
            B_K_MAJOR=b_k_major,
            IN_PARTS=in_parts(problem),
            PART_N=part_n,
            B_SCALE_BY_COLUMN=scales_each_column(problem),
            **choices,
        )

    def schedule(self, stages: int, running_blocks: int) -> Argument:
        """A `Schedule`."""
        problem, (used_m, used_n) = self._builder.problem.typical(), self._used
        height = used_m * self._sharers
        band = max(1, round(math.sqrt(running_blocks * used_m * used_n) / height))  # a wave covers a square
        result_bytes = problem.batches * problem.m * problem.n * problem.out.itemsize
        last_band = (self._tiles_m - 1) // band
        divisors = (INNER, self._tiles_m * self._tiles_n, self._tiles_n * band, band, self._tiles_m - last_band * band)
        streams_a = problem.n <= used_n and problem.distinct(problem.a) == problem.batches
        streams_b = problem.m <= height and problem.distinct(problem.b) == problem.batches
        streamed_bytes = running_blocks * (streams_a * used_m + streams_b * used_n // self._sharers) * LINE_BYTES
        return words32(
            self.tiles,
            *(word for value in divisors for word in divisor(value)),
            last_band,
            self._tiles_n - 1,
            used_m,
            used_n,
            self.k_steps,
            stages,
            self.ring.stage_bytes,
            K - (tile_k(problem) - 1 + OVERRUN_LINES),
            self.ring.head_bytes(stages),
            int(streams_a),
            int(streams_b),
            int(2 * result_bytes <= self._builder.machine.l2_bytes),  # else 10% slower, at 16 of 128x8192x1024 in int8
            min(8, stages, PREFETCH_BYTES // streamed_bytes) if streamed_bytes else 0,
            4 if streamed_bytes and stages > 10 else 1,  # 1% faster at 16x28672x4096; it starves a shorter ring
            *(size - 1 for x in self._operands for size in x.batch),
        )


def read_of(addend: Layout | None, out: Layout) -> str:
    """A `Read` of prelude.cuh."""
    if addend is None:
        return "READ_NOTHING"
    if addend.order == "row_major" and addend.repeats[2]:
        return "READ_SAME_ROWS"
    if addend.order == "row_major" and addend.aligned and addend.itemsize == out.itemsize > 1:
        return "READ_STAGED"
    return "READ_STRIDED"


@dataclass(frozen=True)
class Persistent:
    """tile_persistent.cu. `sharers` blocks form a cluster along M, and load each tile of b once for all."""

    tile_m: int
    tile_n: int
    pingpong: bool
    sharers: int
    swap = False

    def __str__(self) -> str:
        return f"persistent-{self.tile_m}x{self.tile_n}{'-pingpong' * self.pingpong}{'-pairs' * (self.sharers > 1)}"

    @property
    def kernel_n(self) -> int:
        return ceil_div(self.tile_n, 64) * 64

    def tiles(self, problem: Problem) -> int:
        """Counting those that only fill a cluster."""
        tiles_m = ceil_div(problem.m, self.tile_m * self.sharers) * self.sharers
        return problem.batches * tiles_m * ceil_div(problem.n, self.tile_n)

    def short_share(self, problem: Problem) -> float:
        """The share of the tiles that have only one slab to multiply. In a pair, the other block sets the pace."""
        has_short = self.tile_m == 128 and 0 < problem.m % 128 <= 64 and self.sharers == 1 and not in_parts(problem)
        return has_short / ceil_div(problem.m, self.tile_m)

    def blocks(self, problem: Problem, machine: Machine) -> int:
        """The most that run. If that shared a factor with the rows of tiles, a few would get all the short tiles."""
        blocks = machine.multiprocessors // self.sharers * self.sharers
        if problem.form == "dense" and self.short_share(problem) > 0.1:
            while math.gcd(blocks, ceil_div(problem.m, self.tile_m)) > 1:
                blocks -= 1
        return blocks

    def add_steps(self, builder: Builder) -> None:
        problem, tile = builder.problem, (self.tile_m, self.tile_n)
        blocks = self.blocks(problem, builder.machine)
        mainloop = _Mainloop(builder, (self.tile_m, self.kernel_n), tile, self.sharers)
        ring = mainloop.ring
        stages = ring.stages_within(SHARED_BYTES - BLOCK_OVERHEAD_BYTES - STORE_BUFFER_BYTES)
        by_tma = stores_by_tma(problem)
        reads = {"C_READ": read_of(problem.c, problem.out), "BIAS_READ": read_of(problem.bias, problem.out)}
        out_map = _tensor_map(builder.out, problem, 16) if by_tma else mainloop.maps[0]
        schedule = mainloop.schedule(stages, min(self.tiles(problem.typical()), blocks))
        alignment, models = 1 if is_k_major(problem.a, self.tile_m) else 8, (mainloop.maps[0], mainloop.maps[2])
        found, tiles, maps = tables.prepare(builder, (self.tile_m * self.sharers, self.tile_n), alignment, models)
        by_columns = problem.out.order == "column_major" and problem.form != "dense"
        builder.steps.append(
            Step(
                f"multiply {self.tile_m}x{self.tile_n} tiles, and store them {'by TMA' if by_tma else 'directly'}",
                mainloop.kernel(
                    "tile_persistent", 2, self.pingpong, TMA_STORE=by_tma, OUT_BY_COLUMNS=by_columns, **reads
                ),
                (minimum(tiles, blocks // self.sharers) * self.sharers, 1, 1),
                384,
                (*mainloop.maps, out_map, builder.result, schedule, found, words64(maps)),
                (self.sharers, 1),
                STORE_BUFFER_BYTES + ring.head_bytes(stages) + stages * ring.stage_bytes,
            )
        )


@dataclass(frozen=True)
class Split:
    """tile_split.cu. A block uses only `used_m` rows of its tile, where that fills the GPU more evenly."""

    tile_m: int
    tile_n: int
    used_m: int
    swap: bool
    slices: Slices

    def __str__(self) -> str:
        used = f"-use{self.used_m}" * (self.used_m < self.tile_m)
        return f"tile-{self.tile_m}x{self.tile_n}{used}{'-swap' * self.swap}{self.slices}"

    def blocks(self, problem: Problem) -> int:
        tiles = problem.batches * ceil_div(problem.m, self.used_m) * ceil_div(problem.n, self.tile_n)
        return tiles * self.slices.count

    def resident(self, problem: Problem, machine: Machine) -> int:
        """Blocks to a multiprocessor. Given room for two, the GPU may pair blocks up and leave others idle."""
        return 2 if self.tile_m * self.tile_n <= 64 * 64 and self.blocks(problem) > machine.multiprocessors else 1

    def add_steps(self, builder: Builder) -> None:
        problem, machine, cluster = builder.problem, builder.machine, self.slices.cluster
        mainloop = _Mainloop(builder, (self.tile_m, self.tile_n), (self.used_m, self.tile_n), 1)
        resident, consumers = self.resident(problem, machine), self.tile_m // 64
        ring = mainloop.ring
        inbox_bytes = ceil_div(self.tile_n, 8 * cluster) * 8 * cluster * self.tile_m * 4
        room = SHARED_BYTES // resident - BLOCK_OVERHEAD_BYTES
        steps = ceil_div(ceil_div(problem.k, tile_k(problem)), self.slices.count)
        stages = max(2, min(steps, ring.stages_within(room - inbox_bytes * (cluster > 1))))
        inbox_offset = stages * ring.stage_bytes * (cluster > 1)
        used_bytes = ring.head_bytes(stages) + max(stages * ring.stage_bytes, inbox_offset + inbox_bytes)
        schedule = mainloop.schedule(stages, min(self.blocks(problem), resident * machine.multiprocessors))
        slicing = words32(*self.slices.of(mainloop.k_steps))
        step = Step(
            f"multiply {self.used_m}x{self.tile_n} tiles{' of the transposed product' * self.swap}",
            mainloop.kernel("tile_split", consumers, False),
            (mainloop.tiles, self.slices.count, 1),
            128 * consumers + 32 + 32 * scales_each_column(problem),
            (*mainloop.maps, builder.result, schedule, slicing, words32(inbox_offset)),
            shared_bytes=room if resident == 1 else used_bytes,
        )
        builder.add_sliced(step, self.slices)


def _persistent_shapes(problem: Problem) -> list[tuple[int, int, bool]]:
    if problem.out.itemsize == 1:  # a piece of the result is 128 wide, and has twice the elements
        return [(128, 128, False)] + [(128, 128, True)] * (not problem.c and not in_parts(problem))
    if in_parts(problem):  # a part takes up to 64 more registers, and one warpgroup adds while the other multiplies
        return [(128, 64, False), (128, 128, False), (128, 256, False)]
    shapes = [(128, 64, False), (128, 128, True), (128, 256, False), (64, 128, True)]
    bias = problem.bias
    short_bias = not bias or (
        read_of(bias, problem.out) == "READ_SAME_ROWS" and bias.itemsize == 2 and stores_by_tma(problem)
    )
    short_epilogue = short_bias and not problem.c and problem.activation != "gelu"
    short_groups = (
        problem.form == "ragged_rows"
        and not (bias and (problem.a_scale or problem.b_scale))
        and is_k_major(problem.a, 128)
    )
    if short_epilogue and (problem.form == "dense" or short_groups):
        shapes.append((128, 192, True))  # its accumulators leave no registers for a longer epilogue
    narrower = [(m, n - less, True) for m, n, turns in shapes if has_widths(problem, turns) for less in (16, 32, 48)]
    return shapes + narrower


def _persistent_candidates(problem: Problem) -> Iterator[Persistent]:
    for tile_m, tile_n, pingpong in _persistent_shapes(problem):
        if (tile_n < 2 * max(problem.n, 64) or problem.out.itemsize == 1) and (tile_m == 128 or problem.m <= 512):
            for sharers in (1, 2) if problem.m > tile_m > 64 and tile_n > 64 else (1,):
                yield Persistent(tile_m, tile_n, pingpong, sharers)


def _split_candidates(problem: Problem, machine: Machine, swap: bool) -> Iterator[Split]:
    narrowest = 16 if problem.n <= 16 else 32 if problem.n <= 32 else 64
    shapes = {(64, narrowest)} if problem.n <= 128 or not swap else set()
    if problem.m > 64 and problem.n > 32 and not swap:
        shapes |= {(128, 64), (128, 128 if problem.n > 64 else 64)}
    if needs_copy(problem.b.transposed(), narrowest) and not needs_copy(problem.b.transposed(), 64):
        shapes.add((64, 64))
    for tile_m, tile_n in sorted(shapes):
        across = problem.batches * ceil_div(problem.n, tile_n)
        tiles = across * ceil_div(problem.m, tile_m)
        for slices in ways_to_slice(tiles, ceil_div(problem.k, tile_k(problem)) // 2, 3 * machine.multiprocessors):
            yield Split(tile_m, tile_n, tile_m, swap, slices)
            # As many tiles as fit the same number of waves.
            waves = ceil_div(tiles * slices.count, machine.multiprocessors)
            room = waves * machine.multiprocessors // (across * slices.count)
            used_m = ceil_div(problem.m, 8 * room) * 8
            if tile_m // 2 <= used_m < tile_m and tile_m == 64 and is_k_major(problem.a, tile_m):
                yield Split(tile_m, tile_n, used_m, swap, slices)


def _suits(plan: Persistent, typical: Problem) -> bool:
    """What the cost model of an even batch cannot see, from mixture-of-experts layers on an H100."""
    # Uneven groups of about one tile often leave one of two sharing consumers idle, which costs 10%.
    return typical.form == "ragged_sum" or plan.pingpong or in_parts(typical) or plan.tile_n < 256 or typical.m > 192


def grouped_candidates(problem: Problem) -> Iterator[Persistent]:
    """Neighbours in a grouped product may have nothing in common, so they do not pair. A list makes no copies."""
    if problem.a.itemsize > 2 or problem.out.itemsize > 4:
        return
    if problem.form != "list":
        typical = problem.typical()
        yield from (each for each in _persistent_candidates(typical) if each.sharers == 1 and _suits(each, typical))
    elif not needs_copy(problem.a, 128) and not needs_copy(problem.b.transposed(), 128):
        yield Persistent(128, 128, not in_parts(problem) and problem.out.itemsize > 1, 1)


def candidates(problem: Problem, machine: Machine, swap: bool) -> Iterator[Persistent | Split]:
    """`problem` is already transposed, if `swap`."""
    most_tiles = problem.batches * ceil_div(problem.m, 32) * ceil_div(problem.n, 16)
    if (problem.a.itemsize > 2 and not problem.allow_tf32) or max(
        problem.m, problem.n, problem.k, most_tiles
    ) > 2**31 - 1024:
        return
    yield from _split_candidates(problem, machine, swap)
    if not swap and problem.out.itemsize <= 4:
        yield from _persistent_candidates(problem)
