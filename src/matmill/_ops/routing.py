"""Finds DTensors, without importing them."""

import sys
from collections.abc import Iterable
from typing import Any


def distributed_for(arrays: Iterable[Any]) -> Any:
    """The module that takes a call with these, if one is a DTensor."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if kind is None or not any(isinstance(x, kind) for x in arrays):
        return None
    from matmill._ops import distributed

    return distributed
