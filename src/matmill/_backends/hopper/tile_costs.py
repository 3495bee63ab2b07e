"""What the cost models of the two tile kernels share: a step of the main loop, and the traffic to memory.

A "row" here is 128 bytes of a stage: one row of a, or one column of b.
"""

from dataclasses import dataclass

from matmill._backends.cuda import costs
from matmill._backends.cuda.costs import Costs, factor_bytes, smooth_max
from matmill._backends.hopper.tile_ring import ROW_BYTES, is_k_major, needs_copy, promotes, scales_each_column
from matmill._plan.machine import Machine
from matmill._plan.problem import Layout, Problem, ceil_div


@dataclass(frozen=True)
class TileCosts(Costs):
    """The constants of tile_ring.cuh and tile_multiply.cuh."""

    sharpness: float  # The norm of `smooth_max` over a kernel's arithmetic and its memory.
    step_sharpness: float  # The norm over the parts of one step.
    throttle: float  # The share of the power limit's loss that a product suffers, between the other kernels of a model.
    mma_promoted: float  # How many times longer a step takes if the accumulators are promoted after each step.
    mma_columns: float  # What block scales for each column add to that ratio.
    promoted_step_us: float  # The least time of such a step.
    request: float  # The time of asking for a row, over that of bringing one to a lone multiprocessor.
    l2: float  # The time of bringing one that no neighbour shares, over that of the crowded rate.
    l2_fill: float  # The power of the share of busy multiprocessors that this grows with.
    straddling: float  # The rows that a row counts for if it lies across two cache lines.
    across: float  # The rows that it counts for if it runs across K.
    straddling_across: float  # The rows that it counts for if it does both, even through the width of the tiles.
    overhang: float  # The rows that each column of a box counts for, where that column lies outside the matrix.
    empty_box: float  # The rows that a whole box would count for outside a matrix that is narrower than 64 columns.
    narrow_box: float  # The rows that a box of 16 or 32 columns adds.
    idle_memory: float  # The share by which memory is slower when no multiprocessor is at work than when all are.
    shared_reads: float  # The share that a byte costs more if several clusters wait for it.
    straddled_reads: float  # The share that it costs more if its rows straddle cache lines, in tiles of 128.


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
    rows *= fit.straddling_across if not on_cache_lines or used % box else fit.across
    rows += tiles * fit.narrow_box if box < 64 else 0
    overhang = fit.empty_box / box if length < 64 else fit.overhang * min(1, 128 / k)
    return (rows + overhang * (-last % box)) / tiles


def step_us(
    problem: Problem, tile: tuple[int, int], rows: float, l2_rows: float, fill: float, machine: Machine
) -> float:
    """One step of a tile whose block asks for `rows`, when a share `fill` of the multiprocessors is at work."""
    fit, rates = TileCosts.on(machine), machine.chip.rates
    throttled = 1 + fit.throttle * fill * (rates.lone_tflops / rates.crowded_tflops - 1)
    mma = tile[0] * tile[1] * ROW_BYTES / (rates.lone_tflops * 1e6) * throttled  # an operation for each byte of a row
    if promotes(problem):
        mma *= fit.mma_promoted + (fit.mma_columns if scales_each_column(problem) else 0)
        mma = smooth_max(fit.step_sharpness, mma, fit.promoted_step_us)
    asking = fit.request * rows * ROW_BYTES / (rates.lone_gbs * 1e3)
    from_l2 = fit.l2 * l2_rows * ROW_BYTES / (rates.crowded_gbs * 1e3) * fill**fit.l2_fill
    return smooth_max(fit.step_sharpness, mma, asking, from_l2)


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
    extra = again + fit.shared_reads * shared
    for (x, length, _), rows in zip(sides, tile, strict=True):
        if x.aligned and not x.on_cache_lines:  # wider tiles wait longer
            extra += fit.straddled_reads * factor_bytes(problem, x, length) * (rows / 128) ** 2
    return costs.transfer_us(costs.least_traffic(problem) + extra, machine) * (1 + fit.idle_memory * (1 - fill))
