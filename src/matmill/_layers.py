"""Pickled layers, models and graphs name this module."""

from matmill._call.frozen import _unpickle_float8
from matmill.nn._experts.quantized import QuantizedExperts, SparedExperts
from matmill.nn._experts.wide import Experts, _unpickle_experts
from matmill.nn._fused_loss import _unpickle_model
from matmill.nn._fusion.activated import activated_linear
from matmill.nn._fusion.blocks import _unpickle_block
from matmill.nn._layers import _unpickle
from matmill.nn._packed import packed_linear
from matmill.nn._quantized import _check_whole_state

__all__ = [
    "Experts",
    "QuantizedExperts",
    "SparedExperts",
    "_check_whole_state",
    "_unpickle",
    "_unpickle_block",
    "_unpickle_experts",
    "_unpickle_float8",
    "_unpickle_model",
    "activated_linear",
    "packed_linear",
]
