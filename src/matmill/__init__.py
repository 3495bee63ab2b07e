"""Matrix multiplication for people who train and serve models.

The names below, `matmill.nn` and `matmill.compat` are public. Everything that starts with an underscore is not.
"""

from matmill import nn
from matmill._api import (
    experts,
    explain,
    gated_linear,
    grouped_matmul,
    linear,
    linear_cross_entropy,
    matmul,
    prepare_grouped,
    quantize,
    ragged_matmul,
    tune,
)
from matmill._options import options, set_options
from matmill._packed.packing import pack
from matmill._packed.weight import PackedWeight

__all__ = [
    "PackedWeight",
    "experts",
    "explain",
    "gated_linear",
    "grouped_matmul",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "nn",
    "options",
    "pack",
    "prepare_grouped",
    "quantize",
    "ragged_matmul",
    "set_options",
    "tune",
]
