"""Matrix multiplication for people who train and serve models.

The names below and `matmill.compat` are public. Everything that starts with an underscore is not.
"""

from matmill._api import explain, linear, matmul, tune
from matmill._options import options, set_options

__all__ = ["explain", "linear", "matmul", "options", "set_options", "tune"]
