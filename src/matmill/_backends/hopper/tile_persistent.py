"""Plans for tile_persistent.cu: large products, and all grouped ones."""

from collections.abc import Iterator
from dataclasses import dataclass

from matmill._backends.cuda import tables
from matmill._backends.cuda.builder import Builder
from matmill._backends.hopper import tile_ring
from matmill._backends.hopper.tile_ring import Mainloop, in_parts, is_k_major, needs_copy, tensor_map
from matmill._backends.hopper.tile_store import Store
from matmill._plan.plan import Step, words64
from matmill._plan.problem import Machine, Problem, ceil_div
from matmill._plan.slots import minimum

_BUFFER_BYTES = 16384  # of one buffer for each of the eight consumer warps
_NARROWED = 3  # how many of a kernel's narrower tiles are candidates


@dataclass(frozen=True)
class Shape:
    """What is compiled in. One kernel takes tiles of all its `widths`."""

    tile_m: int
    widths: tuple[int, ...]
    pingpong: bool = False

    @property
    def most_n(self) -> int:
        return self.widths[-1]

    def may_pair(self, problem: Problem) -> bool:
        """Neighbours in a grouped product may have nothing in common."""
        return problem.form == "dense" and min(self.tile_m, self.most_n) > 64

    def gains_little(self, problem: Problem) -> bool:
        """Whether another kernel, which the same weight needs at other sizes, is about as fast. From an H100."""
        if self.tile_m == 256:
            return is_k_major(problem.a) and problem.m <= 1280
        along_k = is_k_major(problem.a) and is_k_major(problem.b.transposed())
        return self.most_n == 64 and along_k and min(problem.m, problem.n) > 256 and problem.k >= 2048

    def defers(self, problem: Problem, store: Store) -> bool:
        """Whether a result waits in registers, until the next tile: 6% faster at 8192x8192x1024 on an H100."""
        sums = self.tile_m * self.most_n // 256
        part, scales = in_parts(problem) * min(sums, 64), any(problem.scales_blocks) * 12
        registers = sums + part + scales + sums * problem.out.itemsize // 4
        return not self.pingpong and not store.long and registers <= 192


@dataclass(frozen=True)
class Persistent:
    """`sharers` blocks form a cluster along the M of the product, and load each tile of its b once for all."""

    shape: Shape
    tile_n: int
    sharers: int = 1
    swap: bool = False

    def __str__(self) -> str:
        ways = "-pingpong" * self.shape.pingpong + "-pairs" * (self.sharers > 1) + "-swap" * self.swap
        return f"persistent-{self.shape.tile_m}x{self.tile_n}{ways}"

    @property
    def cluster_tile(self) -> tuple[int, int]:
        tile_m, tile_n = self.shape.tile_m, self.tile_n
        return (tile_m, tile_n * self.sharers) if self.swap else (tile_m * self.sharers, tile_n)

    def tiles(self, problem: Problem) -> int:
        """Counting those that only fill a cluster."""
        rows, columns = self.cluster_tile
        return problem.batches * ceil_div(problem.m, rows) * ceil_div(problem.n, columns) * self.sharers

    def blocks(self, machine: Machine) -> int:
        """The most that run."""
        return machine.multiprocessors // self.sharers * self.sharers

    def waves(self, problem: Problem, machine: Machine) -> int:
        return ceil_div(self.tiles(problem), self.blocks(machine))

    def add_steps(self, builder: Builder) -> None:
        problem, shape, tile_m = builder.problem, self.shape, self.shape.tile_m
        blocks, store = self.blocks(builder.machine), Store.of(problem, self.swap)
        mainloop = Mainloop(builder, (tile_m, shape.most_n), (tile_m, self.tile_n), self.sharers, self.swap)
        buffers = 1 if tile_m > 128 else 2  # one leaves the tall tiles room for a fourth stage
        ring, room = mainloop.ring, tile_ring.SHARED_BYTES - tile_ring.BLOCK_OVERHEAD_BYTES - buffers * _BUFFER_BYTES
        stages = ring.stages_within(room)
        out, out_lines = (builder.out.transposed(), 8) if self.swap else (builder.out, 16)
        out_map = tensor_map(out, problem, out_lines) if store.by_tma else mainloop.maps[0]
        schedule = mainloop.schedule(stages, min(self.tiles(problem.typical()), blocks))
        alignment, models = 1 if is_k_major(problem.a) else 8, (mainloop.maps[0], mainloop.maps[2])
        found, tiles, maps = tables.prepare(builder, self.cluster_tile, alignment, models)
        kernel = mainloop.kernel(
            "tile_persistent",
            2,
            shape.pingpong,
            shape.widths,
            MAY_PAIR=shape.may_pair(problem),
            DEFER=shape.defers(problem, store),
            BUFFERS=buffers,
            **store.constants(),
        )
        clusters = minimum(mainloop.tiles if problem.form == "dense" else tiles, blocks // self.sharers)
        tiles_of = f"{tile_m}x{self.tile_n} tiles{' of the transposed product' * self.swap}"
        builder.steps.append(
            Step(
                f"multiply {tiles_of}, and store them {'by TMA' if store.by_tma else 'directly'}",
                kernel,
                (clusters * self.sharers, 1, 1),
                384,
                (*mainloop.maps, out_map, builder.result, schedule, found, words64(maps)),
                (self.sharers, 1),
                buffers * _BUFFER_BYTES + ring.head_bytes(stages) + stages * ring.stage_bytes,
            )
        )


def _widths(least: int, most: int = 0, step: int = 16) -> tuple[int, ...]:
    return tuple(range(least, (most or least) + 1, step))


def _swapped_shapes(problem: Problem) -> list[Shape]:
    """With the rows of the result along wgmma's N, a tile can end within 8 of any number of them."""
    store = Store.of(problem, True)
    if not (store.by_tma and store.short and problem.out.itemsize == 2) or in_parts(problem):
        return []
    # Each width takes time to compile, and a narrow tile waits for its loads anyway. int8 has no steps of 8.
    wide = _widths(128, 192, 16 if problem.a.dtype == "int8" else 8)
    would_spill = bool(problem.bias and (problem.a_scale or problem.b_scale))
    tall = [Shape(256, _widths(112) + wide)] * (not would_spill)
    return [Shape(128, _widths(80, 256)), Shape(128, wide, True), *tall]


def _shapes(problem: Problem) -> list[Shape]:
    if problem.out.itemsize == 1:  # a piece of the result is 128 wide, and has twice the elements
        return [Shape(128, _widths(128))] + [Shape(128, _widths(128), True)] * (not problem.c and not in_parts(problem))
    if in_parts(problem):  # a part takes up to 64 more registers, and one warpgroup adds while the other multiplies
        return [Shape(128, _widths(width)) for width in (64, 128, 256)]
    dense, short = problem.form == "dense", Store.of(problem, False).short
    least = 128 if problem.form == "ragged_sum" else 80
    roomy = short and (dense or (problem.form == "ragged_rows" and is_k_major(problem.a)))
    shapes = [Shape(128, _widths(least, 192 if roomy else 128), True), Shape(64, _widths(least, 128), True)]
    return [*shapes, Shape(128, _widths(256)), Shape(128, _widths(64))]


def _of_shape(shape: Shape, problem: Problem, machine: Machine, sharers: int, swap: bool) -> Iterator[Persistent]:
    """Tiles of whole boxes, and the few others that leave the least of their waves empty."""
    widths = [width for width in shape.widths if width < 2 * max(problem.n, 64) or width == shape.widths[0] <= 128]
    plans = [Persistent(shape, width, sharers, swap) for width in widths]
    if swap and is_k_major(problem.b.transposed()):  # as many tiles are dealt the same columns, so the narrowest stays
        plans = list({plan.tiles(problem): plan for plan in reversed(plans)}.values())
    plans.sort(key=lambda plan: plan.waves(problem, machine) * (plan.tile_n + 32))  # a tile's overheads, roughly
    return (plan for rank, plan in enumerate(plans) if rank < _NARROWED or plan.tile_n % 64 == 0)


def _candidates(problem: Problem, machine: Machine, swap: bool) -> Iterator[Persistent]:
    has_pairs = (problem.n if swap else problem.m) > 128 and machine.multiprocessors > 1
    for shape in _swapped_shapes(problem) if swap else _shapes(problem):
        if (shape.tile_m == 64 and problem.m > 512) or (shape.tile_m == 256 and problem.m <= 128):
            continue
        for sharers in (1, 2) if has_pairs and shape.may_pair(problem) else (1,):
            yield from _of_shape(shape, problem, machine, sharers, swap)


def _suits(plan: Persistent, typical: Problem) -> bool:
    """What the cost model of an even batch cannot see, from mixture-of-experts layers on an H100."""
    # Uneven groups of about one tile often leave one of two sharing consumers idle, which costs 10%.
    takes_turns = plan.shape.pingpong or in_parts(typical)
    return typical.form == "ragged_sum" or takes_turns or plan.tile_n < 256 or typical.m > 192


def grouped_candidates(problem: Problem, machine: Machine) -> Iterator[Persistent]:
    """A list makes no copies."""
    if problem.a.itemsize > 2 or problem.out.itemsize > 4:
        return
    if problem.form != "list":
        typical = problem.typical()
        yield from (each for each in _candidates(typical, machine, False) if _suits(each, typical))
    elif not needs_copy(problem.a) and not needs_copy(problem.b.transposed()):
        yield Persistent(Shape(128, _widths(128), not in_parts(problem) and problem.out.itemsize > 1), 128)


def candidates(problem: Problem, machine: Machine, swap: bool) -> Iterator[Persistent]:
    """`problem` is already transposed, if `swap`."""
    if tile_ring.takes(problem) and problem.out.itemsize <= 4:
        yield from _candidates(problem, machine, swap)
