"""Every candidate of the CUDA kernels for packed weights, against float64."""

import pytest
import torch
from support.packed_cases import RMS_BOUNDS, random_codes, relative_rms
from support.plans import every_program

from matmill._call import runtime

pytestmark = pytest.mark.gpu
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def check_every_plan(call, expected):
    wrong = {}
    for name, program in every_program(call):
        out = torch.full(expected.shape, torch.nan, dtype=call.a.dtype, device="cuda")
        error = relative_rms(runtime.multiply(call._replace(out=out), program), expected)
        if not error <= RMS_BOUNDS[call.a.dtype]:
            wrong[name] = error
    assert not wrong


@pytest.mark.parametrize("m", [3, 13, 200])
@pytest.mark.parametrize(
    ("format", "group_size", "scale_dtype", "dtype"),
    [
        ("int4", 128, BF16, BF16),
        ("int4", 32, F32, F16),
        ("int8", None, F16, F16),
        ("fp8", 128, F16, BF16),
        ("mxfp4", 32, None, F16),
        ("nvfp4", 16, None, BF16),
    ],
)
def test_every_candidate(format, group_size, scale_dtype, dtype, m):
    weight = random_codes((328, 2592), format, group_size, scale_dtype=scale_dtype, device="cuda")
    x, bias = (torch.randn(shape, device="cuda").to(dtype) for shape in ((m, 2592), (328,)))
    check_every_plan(weight.call(x, bias=bias), x.double() @ weight.values().T + bias.double())


@pytest.mark.parametrize("ends", [(0, 3, 3, 11, 12), (70, 70, 400, 401, 690)])
def test_every_ragged_candidate(ends):
    weight = random_codes((5, 264, 640), "int4", device="cuda")
    x = torch.randn(ends[-1] + 2, 640, device="cuda").bfloat16()
    expected = torch.zeros(len(x), 264, dtype=torch.float64, device="cuda")
    for begin, end, values in zip((0, *ends), ends, weight.values(), strict=False):
        expected[begin:end] = x[begin:end].double() @ values.T
    offsets = torch.tensor(ends, dtype=torch.int32, device="cuda")
    check_every_plan(weight.call(x, linear=False, offsets=offsets), expected)
