"""Whole models on matmill: `convert` and `from_pretrained`, the `Linear` that they leave, `report` and `revert`."""

from matmill.nn._convert import convert
from matmill.nn._layers import Linear
from matmill.nn._pretrained.entries import from_pretrained
from matmill.nn._report import report
from matmill.nn._revert import revert

__all__ = ["Linear", "convert", "from_pretrained", "report", "revert"]
