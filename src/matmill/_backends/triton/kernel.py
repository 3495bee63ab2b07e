"""The Triton kernel: any strides, batch and type, with the whole epilogue. Nothing here is specific to one vendor.

Importing this imports Triton, so the planner does not.
"""

import triton
import triton.language as tl

from matmill._backends.triton.activation_kernel import _activated
from matmill._backends.triton.decoding_kernel import _decoded
from matmill._backends.triton.gate_kernel import _gated, _paired, _pairs, _parted, _second
from matmill._backends.triton.packed_kernel import _multiply_packed
from matmill._backends.triton.split_kernel import _is_unsafe, _magnitude, _split_dot
from matmill._backends.triton.tiles_kernel import _at, _bounds_of_group, _group_of_strip, _multiple, _operand, _place


@triton.jit
def _digits(x: tl.tensor) -> tl.tuple:
    """Four int8 digits of base 256, the lowest first, that add up to x modulo 2^32."""
    x = (x + 0x808080) ^ 0x808080
    return x.to(tl.int8), (x >> 8).to(tl.int8), (x >> 16).to(tl.int8), (x >> 24).to(tl.int8)


@triton.jit
def _int32_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """tl.dot refuses int32. No dot may start from a large accumulator, as it would saturate instead of wrapping."""
    a0, a1, a2, a3 = _digits(a)
    b0, b1, b2, b3 = _digits(b)
    low = tl.dot(a0, b0) + ((tl.dot(a0, b1) + tl.dot(a1, b0)) << 8)
    third = tl.dot(a0, b2) + tl.dot(a1, b1) + tl.dot(a2, b0)
    fourth = tl.dot(a0, b3) + tl.dot(a1, b2) + tl.dot(a2, b1) + tl.dot(a3, b0)
    return low + (third << 16) + (fourth << 24)


@triton.jit
def _scale(x: tl.tuple, indices: tl.tensor, count: tl.tensor, block: tl.tensor, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """The scale of each of these rows of a, or columns of b, in one block along K."""
    return tl.load(x[0] + tl.minimum(indices, count - 1) // GROUP_SIZE * x[1] + block * x[2])


@triton.jit
def _scales(
    scales: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
    block: tl.tensor,
    A_GROUP_SIZE: tl.constexpr,
    B_GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """The product of the two scales, but for one whose group size is 0."""
    product = tl.full((1, 1), 1, tl.float32)
    if A_GROUP_SIZE:
        product = product * _scale(scales[0], rows, sizes[0], block, A_GROUP_SIZE)[:, None]
    if B_GROUP_SIZE:
        product = product * _scale(scales[1], columns, sizes[1], block, B_GROUP_SIZE)[None, :]
    return product


@triton.jit
def _step(x: tl.tensor, y: tl.tensor, factors: tl.tensor, state: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """`state` is the accumulators, and for split products the least magnitudes that each operand has had."""
    accumulators, least_x, least_y = state
    if PRECISION == "scaled blocks":
        accumulators += tl.dot(x, y).to(tl.float32) * factors
    elif x.dtype == tl.int32:
        accumulators += _int32_dot(x, y)
    elif PRECISION == "bf16x6":
        accumulators += _split_dot(x, y)
        least_x, least_y = tl.minimum(least_x, _magnitude(x)), tl.minimum(least_y, _magnitude(y))
    else:
        accumulators = tl.dot(x, y, accumulators, input_precision=PRECISION, out_dtype=accumulators.dtype)
    return accumulators, least_x, least_y


@triton.jit
def _multiply(
    a: tl.tuple,
    b: tl.tuple,
    scales: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
    TILE_K: tl.constexpr,
    A_TYPE: tl.constexpr,
    B_TYPE: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    PRECISION: tl.constexpr,
    GROUP_SIZES: tl.constexpr,
) -> tl.tuple:
    """The accumulators of one tile, and whether they must be computed again."""
    m, n, k = sizes
    along = tl.arange(0, TILE_K)
    a_next, b_next = _at(a, rows, along.to(tl.int64)), _at(b, along.to(tl.int64), columns)
    a_inside, b_inside = rows[:, None] < m, columns[None, :] < n
    most: tl.constexpr = 0xFFFFFFFF
    accumulators = tl.zeros((rows.shape[0], columns.shape[0]), ACCUMULATOR)
    state = (accumulators, tl.full(a_next.shape, most, tl.uint32), tl.full(b_next.shape, most, tl.uint32))
    for step in range((k // TILE_K).to(tl.int32)):
        x, y = tl.load(a_next, a_inside, 0), tl.load(b_next, b_inside, 0)
        block = step // (GROUP_SIZES[4] // TILE_K)
        factors = _scales(scales, rows, columns, sizes, block, GROUP_SIZES[0], GROUP_SIZES[1])
        state = _step(_decoded(x, A_TYPE), _decoded(y, B_TYPE), factors, state, PRECISION)
        a_next += TILE_K * a[2]
        b_next += TILE_K * b[1]
    if k % TILE_K != 0:
        last = k // TILE_K * TILE_K + along
        x_last = tl.load(_at(a, rows, last), a_inside & (last[None, :] < k), 0)
        y_last = tl.load(_at(b, last, columns), b_inside & (last[:, None] < k), 0)
        last_factors = _scales(scales, rows, columns, sizes, k // GROUP_SIZES[4], GROUP_SIZES[0], GROUP_SIZES[1])
        state = _step(_decoded(x_last, A_TYPE), _decoded(y_last, B_TYPE), last_factors, state, PRECISION)
    accumulators, least_a, least_b = state
    unsafe = False
    if PRECISION == "bf16x6":
        unsafe = _is_unsafe(tl.minimum(tl.min(least_a), tl.min(least_b)), accumulators)
    return accumulators, unsafe


@triton.jit
def _accumulate(
    factors: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
    TILE_K: tl.constexpr,
    PRECISION: tl.constexpr,
    A_TYPE: tl.constexpr,
    B_TYPE: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    GROUP_SIZES: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tuple:
    a, b, scales = factors
    if PACKING is None:
        return _multiply(
            a, b, scales, rows, columns, sizes, TILE_K, A_TYPE, B_TYPE, ACCUMULATOR, PRECISION, GROUP_SIZES
        )
    else:
        return _multiply_packed(a, b, scales, rows, columns, sizes, TILE_K, PRECISION, PACKING)


@triton.jit
def _narrowed(x: tl.tensor, OUT: tl.constexpr) -> tl.tensor:
    """Rounds once, to nearest even."""
    if tl.int8 == OUT:  # adding 1.5 * 2^23 or 2^52 leaves the whole number in the low bits
        x = tl.where(x == x, tl.minimum(tl.maximum(x, -128), 127), 0)
        if x.dtype == tl.float32:
            x = (x + 12582912.0).to(tl.int32, bitcast=True)
        else:
            x = (x + 6755399441055744.0).to(tl.int64, bitcast=True)
    elif x.dtype == tl.float64 and OUT.primitive_bitwidth == 16:  # an odd last bit records that a step was inexact
        near = x.to(tl.float32)
        cut = near.to(tl.int32, bitcast=True) - (tl.abs(near.to(tl.float64)) > tl.abs(x)).to(tl.int32)
        x = (cut | (near.to(tl.float64) != x).to(tl.int32)).to(tl.float32, bitcast=True)
    return x.to(OUT)


@triton.jit
def _factor(bits: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    bits = tl.cast(bits, tl.int64)
    if tl.float64 != REAL:
        bits = bits.to(tl.int32)
    return bits.to(REAL, bitcast=True)


@triton.jit
def _store(at: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    tl.store(at, _narrowed(x, at.dtype.element_ty), inside)


@triton.jit
def _store_both_triangles(out: tl.tuple, rows: tl.tensor, columns: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    """Of a symmetric result, from the lower. Only a tile on the diagonal has masks that keep its stores narrow."""
    x, lower, upper = _narrowed(x, out[0].dtype.element_ty), _at(out, rows, columns), _at(out, columns, rows)
    if tl.min(rows) > tl.max(columns):
        tl.store(lower, x, inside)
        tl.store(upper, tl.trans(x), tl.trans(inside))
    else:
        tl.store(lower, x, inside & (rows[:, None] >= columns[None, :]))
        tl.store(upper, tl.trans(x), tl.trans(inside) & (rows[None, :] > columns[:, None]))


@triton.jit
def _store_gated(
    x: tl.tensor,
    out: tl.tuple,
    gate: tl.tuple,
    rows: tl.tensor,
    m: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    columns, n, slopes, settings = gate
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    g, u = _parted(x, GATE.run)
    result, along_g, along_u = _gated(g, u, settings, ACTIVATION, GATE.is_full)
    _store(_at(out, rows, columns), result, inside)
    if GATE.gating == "result_and_slopes":
        _store(_at(slopes, rows, columns), along_g, inside)
        _store(_at(slopes, rows, n + columns), along_u, inside)


@triton.jit
def _finish(
    accumulators: tl.tensor,
    results: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
    HAS_C: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUP_SIZES: tl.constexpr,
    GATE: tl.constexpr,
    SYMMETRIC: tl.constexpr,
) -> None:
    c, bias, out, scales, alpha, beta, gate = results
    inside = (rows[:, None] < sizes[0]) & (columns[None, :] < sizes[1])
    x = accumulators.to(alpha.dtype)
    if GROUP_SIZES[2] or GROUP_SIZES[3]:
        x *= _scales(scales, rows, columns, sizes, 0, GROUP_SIZES[2], GROUP_SIZES[3])
    if GATE.gating == "none":
        x *= alpha
        if HAS_C:
            x += beta * tl.load(_at(c, rows, columns), inside, 0).to(x.dtype)
        if HAS_BIAS:
            x += tl.load(_at(bias, rows, columns), inside, 0).to(x.dtype)
        if SYMMETRIC:
            _store_both_triangles(out, rows, columns, _activated(x, ACTIVATION), inside)
        else:
            _store(_at(out, rows, columns), _activated(x, ACTIVATION), inside)
    elif GATE.gating == "gradient":
        _store(_at(out, rows, columns), x * tl.load(_at(c, rows, columns), inside, 0).to(x.dtype), inside)
        _store(_at(gate[1], rows, columns), x * tl.load(_at(gate[0], rows, columns), inside, 0).to(x.dtype), inside)
    else:
        if HAS_BIAS:  # it has one row
            x += tl.load(bias[0]).to(x.dtype)[None, :]
        _store_gated(x, out, gate, rows, sizes[0], ACTIVATION, GATE)


@triton.jit
def product(
    data: tl.tuple,  # a pointer for each matrix that is present
    strides: tl.tuple,  # of each: along the outer batch, the inner batch, rows and columns
    inner: tl.tensor,  # the inner batch
    size_m: tl.tensor,
    size_n: tl.tensor,
    size_k: tl.tensor,
    tile_count: tl.tensor,
    alpha: tl.tensor,  # its bits, and those of beta
    beta: tl.tensor,
    experts: tl.tensor,  # of an indexed product
    limit: tl.tensor,  # the bits of a full gate's settings
    gate_alpha: tl.tensor,
    offset: tl.tensor,
    A: tl.constexpr,  # an `Access` for each operand, for a list's table, and for a gate's slopes
    B: tl.constexpr,
    C: tl.constexpr,
    BIAS: tl.constexpr,
    OUT: tl.constexpr,
    A_SCALE: tl.constexpr,
    B_SCALE: tl.constexpr,
    OFFSETS: tl.constexpr,
    SCALES: tl.constexpr,
    ZEROS: tl.constexpr,
    GLOBAL_SCALE: tl.constexpr,
    TABLE: tl.constexpr,
    SLOPES: tl.constexpr,
    MULTIPLES: tl.constexpr,  # what m, n and k are multiples of
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    A_TYPE: tl.constexpr,
    B_TYPE: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,  # of float32 products, or "scaled blocks"
    # The rows of a and the columns of b that share a scale, or 0 without one: for block scales, and then for scales of
    # the whole sum. Last, the terms that share a block scale.
    GROUP_SIZES: tl.constexpr,
    PACKING: tl.constexpr,  # a `Packing` if b is packed, and then its strides count bytes
    ACTIVATION: tl.constexpr,
    GATE: tl.constexpr,  # a `Gating`
    FORM: tl.constexpr,
    ENTRY_WORDS: tl.constexpr,  # of a list's table
    SLICE: tl.constexpr,  # whether the outer batch counts slices of K, of `beta` terms each
    LOOPS: tl.constexpr,  # whether there may be fewer blocks than tiles
    SYMMETRIC: tl.constexpr,  # whether the tiles above the diagonal are left to those below it
) -> None:
    IS_LISTED: tl.constexpr = FORM == "list"
    waves = tl.cdiv(tl.cast(tile_count, tl.int32) - tl.program_id(0), tl.num_programs(0))
    for wave in range(waves if LOOPS else 1):
        index, count = tl.program_id(0) + wave * tl.num_programs(0), tl.cast(inner, tl.int32)
        if IS_LISTED:
            owners = (data[TABLE.slot] + count.to(tl.int64) * ENTRY_WORDS).to(tl.pointer_type(tl.int32))
            entry = data[TABLE.slot] + tl.load(owners + index).to(tl.int64) * ENTRY_WORDS
            index -= tl.load(entry).to(tl.int32)
            m, n, k = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        else:
            m, n, k = size_m, size_n, size_k
        m, n, k = _multiple(m, MULTIPLES[0]), _multiple(n, MULTIPLES[1]), _multiple(k, MULTIPLES[2])
        out_n = n
        if GATE.run:
            n *= 2

        tiles_n, first_row = tl.cdiv(n, TILE_N).to(tl.int32), 0
        length = (m if FORM == "ragged_rows" else k).to(tl.int32)
        offsets = (data[OFFSETS.slot], tl.cast(strides[OFFSETS.slot][1], tl.int64), count, length)
        if FORM == "ragged_rows":
            matrix, first_row, end_row, first_strip = _group_of_strip(offsets, index // tiles_n, TILE_M)
            index = tl.where(end_row == 0, 0, index - first_strip * tiles_n)  # a tile past the last has no rows
            m, batch = end_row.to(tl.int64), (0, matrix.to(tl.int64))
        elif not IS_LISTED:
            tiles = tl.cdiv(m, TILE_M).to(tl.int32) * tiles_n
            matrix, index = index // tiles, index % tiles
            batch = ((matrix // count).to(tl.int64), (matrix % count).to(tl.int64))
        if SLICE:
            k = _multiple(tl.minimum(tl.maximum(k - batch[0] * beta, 0), beta), MULTIPLES[2])
        row, column = _place(index, tl.maximum(m - first_row, 1), n, TILE_M, TILE_N)
        row += first_row
        rows, columns = row + tl.arange(0, TILE_M), column + tl.arange(0, TILE_N)

        place = entry if IS_LISTED else batch
        weight = place
        if FORM == "indexed":
            expert = tl.load(_operand(data, strides, place, OFFSETS, False)[0]).to(tl.int64)
            weight = (0, expert)
        pairs = _pairs(column, out_n, TILE_N, GATE.run) if GATE.run else None
        a = _operand(data, strides, place, A, IS_LISTED)
        b = _paired(data, strides, weight, B, IS_LISTED, pairs, RUN=GATE.run if PACKING is None else 0)
        c, bias = _operand(data, strides, place, C, IS_LISTED), _paired(data, strides, weight, BIAS, IS_LISTED, pairs)
        out = _paired(data, strides, place, OUT, IS_LISTED, pairs)
        a_scale = _operand(data, strides, place, A_SCALE, IS_LISTED)
        b_scale = _paired(data, strides, weight, B_SCALE, IS_LISTED, pairs, max(GROUP_SIZES[1], GROUP_SIZES[3]))
        if FORM == "ragged_sum":
            begin, end = _bounds_of_group(offsets, matrix)
            a, b, k = (a[0] + begin * a[2], a[1], a[2]), (b[0] + begin * b[1], b[1], b[2]), (end - begin).to(tl.int64)
        blank = False  # past the last offset, empty, without an expert, or above the diagonal
        if SYMMETRIC:
            blank = column >= row + TILE_M
        if FORM == "indexed":
            blank = (expert < 0) | (expert >= experts)
        if FORM == "ragged_rows" or FORM == "ragged_sum":
            blank = (matrix == count) | (m == 0) if FORM == "ragged_rows" else k == 0

        sizes, scales = (m, n, k), (a_scale, (b_scale[0], b_scale[2], b_scale[1]))
        if SCALES.present:
            scales = (
                _paired(data, strides, weight, SCALES, IS_LISTED, pairs),
                _paired(data, strides, weight, ZEROS, IS_LISTED, pairs),
                _paired(data, strides, weight, GLOBAL_SCALE, IS_LISTED, pairs),
            )
        out_columns = column // 2 + tl.arange(0, TILE_N // 2) if GATE.run else columns
        if GATE.gating == "gradient":
            gate = (_second(data, strides, place, C), _second(data, strides, place, OUT))
        else:
            settings = (_factor(limit, REAL), _factor(gate_alpha, REAL), _factor(offset, REAL))
            gate = (out_columns, out_n, _operand(data, strides, place, SLOPES, IS_LISTED), settings)
        factors, results = (a, b, scales), (c, bias, out, scales, _factor(alpha, REAL), _factor(beta, REAL), gate)
        if blank:
            if FORM == "ragged_rows" or FORM == "ragged_sum":
                tl.store(_at(out, rows, out_columns), 0, (rows[:, None] < m) & (out_columns[None, :] < out_n))
        else:
            accumulators, unsafe = _accumulate(
                factors, rows, columns, sizes, TILE_K, PRECISION, A_TYPE, B_TYPE, ACCUMULATOR, GROUP_SIZES, PACKING
            )
            if PRECISION == "bf16x6" and unsafe:
                # This rare path multiplies again in float32 itself, a few rows at a time to spare registers.
                for part in range(TILE_M // 16):
                    few = row + part * 16 + tl.arange(0, 16)
                    again = _accumulate(
                        factors, few, columns, sizes, 16, "ieee", A_TYPE, B_TYPE, ACCUMULATOR, GROUP_SIZES, PACKING
                    )[0]
                    _finish(
                        again,
                        results,
                        few,
                        columns,
                        sizes,
                        C.present,
                        BIAS.present,
                        ACTIVATION,
                        GROUP_SIZES,
                        GATE,
                        SYMMETRIC,
                    )
            else:
                _finish(
                    accumulators,
                    results,
                    rows,
                    columns,
                    sizes,
                    C.present,
                    BIAS.present,
                    ACTIVATION,
                    GROUP_SIZES,
                    GATE,
                    SYMMETRIC,
                )
