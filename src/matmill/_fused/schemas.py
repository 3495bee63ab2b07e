"""The fused layers' operators, and the way between their arguments and a Layer.

Exported graphs store these schemas, so one may only gain arguments at its end, with defaults.
"""

from collections.abc import Sequence
from typing import Any

from matmill._fused.layer import ABSENT, BLOCK, EXPERTS, GATED, Gating, Layer, Weight
from matmill._ops.schemas import define


def _weight(name: str, optional: str = "") -> str:
    """The fields of a Weight."""
    return (
        f"Tensor{optional} {name}, Tensor? {name}_bias, Tensor? {name}_scales, Tensor? {name}_zeros, "
        f"Tensor? {name}_global_scale, str? {name}_format, SymInt {name}_group_size, SymInt {name}_in_features"
    )


_OPTIONS = "str? backend, bool? allow_tf32, bool batch_invariant, int? sm_limit"
_GATING = "str? activation, float? limit, float alpha, float up_offset, str? joined"
_COMMON = f"{_weight('gate')}, {_weight('up', '?')}, {_GATING}, {_OPTIONS}"
_AFTER_X = {
    GATED: f"{_COMMON}, ScalarType? out_dtype",
    BLOCK: f"{_COMMON}, {_weight('down')}",
    EXPERTS: f"{_COMMON}, {_weight('down')}, Tensor expert_ids, Tensor expert_weights",
}

# These return what the functions of forward.py do.
FORWARD = {kind: define(f"{kind}(Tensor x, {rest}, bool for_gradients) -> Tensor[]") for kind, rest in _AFTER_X.items()}
# These stand for `gated_linear`, `through_experts` and `through_down` of backward.py. A result that is not needed is
# empty: the vmap of `is_grads_batched` takes no lists.
_FIVE = f"({', '.join(['Tensor'] * 5)})"
GATE_AND_UP = define(
    f"gated_linear_backward(Tensor? x, {_AFTER_X[GATED]}, bool[] wanted, Tensor change, Tensor? offsets, "
    f"Tensor? places) -> {_FIVE}"
)
THROUGH_EXPERTS = define(
    f"experts_backward(Tensor? x, {_AFTER_X[EXPERTS]}, bool[] wanted, Tensor change, Tensor offsets, Tensor places, "
    f"Tensor h, Tensor slopes) -> {_FIVE}"
)
THROUGH_DOWN = define(f"product_times_slopes(Tensor change, Tensor slopes, {_weight('down')}, {_OPTIONS}) -> Tensor")
# These stand for the functions of _call/expert_rows.py.
ROUTE = define("route(Tensor expert_ids, SymInt experts) -> (Tensor, Tensor)")
GATHER = define("gather_rows(Tensor x, Tensor places) -> Tensor")
COMBINE = define("combine_rows(Tensor rows, Tensor places, Tensor? weights) -> Tensor")


def arguments_of(layer: Layer) -> tuple[Any, ...]:
    kind, x, gate, up, gating, options, out_dtype, down, expert_ids, expert_weights = layer
    rest = (out_dtype,) if kind == GATED else down if kind == BLOCK else (*down, expert_ids, expert_weights)
    return x, *gate, *up, *gating, *options, *rest


def layer_of(kind: str, arguments: Sequence[Any]) -> tuple[Layer, Sequence[Any]]:
    """And the arguments that follow the layer's."""
    gate, up, gating = Weight._make(arguments[1:9]), Weight._make(arguments[9:17]), Gating._make(arguments[17:22])
    common = kind, arguments[0], gate, up, gating, tuple(arguments[22:26])
    if kind == GATED:
        return Layer(*common, arguments[26], ABSENT), arguments[27:]
    end = 34 if kind == BLOCK else 36
    return Layer(*common, None, Weight._make(arguments[26:34]), *arguments[34:end]), arguments[end:]
