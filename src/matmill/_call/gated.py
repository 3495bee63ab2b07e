"""The backward pass through a gate, together with the product that comes before it."""

import torch
from torch import Tensor

from matmill._call import packed_gradient, runtime, standalone
from matmill._call.call import Call, Gate
from matmill._options import BACKEND

_LEAST_FUSED = 2**21  # elements of the product; fewer tiles are better served by a kernel that slices K


def input_gradient(product: Call) -> Tensor:
    """A result's gradient times the weight. If that is packed, the Call is one of packed_gradient.py."""
    return runtime.multiply(product) if product.format is None else packed_gradient.multiply(product)


def _can_fuse(product: Call, slopes: Tensor, out: Tensor) -> bool:
    """Whether Hopper's persistent kernel takes it. That reads and writes the slopes 16 bytes at a time."""
    a, (rows, _, columns) = product.a, slopes.shape
    is_plain = product.format is None and a.dtype == slopes.dtype and a.itemsize == 2
    is_aligned = not (columns % 8 or slopes.data_ptr() % 16 or out.data_ptr() % 16)
    is_large = rows * columns >= _LEAST_FUSED and a.numel() > 0
    is_on_hopper = product.options[BACKEND] != "triton" and standalone.runs_on_hopper(a)
    return is_plain and is_aligned and is_large and is_on_hopper


def product_times_slopes(product: Call, slopes: Tensor, out: Tensor) -> Tensor:
    """Writes the gradients of g and u to `out`, and returns it.

    `product` is as for `input_gradient`, and gives the gradient of the gated product, as (M, N). `slopes` and `out` are
    contiguous, of (M, 2, N) and that type, and are either one tensor or apart.
    """
    if not _can_fuse(product, slopes, out):
        return torch.mul(slopes, input_gradient(product).unsqueeze(1), out=out)
    second = Gate(Call(c=slopes[:, 1], out=out[:, 1]))
    runtime.multiply(product._replace(c=slopes[:, 0], out=out[:, 0], gate=second))
    return out
