"""The activations of the Triton product, and their slopes."""

import triton
import triton.language as tl


@triton.jit
def _activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0, x)  # keeps NaN
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.70710678118654752))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel
        x = x / (1 + tl.exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))
    elif ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    else:
        tl.static_assert(ACTIVATION == "none", "activation_kernel.py lacks this activation")
    return x


@triton.jit
def _slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Each repeats the expression of `_activated`, so the compiler computes an exponential or erf once for both."""
    if ACTIVATION == "relu":
        slope = tl.where(x <= 0, 0, 1).to(x.dtype)
    elif ACTIVATION == "gelu":
        slope = 0.5 * (1 + tl.erf(x * 0.70710678118654752)) + 0.3989422804014327 * x * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":
        share = 1 / (1 + tl.exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))
        slope = share + share * (1 - share) * x * (1.5957691216057308 + 0.21406444881780075 * x * x)
    elif ACTIVATION == "silu":
        share = 1 / (1 + tl.exp(-x))
        slope = share + share * (1 - share) * x
    else:
        tl.static_assert(ACTIVATION == "none", "activation_kernel.py lacks this activation's slope")
        slope = tl.full(x.shape, 1, x.dtype)
    return slope
