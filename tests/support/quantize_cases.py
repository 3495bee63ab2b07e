"""The arguments of `quantize`, and its reference."""

import torch

import matmill
from support.tensors import FLOAT8S

TARGETS = [torch.int8, *FLOAT8S]
BLOCKS = [(1, None), (None, 1), (1, 128), (128, 128), (None, None), (128, 1), (128, None), (None, 128)]


def expected(x, dtype, block):
    x, largest = x.float().cpu(), torch.finfo(dtype).max if dtype in FLOAT8S else 127
    rows, columns = (extent or size for extent, size in zip(block, x.shape[-2:], strict=True))
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows))
    blocks = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    scale = (blocks.abs().amax((-3, -1), keepdim=True).double() / largest).float().clamp_min(2.0**-126)
    q = (blocks / scale).view_as(padded)[..., : x.shape[-2], : x.shape[-1]]
    return (q if dtype in FLOAT8S else q.round()).to(dtype), scale[..., 0, :, 0]


def check(x, dtype, block):
    (q, scale), (wanted_q, wanted_scale) = matmill.quantize(x, dtype, block), expected(x, dtype, block)
    assert (q.dtype, q.device, scale.device) == (dtype, x.device, x.device)
    assert q.is_contiguous() and scale.is_contiguous()
    torch.testing.assert_close(scale.cpu(), wanted_scale, rtol=0, atol=0)
    torch.testing.assert_close(q.cpu().float(), wanted_q.float(), rtol=0, atol=0)
