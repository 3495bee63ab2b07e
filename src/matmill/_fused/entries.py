"""The ways into the fused layers, for the public functions and for `nn`. torch.compile traces this file.

Each weight is a `Weight`: `weight_of(name, tensor or packed weight, bias)`, or `Weight(qweight, bias, scales)` for an
8-bit one, whose input is quantized in each call. For one weight that holds both the gate and the up, pass it as `gate`,
ABSENT as `up`, and say how in `gating.joined`. Its gradient is then one tensor, in its own layout.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from matmill._call.dispatch import AUTOCAST, AUTOGRAD, OPERATOR, dispatch_level
from matmill._fused import autocast, autograd, checks, forward, operators, unfused
from matmill._fused.layer import BLOCK, EXPERTS, GATED, Gating, Layer, Weight, tensors
from matmill._fused.routing import distributed_for
from matmill._fused.schemas import FORWARD, arguments_of
from matmill._options import passed

operators.register()
unfused_experts = unfused.experts


def _run(layer: Layer) -> Any:
    level = dispatch_level(tensors(layer))
    if level >= AUTOCAST:
        layer = autocast.cast(layer)
    checks.check(layer)
    if not level:
        return forward.PASSES[layer.kind](layer, False)[0]
    if level != OPERATOR:
        return (autograd.record(layer) if level == AUTOGRAD else autograd.eagerly(layer, False))[0]
    # In inference mode the operator's kernel for autograd, which takes DTensors apart, would be passed over.
    distributed = None if is_dynamo_compiling() else distributed_for(layer)
    return distributed.run(layer) if distributed else FORWARD[layer.kind](*arguments_of(layer), False)[0]


def gated_linear(x: Any, gate: Weight, up: Weight, gating: Gating, out_dtype: torch.dtype | None = None) -> Any:
    return _run(Layer(GATED, x, gate, up, checks.checked_gating(gating), passed(), out_dtype))


def gated_block(x: Any, gate: Weight, up: Weight, down: Weight, gating: Gating) -> Any:
    """`linear(gated_linear(x, gate, up), down)` as one node, whose backward pass needs less memory and time."""
    return _run(Layer(BLOCK, x, gate, up, checks.checked_gating(gating), passed(), None, down))


def experts(x: Any, ids: Any, weights: Any, gate: Weight, up: Weight, down: Weight, gating: Gating) -> Any:
    return _run(Layer(EXPERTS, x, gate, up, checks.checked_gating(gating), passed(), None, down, ids, weights))
