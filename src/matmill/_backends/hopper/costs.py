"""The cost model: about how many microseconds a configuration takes, with its operands outside the L2 cache.

Each formula is the time of the busiest multiprocessor or of the memory, whichever is longer, plus latencies. Only the
order of the candidates matters. tools/calibrate.py fits `FITTED` to measurements on random problems.
"""

from dataclasses import dataclass

from matmill._backends.hopper import plain, stream, tile
from matmill._backends.hopper.steps import transposes_bytes
from matmill._problem import Layout, Machine, Problem, ceil_div

Configuration = plain.Plain | stream.Stream | tile.Persistent | tile.Split


@dataclass(frozen=True)
class Constants:
    """In microseconds, unless a comment says otherwise."""

    efficiency: float = 0.948  # the share of the nominal bandwidth that can be had
    sharpness: float = 3.31  # the norm that stands in for the longer of two times: in a kernel
    step_sharpness: float = 2.33  # in a step of the tile kernel
    stream_sharpness: float = 0.741  # in the stream kernel
    idle_memory: float = 0.256  # how much slower memory is when no multiprocessor is at work, against all
    copy_launch: float = 3.35
    copy_strided: float = 25.2  # how many times slower a copy is without contiguous lines
    copy_bytes: float = 1.44  # and where it transposes 8-bit elements
    copy_words: float = 2.66  # and 32-bit ones
    reduce_launch: float = 2.01
    reduce_each: float = 0.0101

    mma: float = 0.536  # one step of a 128x256 tile, on an otherwise idle GPU
    throttle: float = 0.0752  # how much longer that takes at the power limit
    feed: float = 0.000542  # bringing one line of a stage into a multiprocessor
    shared_feed: float = 0.556  # what a multicast line counts for
    l2_feed: float = 0.00105  # the same as `feed`, where all the multiprocessors compete for the L2 cache
    straddling: float = 1.68  # what a line counts for if it lies across two of the cache's
    overhang: float = 2.45  # and each column of a 64 x 64 box that lies outside the matrix, in the last steps
    short_line: float = 1.5  # how many times more that is in every step, where a line is shorter than a box
    mma_int8: float = 0.982  # how much longer `mma` takes in int8
    mma_parts: float = 1.17  # and where the sums leave the tensor cores after each step
    mma_blocks: float = 0.0767  # and what block scales add to that
    mma_columns: float = 1.05  # and those for each column
    part_latency: float = 0.13  # the least time of such a step, beside its products
    least_step: float = 0.0807
    lone_slab: float = 0.137  # the least time of a step in which one warpgroup multiplies one slab
    narrowed: float = 1.02  # how much longer a step takes for its area in a tile that is narrower than its kernel
    reread: float = 1.25  # the share of a wave's operands that is read again from memory

    persistent_launch: float = 1.39
    pair_launch: float = 0.25
    pair_tile: float = 0.196
    pair_pingpong: float = 1.03  # how much slower a step is where both blocks of a pair take turns
    pair_pingpong_int8: float = 1.07
    short_tile: float = 0.0714  # the share of a tile's time that is saved without its second slab
    persistent_tile: float = 0.277
    store: float = 0.194  # the epilogue of one warpgroup, for 64x128 results
    store_direct: float = 0.332  # and what each of these adds to it
    store_addend: float = 0.5
    store_scales: float = 0.189
    store_activation: float = 0.796
    store_exposed: float = 1.82  # what `store` counts for where the consumers share a tile
    finish_exposed: float = 3.5  # what the addends and the activation count for where the consumers share a tile
    last_writes: float = 0.111  # the share of the last wave's writes that nothing overlaps
    last_writes_shared: float = 0.513  # and where the consumers share a tile

    split_launch: float = 1.36
    split_wave: float = 0.927
    split_cluster: float = 0.0156
    split_feed: float = 1.64  # how much slower `feed` is, as neighbours in a cluster read nothing in common
    split_peer: float = 0.11
    split_chunk: float = 0.0548
    split_scattered: float = 0.779  # 1 MB of results, stored from registers
    split_finish: float = 0.0803  # a chunk's addends and activation
    split_crowding: float = 0.812  # the share of a block's time that a neighbour on its multiprocessor adds

    stream_launch: float = 1.16
    stream_trip: float = 0.173  # to memory and back
    stream_block: float = 0.222
    stream_tail: float = 1.13  # the share of a block's life that a second wave adds at once
    stream_drain: float = 0.0696  # the share of the last wave's time that is lost as its blocks end unevenly
    stream_memory: float = 0.574  # the time of its reads, against the tile kernel's
    stream_cluster: float = 0.694
    stream_issue: float = 1.33e-06  # one instruction of one thread
    stream_chain: float = 0.000983  # one instruction, as the last thread waits for it
    stream_setup: float = 98.0  # instructions
    stream_narrow: float = 1.34  # how many times slower memory is without 16-byte loads
    stream_across: float = 0.769  # and with threads along N
    stream_single: float = 0.992  # and for one row along K, whose blocks are the shortest
    stream_row: float = 0.00301  # and for each row of a

    plain_launch: float = 1.24
    plain_trip: float = 0.971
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


def _copy(problem: Problem, x: Layout, length: int, contiguous: bool, machine: Machine, fit: Constants) -> float:
    slowness = 1 if contiguous else fit.copy_bytes if transposes_bytes(x) else fit.copy_strided
    if x.itemsize == 4 and x.order == "column_major":
        slowness = fit.copy_words
    size = 2 * _bytes_of(problem, x, length) * slowness
    return fit.copy_launch + _moving(size, machine, fit)


def _tile_copies(problem: Problem, tile_m: int, tile_n: int, machine: Machine, fit: Constants) -> float:
    return sum(
        _copy(problem, x, length, (x.order == "row_major") == tile.is_k_major(x, size), machine, fit)
        for x, length, size in ((problem.a, problem.m, tile_m), (problem.b.transposed(), problem.n, tile_n))
        if tile.needs_copy(x, size)
    )


def adding_up(problem: Problem, partials: int, machine: Machine, fit: Constants = FITTED) -> float:
    if partials == 1:
        return 0
    size = 8 * problem.batches * problem.m * problem.n * partials
    return fit.reduce_launch + fit.reduce_each * partials + _moving(size, machine, fit)


def _lines(x: Layout, length: int, k: int, tile_size: int, used: int, fit: Constants) -> float:
    """What one step of an operand, given with K as its columns, counts for in lines, on average."""
    tiles = ceil_div(length, used)
    on_lines = x.on_cache_lines or tile.needs_copy(x, tile_size)
    if tile.is_k_major(x, tile_size):
        return length / tiles * (1 if on_lines else fit.straddling)
    last = length - (tiles - 1) * used
    lines = ((tiles - 1) * tile_size + ceil_div(last, 64) * 64) * (1 if on_lines and used % 64 == 0 else fit.straddling)
    return (lines + fit.overhang * (-last % 64) * (fit.short_line if length < 64 else min(1, 128 / k))) / tiles


def _step(problem: Problem, area: int, lines: float, l2_lines: float, fill: float, fit: Constants) -> float:
    """One step along K of a tile, when a share `fill` of the multiprocessors is at work."""
    mma = fit.mma * area / (128 * 256) * (1 + fit.throttle * fill)
    if tile.in_parts(problem):
        mma *= (
            fit.mma_parts
            + fit.mma_blocks * any(problem.scales_blocks)
            + fit.mma_columns * tile.scales_each_column(problem)
        )
        mma = _longer(fit.step_sharpness, mma, fit.part_latency)
    elif problem.a.dtype == "int8":
        mma *= fit.mma_int8
    return _longer(fit.step_sharpness, mma, fit.feed * lines, fit.l2_feed * l2_lines * fill)


def _tile_memory(problem: Problem, tile_m: int, tile_n: int, fill: float, machine: Machine, fit: Constants) -> float:
    """Each wave covers a square of the result, and reads its operands again unless the L2 cache holds them."""
    side = (machine.multiprocessors * tile_m * tile_n) ** 0.5
    waves = problem.m * problem.n / side**2
    operand_bytes = (problem.m + problem.n) * problem.k * problem.a.itemsize
    again = 0.0
    if min(problem.m, problem.n) > side and operand_bytes > machine.l2_bytes / 2:
        again = problem.batches * max(0, waves * 2 * side * problem.k * problem.a.itemsize - operand_bytes)
    return _moving(_traffic(problem) + fit.reread * again, machine, fit) * (1 + fit.idle_memory * (1 - fill))


def _persistent(plan: tile.Persistent, problem: Problem, machine: Machine, fit: Constants) -> float:
    tiles, area = plan.tiles(problem), plan.tile_m * plan.tile_n
    waves = ceil_div(tiles, plan.blocks(problem, machine))
    fill = tiles / (waves * machine.multiprocessors)
    rows = _lines(problem.a, problem.m, problem.k, plan.tile_m, plan.tile_m, fit)
    columns = _lines(problem.b.transposed(), problem.n, problem.k, plan.kernel_n, plan.tile_n, fit)
    l2_lines = rows + columns * (1 if plan.sharers == 1 else fit.shared_feed)
    step = _step(problem, area, rows + columns, l2_lines, fill, fit)
    if plan.tile_m == 64:
        step = _longer(fit.step_sharpness, step, fit.lone_slab)
    if plan.tile_n < plan.kernel_n:
        step *= fit.narrowed
    if plan.pingpong and plan.sharers > 1:
        step *= fit.pair_pingpong_int8 if problem.a.dtype == "int8" else fit.pair_pingpong
    if waves > 1 or problem.m <= 64:
        step *= 1 - fit.short_tile * plan.short_share(problem)
    loop = ceil_div(problem.k, tile.tile_k(problem)) * step + fit.persistent_tile + fit.pair_tile * (plan.sharers > 1)

    share = plan.tile_m * plan.kernel_n / (64 * 128) / (1 if plan.pingpong else 2)
    store = share * (fit.store + fit.store_direct * (not tile.stores_by_tma(problem))) * problem.out.itemsize / 2
    store += share * fit.store_scales * (problem.a_scale is not None and not problem.scales_blocks[0])
    finish = share * fit.store_addend * (problem.c is not None)
    finish += share * fit.store_activation * (problem.activation not in ("none", "relu"))
    each = (
        max(loop, (loop + store + finish) / 2)
        if plan.pingpong
        else loop + fit.store_exposed * store + fit.finish_exposed * finish
    )
    busy = (waves - 1) * each + loop
    return (
        _longer(fit.sharpness, busy, _tile_memory(problem, plan.tile_m, plan.tile_n, fill, machine, fit))
        + fit.persistent_launch
        + (fit.last_writes if plan.pingpong else fit.last_writes_shared)
        * _moving(_result_bytes(problem) / waves, machine, fit)
        + fit.pair_launch * (plan.sharers > 1)
        + store
        + finish
        + _tile_copies(problem, plan.tile_m, plan.kernel_n, machine, fit)
    )


def _usable(machine: Machine, cluster: int) -> float:
    """The multiprocessors that clusters can fill, as none spans two groups of them. Counted on an H100 with 132."""
    return machine.multiprocessors * {3: 117, 4: 120, 6: 102, 8: 120}.get(cluster, 132) / 132


def _split(plan: tile.Split, problem: Problem, machine: Machine, fit: Constants) -> float:
    blocks, resident, cluster = plan.blocks(problem), plan.resident(problem, machine), plan.slices.cluster
    usable = _usable(machine, cluster)
    each, waves = -(-blocks // usable), -(-blocks // (usable * resident))
    fill = blocks / (each * machine.multiprocessors)
    lines = _lines(problem.a, problem.m, problem.k, plan.tile_m, plan.used_m, fit)
    lines += _lines(problem.b.transposed(), problem.n, problem.k, plan.tile_n, plan.tile_n, fit)
    step = _step(problem, plan.tile_m * plan.tile_n, lines * (fit.split_feed if cluster > 1 else 1), lines, fill, fit)
    steps = ceil_div(ceil_div(problem.k, tile.tile_k(problem)), plan.slices.count)
    chunks = ceil_div(plan.tile_n, 8 * cluster)
    epilogue = bool(problem.c) + bool(problem.bias) + (problem.activation != "none")
    finish = chunks * (fit.split_chunk + fit.split_finish * epilogue)
    finish += (fit.split_cluster + fit.split_peer * cluster * chunks) * (cluster > 1)
    latency = fit.least_step * (waves + fit.split_crowding * (each - waves))
    busy = steps * _longer(fit.step_sharpness, each * step, latency) + (waves - 1) * (fit.split_wave + finish)
    return (
        _longer(fit.sharpness, busy, _tile_memory(problem, plan.used_m, plan.tile_n, fill, machine, fit))
        + fit.split_launch
        + finish
        + fit.split_scattered * problem.batches * problem.m * problem.n * 2 / 2**20
        + _tile_copies(problem, plan.tile_m, plan.tile_n, machine, fit)
        + adding_up(problem, plan.slices.clusters, machine, fit)
    )


def _stream(plan: stream.Stream, problem: Problem, machine: Machine, fit: Constants) -> float:
    block, clustered = stream.Block.of(problem, plan.wide), plan.slices.cluster > 1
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
        + (_copy(problem, problem.a, problem.m, False, machine, fit) if plan.copies_a(problem) else 0)
        + adding_up(problem, plan.slices.clusters, machine, fit)
    )


def _plain(problem: Problem, machine: Machine, fit: Constants) -> float:
    blocks = problem.batches * ceil_div(problem.m, plain.TILE) * ceil_div(problem.n, plain.TILE)
    step = max(fit.plain_trip, ceil_div(blocks, machine.multiprocessors) * fit.plain_step)
    return fit.plain_launch + (ceil_div(problem.k, plain.TILE) + 0.5) * step


def microseconds(plan: Configuration, problem: Problem, machine: Machine, fit: Constants = FITTED) -> float:
    """`problem` is already transposed, if the plan swaps."""
    if isinstance(plan, tile.Persistent):
        return _persistent(plan, problem, machine, fit)
    if isinstance(plan, tile.Split):
        return _split(plan, problem, machine, fit)
    if isinstance(plan, stream.Stream):
        return _stream(plan, problem, machine, fit)
    return _plain(problem, machine, fit)
