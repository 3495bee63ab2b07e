"""The activations outside a kernel's epilogue."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from matmill._torch_internals import forward_state

_aten = torch.ops.aten


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    times_slope: Callable[[Tensor, Tensor], Tensor]  # the first tensor, times the slope at the second
    slope_from_result: bool = False  # `times_slope` may be given the result, so the input is not needed


def _times_silu_slope(change: Tensor, x: Tensor) -> Tensor:
    """torch's fused kernel has no derivatives."""
    if torch.is_grad_enabled() or forward_state._current_level >= 0:
        return change * x.sigmoid() * (1 + x * (-x).sigmoid())
    return _aten.silu_backward(change, x)  # type: ignore[no-any-return]


ACTIVATIONS = {
    "relu": Activation(
        functional.relu, lambda change, x: _aten.threshold_backward(change, x, 0), slope_from_result=True
    ),
    "gelu": Activation(functional.gelu, lambda change, x: _aten.gelu_backward(change, x)),
    "gelu_tanh": Activation(
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda change, x: _aten.gelu_backward(change, x, approximate="tanh"),
    ),
    "silu": Activation(functional.silu, _times_silu_slope),
}
