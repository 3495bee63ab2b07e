"""Matrix multiplication for people who train and serve models.

The names below, `matmill.nn` and `matmill.compat` are public. Everything that starts with an underscore is not.
"""

from matmill import nn
from matmill._api import explain, grouped_matmul, linear, matmul, quantize, ragged_matmul, tune
from matmill._options import options, set_options

__all__ = [
    "explain",
    "grouped_matmul",
    "linear",
    "matmul",
    "nn",
    "options",
    "quantize",
    "ragged_matmul",
    "set_options",
    "tune",
]
