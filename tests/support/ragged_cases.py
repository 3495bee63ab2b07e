"""Ragged calls that between them reach every kernel configuration, and their reference."""

import itertools
from dataclasses import dataclass

import torch

from support.edge_cases import BF16, E4M3, F16, F32, F64, GROUP_SIZES, I8, I32
from support.tensors import ACTIVATIONS, HALF, blank, dequantized, powers_of_two, scale_shape, whole_numbers


def ragged_reference(a, b, offsets, bias=None, activation=None, a_scale=None, b_scale=None, **_):
    """Differentiable, in float64."""
    a, b, activate = dequantized(a, a_scale), dequantized(b, b_scale), ACTIVATIONS[activation]
    if a_splits_columns := a.dim() == 3:
        a, b = b.mT, a.mT
    parts = [slice(*pair) for pair in itertools.pairwise([0, *offsets.tolist()])]
    if b.dim() == 2:
        return activate(torch.stack([a[:, part] @ b[part] for part in parts]) if parts else (a @ b)[None][:0])
    rows = [activate(a[part] @ b[g] + (0 if bias is None else bias[g])) for g, part in enumerate(parts)]
    result = torch.cat([*rows, a.new_zeros(len(a) - sum(map(len, rows)), b.shape[-1])])
    return result.mT if a_splits_columns else result


UNEVEN = (0, 0, 130, 1, 0, 0, 64, 17, 300, 15, 0)  # empty groups first, in a row and last


@dataclass(frozen=True)
class Ragged:
    """`x` and `y` are the two sizes other than T, in the order M, N, K."""

    form: str  # "rows", "sum" or "columns"
    x: int
    y: int
    layouts: str = "N T N"
    groups: tuple = UNEVEN
    tail: int = 9
    dtype: torch.dtype = HALF
    out_dtype: torch.dtype | None = None
    bias: bool = False
    activation: str | None = None
    scales: str = "none none"

    def __str__(self):
        fields = vars(self) | {"groups": f"{len(self.groups)}groups"}
        return "-".join(str(x).removeprefix("torch.").replace(" ", ".") for x in fields.values() if x)

    def arguments(self, device):
        count, length, x, y = len(self.groups), sum(self.groups) + self.tail, self.x, self.y
        shapes = {
            "rows": ((length, y), (count, y, x), (length, x)),
            "sum": ((x, length), (length, y), (count, x, y)),
            "columns": ((count, x, y), (y, length), (x, length)),
        }[self.form]
        layouts, out_dtype = self.layouts.split(), self.out_dtype or self.dtype
        a, b = (whole_numbers(shapes[side], self.dtype, device, layouts[side]) for side in (0, 1))
        offsets = torch.tensor(list(itertools.accumulate(self.groups)), dtype=I32, device=device)
        keywords = {
            "offsets": offsets,
            "out": blank(shapes[2], out_dtype, device, layouts[2]),
            "activation": self.activation,
        }
        if self.bias:
            keywords["bias"] = whole_numbers((count, x), out_dtype, device)
        a_group, b_group = (GROUP_SIZES[name] for name in self.scales.split())
        if a_group:
            keywords["a_scale"] = powers_of_two(scale_shape(a.shape, a_group), device)
        if b_group:
            keywords["b_scale"] = powers_of_two(scale_shape(b.mT.shape, b_group), device).mT
        return a, b, keywords


MANY = tuple(n * 37 % 23 * (n % 3) for n in range(300))
RAGGED_EDGES = [
    *(Ragged("rows", 264, 136, layouts) for layouts in ("N T N", "N N N", "T N N", "Nu Tu Nu", "N T T")),
    *(Ragged("sum", 136, 264, layouts) for layouts in ("T N N", "N T N", "Tu Nu Nu", "T N T")),
    *(Ragged("columns", 136, 72, layouts) for layouts in ("N T N", "T N N")),
    # More tiles than blocks; more groups than a warp has lanes, or Triton reads at once.
    Ragged("rows", 2056, 200, groups=(2200, 0, 700, 5)),
    Ragged("sum", 2184, 1032, "T N N", groups=(700, 0, 5, 64)),
    Ragged("rows", 136, 72, groups=MANY),
    Ragged("sum", 72, 136, "T N N", groups=MANY),
    Ragged("rows", 264, 136, bias=True, activation="gelu_tanh", dtype=F16),
    Ragged("rows", 131, 70, "N T Nu", bias=True, activation="relu", out_dtype=F32),
    *(
        Ragged("rows", 264, 272, dtype=dtype, out_dtype=BF16, scales=scales, bias=True)
        for dtype, scales in [(I8, "row row"), (E4M3, "run square"), (I8, "square run")]
    ),
    Ragged("rows", 136, 48, "N N N", dtype=I8, out_dtype=I32),
    Ragged("rows", 48, 144, dtype=I8, scales="row tensor"),
    Ragged("sum", 136, 264, dtype=I8, out_dtype=F32, scales="row row", tail=1),
    Ragged("sum", 136, 72, "T N N", dtype=E4M3, out_dtype=F32),
    Ragged("columns", 136, 272, dtype=E4M3, out_dtype=F32, scales="square run"),
    *(Ragged(form, 40, 24, "N N N", dtype=dtype) for form in ("rows", "sum", "columns") for dtype in (F32, F64, I32)),
]
