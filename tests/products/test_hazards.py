"""The sizes, layouts and numbers on which matrix libraries break, on every back end."""

import concurrent.futures
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from support.plans import check_every_plan, every_plan
from support.tensors import (
    FLOAT8S,
    HALF,
    HALVES,
    INTERPRETED,
    assert_right,
    blank,
    check,
    reference,
    surroundings_intact,
    whole_numbers,
)

import matmill

F32 = torch.float32


@pytest.mark.skipif(INTERPRETED, reason="the interpreter copies the whole storage")
def test_a_stride_past_2_to_the_31(device):
    """Only the pages that are touched get memory, on the CPU."""
    memory = torch.empty(2**32 + 2**16, dtype=HALF, device=device)
    a, b, out = (memory.as_strided((3, 64), (2**31 + 64, 1), 64 * i) for i in range(3))
    for x in (a, b):
        x.copy_(whole_numbers((3, 64), HALF, device))
    check_every_plan(a, b.mT)
    check_every_plan(a.mT, b)
    check_every_plan(a[:, None], b[:, :, None])
    check(a, whole_numbers((64, 64), HALF, device), out=out)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_an_operand_and_an_output_past_2_to_the_31_elements(backend):
    rows = 2**25 + 130
    a = torch.ones(rows, 64, dtype=HALF, device="cuda")
    a[-300:] = whole_numbers((300, 64), HALF, "cuda")
    for n in (1, 64):
        b = whole_numbers((64, n), HALF, "cuda", "T")
        for name, result in every_plan(a, b) if backend == "hopper" else [("", matmill.matmul(a, b))]:
            assert_right(result[-400:], reference(a[-400:], b), label=name)
            assert_right(result[:400], reference(a[:400], b), label=name)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize(("layout", "copy"), [("N", "aligned memory"), ("T", "aligned memory, transposed")])
def test_a_copy_past_2_to_the_31_elements(layout, copy, backend):
    rows, k = 2**22 + 131, 1031
    a = torch.ones((rows, k) if layout == "N" else (k, rows), dtype=torch.int8, device="cuda")
    a, b = a if layout == "N" else a.mT, whole_numbers((k, 80), torch.int8, "cuda", "T")
    ends = [slice(300), slice(2**31 // k - 150, 2**31 // k + 150), slice(-300, None)]
    for end in ends:
        a[end] = whole_numbers((300, k), torch.int8, "cuda")
    assert f"copy a to {copy}" in str(matmill.explain(a, b))
    result = matmill.matmul(a, b)
    for end in ends:
        assert_right(result[end], reference(a[end], b))


def test_an_operand_and_a_sum_past_2_to_the_31_elements_on_the_cpu():
    """NumPy's zeros take no memory until they are written."""
    a = np.zeros(2**31 + 4096, np.int8)
    a[0], a[2**31 - 1], a[-1] = 1, 2, 4
    assert matmill.matmul(a, a) == 21
    sums = matmill.matmul(a.reshape(-1, 4096), np.ones(4096, np.int8))
    assert (sums[[0, -2, -1]].tolist(), sums.sum()) == ([1, 2, 4], 7)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
def test_a_sum_past_2_to_the_31_elements(backend):
    """Triton takes it in 64 slices, of which the last starts past 2^31."""
    a = torch.zeros(2**31 + 2**26 + 77, dtype=HALF, device="cuda")
    a[0], a[2**31 - 1], a[2**31], a[-1] = 1, 2, 4, 8
    assert matmill.matmul(a, a).item() == 85


def test_a_batch_above_65535(device):
    for layout in ("N", "Nu"):
        a, b = whole_numbers((70001, 2, 8), HALF, device, layout), whole_numbers((70001, 8, 3), HALF, device, layout)
        check_every_plan(a, b)


def test_k_of_zero_gives_the_epilogue_of_zeros(device):
    a, b = torch.empty(5, 0, dtype=HALF, device=device), torch.empty(0, 8, dtype=HALF, device=device)
    c, bias = whole_numbers((5, 8), HALF, device), whole_numbers((8,), HALF, device)
    check_every_plan(a, b, c=c, bias=bias, activation="relu", out=blank((5, 8), HALF, device))


@pytest.mark.parametrize("stride", [0, 1, 3, 2**40 + 1])
def test_an_axis_of_length_1_may_have_any_stride(stride, device):
    x, w = whole_numbers((64,), HALF, device), whole_numbers((64, 64), HALF, device)
    row = x.as_strided((1, 1, 64), (stride, stride, 1))
    check(row, w)
    check(w, row.mT)
    check(row.mT, row)
    assert str(matmill.explain(row, w)) == str(matmill.explain(x[None], w))


def test_expanded_sliced_and_overlapping_operands(device):
    x = whole_numbers((140, 129), HALF, device)
    check_every_plan(x[::2, 1:], x[:128, 3:])
    check_every_plan(x[:1, :128].expand(70, 128), x[:128, :1].expand(128, 70))
    check_every_plan(x[0].unfold(0, 64, 8), x[:64])


@pytest.mark.parametrize("m", [1, 16, 256])
@pytest.mark.parametrize("moved", ["a", "b", "c", "out"])
def test_the_same_shapes_from_a_pointer_that_is_off_by_one(moved, m, device):
    shapes = {"a": (m, 128), "b": (128, 256), "c": (m, 256), "out": (m, 256)}
    for offset in (0, 1):
        tensors = {
            name: whole_numbers((math.prod(shape) + 1,), HALF, device)[offset if name == moved else 0 :][
                : math.prod(shape)
            ]
            for name, shape in shapes.items()
        }
        check(**{name: x.view(shapes[name]) for name, x in tensors.items()})


@pytest.mark.parametrize("size", [8, 384])
def test_out_may_be_or_overlap_any_input(size, device):
    def fresh():
        return (whole_numbers((size + 1, size), HALF, device, limit=1) for _ in range(3))

    for choose in (lambda x: x[:-1], lambda x: x[1:], lambda x: x[:-1].mT):
        for index in range(3):
            a, b, c = tensors = list(fresh())
            out = choose(tensors[index])
            assert check(a[:-1], b[:-1], c=c[:-1], out=out) is out
    a, b, c = fresh()
    check(a[:-1], b[:-1], bias=c[0], out=c[:-1])


def test_out_may_be_c_in_every_plan(device):
    a, b = whole_numbers((300, 1024), HALF, device, limit=1), whole_numbers((1024, 264), HALF, device, limit=1)
    for rows in (2, 300):
        start = whole_numbers((rows, 264), HALF, device)
        c = blank((rows, 264), HALF, device)
        for name, result in every_plan(a[:rows], b, c=c, out=c, prepare=lambda out, start=start: out.copy_(start)):
            assert_right(result, reference(a[:rows], b, c=start), label=name)
            assert surroundings_intact(c)


def test_an_out_whose_axes_interleave_without_meeting(device):
    out = torch.zeros(8, dtype=HALF, device=device).as_strided((2, 3), (3, 2))
    check(whole_numbers((2, 8), HALF, device), whole_numbers((8, 3), HALF, device), out=out)


def test_c_is_not_read_when_beta_is_zero(device):
    a = whole_numbers((64, 64), HALF, device)
    c = blank((64, 64), HALF, device)
    assert_right(matmill.matmul(a, a, c=c, beta=0, out=c), reference(a, a))


@pytest.mark.parametrize("m", [3, 140])
@pytest.mark.parametrize("dtype", [HALF, F32], ids=str)
def test_nan_and_infinity_stay_in_their_row_or_column(dtype, m, device):
    a, b = whole_numbers((m, 520), dtype, device), whole_numbers((520, 150), dtype, device, "T")
    a[1, 519], a[2, 0], b[7, 149] = math.nan, math.inf, -math.inf
    check_every_plan(a, b, activation="relu")


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_long_sums_keep_float32_accuracy(dtype, device):
    a, b = torch.rand(4, 65536, device=device).to(dtype), torch.rand(65536, 24, device=device).to(dtype)
    for name, result in every_plan(a, b, out_dtype=F32):
        # The tensor cores cut off where they could round, so a sum of positive terms drifts by half a step each time.
        assert ((result / reference(a, b) - 1).abs() < 5e-4).all(), name
    check_every_plan(
        whole_numbers((4, 65536), dtype, device).abs(), whole_numbers((65536, 24), dtype, device).abs(), out_dtype=F32
    )


def test_partial_sums_beyond_float16_cancel(device):
    a = torch.full((4, 4096), 64.0, dtype=torch.float16, device=device)
    b = torch.full((4096, 24), 32.0, dtype=torch.float16, device=device)
    b[2048:] = -32
    b[0] = 33
    for name, result in every_plan(a, b):
        assert (result == 64).all(), name


@pytest.mark.parametrize("size", [2, 256])
def test_float32_is_not_rounded_to_tf32(size, device):
    a = 1 + torch.randint(0, 2**10, (size, 256), device=device) * 2.0**-23
    check_every_plan(a, torch.eye(256, device=device))


@pytest.mark.parametrize("m", [1, 40])
def test_int8_is_exact_at_its_extremes_and_past_2_to_the_24(m, device):
    extremes = torch.tensor([-128, -128, 127], dtype=torch.int8, device=device)
    a = extremes[torch.randint(0, 3, (m, 20000), device=device)]
    b = extremes[torch.randint(0, 3, (20000, 33), device=device)]
    assert reference(a, b).min() > 2**24
    check_every_plan(a, b)


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_long_positive_float8_sums_are_accurate(dtype, device):
    a, b = torch.rand(70, 16384, device=device).to(dtype), torch.rand(40, 16384, device=device).to(dtype).mT
    for name, result in every_plan(a, b, out_dtype=F32):
        # Hopper's tensor cores cut off a sum of 128 such terms by 5e-4. Left to them, the whole would be off by 25%.
        assert ((result / reference(a, b) - 1).abs() < 1e-3).all(), name


@pytest.mark.skipif(INTERPRETED, reason="the interpreter is for one thread")
def test_several_threads_at_once(backend, device):
    """On a GPU, each new thread starts without a CUDA context."""
    pairs = [
        (whole_numbers((m, 200), HALF, device), whole_numbers((200, 136), HALF, device)) for m in range(1, 300, 19)
    ]

    def work(pair):
        with matmill.options(backend=backend):
            return [matmill.matmul(*pair) for _ in range(5)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for pair, results in zip(pairs, pool.map(work, pairs), strict=True):
            for result in results:
                assert_right(result, reference(*pair))


def test_100000_shapes_take_bounded_memory_on_the_cpu():
    def resident_pages():
        return int(Path("/proc/self/statm").read_text().split()[1])

    x = torch.ones(50, 50)
    for m in range(1, 51):
        if m == 11:
            before = resident_pages()
        for k in range(1, 51):
            a, b = x[:m, :k], x[:k]
            for n in range(1, 51):
                result = matmill.matmul(a, b[:, :n])
    assert (result == 50).all() and resident_pages() - before < 512


def test_writing_out_moves_its_version_counter(device):
    weight = torch.ones(8, 8, device=device, requires_grad=True)
    saved = torch.ones(8, 8, device=device)
    loss = (weight * saved).sum()
    matmill.matmul(weight.detach(), weight.detach(), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode_and_lazy_negation(device):
    with torch.inference_mode():
        a = whole_numbers((8, 8), F32, device)
        check(a, a, out=torch.empty_like(a))
    b = whole_numbers((8, 8), F32, device)
    check(torch._neg_view(b), b)


@pytest.mark.parametrize(("a_scale", "b_scale"), [(1e-37, 1e30), (1e30, 1e-37), (3.4e38, 1e-30), (1, 1)])
def test_float32_stays_accurate_at_the_ends_of_its_range(a_scale, b_scale, device):
    a, b = (torch.rand(160, 96, device=device) / 2 + 0.5) * a_scale, torch.rand(96, 136, device=device) * b_scale
    a[0, 0] = a_scale
    for name, result in every_plan(a, b):
        assert ((result / reference(a, b) - 1).abs() < 2e-6).all(), name
