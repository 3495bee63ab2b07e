"""Decides, for each call of a module that trains in float8, whether it does. torch.compile traces this file.

Each entry returns None for a call that stays wide. The wide layer also words the error of a wrong one.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from matmill._call.decoding import WIDE_FLOATS
from matmill._fused import autocast, float8
from matmill._fused.layer import HALVES, Gating, Weight
from matmill._options import BATCH_INVARIANT, passed
from matmill._torch_internals import is_exporting
from matmill.nn._inputs import are_dense, is_tracing, is_transformed

LEAST_TOKENS = 256
MARK = "_in_float8"  # an attribute of the module, so copies and pickles have it, and states do not
VERSION = 1  # of the recipe; it is the value of that attribute


def check_version(state: dict[str, Any]) -> None:
    """`state` has the attributes of a module that is being unpickled."""
    if (version := state.get(MARK, VERSION)) != VERSION:
        raise RuntimeError(
            f"a layer of compute='fp8' has version {version}, but this matmill reads only version {VERSION}; "
            "upgrade matmill"
        )


def has_tokens(x: Any) -> bool:
    """With `batch_invariant`, a row's result must not depend on how many there are."""
    if not isinstance(x, Tensor) or x.is_nested or x.dim() == 0:
        return False
    return bool(math.prod(x.shape[:-1]) >= (1 if passed()[BATCH_INVARIANT] else LEAST_TOKENS))


def _input(x: Any, *parameters: Any) -> Any:
    """x in the type of the result. Under autocast, weights are quantized from their own type."""
    if not has_tokens(x) or x.shape[-1] != parameters[0].shape[-1]:
        return None
    if (
        not are_dense(x, *parameters)
        or x.dtype not in WIDE_FLOATS
        or is_transformed()
        or is_tracing()
        or is_exporting()
    ):
        if not torch.compiler.is_dynamo_compiling():
            warnings.warn(
                "a layer of compute='fp8' stays wide for float64, DTensors and other subclasses, torch.func, "
                "forward-mode derivatives, torch.export and torch.jit.trace",
                stacklevel=2,
            )
        return None
    dtype = autocast.dtype_for(x)
    for each in parameters:
        if each is not None and (each.device != x.device or each.dtype not in (WIDE_FLOATS if dtype else (x.dtype,))):
            return None
    return x if dtype is None else x.to(dtype)


def side_by_side(x: Any, weights: Sequence[Tensor], biases: Sequence[Any]) -> Any:
    """The results of layers with one input, which is quantized and kept once."""
    if any(each.shape[1] != weights[0].shape[1] for each in weights) or (x := _input(x, *weights, *biases)) is None:
        return None
    return float8.linear(x, weights, [autocast.elementwise(each, x.dtype) for each in biases])


def linear(x: Any, weight: Tensor, bias: Any) -> Any:
    results = side_by_side(x, [weight], [bias])
    return None if results is None else results[0]


def is_plain(gating: Gating, *weights: Weight) -> bool:
    """Whether the quantizer can compute this gate."""
    has_settings = gating.limit is not None or gating.alpha != 1 or gating.up_offset != 0
    return not has_settings and gating.joined in (None, HALVES) and all(each.bias is None for each in weights)


def gated(x: Any, gate: Weight, up: Weight, down: Weight, gating: Gating, ids: Any = None, weights: Any = None) -> Any:
    """A block, or with `ids` experts."""
    rows = gate.values.shape[-2] * (1 if gating.joined else 2)
    if not is_plain(gating, gate, up, down) or rows != 2 * down.values.shape[-1]:
        return None
    if (x := _input(x, gate.values, up.values, down.values)) is None:
        return None
    return float8.gated(x, gate.values, up.values, down.values, gating.activation, ids, weights)


def experts(x: Tensor, ids: Any, weights: Any, first: Weight, down: Weight, gating: Gating) -> Any:
    if not (isinstance(ids, Tensor) and isinstance(weights, Tensor) and are_dense(weights, ids)):
        return None
    has_shapes = x.dim() == 2 == ids.dim() and ids.shape == weights.shape and ids.shape[0] == x.shape[0]
    is_usual = ids.dtype in (torch.int32, torch.int64) and ids.device == weights.device == x.device
    if not (has_shapes and is_usual and ids.shape[1] > 0):
        return None
    return gated(x, first, Weight(None), down, gating, ids, weights)
