"""A thin product reads its unaligned large factor in place, wherever each of its rows or columns starts."""

import itertools

import pytest
import torch
from support.plans import H100, call_of, problem_of, problem_of_call
from support.tensors import assert_right, blank, reference, surroundings_intact, whole_numbers

from matmill._backends.hopper.unaligned import Unaligned
from matmill._call import runtime
from matmill._planner import loading, ranking

BF16 = torch.bfloat16


def meta(*shape):
    return torch.empty(shape, dtype=BF16, device="meta")


@pytest.mark.parametrize(
    ("a", "b", "is_in_place"),
    [
        (meta(64, 1201, 1201).mT, meta(64, 1201, 64), True),
        (meta(32, 16, 1540), meta(32, 2000, 1540).mT, True),
        (meta(64, 1200, 1200).mT, meta(64, 1200, 64), False),
        (meta(4095, 4095), meta(4095, 4095).mT, False),
        (meta(1000, 8191), meta(8191, 64), False),  # too few tiles
    ],
    ids=range(5),
)
def test_it_is_chosen_where_the_copy_would_take_most_of_the_time(a, b, is_in_place):
    assert ranking.choose(problem_of(a, b), H100)._configuration.startswith("unaligned") == is_in_place


def between_nans(shape, is_transposed, start, gap, dtype):
    """Its first element lies `start` elements after an aligned address, and its lines lie `gap` elements apart."""
    *batch, lines, length = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
    memory = torch.full((*batch, lines + 4, length + gap), torch.nan, dtype=dtype, device="cuda")
    x = memory.as_strided((*batch, lines, length), memory.stride(), start)
    x.copy_(torch.randint(-3, 4, x.shape, device="cuda"))
    return x.mT if is_transposed else x


def its_results(a, b, **keywords):
    call = call_of(a, b, **keywords)
    problem, machine = problem_of_call(call), loading.machine_of(0)
    plans = [each.plan(problem, machine) for each in Unaligned.candidates(problem, machine)]
    assert plans
    loading.load_kernels(plans, 0)
    for plan in plans:
        keywords["out"].fill_(torch.nan)
        yield plan._configuration, runtime.multiply(call, loading.load(plan, 0))


def check_its_plans(a, b, **keywords):
    expected = reference(a, b, **keywords)
    for name, out in its_results(a, b, **keywords):
        assert_right(out, expected, keywords.get("activation"), name)
        assert surroundings_intact(out), name


@pytest.mark.gpu
@pytest.mark.parametrize("is_tall", [False, True])
@pytest.mark.parametrize(("a_is_transposed", "b_is_transposed"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("thins", [(2, 31), (33, 64), (96, 97, 129)], ids=str)
def test_every_start_and_gap(thins, a_is_transposed, b_is_transposed, is_tall):
    lengths = itertools.cycle([(257, 2), (255, 63), (384, 64), (131, 65), (193, 129), (263, 391), (135, 7)])
    for thin, gap in itertools.product(thins, range(8)):
        long, k = next(lengths)
        m, n = (long, thin) if is_tall else (thin, long)
        a = between_nans((2, m, k), a_is_transposed, 1 + gap % 7, gap, BF16)
        b = between_nans((2, k, n), b_is_transposed, 7 - gap % 7, 7 - gap, BF16)
        check_its_plans(a, b, out=blank((2, m, n), BF16, "cuda", "Nu"))


@pytest.mark.gpu
@pytest.mark.parametrize(("layouts", "m", "n"), [("Tu N", 391, 96), ("N Tu", 40, 264), ("T Nu", 24, 264)])
def test_an_aligned_thin_factor_broadcasting_and_an_epilogue(layouts, m, n):
    dtype, (of_a, of_b) = torch.float16, layouts.split()
    a, b = whole_numbers((2, 1, m, 333), dtype, "cuda", of_a), whole_numbers((3, 333, n), dtype, "cuda", of_b)
    c, bias = whole_numbers((2, 3, m, n), dtype, "cuda"), whole_numbers((n,), dtype, "cuda")
    check_its_plans(a, b, c=c, bias=bias, alpha=0.5, beta=-2, activation="relu", out=blank(c.shape, dtype, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "layout"), [((1, 301), "Nu"), ((391, 1), "Tu")], ids=["row", "column"])
def test_an_expanded_factor(shape, layout):
    a, b = whole_numbers(shape, BF16, "cuda", layout).expand(391, 301), whole_numbers((301, 40), BF16, "cuda")
    check_its_plans(a, b, out=blank((391, 40), BF16, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("is_transposed", [False, True])
def test_strides_past_2_to_the_31(is_transposed):
    memory = torch.empty(2**32 + 2**16, dtype=BF16, device="cuda")
    large, thin = (memory.as_strided((3, length), (2**31 + 3, 1), start) for length, start in ((135, 1), (133, 201)))
    for x in (large, thin):
        x.copy_(whole_numbers(x.shape, BF16, "cuda"))
    a, b = (large.mT, thin[:, :24]) if is_transposed else (large[:, :133], thin[:2].mT)
    check_its_plans(a, b, out=blank((len(a), b.shape[1]), BF16, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_factor_and_a_result_past_2_to_the_31_elements(is_transposed):
    rows, k, n = 2**26 + 131, 35, 32
    a = torch.ones((k, rows) if is_transposed else (rows, k), dtype=BF16, device="cuda")
    a, b = a.mT if is_transposed else a, whole_numbers((k, n), BF16, "cuda", "Tu")
    ends = [slice(300), slice(2**31 // k - 150, 2**31 // k + 150), slice(-300, None)]
    for end in ends:
        a[end] = whole_numbers((300, k), BF16, "cuda")
    for name, out in its_results(a, b, out=a.new_empty(rows, n)):
        for end in ends:
            assert_right(out[end], reference(a[end], b), label=name)


@pytest.mark.gpu
@pytest.mark.parametrize("layouts", ["Nu Tu", "Tu Nu"])
def test_a_long_sum_keeps_the_accuracy_of_float32(layouts):
    (m, n, k), (of_a, of_b) = (131, 23, 65537), layouts.split()
    a, b = whole_numbers((m, k), BF16, "cuda", of_a), whole_numbers((k, n), BF16, "cuda", of_b)
    out = blank((m, n), torch.float32, "cuda")
    check_its_plans(a.abs_(), b.abs_(), out=out)
    for name, result in its_results(a.uniform_(), b.uniform_(), out=out):
        assert ((result / reference(a, b) - 1).abs() < 5e-4).all(), name  # the tensor cores cut off, and do not round
