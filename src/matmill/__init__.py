"""Matrix multiplication for people who train and serve models.

The names below and `matmill.compat` are public. Everything that starts with an underscore is not.
"""

from matmill._api import explain, linear, matmul, quantize, tune
from matmill._options import options, set_options

__all__ = ["explain", "linear", "matmul", "options", "quantize", "set_options", "tune"]
