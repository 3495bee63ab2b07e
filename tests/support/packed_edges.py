"""Packed weights between guard values, whose products with small whole numbers are exact in any order."""

import itertools
from dataclasses import dataclass, replace

import torch

from matmill import PackedWeight
from support.packed_cases import random_codes
from support.plans import every_plan
from support.ragged_cases import ragged_reference
from support.tensors import HALF, assert_right, blank, laid_out, reference, surroundings_intact, whole_numbers

F16, F32, U8 = torch.float16, torch.float32, torch.uint8


def weight_of(codes):
    return PackedWeight.from_codes(**vars(codes))


def exact_codes(shape, format="int4", group_size=0, *, device="cpu", scale_dtype=HALF, **keywords):
    """The scales are powers of two, and the codes stand for few bits."""
    codes = random_codes(shape, format, group_size, device=device, scale_dtype=scale_dtype, **keywords)
    exponents = torch.randint(-2, 1, codes.scales.shape, device=device)
    if format == "mxfp4":
        return replace(codes, scales=(exponents + 127).to(U8))
    scales = exponents.exp2()
    if format == "nvfp4":
        global_scale = torch.randint(0, 2, codes.global_scale.shape, device=device).exp2()
        return replace(codes, scales=scales.to(torch.float8_e4m3fn), global_scale=global_scale)
    if format == "fp8":
        codes.codes = torch.randint(-15, 16, shape, device=device).div(2).to(torch.float8_e4m3fn).view(U8)
    if format == "nf4":  # -1, 0 and 1
        codes.codes = (torch.randint(0, 3, shape, device=device) * 7.5).to(U8)
    signs = torch.randint(0, 2, scales.shape, device=device) * 2 - 1
    return replace(codes, scales=(scales * signs).to(scale_dtype))


def guarded(codes, layouts="N N"):
    """The weight in buffers of NaN, or else of set bits, as is the spare half of a last byte.

    `layouts` has that of the codes, whose rows are contiguous, and that of the other tensors.
    """

    def moved(x, layout):
        fill = torch.nan if x.is_floating_point() else 255
        return laid_out(x.shape, layout, x.dtype, x.device, fill).copy_(x)

    first, rest = layouts.split()
    stored, k = moved(codes.stored_codes(), first), codes.codes.shape[-1]
    if k % 2 and codes.format not in ("int8", "fp8"):
        stored[..., -1] |= 0xF0
    others = [None if x is None else moved(x, rest) for x in (codes.scales, codes.zeros, codes.global_scale)]
    return PackedWeight((stored, *others), codes.format, codes.group_size, k, HALF)


def expected_of(x, codes, **keywords):
    return (ragged_reference if "offsets" in keywords else reference)(x, codes.values().mT, **keywords)


def check_every_packed_plan(x, codes, layouts="N N", **keywords):
    expected = expected_of(x, codes, **keywords)
    for name, result in every_plan(x, guarded(codes, layouts).mT, **keywords):
        assert_right(result, expected, keywords.get("activation"), name)
        assert "out" not in keywords or surroundings_intact(result), f"{name} wrote outside out"


@dataclass(frozen=True)
class Packed:
    """`m` is a tuple of each expert's rows if the product is ragged."""

    format: str
    m: int | tuple
    n: int
    k: int
    group_size: int | None = 0
    layouts: str = "N N N N"  # of x, the codes, their scales, and out
    dtype: torch.dtype = HALF
    scale_dtype: torch.dtype = HALF
    out_dtype: torch.dtype | None = None
    zeros: bool = True
    x_batch: tuple = ()
    weight_batch: tuple = ()
    epilogue: str = ""  # any of "bias" and "c"
    activation: str | None = None

    def __str__(self):
        fields = vars(self) | {"m": f"{len(self.m)}groups" if isinstance(self.m, tuple) else self.m}
        fields |= {"group_size": "row" if self.group_size is None else self.group_size, "zeros": self.zeros and "zeros"}
        return "-".join(str(x).removeprefix("torch.").replace(" ", ".") for x in fields.values() if x)

    def arguments(self, device):
        """Those of `check_every_packed_plan`."""
        x_layout, *layouts, out_layout = self.layouts.split()
        keywords, out_dtype, is_ragged = {"activation": self.activation}, self.out_dtype or self.dtype, self.is_ragged
        m, experts = (sum(self.m) + 3, (len(self.m),)) if is_ragged else (self.m, self.weight_batch)
        x = whole_numbers((*self.x_batch, m, self.k), self.dtype, device, x_layout, limit=2)
        codes = exact_codes(
            (*experts, self.n, self.k), self.format, self.group_size, zeros=self.zeros, scale_dtype=self.scale_dtype,
            device=device,
        )  # fmt: skip
        shape = (*torch.broadcast_shapes(self.x_batch, self.weight_batch), m, self.n)
        keywords["out"] = blank(shape, out_dtype, device, out_layout)
        if is_ragged:
            keywords["offsets"] = torch.tensor(list(itertools.accumulate(self.m)), dtype=torch.int32, device=device)
        if "bias" in self.epilogue:
            keywords["bias"] = whole_numbers((*experts * is_ragged, self.n), out_dtype, device)
        if "c" in self.epilogue:
            keywords |= {"c": whole_numbers(shape, F32, device), "alpha": 0.5, "beta": -2}
        return x, codes, " ".join(layouts), keywords

    @property
    def is_ragged(self):
        return isinstance(self.m, tuple)


UNEVEN = (0, 0, 70, 1, 0, 0, 17, 130, 15, 0)  # empty groups first, in a row and last
FORMATS = ("int4", "int8", "fp8", "mxfp4", "nvfp4", "nf4")
PACKED_EDGES = [
    # Each format, with a few rows and with many. K ends within a group and within a tile.
    *(Packed(format, m, 136, 416) for format in FORMATS for m in (3, 130)),
    # The other group sizes, types and zero points.
    Packed("int4", 1, 129, 1024, 64, zeros=False, scale_dtype=F32),
    Packed("int4", 16, 63, 288, 32, dtype=F16, scale_dtype=F16, epilogue="bias", activation="gelu"),
    Packed("int4", 17, 65, 384, None, zeros=False, epilogue="c", out_dtype=F32),
    Packed("int8", 9, 40, 320, 32, zeros=False, dtype=F16, scale_dtype=F32),
    Packed("int8", 65, 72, 256, 128, epilogue="bias c", activation="relu"),
    Packed("fp8", 8, 257, 272, 128, dtype=F16, scale_dtype=F32),
    Packed("nf4", 33, 24, 320, 128, dtype=F32, scale_dtype=F32, epilogue="bias", activation="silu"),
    # Odd sizes, and every layout.
    Packed("int4", 5, 33, 131, layouts="Nu Nu Nu Nu"),
    Packed("int4", 40, 1, 257, layouts="N N T N"),
    Packed("int4", 70, 131, 1, layouts="T N Ns T"),
    Packed("fp8", 2, 7, 77, layouts="Ns Nu N Ts"),
    Packed("nvfp4", 20, 50, 95, layouts="N Nu Tu T"),
    Packed("mxfp4", 7, 17, 31, layouts="N N T N", dtype=F16),
    # More tiles than blocks, and a sum that is long enough to split.
    Packed("int4", 1100, 2184, 256),
    Packed("int4", 3, 136, 8320),
    # Batches of x, of the weight, and of both.
    Packed("int4", 3, 136, 416, x_batch=(2,)),
    Packed("int4", 3, 40, 160, weight_batch=(3,)),
    Packed("nvfp4", 33, 40, 96, x_batch=(2, 1), weight_batch=(3,), epilogue="bias"),
    # Ragged.
    Packed("int4", UNEVEN, 136, 416, zeros=False),
    Packed("mxfp4", (1, 0, 2, 0), 72, 160, epilogue="bias", activation="relu"),
    Packed("nvfp4", (9, 0, 30), 33, 49, layouts="Nu Nu T T"),
    Packed("int8", tuple(n * 37 % 7 * (n % 3) for n in range(150)), 24, 128),
]
