"""The ways into the fused layers, for the public functions and for `nn`. torch.compile traces them.

Each weight is a `Weight`: `weight_of(name, tensor or packed weight, bias)`, or `Weight(qweight, bias, scales)` for an
8-bit one, whose input is quantized in each call. For one weight that holds both the gate and the up, pass it as `gate`,
ABSENT as `up`, and say how in `gating.joined`. Its gradient is then one tensor, in its own layout.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from matmill._call.dispatch import AUTOCAST, OPERATOR, dispatch_level
from matmill._fused import autocast, autograd, checks, forward, operators, unfused
from matmill._fused.layer import BLOCK, EXPERTS, GATED, WEIGHT_TENSORS, Gating, Layer, Weight, tensors
from matmill._fused.routing import distributed_for
from matmill._options import passed

operators.register()
unfused_experts = unfused.experts


def _run(layer: Layer, level: int) -> Any:
    if level >= AUTOCAST:
        layer = autocast.cast(layer)
    checks.check(layer)
    # In inference mode the operator's kernel for autograd, which takes DTensors apart, would be passed over.
    if level == OPERATOR and not is_dynamo_compiling() and (distributed := distributed_for(layer)):
        return distributed.run(layer)
    return autograd.run(layer, level)


def gated_linear(x: Any, gate: Weight, up: Weight, gating: Gating, out_dtype: torch.dtype | None = None) -> Any:
    gating, options = checks.checked_gating(gating), passed()
    level = dispatch_level((x, *gate[:WEIGHT_TENSORS], *up[:WEIGHT_TENSORS]))
    h = None if level or out_dtype is not None else forward.unchecked(x, gate, up, None, gating, options)
    return _run(Layer(GATED, x, gate, up, gating, options, out_dtype), level) if h is None else h


def gated_block(x: Any, gate: Weight, up: Weight, down: Weight, gating: Gating) -> Any:
    """`linear(gated_linear(x, gate, up), down)` as one node, whose backward pass needs less memory and time."""
    gating, options = checks.checked_gating(gating), passed()
    level = dispatch_level((x, *gate[:WEIGHT_TENSORS], *up[:WEIGHT_TENSORS], *down[:WEIGHT_TENSORS]))
    y = None if level else forward.unchecked(x, gate, up, down, gating, options)
    return _run(Layer(BLOCK, x, gate, up, gating, options, None, down), level) if y is None else y


def experts(x: Any, ids: Any, weights: Any, gate: Weight, up: Weight, down: Weight, gating: Gating) -> Any:
    layer = Layer(EXPERTS, x, gate, up, checks.checked_gating(gating), passed(), None, down, ids, weights)
    return _run(layer, dispatch_level(tensors(layer)))
