"""`quantize`, on every back end."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from support.quantize_cases import BLOCKS, TARGETS, check, expected
from support.tensors import FLOAT8S, FLOATS, HALF, INTERPRETED, dequantized, laid_out, scale_shape

import matmill

I8, F32, E4M3 = torch.int8, torch.float32, torch.float8_e4m3fn


def normal(shape, dtype, device, layout="N"):
    """Values of many sizes, with NaN all around them."""
    return laid_out(shape, layout, dtype, device, math.nan).copy_(torch.randn(shape) * torch.randn(shape).exp())


@pytest.mark.parametrize("layout", ["N", "T", "Nu"])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_every_block_in_every_layout(block, layout, device):
    check(normal((2, 131, 259), HALF, device, layout), I8, block)
    check(normal((136, 272), HALF, device, layout), I8, block)
    check(normal((3, 120), HALF, device, layout), I8, block)


@pytest.mark.parametrize("block", [(1, None), (1, 128)], ids=str)
@pytest.mark.parametrize("dtype", TARGETS, ids=str)
@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_every_type(source, dtype, block, device):
    check(normal((9, 1000), source, device), dtype, block)


@pytest.mark.parametrize("dtype", TARGETS, ids=str)
def test_every_float16_rounds_to_nearest_even(dtype, device):
    """With a scale of 1, and then with one that is no power of two."""
    values = torch.arange(2**16).to(torch.int16).view(torch.float16)
    largest = torch.finfo(dtype).max if dtype in FLOAT8S else 127
    for limit in (largest, 3):
        check(values[values.abs() <= limit][None].to(device), dtype, (1, None))


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (3, 1, 20), (2, 3, 2, 5, 9), (2, 40001)], ids=str)
@pytest.mark.parametrize("block", BLOCKS[:5], ids=str)
def test_thin_long_and_batched_shapes(block, shape, device):
    if INTERPRETED and shape[-1] > 1000 and block != (1, None):
        pytest.skip("too long for the interpreter")
    check(normal(shape, F32, device), E4M3, block)


def test_permuted_expanded_and_sliced_inputs(device):
    x = normal((2, 3, 2, 6, 150), F32, device)
    for view in (x.permute(2, 1, 0, 3, 4), x[..., ::2, 1::3], x[..., :1, :].expand_as(x), x[..., :1].expand_as(x)):
        check(view, I8, (1, None))
        check(view, I8, (128, 128))


def test_a_vector_is_a_row_and_the_default_block_is_a_row(device):
    x = normal((300,), F32, device)
    assert matmill.quantize(x, I8)[1].shape == (1,)
    q, scale = matmill.quantize(x, I8, [1, 128])
    assert (q.shape, scale.shape) == ((300,), (3,))
    assert ((dequantized(q, scale) - x).abs() <= scale.max() / 2).all()


@pytest.mark.parametrize("dtype", TARGETS, ids=str)
def test_zeros_tiny_and_huge_values_get_a_finite_scale(dtype, device):
    x = torch.randn(4, 300, device=device).clamp(-3, 3) * torch.tensor([[0], [1e-42], [1e-30], [1.1e38]], device=device)
    q, scale = matmill.quantize(x, dtype)
    assert scale.isfinite().all() and (scale > 0).all() and q.float().isfinite().all()
    assert (q[0].float() == 0).all()
    assert ((dequantized(q, scale) - x)[2:].abs() <= x[2:].abs().amax(1, keepdim=True) / 8).all()


@pytest.mark.parametrize("block", BLOCKS[:5], ids=str)
@pytest.mark.parametrize("fault", [math.nan, -math.inf])
def test_a_value_that_is_not_finite_shows_in_its_scale_alone(fault, block, device):
    x = normal((131, 259), HALF, device)
    x[130, 3] = fault
    (q, scale), (wanted_q, wanted_scale) = matmill.quantize(x, I8, block), expected(x, I8, block)
    torch.testing.assert_close(scale.cpu(), wanted_scale, rtol=0, atol=0, equal_nan=True)
    spared = dequantized(torch.ones_like(wanted_q), wanted_scale).isfinite()
    assert torch.equal(q.cpu()[spared], wanted_q[spared])


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 5)], ids=str)
def test_empty_inputs(shape, device):
    for block in BLOCKS:
        q, scale = matmill.quantize(torch.empty(shape, device=device), I8, block)
        assert (q.shape, scale.shape) == (shape, scale_shape(shape, block))
        assert (scale == 2.0**-126).all()


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (TypeError, "dtype is torch.float16, but must be one of torch.int8, torch.float8", {"dtype": torch.float16}),
        (TypeError, "dtype is 'int8'", {"dtype": "int8"}),
        (TypeError, "x has dtype torch.int8, but must be one of float16", {"x": torch.ones(2, dtype=I8)}),
        (TypeError, "x is a list", {"x": [1.0]}),
        (TypeError, "x has no strided data", {"x": torch.ones(2, 2).to_sparse()}),
        (ValueError, r"x has shape \(\)", {"x": torch.ones(())}),
        (ValueError, r"block is \(1, 64\), but must be a pair of 1, 128 or None", {"block": (1, 64)}),
        (ValueError, r"block is \(1, 1\)", {"block": (1, 1)}),
        (TypeError, "block is 128", {"block": 128}),
        (TypeError, r"block is \(True, None\)", {"block": (True, None)}),
        (NotImplementedError, "x needs a gradient", {"x": torch.ones(2, requires_grad=True)}),
    ],
)
def test_refusals(error, message, change):
    with pytest.raises(error, match=message):
        matmill.quantize(**{"x": torch.ones(2, 2), "dtype": I8} | change)


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.float8_e4m3fn])
def test_numpy_arrays_in_and_out(dtype):
    x = np.random.default_rng(0).standard_normal((70, 300)).astype(ml_dtypes.bfloat16)[::-1]
    q, scale = matmill.quantize(x, dtype, (1, 128))
    assert (q.dtype, scale.dtype, scale.shape) == (dtype, np.float32, (70, 3))
    result = matmill.linear(q[::-1], q, x_scale=scale[::-1], weight_scale=scale, out_dtype=np.float32)
    exact = x[::-1].astype(np.float64) @ x.astype(np.float64).T
    assert np.linalg.norm(result - exact) < 0.04 * np.linalg.norm(exact)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(1, None), (1, 128), (None, None)], ids=str)
def test_an_input_past_2_to_the_31_elements_takes_no_temporary(block):
    x = torch.zeros(2**18 + 3, 8192, dtype=HALF, device="cuda")
    x[-3:] = normal((3, 8192), HALF, "cuda")
    torch.cuda.reset_peak_memory_stats()
    q, scale = matmill.quantize(x, I8, block)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    wanted_q, wanted_scale = expected(x[-3:], I8, block)
    assert torch.equal(q[-3:].cpu(), wanted_q) and torch.equal(scale[-3:].cpu(), wanted_scale)
