"""From the tensors of a packed weight to its values. The weight comes as a Call, whose other operands are ignored."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from matmill import _native
from matmill._call.arguments import IS_NVIDIA
from matmill._call.call import Call
from matmill._call.dispatch import OPERATOR, dispatch_level
from matmill._plan.operands import CODE_VALUES, DTYPES, FORMATS

WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
CODE_BITS = {name: DTYPES[each.codes].bits for name, each in FORMATS.items()}
# Elements that torch's operations take at once: within the CPU's cache, and long enough to hide a GPU's launches.
_CPU_PIECE, _GPU_PIECE = 2**18, 2**24


def pieces(shape: Sequence[int], device: torch.device) -> Iterator[tuple[slice, ...]]:
    """Indices that cut a weight of two or three dimensions into whole rows, a bounded number at a time."""
    *experts, n, k = shape
    rows = max((_CPU_PIECE if device.type == "cpu" else _GPU_PIECE) // max(k, 1), 1)
    together = max(rows // max(n, 1), 1)
    for leading in [(slice(e, e + together),) for e in range(0, experts[0], together)] if experts else [()]:
        for start in range(0, n, rows):
            yield *leading, slice(start, start + rows)


def stored(codes: Tensor, format: str) -> Tensor:
    """From one code to an element to the layout of native/runtime/packing.h. It may be `codes` itself."""
    if CODE_BITS[format] == 8:
        return codes
    pairs = in_groups(codes, 2)
    return torch.add(pairs[..., 0], pairs[..., 1], alpha=16)


def unstored(codes: Tensor, format: str, k: int) -> Tensor:
    return codes if CODE_BITS[format] == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)[..., :k]


def in_groups(x: Tensor, size: int) -> Tensor:
    """(..., K) as (..., groups, size), with zeros to fill the last group."""
    groups = (x.shape[-1] + size - 1) // size
    whole = pad(x, (0, groups * size - x.shape[-1])) if x.shape[-1] % size else x
    return torch.unflatten(whole, -1, (groups, size))


def scale_values(scales: Tensor) -> Tensor:
    """In float32. A uint8 scale is its exponent field, but that 0 stands for 2^-127."""
    return (
        (scales.int() << 23).clamp_min(1 << 22).view(torch.float32) if scales.dtype == torch.uint8 else scales.float()
    )


def _values(weight: Call, dtype: torch.dtype) -> Tensor:
    wide, kind = torch.promote_types(dtype, torch.float32), FORMATS[weight.format].codes
    codes = in_groups(unstored(weight.b, weight.format, weight.in_features), max(weight.group_size, 1))
    if kind in CODE_VALUES:
        table = torch.tensor(CODE_VALUES[kind], dtype=wide, device=codes.device)
        values = table.index_select(0, codes.flatten().int()).view(codes.shape)
    elif FORMATS[weight.format].takes_zeros:
        middle = 1 << CODE_BITS[weight.format] - 1
        values = codes.to(wide) - (middle if weight.zeros is None else weight.zeros.unsqueeze(-1).to(wide))
    else:
        values = codes.view(torch.float8_e4m3fn).to(wide)
    values = (values * scale_values(weight.scales).unsqueeze(-1)).flatten(-2)[..., : weight.in_features]
    return values if weight.global_scale is None else values / weight.global_scale


def _rows(weight: Call, index: Any) -> Call:
    return weight._replace(
        b=weight.b[index],
        scales=weight.scales[index],
        zeros=None if weight.zeros is None else weight.zeros[index],
        global_scale=None
        if weight.global_scale is None
        else weight.global_scale.expand(*weight.b.shape[:-1], 1)[index],
    )


def dequantize(weight: Call, dtype: torch.dtype) -> Tensor:
    """(..., N, K), computed in float32 or float64 and rounded once. The Call has only the weight, and is `linear`."""
    codes = weight.b
    if dispatch_level((codes, weight.scales)) == OPERATOR:
        return _values(weight, dtype).to(dtype).contiguous()
    if codes.dim() > 3 and len(codes):  # from vmap
        return torch.stack([dequantize(_rows(weight, index), dtype) for index in range(len(codes))])
    target: Tensor = codes.new_empty((*codes.shape[:-1], weight.in_features), dtype=dtype)
    has_kernel = codes.is_cuda and IS_NVIDIA and dtype in WIDE_FLOATS
    if target.numel() and not (has_kernel and _native.dequantize(weight._replace(a=target))):
        for index in pieces(target.shape, target.device):
            target[index] = _values(_rows(weight, index), dtype)
    return target
