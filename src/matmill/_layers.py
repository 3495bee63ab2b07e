"""Pickled layers name this module."""

from matmill.nn._layers import _unpickle

__all__ = ["_unpickle"]
