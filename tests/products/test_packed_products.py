"""Products with packed weights, on every back end and under every plan: their values, and what breaks such kernels."""

import concurrent.futures
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st
from support.packed_cases import GROUP_SIZES, RMS_BOUNDS, random_codes, relative_rms
from support.packed_edges import (
    FORMATS,
    PACKED_EDGES,
    Packed,
    check_every_packed_plan,
    exact_codes,
    expected_of,
    guarded,
    weight_of,
)
from support.plans import every_plan
from support.tensors import ACTIVATIONS, HALF, INTERPRETED, assert_right, blank, surroundings_intact, whole_numbers

import matmill

F16, BF16, F32, U8 = torch.float16, torch.bfloat16, torch.float32, torch.uint8
N, K = 136, 416  # those of the first edge cases, so that the tests share their kernels
few_and_many_rows = pytest.mark.parametrize("m", [3, 130])


def offsets_of(device, *ends):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def check(x, codes, weight=None, **keywords):
    """Runs the default plan, through the public functions."""
    expected, b = expected_of(x, codes, **keywords), (weight or guarded(codes)).mT
    result = (matmill.ragged_matmul if "offsets" in keywords else matmill.matmul)(x, b, **keywords)
    assert_right(result, expected, keywords.get("activation"))
    return result


@pytest.mark.parametrize("edge", PACKED_EDGES, ids=str)
def test_every_plan_is_exact_and_stays_inside_its_tensors(edge, device):
    x, codes, layouts, keywords = edge.arguments(device)
    check_every_packed_plan(x, codes, layouts, **keywords)


@few_and_many_rows
@pytest.mark.parametrize("format", FORMATS)
def test_every_plan_is_accurate_with_any_codes(format, m, device):
    codes, x = random_codes((N, K), format, scale_dtype=HALF, device=device), torch.randn(m, K, device=device).to(HALF)
    for name, result in every_plan(x, weight_of(codes).mT):
        assert result.dtype == HALF and relative_rms(result, expected_of(x, codes)) <= RMS_BOUNDS[HALF], name


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_each_code_stands_for_its_value(format, dtype, device):
    """Each element of the result is one weight, so a small one cannot hide behind the others."""
    codes = random_codes((256, 32), format, scale_dtype=F32, device=device)
    x, expected = torch.eye(32, dtype=dtype, device=device), codes.values().mT
    result = matmill.linear(x, weight_of(codes), out_dtype=F32)
    torch.testing.assert_close(result.double(), expected, rtol=2 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize(
    ("format", "group_size"), [(format, size) for format, sizes in GROUP_SIZES.items() for size in sizes[1:]]
)
def test_the_other_group_sizes(format, group_size, device):
    check(whole_numbers((3, K), HALF, device), exact_codes((N, K), format, group_size, device=device))


@few_and_many_rows
@pytest.mark.parametrize(
    ("format", "dtype", "weights", "inputs"),
    [
        ("int4", F16, 1e8, 1e-4),
        ("int4", F16, 1e-9, 1e4),
        ("int8", F16, 1e30, 1),
        ("mxfp4", F16, 2.0**-100, 1),
        ("nvfp4", F16, 1e-20, 1),
        ("int4", BF16, 1e-30, 1e30),
        ("fp8", BF16, 1e30, 1e-30),
        ("mxfp4", BF16, 2.0**120, 2.0**-100),
    ],
    ids=str,
)
def test_scales_that_the_type_of_x_cannot_hold(format, dtype, weights, inputs, m, device):
    codes = random_codes((N, K), format, scale_dtype=F32, device=device)
    if format == "mxfp4":
        codes.scales = (codes.scales.int() + int(math.log2(weights))).to(U8)
    elif format == "nvfp4":
        codes.global_scale /= weights
    else:
        codes.scales *= weights
    x = (torch.randn(m, K, device=device) * inputs).to(dtype)
    result = matmill.linear(x, weight_of(codes), out_dtype=F32)
    assert relative_rms(result, expected_of(x, codes)) <= RMS_BOUNDS[dtype]


@few_and_many_rows
@pytest.mark.parametrize(("dtype", "spread"), [(F16, 3e4), (HALF, 1e9)], ids=str)
def test_rows_and_groups_of_very_different_scales(dtype, spread, m, device):
    """Each column of the result is as accurate as if it were alone, even where x passes over the large groups."""
    codes = random_codes((N, K), "int4", scale_dtype=F32, device=device)
    codes.scales *= torch.logspace(-12, 12, N, device=device)[:, None]
    codes.scales[:, 0] *= spread
    x = torch.randn(m, K, device=device).to(dtype)
    x[:, :128] = 0
    sizes = codes.scales[:, 1].abs().double()
    result = matmill.linear(x, weight_of(codes), out_dtype=F32)
    assert relative_rms(result / sizes, expected_of(x, codes) / sizes) <= RMS_BOUNDS[dtype]


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_float32_is_not_rounded_to_fewer_bits(format, device):
    x = 1 + torch.randint(0, 2**10, (33, 32), device=device) * 2.0**-23
    codes = random_codes((32, 32), format, scale_dtype=F32, device=device)
    codes.codes, codes.zeros, codes.scales = torch.eye(32, device=device).to(U8), codes.zeros * 0, codes.scales * 0 + 1
    with matmill.options(allow_tf32=False):
        check_every_packed_plan(x, codes)


@few_and_many_rows
def test_a_zero_point_cancels_before_the_sum(m, device):
    """Large inputs of one sign meet codes that equal their zero point."""
    codes = exact_codes((N, K), "int8", device=device)
    codes.zeros.fill_(251)
    codes.codes[:, 1:] = 251
    x = (torch.rand(m, K, device=device) * 1000 + 1000).to(HALF)
    x[:, 0] = 2**-6
    check_every_packed_plan(x, codes)


def test_long_sums_keep_float32_accuracy_and_may_pass_float16_on_the_way(device):
    codes = exact_codes((24, 65536), device=device)
    codes.zeros.fill_(0)
    codes.scales.abs_()
    x = whole_numbers((3, 65536), HALF, device).abs()
    x[:, 32768:] *= -1
    check_every_packed_plan(x, codes)


@few_and_many_rows
def test_nan_and_infinity_stay_in_their_row_or_column(m, device):
    x, codes = whole_numbers((m, K), HALF, device), exact_codes((N, K), device=device)
    x[1, K - 1], x[2, 0], codes.scales[N - 1, 1] = math.nan, math.inf, math.nan
    check_every_packed_plan(x, codes)
    check(x, codes, activation="relu")


@few_and_many_rows
def test_the_nan_of_float8_stays_in_its_column(m, device):
    codes = exact_codes((N, K), "fp8", device=device)
    codes.codes[5, 77], codes.codes[N - 1, K - 1] = 0x7F, 0xFF
    check_every_packed_plan(whole_numbers((m, K), HALF, device), codes)


def test_empty_results_and_an_empty_sum(device):
    for x_shape, shape in [((0, 64), (8, 64)), ((3, 64), (0, 64)), ((0, 3, 64), (8, 64)), ((3, 64), (0, 8, 64))]:
        check(whole_numbers(x_shape, HALF, device), codes := exact_codes(shape, device=device), weight_of(codes))
    x, codes = torch.empty(5, 0, dtype=HALF, device=device), exact_codes((8, 0), device=device)
    c, bias = whole_numbers((5, 8), HALF, device), whole_numbers((8,), HALF, device)
    check(x, codes, weight_of(codes), c=c, bias=bias, activation="relu", out=blank((5, 8), HALF, device))
    experts = exact_codes((2, 8, 0), device=device)
    check(x, experts, weight_of(experts), offsets=offsets_of(device, 1, 4), bias=c[:2])


def test_vectors_and_inputs_that_are_expanded_or_off_by_one(device):
    codes, x = exact_codes((N, K), device=device), whole_numbers((7, K + 1), HALF, device)
    row = x[0, :K]
    for each in (row, x[:3, :K], x[:3, 1:], x[::3, :K], row.expand(3, K), row.as_strided((1, K), (2**40 + 1, 1))):
        check(each, codes)


def test_the_same_shapes_with_codes_or_scales_that_are_off_by_one(device):
    codes, x = exact_codes((N, K), device=device), whole_numbers((3, K), HALF, device)
    for layouts in ("N N", "Nu N", "N Nu"):
        check(x, codes, guarded(codes, layouts))


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_rows_and_experts_of_a_weight(format, device):
    codes, x = exact_codes((3, N, K), format, device=device), whole_numbers((3, K), HALF, device)
    weight, expected = weight_of(codes), expected_of(x, codes)
    assert_right(matmill.linear(x, weight[2]), expected[2])
    assert_right(matmill.linear(x, weight[1, 1::2]), expected[1, :, 1::2])
    assert_right(matmill.linear(x, weight[::2, N // 2 :]), expected[::2, :, N // 2 :])


@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 1), (N, 1)], ids=str)
def test_a_global_scale_broadcasts(shape, device):
    codes = exact_codes((3, N, K), "nvfp4", device=device)
    codes.global_scale = torch.randint(1, 4, shape, device=device).exp2()
    x = whole_numbers((3, K), HALF, device)
    check(x, codes, weight_of(codes))
    check(x, replace(codes, global_scale=None))


@pytest.mark.skipif(INTERPRETED, reason="the interpreter copies the whole storage")
def test_strides_past_2_to_the_31(device):
    """Only the pages that are touched get memory, on the CPU."""
    memory = torch.empty(2**32 + 2**16, dtype=U8, device=device)
    codes, x = exact_codes((3, K), device=device), whole_numbers((3, K), HALF, device)
    stored = memory.as_strided((3, K // 2), (2**31 + 64, 1)).copy_(codes.stored_codes())
    zeros = memory.as_strided((3, 4), (2**31 + 64, 1), 1024).copy_(codes.zeros)
    weight = matmill.PackedWeight((stored, codes.scales, zeros, None), "int4", 128, K, HALF)
    for name, result in every_plan(x, weight.mT):
        assert_right(result, expected_of(x, codes), label=name)
    experts = matmill.PackedWeight((stored[:, None], codes.scales[:, None], zeros[:, None], None), "int4", 128, K, HALF)
    result = matmill.ragged_matmul(x, experts.mT, offsets_of(device, 1, 2, 3))
    assert_right(result[:, 0], expected_of(x, codes).diagonal())
    assert torch.equal(weight.dequantize().double(), codes.values())


def test_a_batch_above_65535(device):
    check(whole_numbers((66000, 1, 32), HALF, device), exact_codes((66000, 2, 32), device=device))


@few_and_many_rows
def test_out_may_be_c_or_overlap_an_input(m, device):
    codes, start = exact_codes((K, K), device=device), whole_numbers((m, K), HALF, device)
    x, c = start.clone(), blank((m, K), HALF, device)
    assert check(x, codes, out=x) is x
    check(start, codes, c=c, beta=0, out=c)
    check(start, codes, c=c.copy_(start), out=c)
    assert surroundings_intact(c)


def test_out_may_lie_over_the_scales(device):
    codes, x = exact_codes((N, K), device=device), whole_numbers((3, K), HALF, device)
    weight = weight_of(codes)
    check(x, codes, weight, out=weight._tensors[1].view(-1)[: 3 * N].view(3, N))


def test_groups_that_are_all_empty_or_hold_nan(device):
    codes, x = exact_codes((3, N, K), zeros=False, device=device), whole_numbers((236, K), HALF, device)
    assert not check(x, codes, offsets=offsets_of(device, 0, 0, 0)).any()
    codes.scales[1], x[3, 5], x[200:] = math.nan, math.nan, math.nan
    check_every_packed_plan(x, codes, offsets=offsets_of(device, 70, 70, 200))
    check_every_packed_plan(x, codes, offsets=offsets_of(device, 70, 71, 200))


@pytest.mark.parametrize("ends", [(90, 40, 200), (-5, 40, 200), (40, 200, 2**31 - 1)], ids=str)
def test_bad_offsets_are_refused_on_the_cpu_and_clamped_elsewhere(ends, backend, device):
    codes, x = exact_codes((3, N, K), zeros=False, device=device), whole_numbers((236, K), HALF, device)
    out, offsets = blank((236, N), HALF, device), offsets_of(device, *ends)
    if backend == "cpu":
        with pytest.raises(ValueError, match="neither fall nor pass the length"):
            matmill.ragged_matmul(x, guarded(codes).mT, offsets, out=out)
        assert out.isnan().all()
    else:
        matmill.ragged_matmul(x, guarded(codes).mT, offsets, out=out)
        assert_right(out, expected_of(x, codes, offsets=offsets.clamp(0, 236).cummax(0).values))
    assert surroundings_intact(out)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter's sums are NumPy's, whose bits depend on the row")
@pytest.mark.parametrize(("format", "dtype"), [("int4", HALF), ("nvfp4", F16), ("int8", F32)], ids=str)
def test_a_row_has_the_same_bits_among_any_others(format, dtype, device):
    experts = weight_of(random_codes((2, N, 2080), format, device=device))
    x, b = torch.randn(300, 2080, device=device).to(dtype), experts[1].mT
    with matmill.options(batch_invariant=True):
        whole = matmill.matmul(x, b, out_dtype=F32)
        for rows in (slice(5, 6), slice(9, 26), slice(1, 131)):
            results = every_plan(x[rows], b, out_dtype=F32)
            for name, result in results if x.is_cuda else [("", matmill.matmul(x[rows], b, out_dtype=F32))]:
                assert torch.equal(result, whole[rows]), f"{name} with {rows}"
        many = matmill.ragged_matmul(x, experts.mT, offsets_of(device, 7, 300), out_dtype=F32)
        one = matmill.ragged_matmul(x[9:10], experts.mT, offsets_of(device, 0, 1), out_dtype=F32)
    assert torch.equal(one, many[9:10])


@few_and_many_rows
def test_every_run_gives_the_same_bits(m, device):
    b = weight_of(random_codes((N, 4 * K), "int4", scale_dtype=HALF, device=device)).mT
    x = torch.randn(m, 4 * K, device=device).to(HALF)
    first, second = (dict(every_plan(x, b)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("limit", [1, 7])
def test_results_under_a_limit(limit, device):
    with matmill.options(sm_limit=limit):
        for edge in (*PACKED_EDGES[:2], PACKED_EDGES[-4]):
            x, codes, layouts, keywords = edge.arguments(device)
            check_every_packed_plan(x, codes, layouts, **keywords)


@few_and_many_rows
def test_a_weight_that_the_last_product_has_just_written(m, device):
    """A product writes the scales, and another the codes, as int8. Nothing may keep or load either of them early."""
    x, versions = whole_numbers((m, K), HALF, device), [exact_codes((N, K), device=device, seed=i) for i in range(3)]
    weight, results = weight_of(replace(versions[0], zeros=None)), []
    codes, scales = weight._tensors[0].view(torch.int8), weight._tensors[1]
    eyes = {x.dtype: torch.eye(x.shape[1], device=device).to(x.dtype) for x in (codes, scales)}
    writes = [[(each.stored_codes().view(torch.int8), codes), (each.scales, scales)] for each in versions]
    for index, pairs in enumerate(writes):
        for source, target in pairs[:: (-1) ** index]:
            matmill.matmul(source, eyes[source.dtype], out=target)
        results.append(matmill.linear(x, weight))
    for each, result in zip(versions, results, strict=True):
        assert_right(result, expected_of(x, replace(each, zeros=None)))


@pytest.mark.skipif(INTERPRETED, reason="the interpreter is for one thread")
def test_several_threads_at_once(backend, device):
    codes = exact_codes((N, K), device=device)
    weight, inputs = weight_of(codes), [whole_numbers((m, K), HALF, device) for m in (3, 130) * 4]

    def work(x):
        with matmill.options(backend=backend):
            return [matmill.linear(x, weight) for _ in range(5)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            for result in results:
                assert_right(result, expected_of(x, codes))


def test_explain_and_tune_write_nothing(backend, device, own_cache):
    codes, x, c = exact_codes((N, K), device=device), whole_numbers((3, K), HALF, device), blank((3, N), HALF, device)
    weight = weight_of(codes)
    assert "uint4" in str(matmill.explain(x, weight.mT))
    assert matmill.tune(x, weight.mT, c=c, beta=0, out=c).backend == backend
    assert c.isnan().all() and torch.equal(weight.to_codes()[0], codes.codes)
    check(x, codes, weight, c=c, beta=0, out=c)


@st.composite
def random_edges(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    def size(most):
        return draw(st.integers(1, most))

    format, is_ragged = one_of(*FORMATS), draw(st.booleans())
    layouts = (("N", "T", "Nu", "Ns"), ("N", "Nu"), ("N", "T", "Nu", "Ts"), ("N", "T", "Nu"))
    batches = ((), ()) if is_ragged else one_of(((), ()), ((2,), ()), ((), (3,)), ((2, 3), (3,)), ((2,), (1,)))
    return Packed(
        format, tuple(draw(st.lists(st.integers(0, 20), min_size=1, max_size=4))) if is_ragged else size(70),
        size(140), one_of(size(300), 32 * size(12)), one_of(*GROUP_SIZES[format]),
        " ".join(one_of(*each) for each in layouts), one_of(HALF, F16, F32), one_of(HALF, F16, F32),
        one_of(None, F32, torch.float64), draw(st.booleans()), *batches,
        one_of("", "bias") if is_ragged else one_of("", "bias", "c", "bias c"), one_of(*ACTIVATIONS),
    )  # fmt: skip


def test_random_products(backend, device, request):
    """Outside the CPU, nearly each needs a kernel of its own."""

    @settings(max_examples=(150 if backend == "cpu" else 8) * (1 + request.config.getoption("--long")))
    @given(random_edges())
    def run(edge):
        note(str(edge))
        x, codes, layouts, keywords = edge.arguments(device)
        assert surroundings_intact(check(x, codes, guarded(codes, layouts), **keywords))

    run()
