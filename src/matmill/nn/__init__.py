"""Whole models on matmill: `convert`, and the `Linear` that it leaves in them."""

from matmill.nn._convert import convert
from matmill.nn._layers import Linear

__all__ = ["Linear", "convert"]
