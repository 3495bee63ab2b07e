"""The single wgmma tile, as the benchmark measures it."""

from dataclasses import dataclass

import torch

from matmill._cli.shapes.case import Case, Inputs
from matmill.compat import wgmma


@dataclass(frozen=True)
class SingleTile(Case):
    """`torch.ops.wgmma.wgmma`. Its inputs are the two matrices, with their packed forms as the keywords."""

    m: int = 64
    n: int = 256
    k: int = 16
    layout: str = "NN"
    eager: bool = False

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} wgmma{', eager' if self.eager else ''}"

    def make_inputs(self, device: torch.device) -> Inputs:
        a, b, _ = super().make_inputs(device)
        return Inputs(a, b, {"a": wgmma.pack_a(a), "b": wgmma.pack_b(b)})
