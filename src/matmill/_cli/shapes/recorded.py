"""The cases of a shapes file, for the benchmark and the tuner."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from matmill import _native
from matmill._cli.bench import peers
from matmill._cli.bench.case import Case, Comparisons
from matmill._cli.bench.peers import Inputs, Peers
from matmill._cli.shapes.record import Record, Stored
from matmill._cli.shapes.row import Row
from matmill._plan.operands import OPERANDS, bytes_of


def _random_like(name: str, x: Stored, k: int, device: torch.device) -> torch.Tensor:
    """torch has no negative strides, so those are reversed. The product is scaled to where an activation bends."""
    count, dtype = x.offset + x.span, getattr(torch, x.dtype)
    if name.endswith("scale"):
        memory = torch.rand(count, device=device).add_(1e-6)
    elif dtype.is_floating_point:
        memory = torch.randn(count, dtype=dtype if dtype.itemsize > 1 else torch.float16, device=device)
        memory = (memory.mul_(max(k, 1) ** -0.5) if name == "b" and dtype.itemsize > 1 else memory).to(dtype)
    else:
        memory = torch.randint(-20, 20, (count,), dtype=dtype, device=device)
    return memory.as_strided(x.shape, tuple(map(abs, x.strides)), x.offset)


@dataclass(frozen=True)
class Recorded(Case):
    """A call of `matmul` with any strides and epilogue. The other fields only summarize it."""

    record: Record = field(kw_only=True)

    @classmethod
    def of(cls, record: Record) -> Self:
        arrays = record.named_arrays
        a, b = arrays["a"], arrays["b"]
        m, n = a.shape[-2] if len(a.shape) > 1 else 1, b.shape[-1] if len(b.shape) > 1 else 1
        batch = math.prod(_native.result(record.call())[0]) // (m * n)
        if len(b.shape) <= 2:
            m, batch = m * batch, 1
        layout = "".join("T" if len(x.shape) > 1 and x.shape[-1] > 1 and x.strides[-1] != 1 else "N" for x in (a, b))
        options: dict[str, Any] = {name: getattr(record, name) for name in ("allow_tf32", "batch_invariant")}
        options |= {"backend": None if record.backend == "any" else record.backend, "sm_limit": record.sm_limit or None}
        options["scales"] = "rows" if any(OPERANDS[name].role == "scale" for name in arrays) else None
        return cls(m, n, a.shape[-1], a.dtype, layout, batch, record=record, **options)

    def __str__(self) -> str:
        extras = [name for name, _ in self.record.arrays if OPERANDS[name].is_elementwise]
        if self.record.activation != "none":
            extras.append(self.record.activation)
        return " +".join([super().__str__(), *extras])

    @property
    def out_dtype(self) -> str:
        return str(self.record.out_dtype)

    @property
    def input_bytes(self) -> int:
        return sum(bytes_of(x.dtype, min(math.prod(x.shape), x.span)) for _, x in self.record.arrays[:2])

    def make_inputs(self, device: torch.device) -> Inputs:
        keywords: dict[str, Any] = {name: _random_like(name, x, self.k, device) for name, x in self.record.arrays}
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

    def _comparisons(self, x: Inputs) -> Comparisons:
        expected = peers.reference(x)
        yield self.run(x), expected.round_().clamp_(-128, 127) if self.out_dtype == "int8" else expected, 1


def cases_of(shapes: Iterable[Row | Record], rows: Callable[[Row], Iterable[int]]) -> Iterator[Case]:
    """For the dense products that are not empty. `rows` picks from a range of M."""
    for shape in shapes:
        if isinstance(shape, Row):
            bare = not shape.bias and shape.activation == "none"
            yield from (replace(shape.case, m=m) if bare else Recorded.of(shape.record(m)) for m in rows(shape))
        elif shape.function == "matmul" and shape.problem():
            yield Recorded.of(shape)
