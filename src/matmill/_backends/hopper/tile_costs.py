"""What the cost models of the two tile kernels share: a step of the main loop, and the traffic to memory.

A "row" here is 128 bytes of a stage: one row of a, or one column of b.
"""

from dataclasses import dataclass

from matmill._backends.cuda import costs
from matmill._backends.cuda.costs import Costs, factor_bytes, result_bytes, smooth_max
from matmill._backends.hopper.tile_ring import is_k_major, needs_copy, promotes, scales_each_column
from matmill._plan.machine import Machine
from matmill._plan.problem import Layout, Problem, ceil_div


@dataclass(frozen=True)
class TileCosts(Costs):
    """Of tile_ring.cuh and tile_multiply.cuh."""

    sharpness: float  # The norm of `smooth_max` over a kernel's arithmetic and its memory.
    step_sharpness: float  # The norm over the parts of one step.
    mma_us: float  # One step of a 128x256 tile, on an otherwise idle GPU.
    throttle: float  # The share that the power limit adds to that.
    mma_int8: float  # How many times longer a step takes in int8.
    mma_promoted: float  # How many times longer it takes if the accumulators are promoted after each step.
    mma_blocks: float  # What block scales add to that ratio.
    mma_columns: float  # What block scales for each column add to it.
    promoted_step_us: float  # The least time of such a step.
    feed_us: float  # Bringing one row of a stage into a multiprocessor.
    request_us: float  # Asking for one row.
    l2_feed_us: float  # Bringing one row, where all the multiprocessors compete for the L2 cache.
    l2_fill: float  # The power of the share of busy multiprocessors that this grows with.
    straddling: float  # The rows that a row counts for if it lies across two cache lines.
    across: float  # The rows that it counts for if it runs across K.
    straddling_across: float  # The rows that it counts for if it does both.
    straddling_tiles: float  # The same, if only the tiles' width makes it straddle.
    straddling_sectors: float  # How many times more it counts for if tiles start off 32 bytes.
    overhang: float  # The rows that each column of a box counts for, where that column lies outside the matrix.
    narrow_box: float  # The rows that a box of 16 or 32 columns adds.
    idle_memory: float  # The share by which memory is slower when no multiprocessor is at work than when all are.
    shared_reads: float  # The share that a byte costs more if several clusters wait for it.
    straddled_reads: float  # The share that it costs more if its rows straddle cache lines, in tiles of 128.
    straddled_writes: float  # The share that a byte of the result costs more if its cache line has several writers.
    reread: float  # What a byte counts for when a later wave reads it again from memory.


def copies_us(problem: Problem, machine: Machine) -> float:
    factors = ((problem.a, problem.m), (problem.b.transposed(), problem.n))
    return sum(costs.copy_us(problem, x, length, machine) for x, length in factors if needs_copy(x))


def rows_of_step(x: Layout, length: int, k: int, tile_size: int, used: int, fit: TileCosts) -> float:
    """What one step of a factor, given with K as its columns, counts for in rows, on average."""
    tiles = ceil_div(length, used)
    on_cache_lines = x.on_cache_lines or needs_copy(x)
    if is_k_major(x):
        return length / tiles * (1 if on_cache_lines else fit.straddling)
    last = length - (tiles - 1) * used
    box = min(64, tile_size)
    rows: float = (tiles - 1) * tile_size + ceil_div(last, box) * box
    rows *= fit.straddling_across if not on_cache_lines else fit.straddling_tiles if used % box else fit.across
    rows *= fit.straddling_sectors if used % 16 else 1
    rows += tiles * fit.narrow_box if box < 64 else 0
    return (rows + fit.overhang * (-last % box) * (1 if length < 64 else min(1, 128 / k))) / tiles


def step_us(problem: Problem, tile: tuple[int, int], rows: float, l2_rows: float, fill: float, fit: TileCosts) -> float:
    """One step of a tile whose block asks for `rows`, when a share `fill` of the multiprocessors is at work."""
    mma = fit.mma_us * tile[0] * tile[1] / (128 * 256) * (1 + fit.throttle * fill)
    if promotes(problem):
        of_blocks = fit.mma_blocks if problem.has_block_scales else 0
        mma *= fit.mma_promoted + of_blocks + (fit.mma_columns if scales_each_column(problem) else 0)
        mma = smooth_max(fit.step_sharpness, mma, fit.promoted_step_us)
    elif problem.multiply_dtype == "int8":
        mma *= fit.mma_int8
    from_l2 = fit.l2_feed_us * l2_rows * fill**fit.l2_fill
    return smooth_max(fit.step_sharpness, mma, fit.feed_us * sum(tile), fit.request_us * rows, from_l2)


def memory_us(
    problem: Problem, tile: tuple[int, int], cluster: tuple[int, int], fill: float, machine: Machine
) -> float:
    """Each wave covers a square of the result, and reads its factors again unless the L2 cache holds them."""
    fit, side = TileCosts.on(machine), (machine.multiprocessors * tile[0] * tile[1]) ** 0.5
    waves, element_bytes = problem.m * problem.n / side**2, problem.multiply_bits / 8
    both_bytes = (problem.m + problem.n) * problem.k * element_bytes
    again = 0.0
    if min(problem.m, problem.n) > side and both_bytes > machine.l2_bytes / 2:
        again = problem.batches * max(0, waves * 2 * side * problem.k * element_bytes - both_bytes)
    sides = (problem.a, problem.m, problem.n > cluster[1]), (problem.b, problem.n, problem.m > cluster[0])
    shared = sum(factor_bytes(problem, x, length) for x, length, has_readers in sides if has_readers)
    extra = fit.reread * again + fit.shared_reads * shared
    if not problem.out.on_cache_lines or tile[0 if problem.out.order == "column_major" else 1] % 64:
        extra += fit.straddled_writes * result_bytes(problem)
    for (x, length, _), rows in zip(sides, tile, strict=True):
        if x.aligned and not x.on_cache_lines:  # wider tiles wait longer
            extra += fit.straddled_reads * factor_bytes(problem, x, length) * (rows / 128) ** 2
    return costs.transfer_us(costs.least_traffic(problem) + extra, machine) * (1 + fit.idle_memory * (1 - fill))
