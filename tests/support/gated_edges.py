"""Gated and indexed products that between them reach every CUDA kernel's way to compute one."""

from dataclasses import dataclass, replace

import torch

from matmill._call.call import Call, Gate
from matmill._options import passed
from support.edge_cases import BF16, E4M3, F16, F32, F64, GROUP_SIZES, I8
from support.packed_cases import random_codes
from support.tensors import ACTIVATIONS, blank, dequantized, laid_out, poison, powers_of_two, scale_shape

FULL = (1.5, 1.702, 1.0)  # a limit, an alpha and an offset
UNEVEN = (0, 131, 1, 0, 260, 7)


@dataclass(frozen=True)
class Case:
    call: Call
    expected: torch.Tensor  # NaN in the rows that are left alone
    slopes: torch.Tensor | None


@dataclass(frozen=True)
class GatedEdge:
    m: int | tuple  # the rows, or those of each group
    n: int
    k: int
    pairing: str = "apart"  # "apart", "halves", "neighbours", or "" without a gate
    layout: str = "N"  # of the weight; see laid_out
    dtype: torch.dtype = BF16
    format: str = ""
    scales: str = ""  # of x and of the weight, as keys of GROUP_SIZES
    bias: bool = False
    activation: str | None = "silu"
    settings: tuple = ()
    slopes: bool = False
    choices: int = 0  # it is indexed, with so many of 5 experts for each token
    out: str = "N"

    def __str__(self):
        fields = [f"{self.m}x{self.n}x{self.k}", *list(vars(self).values())[3:]]
        return "-".join(str(x).removeprefix("torch.").replace(" ", ".") for x in fields if x)

    def _random(self, shape, layout, device, size=1.0):
        values = torch.randn(shape, device=device) * (30 if self.dtype == I8 else size)
        return laid_out(shape, layout, self.dtype, device, poison(self.dtype)).copy_(values.clamp(-127, 127))

    def _parts(self, x, axis):
        """The gate's and the up's, from an array that has both."""
        if x is None or not self.pairing:
            return [x] * (2 if self.pairing else 1)
        if self.pairing == "neighbours":
            return list(x.unflatten(axis, (-1, 2)).unbind(axis))
        parts = x.chunk(2, axis)
        return list(parts[::-1] if self.pairing == "apart" else parts)

    def _weights(self, groups, device):
        """A Call for each part, with its values."""
        shape = (*groups, self.n * (2 if self.pairing else 1), self.k)
        if self.format:
            codes = random_codes(shape, self.format, device=device)
            whole, names = codes.call(None), ("b", "scales", "zeros", "global_scale")
            arrays = zip(*(self._parts(getattr(whole, name), -2) for name in names), strict=True)
            calls = [whole._replace(**dict(zip(names, each, strict=True))) for each in arrays]
            return calls, self._parts(codes.values(), -2)
        calls = [Call(b=b) for b in self._parts(self._random(shape, self.layout, device), -2)]
        if self.scales:
            size = scale_shape(calls[0].b.shape, GROUP_SIZES[self.scales.split()[1]])
            shrink = 1 / 32 if self.dtype == I8 else 1
            calls = [call._replace(b_scale=powers_of_two(size, device).mul_(shrink)) for call in calls]
        return calls, [dequantized(call.b, call.b_scale) for call in calls]

    def case(self, device):
        is_ragged, out_dtype = isinstance(self.m, tuple), BF16 if self.dtype.itemsize == 1 else self.dtype
        groups = (len(self.m),) if is_ragged else (5,) if self.choices else ()
        rows = sum(self.m) + 3 if is_ragged else self.m
        weights, values = self._weights(groups, device)
        x_shape = (rows, self.choices, self.k) if self.choices and not self.pairing else (rows, self.k)
        x, x_scale = self._random(x_shape, "N", device, self.k**-0.5), None
        if self.scales:
            x_scale = powers_of_two(scale_shape(x.shape, GROUP_SIZES[self.scales.split()[0]]), device)
            x_scale /= 1024 if self.dtype == I8 else 1
        terms = [
            (dequantized(x, x_scale).reshape(-1, self.k) @ each.mT).reshape(*groups, *x.shape[:-1], self.n)
            for each in values
        ]
        if self.bias:
            biases = self._parts(torch.randn(*groups, len(weights) * self.n, device=device).to(out_dtype), -1)
            weights = [call._replace(bias=bias) for call, bias in zip(weights, biases, strict=True)]
            spread = (*groups, *[1] * (x.dim() - 1), self.n)
            terms = [term + bias.double().reshape(spread) for term, bias in zip(terms, biases, strict=True)]

        offsets, is_written, token = None, torch.tensor(True, device=device), torch.arange(rows, device=device)
        if is_ragged:
            offsets = torch.tensor(self.m, device=device).cumsum(0).int()
            owners = torch.searchsorted(offsets, token.int(), right=True)
            terms, is_written = [term[owners.clamp(max=groups[0] - 1), token] for term in terms], owners < groups[0]
        elif self.choices:
            offsets = (torch.arange(rows * self.choices, device=device) * 3 % 7 - 1).view(self.choices, rows).T
            offsets = offsets.int() if self.bias else offsets.where(offsets != 5, 2**32)
            is_written = (offsets >= 0) & (offsets < 5)
            place = (offsets.clamp(0, 4), token[:, None], torch.arange(self.choices, device=device))[
                : terms[0].dim() - 1
            ]
            terms = [term[place] for term in terms]
        expected, slopes = self._finished(terms)
        call = weights[0]._replace(
            a=x, a_scale=x_scale, offsets=offsets, indexed=bool(self.choices), linear=True, activation=self.activation,
            out=blank(expected.shape, out_dtype, device, self.out), options=passed(),
        )  # fmt: skip
        if self.pairing:
            target = torch.empty(rows, 2, self.n, dtype=out_dtype, device=device) if self.slopes else None
            call = call._replace(gate=Gate(weights[1], *self.settings)._replace(slopes=target))
        expected = expected.where(is_written[..., None], 0 if is_ragged else torch.nan)
        return Case(call, expected, slopes.where(is_written[..., None, None], torch.nan) if self.slopes else None)

    def _finished(self, terms):
        activate = ACTIVATIONS[self.activation]
        if not self.pairing:
            return activate(terms[0]), None
        (g, u), (limit, alpha, offset) = (x.requires_grad_() for x in terms), self.settings or (torch.inf, 1, 0)
        result = activate(alpha * g.clamp(max=limit)) / alpha * (u.clamp(-limit, limit) + offset)
        return result.detach(), torch.stack(torch.autograd.grad(result.sum(), (g, u)), -2)


_FEW = [
    GatedEdge(1, 131, 1304),
    GatedEdge(3, 72, 520, "neighbours", dtype=F16, bias=True, settings=FULL, slopes=True),
    GatedEdge(2, 136, 520, "halves", "T", bias=True),
    GatedEdge(13, 136, 520, "neighbours", "T", bias=True, settings=FULL),
    GatedEdge(2, 136, 1304, dtype=I8, scales="row row", bias=True),
    GatedEdge(19, 264, 520, dtype=E4M3, scales="run square"),
]
GATED_EDGES = [
    *_FEW,
    GatedEdge(29, 3624, 200, "halves"),
    GatedEdge(2177, 1352, 200),
    GatedEdge(1301, 1352, 136, slopes=True),
    GatedEdge(300, 328, 136, "halves", "T", F16, bias=True, activation="gelu_tanh"),
    GatedEdge(300, 328, 136, "neighbours", "T", bias=True, settings=FULL, slopes=True),
    GatedEdge(131, 67, 75, "apart", "Nu", activation="gelu", slopes=True, out="Nu"),
    GatedEdge(300, 328, 264, dtype=I8, scales="row row"),
    GatedEdge(300, 328, 264, "halves", "T", E4M3, scales="run run", activation="relu"),
    *(GatedEdge(m, 35, 70, dtype=dtype, bias=True, slopes=True) for m, dtype in ((2, F32), (33, F64))),
    GatedEdge(UNEVEN, 328, 136, "halves", slopes=True),
    GatedEdge(UNEVEN, 136, 136, "neighbours", "T", bias=True, settings=FULL),
    GatedEdge(UNEVEN, 136, 264, "halves", dtype=E4M3, scales="row row"),
    GatedEdge(UNEVEN, 67, 75, "apart", "Nu", bias=True),
    # Packed weights.
    GatedEdge(3, 136, 2304, format="int4", bias=True),
    GatedEdge(21, 131, 1056, "neighbours", dtype=F16, format="int8", slopes=True),
    GatedEdge(300, 328, 640, "halves", format="nvfp4", bias=True, slopes=True),
    GatedEdge(UNEVEN, 136, 416, "neighbours", format="mxfp4", bias=True, settings=FULL),
    GatedEdge((0, 3, 1, 9), 136, 416, "halves", format="int4"),
    # Indexed.
    *(replace(edge, m=2, choices=3, slopes=False) for edge in _FEW),
    GatedEdge(2, 131, 1304, "", activation=None, choices=3),
    GatedEdge(1, 136, 520, "", "T", bias=True, activation=None, choices=4),
    GatedEdge(3, 136, 520, "", dtype=E4M3, scales="row row", activation=None, choices=1),
    GatedEdge(2, 136, 2304, "halves", format="int4", choices=3),
    GatedEdge(2, 131, 32, "", format="mxfp4", activation=None, choices=3),
    GatedEdge(2, 131, 768, "", format="mxfp4", bias=True, activation=None, choices=3),
]


def gradient_case(m, n, k, device, layout="T", in_place=True):
    """The gradient of a gate's result, which is a product, times each of its slopes."""
    a, slopes = (torch.randn(shape, device=device).to(BF16) for shape in ((m, k), (m, 2, n)))
    b = laid_out((n, k), layout, BF16, device, torch.nan).copy_(torch.randn(n, k, device=device))
    out = slopes if in_place else torch.empty_like(slopes)
    gate = Gate(Call(c=slopes[:, 1], out=out[:, 1]))
    expected = (a.double() @ b.double().T)[:, None] * slopes.double()
    return Call(a, b.T, c=slopes[:, 0], out=out[:, 0], gate=gate, options=passed()), out, expected
