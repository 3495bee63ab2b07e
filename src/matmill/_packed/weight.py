"""The holder of a packed weight's tensors."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(eq=False)
class PackedWeight:
    """Its tensors are in the layout of native/runtime/packing.h."""

    _codes: Tensor
    _scales: Tensor
    _zeros: Tensor | None
    _global_scale: Tensor | None
    format: str
    group_size: int
    _in_features: int
