"""A recorded call of `matmul` as a case, for the benchmark and the tuner."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from matmill import PackedWeight, _native
from matmill._cli.bench import peers
from matmill._cli.bench.case import TOLERANCES, Case, Comparisons
from matmill._cli.bench.packed_case import ROUNDING_MARGIN, random_part, widened
from matmill._cli.bench.peers import Inputs, Peers
from matmill._cli.shapes.record import PACKED_ARRAYS, Record
from matmill._plan.operands import OPERANDS, bytes_of


@dataclass(frozen=True)
class Recorded(Case):
    """A call of `matmul` with any strides and epilogue. The other fields only summarize it."""

    record: Record = field(kw_only=True)

    @classmethod
    def of(cls, record: Record) -> Self:
        arrays = record.named_arrays
        a, b = arrays["a"], arrays["b"].transposed() if record.weight_format else arrays["b"]
        m, n = a.shape[-2] if len(a.shape) > 1 else 1, b.shape[-1] if len(b.shape) > 1 else 1
        batch = math.prod(_native.result(record.call())[0]) // (m * n)
        if len(b.shape) <= 2:
            m, batch = m * batch, 1
        layout = "".join("T" if len(x.shape) > 1 and x.shape[-1] > 1 and x.strides[-1] != 1 else "N" for x in (a, b))
        options: dict[str, Any] = {name: getattr(record, name) for name in ("allow_tf32", "batch_invariant")}
        options |= {"backend": None if record.backend == "any" else record.backend, "sm_limit": record.sm_limit or None}
        options["scales"] = "rows" if any(OPERANDS[name].role == "scale" for name in arrays) else None
        options["symmetric"] = record.symmetric
        return cls(m, n, a.shape[-1], a.dtype, layout, batch, record=record, **options)

    def __str__(self) -> str:
        extras = [name for name, _ in self.record.arrays if OPERANDS[name].is_elementwise]
        if self.record.activation != "none":
            extras.append(self.record.activation)
        return " +".join([super().__str__(), *extras]) + self._packing

    @property
    def _packing(self) -> str:
        record, by_groups = self.record, self.record.group_size < self.k
        if not record.weight_format:
            return ""
        zeros = " with zeros" if "zeros" in record.named_arrays else ""
        return f" by {record.weight_format}{f'/{record.group_size}' if by_groups else ''}{zeros}"

    @property
    def tolerance(self) -> float:
        return max(super().tolerance, ROUNDING_MARGIN * TOLERANCES[self.dtype] if self.record.weight_format else 0)

    @property
    def out_dtype(self) -> str:
        return str(self.record.out_dtype)

    @property
    def input_bytes(self) -> int:
        factors = (x for name, x in self.record.arrays if name == "a" or name in PACKED_ARRAYS)
        return sum(bytes_of(x.dtype, min(math.prod(x.shape), x.span)) for x in factors)

    def _random(self, name: str, stored: str, count: int, device: torch.device) -> torch.Tensor:
        """Elements for an array. The product is scaled to where an activation bends."""
        if self.record.weight_format and name in PACKED_ARRAYS:
            return random_part(name, stored, count, self.record.weight_format, self.k, device)
        dtype = getattr(torch, stored)
        if name.endswith("scale"):
            return torch.rand(count, device=device).add_(1e-6)
        if not dtype.is_floating_point:
            return torch.randint(-20, 20, (count,), dtype=dtype, device=device)
        memory = torch.randn(count, dtype=dtype if dtype.itemsize > 1 else torch.float16, device=device)
        return (memory.mul_(max(self.k, 1) ** -0.5) if name == "b" and dtype.itemsize > 1 else memory).to(dtype)

    def make_inputs(self, device: torch.device) -> Inputs:
        """torch has no negative strides, so those are reversed."""
        keywords: dict[str, Any] = {}
        for name, x in self.record.arrays:
            memory = self._random(name, x.dtype, x.offset + x.span, device)
            keywords[name] = memory.as_strided(x.shape, tuple(map(abs, x.strides)), x.offset)
        if self.record.symmetric:
            keywords["b"] = keywords["a"].as_strided(keywords["b"].shape, keywords["b"].stride())
        keywords["out_dtype"] = getattr(torch, self.out_dtype)
        if self.record.activation != "none":
            keywords["activation"] = self.record.activation
        return Inputs(keywords.pop("a"), keywords.pop("b"), keywords)

    def peers(self, sets: list[Inputs]) -> Peers:
        """Only a product that is like a CSV row with `scales` of `rows` has the peers of a Case."""
        a, b, keywords = sets[0]
        scaled = a.dim() == b.dim() == 2 and keywords.keys() == {"a_scale", "b_scale", "out_dtype"}
        by_rows = scaled and keywords["a_scale"].shape == (self.m, 1) and keywords["b_scale"].shape == (1, self.n)
        if by_rows and a.is_contiguous() and b.mT.is_contiguous() and a.dtype == b.dtype:
            return super().peers(sets)
        return peers.in_a_type_of_theirs({"torch.matmul + epilogue": peers.unfused}, sets)

    def rms_errors(self, x: Inputs) -> list[float]:
        return []

    def _reference(self, x: Inputs) -> torch.Tensor:
        return peers.reference(x)

    def _comparisons(self, x: Inputs) -> Comparisons:
        expected = self._reference(x)
        yield self.run(x), expected.round_().clamp_(-128, 127) if self.out_dtype == "int8" else expected, 1


class RecordedPacked(Recorded):
    """Such a call with a packed weight. Its peer multiplies by the weight's values, in the type of a."""

    def make_inputs(self, device: torch.device) -> Inputs:
        a, codes, keywords = super().make_inputs(device)
        tensors: Any = (codes, *(keywords.pop(name, None) for name in PACKED_ARRAYS[1:]))
        weight = PackedWeight(
            tensors, str(self.record.weight_format), min(self.record.group_size, self.k), self.k, a.dtype
        )
        return Inputs(a, weight.mT, keywords)

    def peers(self, sets: list[Inputs]) -> Peers:
        return super().peers([widened(x, x.a.dtype) for x in sets])

    def _reference(self, x: Inputs) -> torch.Tensor:
        return peers.reference(widened(x))
