"""Products of int8 and float8 with scales, on every back end. edge_cases.py has them in every plan."""

import math
import re

import pytest
import torch
from support.edge_cases import GROUP_SIZES
from support.plans import check_every_plan, every_plan
from support.tensors import (
    FLOAT8S,
    HALF,
    INTERPRETED,
    assert_right,
    blank,
    check,
    powers_of_two,
    reference,
    scale_shape,
    surroundings_intact,
    whole_numbers,
)

import matmill

I8, F32, E4M3 = torch.int8, torch.float32, torch.float8_e4m3fn


def operands(m, n, k, dtype, device):
    return whole_numbers((m, k), dtype, device), whole_numbers((k, n), dtype, device, "T")


def scales(a, b, a_kind, b_kind, layout="N"):
    """The kinds are keys of edge_cases.GROUP_SIZES."""
    a_scale, b_scale = (
        GROUP_SIZES[kind] and powers_of_two(scale_shape(x.shape, GROUP_SIZES[kind]), x.device, layout)
        for x, kind in ((a, a_kind), (b.mT, b_kind))
    )
    return {"a_scale": a_scale, "b_scale": None if b_scale is None else b_scale.mT}


@pytest.mark.parametrize(
    "kinds", [pair for x in list(GROUP_SIZES)[1:] for pair in [(x, "row"), ("run", x)]], ids="-".join
)
def test_every_group_size_with_a_last_block_under_128(kinds, device):
    a, b = operands(130, 136, 272, I8, device)
    check(a, b, **scales(a, b, *kinds), out_dtype=F32)


@pytest.mark.parametrize("dtype", [I8, *FLOAT8S], ids=str)
@pytest.mark.parametrize("kinds", [("row", "none"), ("none", "square")], ids="-".join)
def test_one_scale_is_enough_and_gives_bfloat16(kinds, dtype, device):
    a, b = operands(3, 136, 144, dtype, device)
    assert check(a, b, **scales(a, b, *kinds)).dtype == torch.bfloat16


@pytest.mark.parametrize("out_dtype", [HALF, F32, torch.float64, I8], ids=str)
def test_the_whole_epilogue_follows_the_scales(out_dtype, device):
    a, b = operands(70, 144, 48, I8, device)
    c, bias = whole_numbers((70, 144), out_dtype, device), whole_numbers((144,), F32, device)
    result = check(
        a, b, **scales(a, b, "row", "row"), c=c, bias=bias, alpha=1.5, beta=-2, activation="relu", out_dtype=out_dtype
    )
    assert result.max() >= 127


def test_an_int8_result_rounds_to_even_and_saturates(device):
    a = torch.tensor([[1], [3], [5], [-1], [-3], [127], [-128], [1]], dtype=I8, device=device)
    a_scale = torch.tensor([0.5] * 5 + [1e20, 1e20, math.nan], device=device)[:, None]
    for name, result in every_plan(a, torch.ones(1, 128, dtype=I8, device=device), a_scale=a_scale, out_dtype=I8):
        assert result[:, -1].tolist() == [0, 2, 2, 0, -2, 127, -128, 0], name


@pytest.mark.parametrize("kinds", [("row", "row"), ("run", "run")], ids="-".join)
@pytest.mark.parametrize("layout", ["Ns", "Tu"])
def test_scales_may_have_any_strides(layout, kinds, device):
    a, b = operands(20, 72, 384, I8, device)
    keywords = scales(a, b, *kinds, layout)
    check_every_plan(a, b, **keywords, out_dtype=F32)
    check(a, b, **{name: x[:1, :1].expand_as(x) for name, x in keywords.items()}, out_dtype=F32)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "a_scale", "b_scale"),
    [
        ((5, 130), (130, 7), (), (1,)),
        ((5, 130), (130, 7), (1, 1), (7,)),
        ((130,), (130, 7), (2,), (2, 7)),
        ((5, 130), (130,), (5, 2), (2,)),
        ((130,), (130,), (1, 2), (2, 1)),
        ((3, 5, 130), (130, 7), (3, 5, 1), (1, 7)),  # folds into the rows
        ((3, 5, 130), (130, 7), (3, 1, 1), (1, 7)),
        ((3, 5, 130), (130, 7), (5, 2), (3, 1, 7)),
        ((3, 1, 130), (130, 7), (3, 1, 2), (2, 1)),
        ((5, 130), (3, 130, 1), (5, 1), (3, 2, 1)),  # and into the columns
        ((2, 130, 8), (8, 7), (2, 2, 1), ()),
        ((2, 1, 2, 5, 8), (3, 1, 8, 7), (2, 3, 1, 5, 1), (2, 1, 7)),
        ((5, 0), (0, 7), (5, 0), (1, 7)),
        ((0, 130), (130, 7), (0, 2), (2, 1)),
    ],
    ids=str,
)
def test_vectors_batches_and_empty_operands(a_shape, b_shape, a_scale, b_scale, device):
    a, b = whole_numbers(a_shape, I8, device), whole_numbers(b_shape, I8, device)
    a_scale, b_scale = powers_of_two(a_scale, device), powers_of_two(b_scale, device)
    expected = reference(
        a[None] if a.dim() == 1 else a,
        b[:, None] if b.dim() == 1 else b,
        a_scale=a_scale,
        b_scale=b_scale[:, None] if b.dim() == b_scale.dim() == 1 else b_scale,
    )
    result = matmill.matmul(a, b, a_scale=a_scale, b_scale=b_scale, out_dtype=F32)
    assert result.shape == (a.float() @ b.float()).shape
    assert_right(result, expected.view(result.shape))


@pytest.mark.parametrize("kinds", [("row", "row"), ("run", "square")], ids="-".join)
def test_linear_takes_scales_oriented_like_the_weight(kinds, device):
    x, b = operands(9, 256, 256, E4M3, device)
    keywords = scales(x, b, *kinds)
    result = matmill.linear(x, b.mT, x_scale=keywords["a_scale"], weight_scale=keywords["b_scale"].mT, out_dtype=F32)
    assert_right(result, reference(x, b, **keywords))


def test_a_transposed_out_and_an_out_that_overlaps_a_scale(device):
    a, b = operands(130, 136, 256, I8, device)
    out = blank((130, 136), F32, device, "T")
    check(a, b, **scales(a, b, "run", "square"), out=out)
    assert surroundings_intact(out)
    out = powers_of_two((130, 136), device)
    check(a, b, a_scale=out[:, :1], b_scale=out[:2], out=out)


@pytest.mark.parametrize("kind", ["row", "run"])
@pytest.mark.parametrize("m", [3, 140])
def test_nan_in_an_operand_or_a_scale_stays_in_its_row_or_column(m, kind, device):
    a, b = operands(m, 150, 272, E4M3, device)
    keywords = scales(a, b, kind, kind)
    a[1, 271] = keywords["a_scale"][2, -1] = keywords["b_scale"][0, 149] = math.nan
    check_every_plan(a, b, **keywords, activation="relu", out_dtype=F32)


@pytest.mark.parametrize("m", [1, 40])
def test_int8_sums_are_exact_up_to_k_of_131071(m, device):
    """All but the last few terms cancel, which a detour through float32 would lose."""
    a = torch.full((m, 131071), -128, dtype=I8, device=device)
    b = torch.full((24, 131071), -128, dtype=I8, device=device).mT
    for name, result in every_plan(a, b):
        assert (result == 131071 * 2**14).all(), name
    a[:, :], b[:65535], b[65535:], b[-1] = 127, 127, -127, 1
    for name, result in every_plan(a, b, a_scale=torch.tensor(0.5, device=device), out_dtype=F32):
        assert (result == 63.5).all(), name


@pytest.mark.parametrize("kinds", [("row", "row"), ("run", "square"), ("run", "run")], ids="-".join)
@pytest.mark.parametrize("dtype", [I8, E4M3], ids=str)
@pytest.mark.parametrize("m", [2, 300])
def test_quantized_random_values_are_accurate_and_repeat_bit_for_bit(m, dtype, kinds, backend, device):
    x, weight = torch.randn(m, 2000, device=device), torch.randn(520, 2000, device=device)
    with matmill.options(backend="cpu" if INTERPRETED else backend):  # the interpreter is slow at so many rows
        (a, a_scale), (b, b_scale) = (
            matmill.quantize(y, dtype, GROUP_SIZES[g]) for y, g in zip((x, weight), kinds, strict=True)
        )
    result = matmill.linear(a, b, x_scale=a_scale, weight_scale=b_scale, out_dtype=F32)
    expected = reference(a, b.mT, a_scale=a_scale, b_scale=b_scale.mT)
    assert (result - expected).norm() / expected.norm() < (3e-7 if dtype == I8 else 2e-4)
    assert (result - x @ weight.mT).norm() / expected.norm() < (0.015 if dtype == I8 else 0.04)
    assert torch.equal(matmill.linear(a, b, x_scale=a_scale, weight_scale=b_scale, out_dtype=F32), result)


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
@pytest.mark.parametrize("m", [16, 2048])
def test_float8_errs_no_more_than_cublas(m, draw):
    a, b = draw(m, 16384, device="cuda").to(E4M3), draw(2048, 16384, device="cuda").to(E4M3).mT
    one, exact = torch.ones((), device="cuda"), reference(a, b)
    ours, theirs = matmill.matmul(a, b, out_dtype=F32), torch._scaled_mm(a, b, one, one, out_dtype=F32)
    assert (ours - exact).norm() <= 1.001 * (theirs - exact).norm()


SHAPES_FOR_A = r"a of shape \(256, 256\) takes float32 scales .* " + re.escape(
    "(256, 1), (256, 2), (2, 1), (2, 2), (1, 1), (1, 2) or ()"
)
# Each changes a good call of two square int8 operands, given a function that makes tensors.
REFUSALS = [
    (
        ValueError,
        rf"a_scale has shape \(1, 256\), but {SHAPES_FOR_A}; .* pass a_scale.mT",
        lambda t: {"a_scale": t(1, 256)},
    ),
    (ValueError, r"b_scale has shape \(256, 1\), but b .* \(1, 256\), \(2, 256\), ", lambda t: {"b_scale": t(256, 1)}),
    (
        ValueError,
        rf"a_scale has shape \(256,\), but {SHAPES_FOR_A}; .* a_scale\[:, None\]",
        lambda t: {"a_scale": t(256)},
    ),
    (ValueError, r"a_scale has shape \(2,\)", lambda t: {"a_scale": t(2)}),
    (ValueError, rf"a_scale has shape \(256, 3\), but {SHAPES_FOR_A}$", lambda t: {"a_scale": t(256, 3)}),
    (ValueError, r"a_scale has shape \(256, 256\)", lambda t: {"a_scale": t(256, 256)}),
    (
        ValueError,
        rf"\(3, 256, 1\), whose batch dimensions do not .*{SHAPES_FOR_A}",
        lambda t: {"a_scale": t(3, 256, 1)},
    ),
    (TypeError, f"a_scale has dtype torch.float16; {SHAPES_FOR_A}", lambda t: {"a_scale": t(256, 1).half()}),
    (TypeError, f"a_scale has dtype torch.int64; {SHAPES_FOR_A}", lambda t: {"a_scale": t(256, 1).long()}),
    (TypeError, f"a_scale is a float, not a Tensor; {SHAPES_FOR_A}", lambda t: {"a_scale": 0.5}),
    (TypeError, "b_scale is a ndarray, not a Tensor; b of shape", lambda t: {"b_scale": t(1, 1).cpu().numpy()}),
    (ValueError, f"a_scale is on meta.*{SHAPES_FOR_A}", lambda t: {"a_scale": t(256, 1).to("meta")}),
    (TypeError, "out has dtype int32, but a product of int8 with scales", lambda t: {"out": t(256, 256).int()}),
    (TypeError, "a has dtype float32; only int8 and float8 take", lambda t: {"a": t(256, 256), "b": t(256, 256)}),
    (NotImplementedError, "a_scale needs a gradient", lambda t: {"a_scale": t(256, 1).requires_grad_()}),
]


@pytest.mark.parametrize(("error", "message", "change"), REFUSALS, ids=range(len(REFUSALS)))
def test_refusals(error, message, change, device):
    def tensor(*shape):
        return torch.ones(shape, device=device)

    a = tensor(256, 256).to(I8)
    arguments = {"a": a, "b": a, "a_scale": tensor(256, 1), "out": tensor(256, 256)} | change(tensor)
    with pytest.raises(error, match=message):
        matmill.matmul(**arguments)
    assert (arguments["out"] == 1).all()


def test_linear_names_its_own_scales():
    x, weight = torch.ones(3, 8, dtype=I8), torch.ones(5, 8, dtype=I8)
    with pytest.raises(ValueError, match=r"weight_scale has shape \(1, 5\), but weight .* \(5, 1\), \(1, 1\) or \(\)"):
        matmill.linear(x, weight, weight_scale=torch.ones(1, 5))


@pytest.mark.gpu
def test_a_scale_on_the_cpu_is_refused():
    a = torch.ones(256, 256, dtype=I8, device="cuda")
    with pytest.raises(ValueError, match=f"a_scale is on cpu.*{SHAPES_FOR_A}"):
        matmill.matmul(a, a, a_scale=torch.tensor(1.0))
