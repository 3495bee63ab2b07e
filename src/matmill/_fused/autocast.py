"""Autocast for the fused layers, which follows the rules of the products."""

from typing import Any

import torch
from torch import Tensor

from matmill._call.decoding import WIDE_FLOATS
from matmill._fused.layer import Layer, Weight
from matmill._ops import autocast


def dtype_for(x: Any) -> torch.dtype | None:
    """The type that autocast gives a layer with this input, if any."""
    return autocast.autocast_dtype(x) if isinstance(x, Tensor) and x.dtype in WIDE_FLOATS else None


def factor(x: Any, dtype: torch.dtype) -> Any:
    """Whatever is no tensor is left for the checks."""
    return autocast.cast_factor(x, dtype) if isinstance(x, Tensor) else x


def elementwise(x: Any, dtype: torch.dtype) -> Any:
    return autocast.cast_elementwise(x, dtype) if isinstance(x, Tensor) else x


def weight(given: Weight, dtype: torch.dtype) -> Weight:
    return Weight(factor(given.values, dtype), elementwise(given.bias, dtype), *given[2:])


def cast(layer: Layer) -> Layer:
    if (dtype := dtype_for(layer.x)) is None:
        return layer
    kind, x, gate, up, gating, options, out_dtype, down, expert_ids, expert_weights = layer
    return Layer(
        kind, factor(x, dtype), weight(gate, dtype), weight(up, dtype), gating, options, out_dtype,
        weight(down, dtype), expert_ids, elementwise(expert_weights, dtype),
    )  # fmt: skip
