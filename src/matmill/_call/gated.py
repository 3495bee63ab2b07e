"""The backward pass through a gate, together with the product that comes before it."""

import torch
from torch import Tensor

from matmill._call import packed_gradient, runtime
from matmill._call.call import Call


def input_gradient(product: Call) -> Tensor:
    """A result's gradient times the weight. If that is packed, the Call is one of packed_gradient.py."""
    return runtime.multiply(product) if product.format is None else packed_gradient.multiply(product)


def product_times_slopes(product: Call, slopes: Tensor, out: Tensor) -> Tensor:
    """Writes the gradients of g and u to `out`, and returns it.

    `product` is as for `input_gradient`, and gives the gradient of the gated product, as (M, N). `slopes` and `out` are
    contiguous, of (M, 2, N) and that type, and are either one tensor or apart.
    """
    return torch.mul(slopes, input_gradient(product).unsqueeze(1), out=out)
