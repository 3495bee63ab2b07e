"""How the Triton product is gated: it multiplies twice the result's columns, and combines them in pairs.

Those columns are runs of RUN from the gate and from the up, in turn. So the loops along K see one matrix, and no more
than the addresses of its columns tell the two apart.
"""

import triton
import triton.language as tl

from matmill._backends.triton.activation_kernel import _activated, _slope
from matmill._backends.triton.tiles_kernel import _matrix, _operand


@triton.jit
def _pairs(first: tl.tensor, n: tl.tensor, TILE_N: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """For each multiplied column from `first`: whether it is the up's, and its column among the result's `n`."""
    each = tl.arange(0, TILE_N)
    return each // RUN % 2 == 1, first // 2 + (each // (2 * RUN) * RUN + each % RUN), n


@triton.jit
def _second(data: tl.tuple, strides: tl.tuple, place: tl.tuple, X: tl.constexpr) -> tl.tuple:
    """Of an operand that there are two of."""
    return _matrix(data[X.second], strides[X.slot], place, X.unit, X.vector)


@triton.jit
def _paired(
    data: tl.tuple,
    strides: tl.tuple,
    place: tl.tensor,
    X: tl.constexpr,
    IS_LISTED: tl.constexpr,
    pairs: tl.tuple,  # or None
    GROUP_SIZE: tl.constexpr = 1,  # the columns that share a value
    RUN: tl.constexpr = 0,  # if its loads are masked; or else the last column stands in for those past it
) -> tl.tuple:
    """As `_operand`. The gate's and the up's become one matrix, with an address for each column of the tile."""
    x = _operand(data, strides, place, X, IS_LISTED)
    if pairs is not None and X.second != 0:
        is_up, columns, n = pairs
        # AMD's compiler fails to choose between two pointers into buffers. It takes numbers, but forgets their form.
        starts = tl.where(is_up, _second(data, strides, place, X)[0].to(tl.int64), x[0].to(tl.int64)).to(x[0].dtype)
        if X.vector > 1:
            starts = tl.multiple_of(starts, 16)
        if RUN:
            starts = tl.max_constancy(starts, RUN)
        else:
            columns = tl.minimum(columns, n - 1) // GROUP_SIZE
        return starts + columns * x[2], x[1], 0
    else:
        return x


@triton.jit
def _parted(x: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    """The gate's columns of a tile, and the up's."""
    rows: tl.constexpr = x.shape[0]
    half: tl.constexpr = x.shape[1] // 2
    return x.reshape(rows, half // RUN, 2, RUN).permute(0, 1, 3, 2).reshape(rows, half, 2).split()


@triton.jit
def _gated(g: tl.tensor, u: tl.tensor, settings: tl.tuple, ACTIVATION: tl.constexpr, IS_FULL: tl.constexpr) -> tl.tuple:
    """The result, and its slopes along g and along u. What is not stored is not computed."""
    if IS_FULL:  # NaN passes each of these comparisons by
        limit, alpha, offset = settings
        g_is_cut, u_is_cut = g > limit, tl.abs(u) > limit
        g = alpha * tl.where(g_is_cut, limit, g)
        u = tl.where(u_is_cut, tl.where(u < 0, -limit, limit), u) + offset
        opening = _activated(g, ACTIVATION) / alpha
        return opening * u, tl.where(g_is_cut, 0, _slope(g, ACTIVATION) * u), tl.where(u_is_cut, 0, opening)
    else:
        opening = _activated(g, ACTIVATION)
        return opening * u, _slope(g, ACTIVATION) * u, opening
