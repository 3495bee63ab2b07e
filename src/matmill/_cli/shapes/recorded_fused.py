"""A recorded gated or indexed product as a case. No public function makes such a call alone, so it is a Call."""

import math
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from matmill._call import decoding, runtime
from matmill._call.call import Call
from matmill._call.explain import explain
from matmill._cli.bench import peers
from matmill._cli.bench.case import Comparisons
from matmill._cli.bench.peers import Inputs, Peers
from matmill._cli.shapes.record import PACKED_ARRAYS, Record, Stored
from matmill._cli.shapes.recorded import Recorded
from matmill._ops.activations import ACTIVATIONS
from matmill._plan.operands import OPERANDS, bytes_of
from matmill._tuner import tuner

_OF_WEIGHT = [name for name, operand in OPERANDS.items() if operand.is_of_weight]
_OF_PACKED_WEIGHT = (*PACKED_ARRAYS, "format", "group_size", "in_features")
_INT8_PRODUCT = 133  # the RMS of the product of two random elements


def _weights(call: Call, dtype: torch.dtype) -> list[tuple[Tensor, Tensor | None]]:
    """The values, as (..., K, N), and the bias: of b, and of any up."""

    def values(part: Call) -> Tensor:
        if part.format:
            weight = Call(**{name: getattr(part, name) for name in _OF_PACKED_WEIGHT}, linear=True)
            return decoding.dequantize(weight, dtype).mT
        wide = peers.dequantized(part.b.to(torch.promote_types(dtype, torch.float32)), part.b_scale).to(dtype)
        return wide.mT if part.linear else wide

    parts = [call, *([call._replace(**{x: getattr(call.gate.up, x) for x in _OF_WEIGHT})] if call.gate else [])]
    return [(values(part), None if part.bias is None else part.bias.to(dtype)) for part in parts]


def _unfused(call: Call, a: Tensor, weights: list[tuple[Tensor, Tensor | None]]) -> Tensor:
    """In PyTorch's operators."""
    products = []
    for b, bias in weights:
        if call.indexed:
            rows = (a if a.dim() == 3 else a[:, None]).unsqueeze(-2)
            product, bias = (rows @ b[call.offsets]).squeeze(-2), None if bias is None else bias[call.offsets]
        else:
            product = a @ b
        products.append(product if bias is None else product.add_(bias))
    activate = ACTIVATIONS[call.activation].apply if call.activation else lambda x: x
    if not call.gate:
        return activate(products[0])
    (g, u), (_, limit, alpha, offset, _) = products, call.gate
    if limit is None:
        return activate(g) * u
    return activate(alpha * g.clamp(max=limit)) / alpha * (u.clamp(-limit, limit) + offset)  # type: ignore[no-any-return]


def _rows(call: Call, dtype: torch.dtype) -> Tensor:
    return peers.dequantized(call.a.to(torch.promote_types(dtype, torch.float32)), call.a_scale).to(dtype)


class RecordedFused(Recorded):
    """`b` of its inputs is the whole Call. M counts the rows of the result, and each draws its expert at random."""

    @classmethod
    def of(cls, record: Record) -> Self:
        case = super().of(record)
        return replace(case, m=math.prod(record.named_arrays["offsets"].shape), batch=1) if record.is_indexed else case

    def __str__(self) -> str:
        gate = " full" * self.record.full_gate + " gate" + " and slopes" * (self.record.gate == "result_and_slopes")
        notes = [f"indexed among {self._experts} experts"] * self.record.is_indexed
        return ", ".join([super().__str__(), *notes, *([f"with a{gate}"] if self.record.gate else [])])

    @property
    def _experts(self) -> int:
        return self.record.named_arrays["b"].shape[0] if self.record.is_indexed else 1

    @property
    def operations(self) -> int:
        return super().operations * (2 if self.record.gate else 1)

    @property
    def input_bytes(self) -> int:
        """On average."""
        a = self.record.named_arrays["a"]
        rows, read = bytes_of(a.dtype, min(math.prod(a.shape), a.span)), 1 - (1 - 1 / self._experts) ** self.m
        return rows + round((super().input_bytes - rows) * read * (2 if self.record.gate else 1))

    @property
    def tolerance(self) -> float:
        """The errors of two products meet in a gate."""
        return 2 * super().tolerance

    def _random(self, name: str, stored: str, count: int, device: torch.device) -> Tensor:
        if name == "offsets":
            return torch.randint(self._experts, (count,), dtype=getattr(torch, stored), device=device)
        memory = super()._random(name, stored, count, device)
        if name == "b_scale":  # to where the gate bends
            memory /= max(self.k, 1) ** 0.5 * (_INT8_PRODUCT if self.dtype == "int8" else 1)
        return memory

    def make_inputs(self, device: torch.device) -> Inputs:
        def place(name: str, x: Stored, _: int) -> tuple[Tensor, Tensor]:
            apart = x.second or 0
            start = x.offset + 16 * math.ceil(max(-apart, 0) / 16)
            memory = self._random(name, x.dtype, start + x.span + max(apart, 0), device)
            strides = tuple(map(abs, x.strides))
            return memory.as_strided(x.shape, strides, start), memory.as_strided(x.shape, strides, start + apart)

        call = self.record.call(place)
        return Inputs(call.a, call, {})

    def input_sets(self, device: torch.device) -> list[Inputs]:
        return [Inputs(call.a, call, {}) for call in tuner.rehearsals(self.make_inputs(device).b)]

    def run(self, x: Inputs) -> Any:
        return runtime.multiply(x.b)

    def plan(self, x: Inputs) -> tuple[str, bool]:
        plan = explain(x.b)
        return plan._configuration, plan._tuned

    def tune(self, x: Inputs) -> str:
        return tuner.tune(x.b)._configuration

    def peers(self, sets: list[Inputs]) -> Peers:
        """It has the values of quantized operands: on a GPU in 16 bits, and on the CPU in float32."""
        a = sets[0].a
        narrow = a.dtype if a.itemsize > 1 else torch.bfloat16
        dtype = narrow if a.is_cuda or a.itemsize > 2 else torch.float32
        weights = {address: _weights(call, dtype) for address, call in {x.b.b.data_ptr(): x.b for x in sets}.items()}
        ready = [(x.b, _rows(x.b, dtype), weights[x.b.b.data_ptr()]) for x in sets]
        return {f"PyTorch's operators in {str(dtype).removeprefix('torch.')}": lambda number: _unfused(*ready[number])}

    def _comparisons(self, x: Inputs) -> Comparisons:
        wide = torch.float32 if x.a.itemsize <= 2 else torch.float64
        yield self.run(x), _unfused(x.b, _rows(x.b, wide), _weights(x.b, wide)), 1
