"""The grouped products that the benchmark measures."""

import itertools
import random
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from matmill._cli.shapes.case import Case, Inputs
from matmill._plan.operands import bytes_of


@dataclass(frozen=True)
class Listed(Case):
    """`grouped_matmul` of `batch` problems: one of M x N x K, and others of seeded sizes. Its inputs are lists."""

    def __str__(self) -> str:
        return f"{self.batch} problems {self.layout} {self.dtype}"

    @property
    def problems(self) -> list[Case]:
        draw, step = random.Random(0), 16 if self.dtype == "int8" else 8
        first = Case(self.m, self.n, self.k, self.dtype, self.layout)
        sizes = ([step * (3 + draw.randrange(64)) for _ in "mnk"] for _ in range(self.batch - 1))
        return [first, *(replace(first, m=m, n=n, k=k) for m, n, k in sizes)]

    @property
    def operations(self) -> int:
        return sum(each.operations for each in self.problems)

    @property
    def input_bytes(self) -> int:
        return sum(each.input_bytes for each in self.problems)

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self.problems)

    def make_inputs(self, device: torch.device) -> Inputs:
        a, b, _ = map(list, zip(*(each.make_inputs(device) for each in self.problems), strict=True))
        out = [
            torch.empty(each.m, each.n, dtype=getattr(torch, self.out_dtype), device=device) for each in self.problems
        ]
        return Inputs(cast(Any, a), cast(Any, b), {"out": out})


@dataclass(frozen=True)
class Experts(Case):
    """One of the three `ragged_matmul` calls that train a layer of `batch` experts of (N, K), on M rows in all."""

    part: str = "forward"  # or "input gradient", or "weight gradient"

    def __str__(self) -> str:
        return f"{self.batch} experts {self.m}x{self.n}x{self.k} {self.part}"

    @property
    def sizes(self) -> list[int]:
        """Each row picks an expert, whose popularities are log-normal."""
        draw = random.Random(0)
        picks = draw.choices(range(self.batch), [draw.lognormvariate(0, 0.5) for _ in range(self.batch)], k=self.m)
        return cast(list[int], torch.tensor(picks).bincount(minlength=self.batch).tolist())

    @property
    def operations(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def input_bytes(self) -> int:
        weights = self.batch * self.n * self.k if self.part != "weight gradient" else 0
        return (self.m * (self.n + self.k) + weights) * bytes_of(self.dtype)

    @property
    def bytes(self) -> int:
        experts = self.batch if self.part == "weight gradient" else sum(size > 0 for size in self.sizes)
        return (self.m * (self.n + self.k) + experts * self.n * self.k) * bytes_of(self.dtype)

    def make_inputs(self, device: torch.device) -> Inputs:
        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=getattr(torch, self.dtype), device=device)

        keywords = {"offsets": torch.tensor(list(itertools.accumulate(self.sizes)), dtype=torch.int32, device=device)}
        if self.part == "weight gradient":
            return Inputs(normal(self.m, self.n).mT, normal(self.m, self.k), keywords)
        weights = normal(self.batch, self.n, self.k)
        if self.part == "forward":
            return Inputs(normal(self.m, self.k), weights.mT, keywords)
        return Inputs(normal(self.m, self.n), weights, keywords)
