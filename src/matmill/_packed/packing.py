"""Quantizes a weight into a packed one, a bounded piece at a time."""

import torch
from torch import Tensor

from matmill._call import decoding
from matmill._packed import checks, quantizers
from matmill._packed.weight import PackedWeight


def _peaks(weight: Tensor) -> Tensor:
    """The largest magnitude in each matrix, as float32 of (..., 1, 1)."""
    peaks = weight.new_zeros((*weight.shape[:-2], 1, 1), dtype=torch.float32)
    if weight.numel() and not weight.is_meta:
        peaks.copy_(torch.maximum(weight.amax((-2, -1), keepdim=True), -weight.amin((-2, -1), keepdim=True)))
        if not peaks.isfinite().all():
            raise ValueError("weight holds NaN or infinity, which no format stands for; pass finite values")
    return peaks


def pack(
    weight: Tensor, format: str = "int4", *, group_size: int | None = None, symmetric: bool = False
) -> PackedWeight:
    """Quantizes a weight without calibration, on its device. The result has no gradient.

    Args:
        weight: (N, K) or (G, N, K), of float16, bfloat16 or float32, with any strides. Float scales get its type.
        format: "int4", "int8", "fp8", "mxfp4", "nvfp4" or "nf4".
        group_size: how many elements along K share a scale. K or more means the row, and None the format's default.
        symmetric: whether "int4" does without zero points, as the other formats always do.

    Raises:
        TypeError: for a wrong type.
        ValueError: for a wrong shape, format or group size, and for NaN or infinity in the weight.
    """
    takes = checks.format_of(format)
    checks.check_matrices("weight", weight, decoding.WIDE_FLOATS)
    *rows, k = weight.shape
    size = checks.group_size_of(format, group_size, k)
    if not isinstance(symmetric, bool):
        raise TypeError(f"symmetric is {symmetric!r}, but must be True or False")
    with torch.inference_mode(False), torch.no_grad():  # a backward pass could not save an inference tensor
        peaks = _peaks(weight)
        codes = weight.new_empty((*rows, -(-k * decoding.CODE_BITS[format] // 8)), dtype=torch.uint8)
        scale_dtype = weight.dtype if takes.scales is None else checks.scale_dtypes(format)[0]
        scales = weight.new_empty(checks.shape_of_scales(weight.shape, size), dtype=scale_dtype)
        zeros = torch.empty_like(scales, dtype=torch.uint8) if format == "int4" and not symmetric else None
        global_scale = quantizers.global_scale_for(peaks) if takes.takes_global_scale else None
        for index in decoding.pieces(weight.shape, weight.device) if k and not weight.is_meta else ():
            groups = decoding.in_groups(weight[index].contiguous().float(), size)
            its_global_scale = None if global_scale is None else global_scale[index[:-1]].unsqueeze(-1)
            found = quantizers.QUANTIZERS[format](quantizers.Source(groups, weight.dtype, symmetric, its_global_scale))
            codes[index] = decoding.stored(found[0].flatten(-2)[..., :k], format)
            for whole, part in zip((scales, zeros), found[1:], strict=True):
                if whole is not None and part is not None:
                    whole[index] = part.squeeze(-1)
    return PackedWeight((codes, scales, zeros, global_scale), format, size, k, weight.dtype)
