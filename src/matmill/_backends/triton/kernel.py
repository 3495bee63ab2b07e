"""The Triton kernel: any strides, batch and type, with the whole epilogue. Nothing here is specific to one vendor.

Importing this imports Triton, so the planner does not.
"""

import triton
import triton.language as tl

from matmill._backends.triton.tiles_kernel import (
    _at,
    _bounds_of_group,
    _group_of_strip,
    _listed,
    _matrix,
    _multiple,
    _place,
)

# A float32 value smaller than this has parts that fall below bfloat16's normal range when it is split in three.
SMALLEST_SPLIT_EXPONENT = tl.constexpr(127 - 100)
SCALE_BLOCK = tl.constexpr(128)


@triton.jit
def _decoded(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """float8 comes as bytes and becomes float16, which every GPU multiplies, with all the bits of a float32 sum."""
    if TYPE == "float8_e5m2":
        x = (x.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    if TYPE == "float8_e4m3fn":  # a float16 with these fields is 256 times too small, subnormal or not
        bits = x.to(tl.uint16)
        bits = tl.where((bits & 0x7F) == 0x7F, 0x7E00, ((bits & 0x80) << 8) | ((bits & 0x7F) << 7))
        x = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256
    return x


@triton.jit
def _digits(x: tl.tensor) -> tl.tuple:
    """Four int8 digits of base 256, the lowest first, that add up to x modulo 2^32."""
    x = (x + 0x808080) ^ 0x808080
    return x.to(tl.int8), (x >> 8).to(tl.int8), (x >> 16).to(tl.int8), (x >> 24).to(tl.int8)


@triton.jit
def _int32_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """tl.dot refuses int32. No dot may start from a large sum, as it would saturate instead of wrapping."""
    a0, a1, a2, a3 = _digits(a)
    b0, b1, b2, b3 = _digits(b)
    low = tl.dot(a0, b0) + ((tl.dot(a0, b1) + tl.dot(a1, b0)) << 8)
    third = tl.dot(a0, b2) + tl.dot(a1, b1) + tl.dot(a2, b0)
    fourth = tl.dot(a0, b3) + tl.dot(a1, b2) + tl.dot(a2, b1) + tl.dot(a3, b0)
    return low + (third << 16) + (fourth << 24)


@triton.jit
def _top_half(bits: tl.tensor) -> tl.tensor:
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _thirds(x: tl.tensor) -> tl.tuple:
    """Three bfloat16 values that add up to x exactly. Masks are several times cheaper here than conversions."""
    high = (x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000
    rest = x - high.to(tl.float32, bitcast=True)
    middle = rest.to(tl.int32, bitcast=True) & -0x10000
    low = (rest - middle.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
    return _top_half(high), _top_half(middle), _top_half(low)


@triton.jit
def _split_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """bf16x6: the six products that matter, smallest first, as the tensor cores cut off where they could round."""
    a0, a1, a2 = _thirds(a)
    b0, b1, b2 = _thirds(b)
    small = tl.dot(a1, b1, tl.dot(a0, b2, tl.dot(a2, b0)))
    return tl.dot(a0, b0, tl.dot(a0, b1, tl.dot(a1, b0, small)))


@triton.jit
def _magnitude(x: tl.tensor) -> tl.tensor:
    """Orders float32 values by size, but with zero last."""
    return (x.to(tl.uint32, bitcast=True) << 1) - 1


@triton.jit
def _scale(x: tl.tuple, lines: tl.tensor, count: tl.tensor, block: tl.tensor, GRAIN: tl.constexpr) -> tl.tensor:
    """The scale of each of these rows of a, or columns of b, in one block along K."""
    return tl.load(x[0] + tl.minimum(lines, count - 1) // GRAIN * x[1] + block * x[2])


@triton.jit
def _scales(
    scales: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
    block: tl.tensor,
    A_GRAIN: tl.constexpr,
    B_GRAIN: tl.constexpr,
) -> tl.tensor:
    """The product of the two scales, but for one whose grain is 0."""
    product = tl.full((1, 1), 1, tl.float32)
    if A_GRAIN:
        product = product * _scale(scales[0], rows, sizes[0], block, A_GRAIN)[:, None]
    if B_GRAIN:
        product = product * _scale(scales[1], columns, sizes[1], block, B_GRAIN)[None, :]
    return product


@triton.jit
def _step(x: tl.tensor, y: tl.tensor, factors: tl.tensor, state: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """`state` is the sums, and for split products the least magnitudes that each operand has had."""
    sums, least_x, least_y = state
    if PRECISION == "scaled blocks":
        sums += tl.dot(x, y).to(tl.float32) * factors
    elif x.dtype == tl.int32:
        sums += _int32_dot(x, y)
    elif PRECISION == "bf16x6":
        sums += _split_dot(x, y)
        least_x, least_y = tl.minimum(least_x, _magnitude(x)), tl.minimum(least_y, _magnitude(y))
    else:
        sums = tl.dot(x, y, sums, input_precision=PRECISION, out_dtype=sums.dtype)
    return sums, least_x, least_y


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
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
    GRAINS: tl.constexpr,
) -> tl.tuple:
    """The sums of one tile, and whether they must be computed again."""
    m, n, k = sizes
    along = tl.arange(0, TILE_K)
    a_next, b_next = _at(a, rows, along.to(tl.int64)), _at(b, along.to(tl.int64), columns)
    a_inside, b_inside = rows[:, None] < m, columns[None, :] < n
    most: tl.constexpr = 0xFFFFFFFF
    sums = tl.zeros((rows.shape[0], columns.shape[0]), SUM)
    state = (sums, tl.full(a_next.shape, most, tl.uint32), tl.full(b_next.shape, most, tl.uint32))
    for step in range((k // TILE_K).to(tl.int32)):
        x, y = tl.load(a_next, a_inside, 0), tl.load(b_next, b_inside, 0)
        factors = _scales(scales, rows, columns, sizes, step // (SCALE_BLOCK // TILE_K), GRAINS[0], GRAINS[1])
        state = _step(_decoded(x, A_TYPE), _decoded(y, B_TYPE), factors, state, PRECISION)
        a_next += TILE_K * a[2]
        b_next += TILE_K * b[1]
    if k % TILE_K != 0:
        last = k // TILE_K * TILE_K + along
        x_last = tl.load(_at(a, rows, last), a_inside & (last[None, :] < k), 0)
        y_last = tl.load(_at(b, last, columns), b_inside & (last[:, None] < k), 0)
        last_factors = _scales(scales, rows, columns, sizes, k // SCALE_BLOCK, GRAINS[0], GRAINS[1])
        state = _step(_decoded(x_last, A_TYPE), _decoded(y_last, B_TYPE), last_factors, state, PRECISION)
    sums, least_a, least_b = state
    unsafe = False
    if PRECISION == "bf16x6":  # a value that is not finite, or that rounds to infinity, shows in the sums
        tiny = tl.minimum(tl.min(least_a), tl.min(least_b)) < (SMALLEST_SPLIT_EXPONENT << 24)
        unsafe = tiny | (tl.min((tl.abs(sums) < 1e38).to(tl.int32)) == 0)
    return sums, unsafe


@triton.jit
def _activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0, x)  # keeps NaN
    if ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.70710678118654752))
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel
        x = x / (1 + tl.exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    return x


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
def _finish(
    sums: tl.tensor,
    results: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
    HAS_C: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GRAINS: tl.constexpr,
) -> None:
    c, bias, out, scales, alpha, beta = results
    inside = (rows[:, None] < sizes[0]) & (columns[None, :] < sizes[1])
    x = sums.to(alpha.dtype)
    if GRAINS[2] or GRAINS[3]:
        x *= _scales(scales, rows, columns, sizes, 0, GRAINS[2], GRAINS[3])
    x *= alpha
    if HAS_C:
        x += beta * tl.load(_at(c, rows, columns), inside, 0).to(x.dtype)
    if HAS_BIAS:
        x += tl.load(_at(bias, rows, columns), inside, 0).to(x.dtype)
    tl.store(_at(out, rows, columns), _narrowed(_activated(x, ACTIVATION), out[0].dtype.element_ty), inside)


@triton.jit
def product(
    data: tl.tuple,  # a, b, c, bias, out, a_scale, b_scale, and the offsets or a list's table
    strides: tl.tuple,  # of each: along the outer batch, the inner batch, rows and columns
    extents: tl.tuple,  # the inner batch, m, n, k, and the tiles
    factors: tl.tuple,  # the bits of alpha and beta
    UNITS: tl.constexpr,  # the axis of each matrix whose stride is 1, or -1
    VECTORS: tl.constexpr,  # what each matrix's strides, other than 1, are multiples of; and then m, n and k
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    HAS_C: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    A_TYPE: tl.constexpr,
    B_TYPE: tl.constexpr,
    SUM: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,  # of float32 products, or "scaled blocks"
    GRAINS: tl.constexpr,  # the lines to a scale, or 0: of a and b for each block's sum, and then for the whole sum
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
    WORDS: tl.constexpr,  # where each matrix is in an entry of a list's table, and then the length of one
    SLICE: tl.constexpr,  # whether the outer batch counts slices of K, of `factors[1]` terms each
    LOOPS: tl.constexpr,  # whether there may be fewer blocks than tiles
) -> None:
    turns = tl.cdiv(tl.cast(extents[4], tl.int32) - tl.program_id(0), tl.num_programs(0))
    for turn in range(turns if LOOPS else 1):
        index, count = tl.program_id(0) + turn * tl.num_programs(0), tl.cast(extents[0], tl.int32)
        if FORM == "list":
            owners = (data[7] + count.to(tl.int64) * WORDS[7]).to(tl.pointer_type(tl.int32))
            entry = data[7] + tl.load(owners + index).to(tl.int64) * WORDS[7]
            index -= tl.load(entry).to(tl.int32)
            m, n, k = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        else:
            m, n, k = extents[1], extents[2], extents[3]
        m, n, k = _multiple(m, VECTORS[8]), _multiple(n, VECTORS[9]), _multiple(k, VECTORS[10])

        tiles_n, first_row = tl.cdiv(n, TILE_N).to(tl.int32), 0
        offsets = (data[7], tl.cast(strides[7][1], tl.int64), count, (m if FORM == "ragged_rows" else k).to(tl.int32))
        if FORM == "ragged_rows":
            matrix, first_row, end_row, first_strip = _group_of_strip(offsets, index // tiles_n, TILE_M)
            index = tl.where(end_row == 0, 0, index - first_strip * tiles_n)  # a tile past the last has no rows
            m, batch = end_row.to(tl.int64), (0, matrix.to(tl.int64))
        elif FORM != "list":
            tiles = tl.cdiv(m, TILE_M).to(tl.int32) * tiles_n
            matrix, index = index // tiles, index % tiles
            batch = ((matrix // count).to(tl.int64), (matrix % count).to(tl.int64))
        if SLICE:
            k = _multiple(tl.minimum(tl.maximum(k - batch[0] * factors[1], 0), factors[1]), VECTORS[10])
        row, column = _place(index, tl.maximum(m - first_row, 1), n, TILE_M, TILE_N)
        row += first_row
        rows, columns = row + tl.arange(0, TILE_M), column + tl.arange(0, TILE_N)

        if FORM == "list":
            a = _listed(entry, data[0], WORDS[0], UNITS[0], VECTORS[0])
            b = _listed(entry, data[1], WORDS[1], UNITS[1], VECTORS[1])
            c = _listed(entry, data[2], WORDS[2], UNITS[2], VECTORS[2])
            bias = _listed(entry, data[3], WORDS[3], UNITS[3], VECTORS[3])
            out = _listed(entry, data[4], WORDS[4], UNITS[4], VECTORS[4])
            a_scale = _listed(entry, data[5], WORDS[5], UNITS[5], VECTORS[5])
            b_scale = _listed(entry, data[6], WORDS[6], UNITS[6], VECTORS[6])
        else:
            a = _matrix(data[0], strides[0], batch, UNITS[0], VECTORS[0])
            b = _matrix(data[1], strides[1], batch, UNITS[1], VECTORS[1])
            c = _matrix(data[2], strides[2], batch, UNITS[2], VECTORS[2])
            bias = _matrix(data[3], strides[3], batch, UNITS[3], VECTORS[3])
            out = _matrix(data[4], strides[4], batch, UNITS[4], VECTORS[4])
            a_scale = _matrix(data[5], strides[5], batch, UNITS[5], VECTORS[5])
            b_scale = _matrix(data[6], strides[6], batch, UNITS[6], VECTORS[6])
        if FORM == "ragged_sum":
            begin, end = _bounds_of_group(offsets, matrix)
            a, b, k = (a[0] + begin * a[2], a[1], a[2]), (b[0] + begin * b[1], b[1], b[2]), (end - begin).to(tl.int64)
        blank = False  # past the last offset, or empty
        if FORM == "ragged_rows" or FORM == "ragged_sum":
            blank = (matrix == count) | (m == 0) if FORM == "ragged_rows" else k == 0

        sizes, scales = (m, n, k), (a_scale, (b_scale[0], b_scale[2], b_scale[1]))
        results = (c, bias, out, scales, _factor(factors[0], REAL), _factor(factors[1], REAL))
        if blank:
            tl.store(_at(out, rows, columns), 0, (rows[:, None] < m) & (columns[None, :] < n))
        else:
            sums, unsafe = _multiply(a, b, scales, rows, columns, sizes, TILE_K, A_TYPE, B_TYPE, SUM, PRECISION, GRAINS)
            if PRECISION == "bf16x6" and unsafe:
                for part in range(
                    TILE_M // 16
                ):  # again in plain float32: in few rows, this rare path takes few registers
                    few = row + part * 16 + tl.arange(0, 16)
                    again = _multiply(a, b, scales, few, columns, sizes, 16, A_TYPE, B_TYPE, SUM, "ieee", GRAINS)[0]
                    _finish(again, results, few, columns, sizes, HAS_C, HAS_BIAS, ACTIVATION, GRAINS)
            else:
                _finish(sums, results, rows, columns, sizes, HAS_C, HAS_BIAS, ACTIVATION, GRAINS)
