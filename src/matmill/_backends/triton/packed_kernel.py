"""The Triton product's loop along K for a packed b.

It computes the transposed tile, as wgmma takes only its first factor from registers. A step is cut into parts of 32
terms, so a part's sum has one scale. Several dots to a step also make Triton give each warp its own rows of the weight,
and then each code is decoded once.
"""

import triton
import triton.language as tl

from matmill._backends.triton.decoding_kernel import _fused, _scale_values, _values
from matmill._backends.triton.split_kernel import _is_unsafe, _magnitude, _split_dot
from matmill._backends.triton.tiles_kernel import _at

PART = tl.constexpr(32)


@triton.jit
def _column(x: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """Where each of these begins."""
    return x[0] + columns * x[2]


@triton.jit
def _of_group(x: tl.tuple, columns: tl.tensor, group: tl.tensor) -> tl.tensor:
    """The scale or the zero point of each of these columns of b."""
    return tl.load(_column(x, columns) + group * x[1])


@triton.jit
def _scales_of(decoding: tl.tuple, columns: tl.tensor, group: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    return _scale_values(_of_group(decoding[0], columns, group), PACKING)


@triton.jit
def _scaled(
    values: tl.tensor, decoding: tl.tuple, columns: tl.tensor, group: tl.tensor, k: tl.tensor, PACKING: tl.constexpr
) -> tl.tensor:
    """A part of the weight that begins in this group."""
    count: tl.constexpr = values.shape[1] // PACKING.group_size
    if count < 2:
        return _fused(values, _scales_of(decoding, columns, group, PACKING)[:, None], 0, PACKING)
    else:
        groups = tl.minimum(group + tl.arange(0, count), (k - 1) // PACKING.group_size)
        scales = _scale_values(tl.load(_column(decoding[0], columns)[:, None] + groups * decoding[0][1]), PACKING)
        grouped = values.reshape(values.shape[0], count, PACKING.group_size)
        return _fused(grouped, scales[:, :, None], 0, PACKING).reshape(values.shape)


@triton.jit
def _packed_step(
    state: tl.tuple,
    tile: tl.tuple,
    first: tl.tensor,
    PARTS: tl.constexpr,
    IS_CUT: tl.constexpr,
    PRECISION: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tuple:
    """Adds parts from the term `first`. If it IS_CUT, there is one, which may reach past K.

    `state` is the accumulators, and for a split product the least magnitudes that x has had.
    """
    accumulators, least = state
    x_first, x_stride, has_row, codes_first, decoding, columns, k = tile
    part: tl.constexpr = x_first.shape[1]
    size: tl.constexpr = PACKING.group_size
    dtype: tl.constexpr = tl.bfloat16 if PRECISION == "bf16x6" and PACKING.codes != "nf4" else x_first.dtype.element_ty
    in_float32: tl.constexpr = PRECISION == "ieee" and tl.float32 == dtype  # where any weight can be scaled
    scales_sums: tl.constexpr = PACKING.scales_sums and not in_float32
    sums = tl.zeros_like(accumulators) if scales_sums else accumulators
    for start in tl.static_range(0, PARTS * part, part):
        x_at = x_first + (first + start) * x_stride
        codes_at = codes_first + first // PACKING.per_byte + start // PACKING.per_byte
        if IS_CUT:
            left = (k - first).to(tl.int32)
            inside = tl.arange(0, part)[None, :] < left
            x = tl.load(x_at, has_row & inside, 0)
            codes = tl.load(codes_at, tl.arange(0, codes_at.shape[1])[None, :] < tl.cdiv(left, PACKING.per_byte), 0)
        else:
            x, codes = tl.load(x_at, has_row, 0), tl.load(codes_at)
        group = first // size + start // size if size != 0 else 0
        if start == 0 or (size != 0 and start % size == 0):
            zeros = _of_group(decoding[1], columns, group) if PACKING.has_zeros else None
        values = _values(codes, zeros, dtype, PACKING)
        if size != 0 and not scales_sums:
            values = _scaled(values, decoding, columns, group, k, PACKING)
            if IS_CUT:  # the spare half of a byte may have overflowed
                values = tl.where(inside, values, 0)
        if PRECISION == "bf16x6":
            sums += _split_dot(values, x.T)
            least = tl.minimum(least, _magnitude(x))
        else:
            sums = tl.dot(values, x.T, sums, input_precision="ieee")
        if scales_sums and ((start + part) % size == 0 or start + part == PARTS * part):
            accumulators += sums * _scales_of(decoding, columns, group, PACKING)[:, None]
            sums = tl.zeros_like(sums)
    return accumulators if scales_sums else sums, least


@triton.jit
def _multiply_packed(
    a: tl.tuple,
    b: tl.tuple,
    decoding: tl.tuple,  # the scales, the zero points and the global scale
    rows: tl.tensor,
    columns: tl.tensor,
    sizes: tl.tuple,
    TILE_K: tl.constexpr,
    PRECISION: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tuple:
    """The scaled accumulators of one tile, and whether they must be computed again."""
    m, n, k = sizes
    part: tl.constexpr = min(TILE_K, PART)
    columns = tl.minimum(columns, n - 1)  # the last stands in for those past it
    x_first = _at(a, rows, tl.arange(0, part).to(tl.int64))
    codes_first = _column(b, columns)[:, None] + tl.arange(0, part // PACKING.per_byte)[None, :]
    tile = (x_first, a[2], rows[:, None] < m, codes_first, decoding, columns, k)
    state = (tl.zeros((columns.shape[0], rows.shape[0]), tl.float32), tl.full(x_first.shape, 0xFFFFFFFF, tl.uint32))
    for step in range((k // TILE_K).to(tl.int32)):
        state = _packed_step(state, tile, tl.cast(step, tl.int64) * TILE_K, TILE_K // part, False, PRECISION, PACKING)
    for index in tl.range(tl.cdiv(k % TILE_K, part).to(tl.int32), num_stages=1):
        state = _packed_step(state, tile, k // TILE_K * TILE_K + index * part, 1, True, PRECISION, PACKING)
    accumulators, least = state
    if PACKING.group_size == 0:
        accumulators *= _scales_of(decoding, columns, 0, PACKING)[:, None]
    if PACKING.has_global_scale:
        accumulators /= _of_group(decoding[2], columns, 0)[:, None]
    unsafe = False
    if PRECISION == "bf16x6":
        unsafe = _is_unsafe(tl.min(least), accumulators)
    return accumulators.T, unsafe
