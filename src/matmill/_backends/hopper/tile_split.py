"""Plans for tile_split.cu: products with few tiles, such as those of decoding."""

from collections.abc import Iterator
from dataclasses import dataclass

from matmill._backends.cuda.builder import Builder, Slices, ways_to_slice
from matmill._backends.hopper import tile_ring
from matmill._backends.hopper.tile_ring import Mainloop, is_k_major, scales_each_column, tile_k
from matmill._plan.plan import Step, words32
from matmill._plan.problem import Machine, Problem, ceil_div


@dataclass(frozen=True)
class Split:
    """A block uses only `used_m` rows of its tile, where that fills the GPU more evenly."""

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
        mainloop = Mainloop(builder, (self.tile_m, self.tile_n), (self.used_m, self.tile_n))
        resident, consumers = self.resident(problem, machine), self.tile_m // 64
        ring = mainloop.ring
        inbox_bytes = ceil_div(self.tile_n, 8 * cluster) * 8 * cluster * self.tile_m * 4
        room = tile_ring.SHARED_BYTES // resident - tile_ring.BLOCK_OVERHEAD_BYTES
        steps = ceil_div(ceil_div(problem.k, tile_k(problem)), self.slices.count)
        stages = max(2, min(steps, ring.stages_within(room - inbox_bytes * (cluster > 1))))
        inbox_offset = stages * ring.stage_bytes * (cluster > 1)
        used_bytes = ring.head_bytes(stages) + max(stages * ring.stage_bytes, inbox_offset + inbox_bytes)
        schedule = mainloop.schedule(stages, min(self.blocks(problem), resident * machine.multiprocessors))
        slicing = words32(*self.slices.of(mainloop.k_steps))
        step = Step(
            f"multiply {self.used_m}x{self.tile_n} tiles{' of the transposed product' * self.swap}",
            mainloop.kernel("tile_split", consumers, False, [self.tile_n], MAY_PAIR=False),
            (mainloop.tiles, self.slices.count, 1),
            128 * consumers + 32 + 32 * scales_each_column(problem),
            (*mainloop.maps, builder.result, schedule, slicing, words32(inbox_offset)),
            shared_bytes=room if resident == 1 else used_bytes,
        )
        builder.add_sliced(step, self.slices)


def candidates(problem: Problem, machine: Machine, swap: bool) -> Iterator[Split]:
    """`problem` is already transposed, if `swap`."""
    if not tile_ring.takes(problem):
        return
    narrowest = 16 if problem.n <= 16 else 32 if problem.n <= 32 else 64
    shapes = {(64, narrowest)} if problem.n <= 128 or not swap else set()
    if problem.m > 64 and problem.n > 32 and not swap:
        shapes |= {(128, 64), (128, 128 if problem.n > 64 else 64)}
    if not is_k_major(problem.b.transposed()) and 32 < problem.n <= 256:
        shapes.add((64, 32))
    for tile_m, tile_n in sorted(shapes):
        across = problem.batches * ceil_div(problem.n, tile_n)
        tiles = across * ceil_div(problem.m, tile_m)
        for slices in ways_to_slice(tiles, ceil_div(problem.k, tile_k(problem)) // 2, 3 * machine.multiprocessors):
            yield Split(tile_m, tile_n, tile_m, swap, slices)
            # As many tiles as fit the same number of waves.
            waves = ceil_div(tiles * slices.count, machine.multiprocessors)
            room = waves * machine.multiprocessors // (across * slices.count)
            used_m = ceil_div(problem.m, 8 * room) * 8
            if tile_m // 2 <= used_m < tile_m and tile_m == 64 and is_k_major(problem.a):
                yield Split(tile_m, tile_n, used_m, swap, slices)
