"""Packed weights with random codes, and their values in float64, worked out apart from the library."""

from dataclasses import dataclass, replace

import torch

from matmill._call.call import Call
from matmill._options import passed

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip
GROUP_SIZES = {  # None is the row
    "int4": (128, 64, 32, None),
    "int8": (None, 128, 64, 32),
    "fp8": (None, 128),
    "mxfp4": (32,),
    "nvfp4": (16,),
    "nf4": (64, 128),
}
RMS_BOUNDS = {torch.bfloat16: 2**-8, torch.float16: 2**-10, torch.float32: 2**-19}


@dataclass
class Codes:
    """The arguments of `PackedWeight.from_codes`."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    global_scale: torch.Tensor | None
    format: str
    group_size: int

    def to(self, device):
        tensors = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, torch.Tensor)}
        return replace(self, **tensors)

    def values(self):
        """The weight in float64."""

        def spread(x):
            return x.double().repeat_interleave(max(self.group_size, 1), -1)[..., : self.codes.shape[-1]]

        if self.format in ("int4", "int8"):
            middle = 8 if self.format == "int4" else 128
            values = self.codes.double() - (middle if self.zeros is None else spread(self.zeros))
        elif self.format == "fp8":
            values = self.codes.view(torch.float8_e4m3fn).double()
        else:
            table = torch.tensor(NF4 if self.format == "nf4" else E2M1, dtype=torch.float64, device=self.codes.device)
            values = table[self.codes.long()]
        values = values * ((spread(self.scales) - 127).exp2() if self.format == "mxfp4" else spread(self.scales))
        return values if self.global_scale is None else values / self.global_scale.double()

    def stored_codes(self):
        if self.format in ("int8", "fp8"):
            return self.codes
        codes = torch.nn.functional.pad(self.codes, (0, self.codes.shape[-1] % 2))
        return codes[..., 0::2] | codes[..., 1::2] << 4

    def call(self, x, linear=True, **keywords):
        """The Call of a product with this weight, under this thread's options. A ragged one is not `linear`."""
        return Call(
            x, self.stored_codes(), scales=self.scales, zeros=self.zeros, global_scale=self.global_scale,
            format=self.format, group_size=self.group_size, in_features=self.codes.shape[-1], linear=linear,
            options=passed(), **keywords,
        )  # fmt: skip


def random_codes(shape, format, group_size=0, *, zeros=True, scale_dtype=torch.bfloat16, device="cpu", seed=0):
    """A weight whose values are around 1 or less. A `group_size` of 0 is the format's default, and None the row."""
    generator, k = torch.Generator(device).manual_seed(seed), shape[-1]
    group_size = min((GROUP_SIZES[format][0] if group_size == 0 else group_size) or k, k)
    groups = (*shape[:-1], -(-k // max(group_size, 1)))

    def whole(low, high, size):
        return torch.randint(low, high, size, generator=generator, dtype=torch.uint8, device=device)

    def around_one(size):
        return torch.rand(size, generator=generator, device=device) + 0.5

    top = 256 if format in ("int8", "fp8") else 16
    codes = whole(0, top, shape)
    if format == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
    if format == "mxfp4":
        scales = whole(122, 127, groups)
    elif format == "nvfp4":
        scales = (around_one(groups) * 16).to(torch.float8_e4m3fn)
    else:
        signs = whole(0, 2, groups) * 2.0 - 1
        scales = (around_one(groups) * signs / {"int4": 8, "int8": 128, "fp8": 128, "nf4": 1}[format]).to(scale_dtype)
    zero_points = whole(0, top, groups) if zeros and format in ("int4", "int8") else None
    global_scale = around_one((*shape[:-1], 1)) * 48 if format == "nvfp4" else None
    return Codes(codes, scales, zero_points, global_scale, format, group_size)


def relative_rms(result, expected):
    return float((result.double() - expected).norm() / expected.norm().clamp_min(1e-300))
