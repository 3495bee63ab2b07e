"""The Triton kernels' view of their matrices, and the product's tile schedulers for each form."""

import triton
import triton.language as tl

BAND = tl.constexpr(16)  # rows of tiles that are walked together, so that a wave's operands stay in the cache
OFFSETS_AT_ONCE = tl.constexpr(128)


@triton.jit
def _multiple(value: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """Changes nothing, but the compiler now knows what the planner knew."""
    return tl.cast(value, tl.int64) // OF * OF


@triton.jit
def _matrix(data: tl.tensor, strides: tl.tuple, batch: tl.tuple, UNIT: tl.constexpr, VECTOR: tl.constexpr) -> tl.tuple:
    """One matrix of a batch: its address, and its strides along rows and columns."""
    row, column = _multiple(strides[2], VECTOR), _multiple(strides[3], VECTOR)
    if UNIT == 1:
        column = tl.full((), 1, tl.int64)
    if UNIT == 0:
        row = tl.full((), 1, tl.int64)
    return data + batch[0] * _multiple(strides[0], VECTOR) + batch[1] * _multiple(strides[1], VECTOR), row, column


@triton.jit
def _at(x: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return x[0] + rows[:, None] * x[1] + columns[None, :] * x[2]


@triton.jit
def _operand(data: tl.tuple, strides: tl.tuple, place: tl.tensor, X: tl.constexpr, IS_LISTED: tl.constexpr) -> tl.tuple:
    """The matrix that the `Access` X describes, at `place`: two batch indices, or an entry of a list's table.

    An absent one gives something that is never read.
    """
    if IS_LISTED:
        address = tl.multiple_of(tl.load(place + X.word).to(data[X.slot].dtype), 16 if X.vector > 1 else 1)
        listed = (0, 0, tl.load(place + X.word + 1), tl.load(place + X.word + 2))
        return _matrix(address, listed, (0, 0), X.unit, X.vector)
    else:
        return _matrix(data[X.slot], strides[X.slot], place, X.unit, X.vector)


@triton.jit
def _place(index: tl.tensor, m: tl.tensor, n: tl.tensor, TILE_M: tl.constexpr, TILE_N: tl.constexpr) -> tl.tuple:
    """The first row and column of one of a matrix's tiles."""
    tiles_m, tiles_n = tl.cdiv(m, TILE_M).to(tl.int32), tl.cdiv(n, TILE_N).to(tl.int32)
    first = index // tiles_n // BAND * BAND
    band, index = tl.minimum(tiles_m - first, BAND), index - first * tiles_n
    return (first + index % band).to(tl.int64) * TILE_M, (index // band).to(tl.int64) * TILE_N


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def _ends(offsets: tl.tuple, groups: tl.tensor, reach: tl.tensor) -> tl.tensor:
    """Of these groups, each clamped between the one before and the length. One more has the rows past them."""
    data, stride, count, length = offsets
    ends = tl.load(data + groups * stride, (groups >= 0) & (groups < count), 0)
    ends = tl.associative_scan(tl.where(groups < count, ends, length), 0, _larger)
    return tl.minimum(tl.maximum(ends, reach), length)


@triton.jit
def _group_of_strip(offsets: tl.tuple, strip: tl.tensor, TILE_M: tl.constexpr) -> tl.tuple:
    """The group that has this row of tiles, its bounds, and its first row of tiles. Past the last, all are 0."""
    zero = tl.zeros((), tl.int32)
    group, begin, end, first, reach, before = zero, zero, zero, zero, zero, zero
    for base in range(0, offsets[2] + 1, OFFSETS_AT_ONCE):
        groups = base + tl.arange(0, OFFSETS_AT_ONCE)
        begins, ends = _ends(offsets, groups - 1, reach), _ends(offsets, groups, reach)
        strips = tl.cdiv(ends - begins, TILE_M)
        firsts = before + tl.cumsum(strips, 0) - strips
        here = ((firsts <= strip) & (strip < firsts + strips)).to(tl.int32)
        group, first = group + tl.sum(here * groups), first + tl.sum(here * firsts)
        begin, end = begin + tl.sum(here * begins), end + tl.sum(here * ends)
        reach, before = tl.max(ends), before + tl.sum(strips)
    return group, begin, end, first


@triton.jit
def _bounds_of_group(offsets: tl.tuple, group: tl.tensor) -> tl.tuple:
    data, stride, _, length = offsets
    begin = tl.zeros((), tl.int32)
    for base in range(0, group, OFFSETS_AT_ONCE):
        earlier = base + tl.arange(0, OFFSETS_AT_ONCE)
        begin = tl.maximum(begin, tl.max(tl.load(data + earlier * stride, earlier < group, 0)))
    return tl.minimum(begin, length), tl.minimum(tl.maximum(begin, tl.load(data + group * stride)), length)
