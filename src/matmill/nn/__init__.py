"""Whole models on matmill: `convert`, the `Linear` that it leaves in them, `report` and `revert`."""

from matmill.nn._convert import convert
from matmill.nn._layers import Linear
from matmill.nn._report import report
from matmill.nn._revert import revert

__all__ = ["Linear", "convert", "report", "revert"]
