"""matmill.compat.aiter."""

import pytest
import torch
from support.tensors import assert_right, blank, powers_of_two, reference, whole_numbers

from matmill.compat import aiter
from matmill.compat.aiter import dtypes


def arguments(batch, device, dtype=dtypes.i8):
    x, weight = whole_numbers((*batch, 5, 48), dtype, device), whole_numbers((*batch, 24, 48), dtype, device)
    w_scale = powers_of_two((*batch, 1, 24) if batch else (24, 1), device)
    return x, weight, powers_of_two((*batch, 5, 1), device), w_scale


@pytest.mark.parametrize("scale_dtype", [dtypes.fp32, dtypes.fp16], ids=str)
def test_the_batched_functions_apply_the_bias(scale_dtype, device):
    x, weight, x_scale, w_scale = arguments((3,), device)
    bias, out = whole_numbers((3, 1, 24), dtypes.fp16, device), blank((3, 5, 24), dtypes.fp16, device)
    expected = reference(x, weight.mT, a_scale=x_scale, b_scale=w_scale, bias=bias)
    scales = (x_scale.to(scale_dtype), w_scale.to(scale_dtype))
    result = aiter.batched_gemm_a8w8_CK(x, weight, *scales, bias, dtypes.fp16, 2)
    assert result.dtype == dtypes.fp16
    assert_right(result, expected)
    assert aiter.batched_gemm_a8w8(x, weight, *scales, out, bias=bias) is out
    assert_right(out, expected)


@pytest.mark.parametrize("dtype", [dtypes.i8, dtypes.fp8], ids=str)
def test_the_unbatched_functions_take_scales_of_any_shape(dtype, device):
    x, weight, x_scale, w_scale = arguments((), device, dtype)
    bias = whole_numbers((1, 24), dtypes.bf16, device)
    expected = reference(x, weight.mT, a_scale=x_scale, b_scale=w_scale.mT, bias=bias)
    assert_right(aiter.gemm_a8w8(x, weight, x_scale, w_scale, bias), expected)
    assert_right(aiter.gemm_a8w8_CK(XQ=x, WQ=weight, x_scale=x_scale[:, 0], w_scale=w_scale.mT, bias=bias[0]), expected)


def test_the_bfloat16_functions(device):
    x, weight = arguments((3,), device, dtypes.bf16)[:2]
    bias, out = whole_numbers((3, 1, 24), dtypes.bf16, device), blank((3, 5, 24), dtypes.bf16, device)
    assert_right(aiter.batched_gemm_bf16_CK(x, weight, dtype=dtypes.fp16), reference(x, weight.mT))
    assert aiter.batched_gemm_bf16(x, weight, out, bias) is out
    assert_right(out, reference(x, weight.mT, bias=bias))


def test_faults_raise_what_aiter_raises():
    x, weight, x_scale, w_scale = good = arguments((3,), "cpu")
    with pytest.raises(AssertionError, match=r"dtype is torch\.float32"):
        aiter.batched_gemm_a8w8_CK(*good, None, dtypes.fp32)
    for message, call in {
        "dtype is torch.float32": lambda: aiter.gemm_a8w8(*arguments((), "cpu"), dtype=dtypes.fp32),
        "the dtype of out": lambda: aiter.batched_gemm_a8w8(*good, torch.empty(3, 5, 24)),
        "out is a NoneType": lambda: aiter.batched_gemm_a8w8(*good, None),
        "the dtype of XQ": lambda: aiter.batched_gemm_bf16_CK(x, weight),
        "the dtype of w_scale": lambda: aiter.batched_gemm_a8w8_CK(x, weight, x_scale, w_scale.half()),
        r"must be \(B, M, K\) and \(B, N, K\)": lambda: aiter.batched_gemm_a8w8_CK(x, weight[:1], x_scale, w_scale),
        r"w_scale has shape .* \(3, 1, 24\)": lambda: aiter.batched_gemm_a8w8_CK(x, weight, x_scale, x_scale),
        "bias has dtype float16": lambda: aiter.batched_gemm_a8w8_CK(*good, torch.ones(24).half()),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 32, 64, 128, 192, 256, 320, 512, 1024, 2048, 4096, 8192])
@pytest.mark.parametrize(("n", "k"), [(1280, 8192), (8192, 1024)])
def test_the_calls_of_aiters_own_test(m, n, k):
    x, weight = (torch.randint(-20, 20, (16, rows, k), dtype=dtypes.i8, device="cuda") for rows in (m, n))
    x_scale, w_scale = (torch.rand(shape, device="cuda") + 1e-6 for shape in ((16, m, 1), (16, 1, n)))
    result = aiter.batched_gemm_a8w8_CK(x, weight, x_scale, w_scale, None)
    for index in range(16):
        expected = (x[index].float() @ weight[index].float().mT) * (x_scale[index] * w_scale[index])
        torch.testing.assert_close(result[index], expected.to(dtypes.bf16), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz], ids=str)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_pair_of_an_mi300s_float8_values(dtype, where):
    """With K = 1 each result is one exact product, so it must be that product, rounded once."""
    values, ones = torch.arange(256, dtype=torch.uint8).view(dtype)[:, None], torch.ones(256, 1, device=where)
    result = aiter.gemm_a8w8(values.to(where), values.to(where), ones, ones)
    expected = (values.float() * values.float().mT).to(dtypes.bf16)
    assert expected[128].isnan().all() and expected[127, 127].isfinite()
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("other", [torch.float8_e4m3fnuz, dtypes.fp8], ids=str)
def test_an_mi300s_float8_takes_scales_and_a_bias(other, device):
    x, weight, x_scale, w_scale = arguments((), device, dtypes.fp32)
    bias = whole_numbers((24,), dtypes.fp16, device)
    expected = reference(x, weight.mT, a_scale=x_scale, b_scale=w_scale.mT, bias=bias)
    x = x.to(torch.float8_e4m3fnuz)
    assert_right(aiter.gemm_a8w8(x, weight.to(other), x_scale, w_scale, bias, dtypes.fp16), expected)
    with pytest.raises(RuntimeError, match="both must be float8"):
        aiter.gemm_a8w8(x, weight.to(dtypes.i8), x_scale, w_scale)
