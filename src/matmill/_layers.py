"""Pickled layers name this module."""

from matmill._call.frozen import _unpickle_float8
from matmill.nn._layers import _unpickle

__all__ = ["_unpickle", "_unpickle_float8"]
