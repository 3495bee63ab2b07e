"""What is particular to the fused layers on the CPU: their bits, their memory, and the kernels for rows."""

import itertools
import math

import pytest
import torch
from support.plans import forced_cpu, threads
from support.processes import output_of, start_python

import matmill
from matmill import _native
from matmill._call import expert_rows, loss_rows

GATE = {"limit": 3.0, "alpha": 1.702, "up_offset": 1.0}


def layouts(gate, up):
    """The same two weights, in every way that a model holds them."""
    halves, alternating = torch.cat([gate, up], -2), torch.stack([gate, up], -2).flatten(-3, -2)
    yield gate, up
    for turn in (lambda x: x, lambda x: x.mT.contiguous().mT):
        yield turn(halves).chunk(2, -2)
        yield turn(alternating).unflatten(-2, (-1, 2)).unbind(-2)


@pytest.mark.parametrize("isa", _native.CPU_ISAS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_on_the_main_path_a_gated_row_depends_on_neither_the_layout_nor_the_other_rows(isa, dtype):
    x, gate, up, bias = (torch.randn(size, dtype=dtype) / 4 for size in [(70, 600), (290, 600), (290, 600), 290])
    with forced_cpu(isa, main_path=True):
        whole = matmill.gated_linear(x, gate, up, gate_bias=bias, **GATE)
        for pair, rows in itertools.product(layouts(gate, up), (slice(7, 8), slice(3, 20), slice(1, 70))):
            assert torch.equal(matmill.gated_linear(x[rows], *pair, gate_bias=bias, **GATE), whole[rows])


@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize("format", [None, "int4"])
def test_the_bits_of_experts_do_not_depend_on_the_threads(tokens, format):
    x, gate, up, down = (torch.randn(size).bfloat16() for size in [(tokens, 512), *[(5, 384, 512)] * 2, (5, 512, 384)])
    weights, ids = (torch.rand(tokens, 5) * torch.arange(1, 6)).topk(3)
    if format:
        gate, up, down = (matmill.pack(each, format, symmetric=True) for each in (gate, up, down))
    for pair in [(gate, up)] if format else layouts(gate, up):
        results = []
        for count in (1, 2, 7):
            with threads(count):
                results.append(matmill.experts(x, ids, weights, *pair, down, **GATE))
        assert all(torch.equal(results[0], other) for other in results[1:])


def test_the_two_products_take_no_memory_of_the_results_size():
    code = """
        import re, torch, matmill
        def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
        torch.set_num_threads(2)
        x = torch.ones(4096, 64, dtype=torch.bfloat16)
        matmill.gated_linear(x[:8], x[:8], x[:8])
        before = peak()
        result = matmill.gated_linear(x, x, x.clone())
        print(peak() - before - result.nbytes // 2**20)
    """
    assert int(output_of(start_python(code)).split()[-1]) <= 14  # MiB; g in float32 is 64


def _through_every_row_function(dtype, tokens, choices, columns):
    torch.manual_seed(tokens)
    count, experts = tokens * choices, 4
    ids = torch.randint(-1, experts + 1, (choices, tokens)).T
    weights, x = torch.randn(choices, tokens).T, torch.randn(columns, tokens, dtype=dtype).T
    each, parts = torch.randn(tokens, choices, columns, dtype=dtype), torch.randn(2, count, columns, dtype=dtype)
    offsets, places = expert_rows.route(ids, experts)
    used = int(offsets[-1])
    each[(ids < 0) | (ids >= experts)] = parts[:, used:] = torch.nan
    slopes, out = torch.randn(count, 2, columns, dtype=dtype), torch.empty(count, columns, 2, dtype=dtype).mT
    exact = [offsets, places, expert_rows.gather(x, places)[:used], expert_rows.gather(each, places)[:used]]
    exact += [expert_rows.combine(each, ids, weights, dtype, experts), expert_rows.combine(parts, places, None, dtype)]
    dots = expert_rows.through_gate(*parts, slopes, weights, places, out)
    return [*exact, out[:used], parts[:, :used]], dots


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("sizes", [(0, 2, 5), (3, 0, 5), (3, 2, 0), (7, 3, 1), (50, 3, 1100)], ids=str)
def test_the_row_kernels_agree_with_the_indexing_that_other_devices_use(monkeypatch, dtype, sizes):
    with threads(3):
        results, dots = _through_every_row_function(dtype, *sizes)
    monkeypatch.setattr(expert_rows, "_is_on_cpu", lambda x: False)
    expected, expected_dots = _through_every_row_function(dtype, *sizes)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    torch.testing.assert_close(dots, expected_dots)


@pytest.mark.parametrize("isa", _native.CPU_ISAS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1,), (3, 37), (301, 333)], ids=str)
def test_gradients_are_rescaled_as_by_torch(isa, dtype, shape):
    sums = torch.randn(shape) * 10.0 ** torch.randint(-9, 7, shape)
    sums.view(-1)[1::50], sums.view(-1)[2::50] = math.nan, -math.inf
    expected = (sums * 0.3).to(dtype)
    with forced_cpu(isa, False), threads(3):
        found = [loss_rows.rescale(sums, 0.3, dtype, may_destroy) for may_destroy in (False, True)]
    torch.testing.assert_close(found, [expected] * 2, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("isa", _native.CPU_ISAS)
@pytest.mark.parametrize(("smoothing", "softcap"), [(0.0, None), (0.1, None), (0.1, 3.0), (0.0, 2.0**64)])
@pytest.mark.parametrize("columns", [1, 37, 50_257])
def test_the_kernel_for_logits_agrees_with_torchs_operations_in_float64(isa, smoothing, softcap, columns):
    """For a shard of a vocabulary. The last rows have masked classes, NaN and infinity."""
    z, target = torch.randn(11, columns) * 3, torch.randint(columns + 4, (11,))
    target[:4], target[6:] = torch.tensor([-100, columns + 1, 0, 2]), 0
    z[6] *= 1e4
    if softcap != 2.0**64:
        z[7, 1::2], z[8], z[9, -1], z[10, 0] = -math.inf, -math.inf, math.nan, math.inf
    criterion, factors = loss_rows.Criterion(-100, smoothing, softcap, 0.5, 2, columns + 4), torch.rand(2, 11)
    loss_rows.reduce(
        wide := z.double(), target, criterion, expected := torch.empty(3, 11).double(), factors.double(), wide
    )
    results = []
    for count in (1, 3):
        with forced_cpu(isa, False), threads(count):
            loss_rows.reduce(dz := z.clone(), target, criterion, found := torch.empty(3, 11), factors, dz)
        results.append((found, dz))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(found[:, :8].double(), expected[:, :8], rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(found[1:, 8:].double(), expected[1:, 8:], rtol=1e-6, atol=1e-6, equal_nan=True)
    torch.testing.assert_close(dz.double(), wide, rtol=1e-5, atol=1e-7, equal_nan=True)
