"""The cost model: about how many microseconds a configuration takes, with its operands outside the L2 cache.

Each formula is the time of the busiest multiprocessor or of the memory, whichever is longer, plus latencies. Only the
order of the candidates matters. tools/calibrate.py fits `FITTED` to measurements on random problems.
"""

import math
from dataclasses import dataclass

from matmill._backends.cuda import plain
from matmill._backends.hopper import copy_first, gemv, tile_ring
from matmill._backends.hopper.tile_persistent import Persistent
from matmill._backends.hopper.tile_split import Split
from matmill._backends.hopper.tile_store import Store
from matmill._plan.problem import Layout, Machine, Problem, ceil_div

Configuration = plain.Plain | gemv.Stream | Persistent | Split | copy_first.Packed


@dataclass(frozen=True)
class Constants:
    """In microseconds, unless a comment says otherwise."""

    efficiency: float = 0.973  # the share of the nominal bandwidth that can be had
    sharpness: float = 3.67  # the norm that stands in for the longer of two times: in a kernel
    step_sharpness: float = 8.64  # in a step of the tile kernel
    stream_sharpness: float = 0.859  # in the stream kernel
    idle_memory: float = 0.182  # how much slower memory is when no multiprocessor is at work, against all
    copy_launch: float = 1.73
    packing: float = 0.403  # what a transposing copy of a small operand takes beyond that
    copy_strided: float = 4.0  # how many times slower a copy is without contiguous lines
    reduce_launch: float = 2.16
    reduce_each: float = 0.00378

    mma: float = 0.64  # one step of a 128x256 tile, on an otherwise idle GPU
    throttle: float = 0.108  # how much longer that takes at the power limit
    feed: float = 0.000916  # bringing one line of a stage into a multiprocessor
    request: float = 0.000721  # asking for one
    l2_feed: float = 0.00131  # bringing one, where all the multiprocessors compete for the L2 cache
    l2_fill: float = 0.53  # the power of the share of busy multiprocessors that this grows with
    shared_feed: float = 0.752  # what a multicast line counts for
    straddling: float = 1.6  # what a line counts for if it lies across two of the cache's
    across: float = 1.0  # and if it runs across K
    straddling_across: float = 1.86  # both
    straddling_tiles: float = 1.76  # and if only the tiles' width makes it straddle
    straddling_sectors: float = 1.37  # and how much more, if they start off 32 bytes
    overhang: float = 5.41  # and each column of a box that lies outside the matrix, in the last steps or a short line
    narrow_box: float = 62.7  # the lines that a box of 16 or 32 columns counts for, beyond those
    mma_int8: float = 1.02  # how much longer `mma` takes in int8
    mma_parts: float = 1.07  # and where the sums leave the tensor cores after each step
    mma_blocks: float = 0.0256  # and what block scales add to that
    mma_columns: float = 1.11  # and those for each column
    part_latency: float = 0.136  # the least time of such a step, beside its products
    shared_reads: float = 0.164  # what a byte costs more if several clusters wait for it
    straddled_reads: float = 0.0254  # and if its lines straddle the cache's, in tiles of 128; wider ones wait longer
    straddled_writes: float = 0.0684  # and a byte of the result, if a cache line has several writers
    reread: float = 1.91  # the share of a wave's operands that is read again from memory

    persistent_launch: float = 1.29
    pair_launch: float = 0.432
    pair_tile: float = 0.0498
    pair_pingpong: float = 0.997  # how much longer a step takes where both blocks of a pair take turns
    swapped: float = 0.993  # and in the transposed product
    narrowed: float = 0.998  # and otherwise, if the width is no multiple of 64
    tall: float = 1.02  # and with 256 rows
    shallow: float = 1.05  # and with only three stages of those
    persistent_step: float = 0.226  # the least time of a step
    lone_slab: float = 0.193  # and of one in which one warpgroup multiplies one slab
    narrow_energy: float = 0.0339  # what reading a once more for 256 columns adds at the power limit, after many waves
    persistent_tile: float = 0.26
    store: float = 0.108  # the epilogue of one warpgroup, for 64x128 results
    store_turned: float = 0.436  # the same where it transposes
    store_direct: float = 0.18  # and what each of these adds to `store`
    store_addend: float = 0.5
    store_scales: float = 0.159
    store_activation: float = 0.483
    store_cut: float = 0.129  # once, for a tile that ends inside a piece
    store_last: float = 0.101  # for 16 KB of a block's last tile to leave it
    store_exposed: float = 1.89  # what `store` counts for where the consumers share a tile
    store_in_turn: float = 2.54  # and where they take turns
    finish_exposed: float = 3.32  # what the addends and the activation count for where the consumers share a tile
    pingpong_writes: float = 0.112  # what the result's bytes cost more if only four warps at a time send them
    last_writes: float = 0.0697  # the share of the last wave's writes that nothing overlaps
    last_writes_shared: float = 0.0685  # and where the consumers share a tile

    split_launch: float = 1.27
    split_wave: float = 0.742
    split_step: float = 0.133  # the least time of a step
    split_cluster: float = 0.0329
    split_feed: float = 1.14  # how much slower `l2_feed` is as a cluster doubles: its blocks share no line
    split_peer: float = 0.0838
    split_tall: float = 1.84  # how much longer two warpgroups take to add up and finish
    split_crowded: float = 0.239  # for larger clusters that share their multiprocessors
    split_part: float = 0.13  # for using only some rows of a tile
    split_chunk: float = 0.0622
    split_scattered: float = 0.623  # 1 MB of results, stored from registers
    split_finish: float = 0.0261  # a chunk's addends and activation
    split_crowding: float = 0.417  # the share of a block's time that a neighbour on its multiprocessor adds

    stream_launch: float = 1.07
    stream_trip: float = 0.27  # to memory and back
    stream_block: float = 0.0719
    stream_tail: float = 0.995  # the share of a block's life that a second wave adds at once
    stream_drain: float = 0.0432  # the share of the last wave's time that is lost as its blocks end unevenly
    stream_memory: float = 0.694  # the time of its reads, against the tile kernel's
    stream_cluster: float = 0.612
    stream_issue: float = 1.63e-06  # one instruction of one thread
    stream_chain: float = 0.000711  # one instruction, as the last thread waits for it
    stream_setup: float = 117.0  # instructions
    stream_narrow: float = 1.7  # how many times slower memory is without 16-byte loads
    stream_across: float = 0.823  # and with threads along N
    stream_single: float = 0.96  # and for one row along K, whose blocks are the shortest
    stream_row: float = 0.00175  # and for each row of a

    plain_launch: float = 1.39
    plain_trip: float = 1.12
    plain_step: float = 0.926


FITTED = Constants()


def _longer(sharpness: float, *times: float) -> float:
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))


def _moving(size: float, machine: Machine, fit: Constants) -> float:
    return size / (machine.bandwidth * fit.efficiency) * 1e6


def _bytes_of(problem: Problem, x: Layout, length: int) -> int:
    return problem.distinct(x) * length * problem.k * x.itemsize


def _result_bytes(problem: Problem) -> int:
    return problem.batches * problem.m * problem.n * problem.out.itemsize


def _traffic(problem: Problem) -> int:
    """The least that must pass through memory."""
    results = _result_bytes(problem) * (2 if problem.c else 1)
    return _bytes_of(problem, problem.a, problem.m) + _bytes_of(problem, problem.b, problem.n) + results


def _copy(problem: Problem, x: Layout, length: int, machine: Machine, fit: Constants) -> float:
    size = 2 * _bytes_of(problem, x, length) * (fit.copy_strided if x.order == "strided" else 1)
    return fit.copy_launch + _moving(size, machine, fit)


def _tile_copies(problem: Problem, machine: Machine, fit: Constants) -> float:
    return sum(
        _copy(problem, x, length, machine, fit)
        for x, length in ((problem.a, problem.m), (problem.b.transposed(), problem.n))
        if tile_ring.needs_copy(x)
    )


def adding_up(problem: Problem, partials: int, machine: Machine, fit: Constants = FITTED) -> float:
    if partials == 1:
        return 0
    size = 8 * problem.batches * problem.m * problem.n * partials
    return fit.reduce_launch + fit.reduce_each * partials + _moving(size, machine, fit)


def _lines(x: Layout, length: int, k: int, tile_size: int, used: int, fit: Constants) -> float:
    """What one step of an operand, given with K as its columns, counts for in lines, on average."""
    tiles = ceil_div(length, used)
    on_lines = x.on_cache_lines or tile_ring.needs_copy(x)
    if tile_ring.is_k_major(x):
        return length / tiles * (1 if on_lines else fit.straddling)
    last = length - (tiles - 1) * used
    box = min(64, tile_size)
    lines: float = (tiles - 1) * tile_size + ceil_div(last, box) * box
    lines *= fit.straddling_across if not on_lines else fit.straddling_tiles if used % box else fit.across
    lines *= fit.straddling_sectors if used % 16 else 1
    lines += tiles * fit.narrow_box * (box < 64)
    return (lines + fit.overhang * (-last % box) * (1 if length < 64 else min(1, 128 / k))) / tiles


def _step(problem: Problem, tile: tuple[int, int], lines: float, l2_lines: float, fill: float, fit: Constants) -> float:
    """One step of a tile whose block asks for `lines`, when a share `fill` of the multiprocessors is at work."""
    mma = fit.mma * tile[0] * tile[1] / (128 * 256) * (1 + fit.throttle * fill)
    if tile_ring.in_parts(problem):
        mma *= (
            fit.mma_parts
            + fit.mma_blocks * any(problem.scales_blocks)
            + fit.mma_columns * tile_ring.scales_each_column(problem)
        )
        mma = _longer(fit.step_sharpness, mma, fit.part_latency)
    elif problem.a.dtype == "int8":
        mma *= fit.mma_int8
    return _longer(
        fit.step_sharpness, mma, fit.feed * sum(tile), fit.request * lines, fit.l2_feed * l2_lines * fill**fit.l2_fill
    )


def _tile_memory(
    problem: Problem, tile: tuple[int, int], cluster: tuple[int, int], fill: float, machine: Machine, fit: Constants
) -> float:
    """Each wave covers a square of the result, and reads its operands again unless the L2 cache holds them."""
    side = (machine.multiprocessors * tile[0] * tile[1]) ** 0.5
    waves = problem.m * problem.n / side**2
    operand_bytes = (problem.m + problem.n) * problem.k * problem.a.itemsize
    again = 0.0
    if min(problem.m, problem.n) > side and operand_bytes > machine.l2_bytes / 2:
        again = problem.batches * max(0, waves * 2 * side * problem.k * problem.a.itemsize - operand_bytes)
    sides = (problem.a, problem.m, problem.n > cluster[1]), (problem.b, problem.n, problem.m > cluster[0])
    shared = sum(_bytes_of(problem, x, length) for x, length, has_readers in sides if has_readers)
    by_columns = problem.out.order == "column_major"
    straddled = _result_bytes(problem) * (not problem.out.on_cache_lines or tile[not by_columns] % 64 > 0)
    extra = fit.reread * again + fit.shared_reads * shared + fit.straddled_writes * straddled
    for (x, length, _), lines in zip(sides, tile, strict=True):
        extra += (
            fit.straddled_reads
            * _bytes_of(problem, x, length)
            * (lines / 128) ** 2
            * (x.aligned and not x.on_cache_lines)
        )
    return _moving(_traffic(problem) + extra, machine, fit) * (1 + fit.idle_memory * (1 - fill))


def _persistent_step(plan: Persistent, problem: Problem, fill: float, fit: Constants) -> float:
    tile_m, loaded_n = plan.shape.tile_m, ceil_div(plan.tile_n, 64) * 64
    rows = _lines(problem.a, problem.m, problem.k, tile_m, tile_m, fit)
    columns = _lines(problem.b.transposed(), problem.n, problem.k, loaded_n, plan.tile_n, fit)
    shared = (plan.sharers > 1) * (rows if plan.swap else columns)
    lines, l2_lines = (rows + columns - (1 - share) * shared for share in (0.5, fit.shared_feed))
    step = _step(problem, (tile_m, plan.tile_n), lines, l2_lines, fill, fit)
    step = _longer(fit.step_sharpness, step, fit.lone_slab if tile_m == 64 else fit.persistent_step)
    step *= fit.swapped if plan.swap else fit.narrowed if plan.tile_n < loaded_n else 1
    step *= 1 if tile_m < 256 else fit.tall if plan.tile_n <= 160 else fit.shallow
    return step * (fit.pair_pingpong if plan.shape.pingpong and plan.sharers > 1 else 1)


def _persistent(plan: Persistent, problem: Problem, machine: Machine, fit: Constants) -> float:
    pingpong, by_tma = plan.shape.pingpong, Store.of(problem, plan.swap).by_tma
    tiles, waves = plan.tiles(problem), plan.waves(problem, machine)
    fill = tiles / (waves * machine.multiprocessors)
    step = _persistent_step(plan, problem, fill, fit)
    step *= 1 + fit.narrow_energy * (256 / plan.tile_n - 1) * (1 - 1 / waves)
    loop = (
        ceil_div(problem.k, tile_ring.tile_k(problem)) * step + fit.persistent_tile + fit.pair_tile * (plan.sharers > 1)
    )

    share = plan.shape.tile_m * ceil_div(plan.tile_n, 64) / 128 / (1 if pingpong else 2)
    cut = fit.store_cut * (plan.tile_n % 64 > 0 and not plan.swap)
    store = share * (fit.store_turned if plan.swap else fit.store + fit.store_direct * (not by_tma)) + cut
    store *= problem.out.itemsize / 2
    store += share * fit.store_scales * (problem.a_scale is not None and not problem.scales_blocks[0])
    finish = share * fit.store_addend * (problem.c is not None)
    finish += share * fit.store_activation * (problem.activation not in ("none", "relu"))
    each = (
        _longer(fit.step_sharpness, loop, (loop + fit.store_in_turn * store + finish) / 2)
        if pingpong
        else loop + fit.store_exposed * store + fit.finish_exposed * finish
    )
    memory = _tile_memory(problem, (plan.shape.tile_m, plan.tile_n), plan.cluster_tile, fill, machine, fit)
    tile_bytes = min(plan.shape.tile_m, problem.m) * min(plan.tile_n, problem.n) * problem.out.itemsize
    if pingpong and not plan.swap:
        memory += fit.pingpong_writes * _moving(_result_bytes(problem), machine, fit)
    return (
        _longer(fit.sharpness, (waves - 1) * each + loop, memory)
        + fit.persistent_launch
        + (fit.last_writes if pingpong else fit.last_writes_shared)
        * _moving(_result_bytes(problem) / waves, machine, fit)
        + fit.pair_launch * (plan.sharers > 1)
        + store
        + fit.store_last * tile_bytes / 2**14
        + finish
        + _tile_copies(problem, machine, fit)
    )


def _usable(machine: Machine, cluster: int) -> float:
    """The multiprocessors that clusters can fill, as none spans two groups of them. Counted on an H100 with 132."""
    return machine.multiprocessors * {3: 117, 4: 120, 6: 102, 8: 120}.get(cluster, 132) / 132


def _split(plan: Split, problem: Problem, machine: Machine, fit: Constants) -> float:
    blocks, resident, cluster = plan.blocks(problem), plan.resident(problem, machine), plan.slices.cluster
    usable = _usable(machine, cluster)
    each, waves = -(-blocks // usable), -(-blocks // (usable * resident))
    fill = blocks / (each * machine.multiprocessors)
    lines = _lines(problem.a, problem.m, problem.k, plan.tile_m, plan.used_m, fit)
    lines += _lines(problem.b.transposed(), problem.n, problem.k, plan.tile_n, plan.tile_n, fit)
    step = _step(problem, (plan.tile_m, plan.tile_n), lines, lines * fit.split_feed ** math.log2(cluster), fill, fit)
    steps = ceil_div(ceil_div(problem.k, tile_ring.tile_k(problem)), plan.slices.count)
    chunks = ceil_div(plan.tile_n, 8 * cluster)
    epilogue = bool(problem.c) + bool(problem.bias) + (problem.activation != "none")
    finish = chunks * (fit.split_chunk + fit.split_finish * epilogue)
    finish += (fit.split_cluster + fit.split_peer * cluster * chunks) * (cluster > 1)
    finish *= fit.split_tall if plan.tile_m > 64 else 1
    finish += fit.split_crowded * (resident > 1 and cluster > 2) + fit.split_part * (plan.used_m < plan.tile_m)
    latency = fit.split_step * (waves + fit.split_crowding * (each - waves))
    busy = steps * _longer(fit.step_sharpness, each * step, latency) + (waves - 1) * (fit.split_wave + finish)
    memory = _tile_memory(problem, (plan.used_m, plan.tile_n), (plan.used_m, plan.tile_n), fill, machine, fit)
    return (
        _longer(fit.sharpness, busy, memory)
        + fit.split_launch
        + finish
        + fit.split_scattered * problem.batches * problem.m * problem.n * 2 / 2**20
        + _tile_copies(problem, machine, fit)
        + adding_up(problem, plan.slices.clusters, machine, fit)
    )


def _stream(plan: gemv.Stream, problem: Problem, machine: Machine, fit: Constants) -> float:
    block, clustered = gemv.Block.of(problem, plan.wide), plan.slices.cluster > 1
    blocks = plan.blocks(problem)
    lines = block.columns if block.k_major else 1  # that each thread reads
    passes = ceil_div(ceil_div(problem.k, plan.slices.count) * block.columns, block.vector * lines * plan.threads)
    usable = _usable(machine, plan.slices.cluster)
    waves = blocks / (usable * (2 * block.most_threads // plan.threads))
    trips = sum(divmod(passes, block.unroll)) * fit.stream_trip
    life = trips + fit.stream_block + fit.stream_cluster * clustered
    waiting = trips + max(0, waves - 1) * life + (waves > 1) * fit.stream_tail * life
    instructions = passes * ((lines + block.rows) * (block.vector + 4) + lines * block.rows * block.vector)
    if problem.a.dtype == "int8" and plan.wide and block.k_major:  # one instruction takes four pairs as they lie
        instructions = passes * (4 * (lines + block.rows) + 4 * lines * block.rows)
    instructions_of_thread = instructions + fit.stream_setup
    issuing = -(-blocks // usable) * plan.threads * instructions_of_thread * fit.stream_issue
    memory = _moving(_traffic(problem), machine, fit) * fit.stream_memory * (1 + fit.stream_row * (block.rows - 1))
    memory *= fit.stream_single if block.rows == 1 and block.k_major and plan.wide else 1
    memory *= (1 if plan.wide else fit.stream_narrow) * (1 if block.k_major else fit.stream_across)
    return (
        _longer(fit.stream_sharpness, waiting, issuing, memory)
        + fit.stream_launch
        + fit.stream_drain * memory / max(1, waves)
        + fit.stream_chain * instructions_of_thread
        + fit.stream_cluster * clustered
        + (_copy(problem, problem.a, problem.m, machine, fit) if plan.copies_a(problem) else 0)
        + adding_up(problem, plan.slices.clusters, machine, fit)
    )


def _plain(problem: Problem, machine: Machine, fit: Constants) -> float:
    blocks = problem.batches * ceil_div(problem.m, plain.TILE) * ceil_div(problem.n, plain.TILE)
    step = max(fit.plain_trip, ceil_div(blocks, machine.multiprocessors) * fit.plain_step)
    return fit.plain_launch + (ceil_div(problem.k, plain.TILE) + 0.5) * step


def microseconds(plan: Configuration, problem: Problem, machine: Machine, fit: Constants = FITTED) -> float:
    """`problem` is already transposed, if the plan swaps."""
    if isinstance(plan, copy_first.Packed):
        copy = fit.packing + _copy(problem, *copy_first.smaller_operand(problem), machine, fit)
        return copy + microseconds(plan.rest, copy_first.after_copy(problem), machine, fit)
    if isinstance(plan, Persistent):
        return _persistent(plan, problem, machine, fit)
    if isinstance(plan, Split):
        return _split(plan, problem, machine, fit)
    if isinstance(plan, gemv.Stream):
        return _stream(plan, problem, machine, fit)
    return _plain(problem, machine, fit)
