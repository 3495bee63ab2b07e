"""Finds the fused layers that have DTensors, without importing those."""

from typing import Any

from matmill._fused.layer import Layer, tensors
from matmill._ops import routing


def distributed_for(layer: Layer) -> Any:
    """The module that takes the layer, if one of its tensors is a DTensor."""
    if routing.distributed_for(tensors(layer)) is None:
        return None
    from matmill._fused import distributed

    return distributed
