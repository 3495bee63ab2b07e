"""Packed weights on the CPU: every format, on each path and instruction set."""

import pytest
import torch
from support.packed_cases import GROUP_SIZES, RMS_BOUNDS, random_codes, relative_rms

from matmill._call import runtime

KINDS = [(format, size) for format, sizes in GROUP_SIZES.items() for size in sizes]


@pytest.mark.parametrize(("format", "group_size"), KINDS)
@pytest.mark.parametrize("dtype", RMS_BOUNDS, ids=str)
def test_every_format(format, group_size, dtype):
    for batch, m, n, k in [((), 1, 70, 1101), ((2,), 9, 33, 256), ((), 3, 1, 5)]:
        weight = random_codes((*batch, n, k), format, group_size, scale_dtype=dtype)
        x = torch.randn(*batch, m, k).to(dtype)
        assert relative_rms(runtime.multiply(weight.call(x)), x.double() @ weight.values().mT) <= RMS_BOUNDS[dtype]


@pytest.mark.parametrize("format", GROUP_SIZES)
def test_ragged(format):
    weight, x = random_codes((3, 20, 131), format), torch.randn(12, 131)
    result = runtime.multiply(weight.call(x, False, offsets=torch.tensor([1, 1, 10], dtype=torch.int32)))
    expected = torch.cat([x[:1].double() @ weight.values()[0].T, x[1:10].double() @ weight.values()[2].T])
    assert relative_rms(result[:10], expected) <= RMS_BOUNDS[torch.float32]
    assert not result[10:].any()
