"""The fused layers' backward passes, on real tensors. A `change` is the gradient of a product's result."""

from typing import Any

import torch
from torch import Tensor

from matmill._call import expert_rows, gated, runtime
from matmill._call.arrays import Tensors
from matmill._call.call import Call
from matmill._call.quantization import dequantize
from matmill._fused import pairs
from matmill._fused.layer import HALVES, INTERLEAVED, Gradients, Layer, Weight, inputs_of, is_eight_bit, of_gate_and_up
from matmill._ops.fake import is_transposed
from matmill._options import Passed

Found = dict[str, Tensor]  # by the fields of Gradients, and on the way by other names too


def times_weight(change: Tensor, weight: Weight, options: Passed, offsets: Tensor | None = None) -> Call:
    """The gradient of a product's input, as `gated.input_gradient` takes it."""
    if weight.format is not None:
        return weight.product(change, options, offsets=offsets)._replace(bias=None)
    values = dequantize(weight.values, weight.scales, change.dtype) if is_eight_bit(weight) else weight.values
    return Call(change, values, offsets=offsets, options=options)


def weight_gradient(
    like: Tensor, change: Tensor, x: Tensor, options: Passed, offsets: Tensor | None, run: Any = runtime.multiply
) -> Any:
    if is_transposed(like):
        return run(Call(x.mT, change, offsets=offsets, options=options)).mT
    return run(Call(change.mT, x, offsets=offsets, options=options))


def _sums_of_groups(factors: Tensor, change: Tensor, dtype: torch.dtype, options: Passed, offsets: Tensor) -> Any:
    """Of each group's rows, each times its factor. `factors` is a column."""
    return runtime.multiply(Call(factors.mT, change, offsets=offsets, out_dtype=dtype, options=options))[:, 0]


class _GateAndUp:
    """Their gradients and their input's, from the changes (M, 2, N) of g and u.

    Two weights that lie in one storage count as a joined one. Their gradients are then views of one tensor, so that
    needs `may_alias`.
    """

    def __init__(self, layer: Layer, wanted: Gradients, may_alias: bool, offsets: Tensor | None = None) -> None:
        self.layer, self.wanted, self.offsets = layer, wanted, offsets
        self.whole, self.joined = layer.gate, layer.gating.joined
        if self.joined is None and wanted.gate == wanted.up and (may_alias or not wanted.gate):
            self.whole, self.joined = pairs.in_one_storage(layer.gate, layer.up) or (self.whole, None)

    def _parts(self, changes: Tensor) -> list[tuple[Tensor, Weight]]:
        if self.joined is None:
            return list(zip(changes.unbind(1), (self.layer.gate, self.layer.up), strict=True))
        return [(pairs.side_by_side(changes, self.joined), self.whole)]

    def weights(self, changes: Tensor, x: Tensor) -> Found:
        found = {
            name: weight_gradient(weight.values, change, x, self.layer.options, self.offsets)
            for name, (change, weight) in zip(("gate", "up"), self._parts(changes), strict=False)
            if getattr(self.wanted, name)
        }
        if self.joined is not None and self.layer.gating.joined is None:
            found["gate"], found["up"] = pairs.split(found["gate"], -2, self.joined)
        return found

    def biases(self, changes: Tensor) -> Found:
        layer, order = self.layer, self.joined or HALVES
        if not (self.wanted.gate_bias or self.wanted.up_bias):
            return {}
        change, wide = pairs.side_by_side(changes, order), torch.promote_types(changes.dtype, torch.float32)
        if self.offsets is None:
            sums = change.sum(0, dtype=wide)
        else:
            sums = _sums_of_groups(change.new_ones(len(change), 1), change, wide, layer.options, self.offsets)
        own = (sums,) if layer.gating.joined else pairs.split(sums, -1, order)
        return {
            name: each.to(weight.bias.dtype, memory_format=torch.contiguous_format, copy=True)
            for name, each, weight in zip(("gate_bias", "up_bias"), own, (layer.gate, layer.up), strict=False)
            if getattr(self.wanted, name)
        }

    def inputs(self, changes: Tensor) -> Tensor:
        """Of a dense layer, or the sorted rows of experts with a joined weight."""
        total = None
        for change, weight in self._parts(changes):
            product = times_weight(change, weight, self.layer.options, self.offsets)
            if total is None:
                total = gated.input_gradient(product)
            elif weight.format is None:
                runtime.multiply(product._replace(c=total, out=total))
            else:
                total += gated.input_gradient(product)
        return total  # type: ignore[return-value]

    def input_rows(self, changes: Tensor) -> Tensor:
        """Of experts: (P, M, K), with the rows that come through each weight."""
        parts = self._parts(changes)
        rows = changes.new_empty(len(parts), len(changes), inputs_of(self.whole))
        for (change, weight), out in zip(parts, rows, strict=True):
            gated.input_gradient(times_weight(change, weight, self.layer.options, self.offsets)._replace(out=out))
        return rows


def new_changes(slopes: Tensor, joined: str | None, in_place: bool = False) -> Tensor:
    """For the changes of g and u, in the order of the weight's rows."""
    if joined == INTERLEAVED:
        return slopes.new_empty(slopes.mT.shape).mT
    return slopes if in_place else slopes.new_empty(slopes.shape)


def through_down(change: Tensor, down: Weight, slopes: Tensor, options: Passed, in_place: bool = False) -> Tensor:
    """The changes of a block's g and u, from that of its result."""
    return gated.product_times_slopes(times_weight(change, down, options), slopes, new_changes(slopes, None, in_place))


def gated_linear(
    layer: Layer, wanted: Gradients, changes: Tensor, offsets: Tensor | None = None, places: Tensor | None = None,
    may_alias: bool = False,
) -> Found:  # fmt: skip
    """x and its gradient are matrices here. It is absent unless a weight needs a gradient.

    With `offsets` the weights are experts, and x has their sorted rows. Its gradient is summed for each token by
    `places`, which only a joined weight can do without.
    """
    first = _GateAndUp(layer, wanted, may_alias, offsets)
    if first.joined == INTERLEAVED:
        changes = changes.mT.contiguous().mT
    found = first.biases(changes)
    if wanted.x and places is not None:
        found["x"] = expert_rows.combine(first.input_rows(changes), places, None, changes.dtype)
    elif wanted.x:
        found["x"] = first.inputs(changes)
    return found | first.weights(changes, layer.x) if wanted.gate or wanted.up else found


def _bias_dots(layer: Layer, change: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
    """For each assignment, the dot product of its token's change and its expert's down_bias."""
    bias = layer.down.bias.to(change.dtype)
    each = runtime.multiply(Call(change, bias, out_dtype=dtype, linear=True, options=layer.options))
    dots: Tensor = each.gather(1, layer.expert_ids.long().clamp(0, len(bias) - 1))
    return dots.masked_fill_(places < 0, 0)


def needed_of_gate_and_up(wanted: Gradients) -> dict[str, bool]:
    """For each result of `gated_linear`, whether it is computed."""
    return {name: getattr(wanted, name) for name in ("x", "gate", "gate_bias", "up", "up_bias")}


def needed_through_experts(wanted: Gradients) -> dict[str, bool]:
    """The same for `through_experts`."""
    return {
        "expert_weights": wanted.expert_weights,
        "down_bias": wanted.down_bias,
        "changes": any(of_gate_and_up(wanted)),
        "change_rows": wanted.down,
        "weighted_h": wanted.down,
    }


def through_experts(
    layer: Layer, wanted: Gradients, change: Tensor, kept: list[Tensor], joined: str | None, in_place: bool = False
) -> Found:
    """The first step of `experts`: as far as the changes of g and u, and the two factors of the down's gradient."""
    offsets, places, h, slopes = (each.contiguous() for each in kept)
    kept.clear()
    down, options = layer.down, layer.options
    weights, change = Tensors.view("expert_weights", layer.expert_weights), Tensors.view("the gradient", change)
    found = {"change_rows": expert_rows.gather(change, places)}
    if wanted.down_bias:
        factors = expert_rows.gather(weights.to(change.dtype).unsqueeze(2), places)
        found["down_bias"] = _sums_of_groups(factors, found["change_rows"], down.bias.dtype, options, offsets)
    if any(wanted._replace(down_bias=False)):
        hidden = gated.input_gradient(times_weight(found["change_rows"], down, options, offsets))
        changes = new_changes(slopes, joined, in_place)
        dots = expert_rows.through_gate(hidden, h, slopes, weights, places, changes)
        found |= {"changes": changes, "weighted_h": hidden}
        if wanted.expert_weights:
            if down.bias is not None and len(offsets):
                dots += _bias_dots(layer, change, places, dots.dtype)
            found["expert_weights"] = dots.to(weights.dtype)
    return {name: found[name] for name, needed in needed_through_experts(wanted).items() if needed}


def experts(layer: Layer, wanted: Gradients, change: Tensor, kept: list[Tensor], in_place: bool) -> Found:
    """It empties `kept`, and drops each tensor after its last use. With `in_place` it overwrites the slopes."""
    offsets, places = (each.contiguous() for each in kept[:2])
    first = _GateAndUp(layer, wanted, True, offsets)
    found = through_experts(layer, wanted, change, kept, first.joined, in_place)
    if (changes := found.pop("changes", None)) is not None:
        found |= first.biases(changes)
        if wanted.x and first.joined is None:  # twice the rows, so before the weights' gradients take their memory
            found["x"] = expert_rows.combine(first.input_rows(changes), places, None, change.dtype)
        if wanted.gate or wanted.up:
            found |= first.weights(changes, expert_rows.gather(Tensors.view("x", layer.x), places))
        rows = first.input_rows(changes) if wanted.x and first.joined is not None else None
        del changes
        if rows is not None:
            found["x"] = expert_rows.combine(rows, places, None, change.dtype)
        del rows
    if wanted.down:
        factors = found.pop("change_rows"), found.pop("weighted_h")
        found["down"] = weight_gradient(layer.down.values, *factors, layer.options, offsets)
    return found
