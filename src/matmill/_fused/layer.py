"""The records that hold a fused layer's arguments, from its entry to its products."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matmill._call.call import Call
from matmill._options import UNSET, Passed
from matmill._packed.weight import PackedWeight

GATED, BLOCK, EXPERTS = "gated_linear", "gated_block", "experts"  # the kinds of layer, by their operators' names
HALVES, INTERLEAVED = "halves", "interleaved"  # how one weight may hold the gate's rows and the up's; the gate's lead


class Weight(NamedTuple):
    """A weight of (N, K) or (E, N, K) with its bias. It is wide, packed if it has a format, or else 8-bit with scales.

    For one that is stored as (..., K, N), give its `mT`: the gradient then has that layout too.
    """

    values: Any  # or codes
    bias: Any = None
    scales: Any = None  # of an 8-bit weight, as `linear` takes them. With blocks along K, the input gets those too.
    zeros: Any = None
    global_scale: Any = None
    format: str | None = None
    group_size: int = 0
    in_features: int = 0

    def product(
        self, a: Any, options: Passed, a_scale: Any = None, offsets: Any = None, out_dtype: Any = None,
        activation: Any = None, gate: Any = None, indexed: bool = False,
    ) -> Call:  # fmt: skip
        values, bias, scales, zeros, global_scale, format, group_size, in_features = self
        b_scale, scales = (scales, None) if format is None else (None, scales)
        return Call(
            a, values, None, bias, None, a_scale, b_scale, offsets, scales, zeros, global_scale, out_dtype, 1.0, 1.0,
            activation, True, format, group_size, in_features, gate, indexed, options,
        )  # fmt: skip


ABSENT = Weight(None)
WEIGHT_TENSORS = 5  # the fields of a Weight before this are its tensors


def weight_of(name: str, weight: Any, bias: Any = None) -> Weight:
    """From a tensor or a packed weight. Errors call it `name`."""
    if type(weight) is not PackedWeight:
        return Weight(weight, bias)
    if weight._transposed:
        raise ValueError(
            f"{name} is a packed weight that is transposed, but it is only ever summed along K, so it must be "
            f"(..., N, K) here; pass {name}.mT"
        )
    codes, scales, zeros, global_scale = weight._tensors
    return Weight(codes, bias, scales, zeros, global_scale, weight._format, weight._group_size, weight._in_features)


def inputs_of(weight: Weight) -> Any:
    """Its K."""
    return weight.values.shape[-1] if weight.format is None else weight.in_features


def is_eight_bit(weight: Weight) -> bool:
    return weight.scales is not None and weight.format is None


class Gating(NamedTuple):
    activation: str | None = "silu"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    joined: str | None = None  # HALVES or INTERLEAVED, if `gate` has the up's rows and bias too, and `up` is ABSENT


class Layer(NamedTuple):
    kind: str
    x: Any
    gate: Weight
    up: Weight
    gating: Gating
    options: Passed = UNSET
    out_dtype: Any = None  # of a gated product alone
    down: Weight = ABSENT
    expert_ids: Any = None
    expert_weights: Any = None


def hidden_size(layer: Layer) -> Any:
    rows = layer.gate.values.shape[-2]
    return rows if layer.gating.joined is None else rows // 2


def tensors(layer: Layer) -> tuple[Any, ...]:
    """In the order of TENSOR_NAMES, with None for those that it lacks."""
    _, x, gate, up, _, _, _, down, expert_ids, expert_weights = layer
    return x, expert_ids, expert_weights, *gate[:WEIGHT_TENSORS], *up[:WEIGHT_TENSORS], *down[:WEIGHT_TENSORS]


def with_tensors(layer: Layer, given: Sequence[Any]) -> Layer:
    gate = Weight(*given[3:8], *layer.gate[WEIGHT_TENSORS:])
    up = Weight(*given[8:13], *layer.up[WEIGHT_TENSORS:])
    down = Weight(*given[13:18], *layer.down[WEIGHT_TENSORS:])
    return Layer(layer.kind, given[0], gate, up, layer.gating, layer.options, layer.out_dtype, down, given[1], given[2])


TENSOR_NAMES = (
    "x",
    "expert_ids",
    "expert_weights",
    *(name + part for name in ("gate", "up", "down") for part in ("", "_bias", "_scales", "_zeros", "_global_scale")),
)


class Gradients(NamedTuple):
    """For each tensor that can have a gradient: that, or whether it is wanted."""

    x: Any = None
    expert_weights: Any = None
    gate: Any = None
    gate_bias: Any = None
    up: Any = None
    up_bias: Any = None
    down: Any = None
    down_bias: Any = None


GRADIENT_PLACES = tuple(map(TENSOR_NAMES.index, Gradients._fields))


def of_gate_and_up(wanted: Gradients) -> Gradients:
    """Those that are computed from the changes of g and u."""
    return wanted._replace(expert_weights=False, down=False, down_bias=False)
