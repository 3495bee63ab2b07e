"""What is particular to the CPU back end: its paths, threads and memory."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.native_builds import EXTENSIONS
from support.plans import check_every_plan, every_plan, forced_cpu, threads
from support.processes import output_of, start_python
from support.tensors import DTYPES, whole_numbers
from typer.testing import CliRunner

import matmill
from matmill import _cli, _native

# The path, then the batch, M, N and K, and the layouts of a and b. Each is enough work for several threads.
SHAPES = [
    ("blocked", 1, 301, 611, 1100, "NN"),
    ("blocked", 3, 70, 90, 300, "TT"),
    ("blocked", 1, 17, 700, 1100, "NT"),
    ("skinny-along", 1, 5, 1001, 4200, "NT"),
    ("skinny-along", 1, 1001, 3, 700, "NN"),
    ("skinny-across", 2, 7, 1001, 701, "NN"),
    ("skinny-across", 1, 1001, 2, 700, "TN"),
    ("small", 301, 13, 11, 37, "NN"),
]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, shape)))
every_8_bit_type = pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
every_block = pytest.mark.parametrize(
    "block", [block for block in itertools.product([1, 128, None], repeat=2) if block != (1, 1)], ids=str
)
every_isa = pytest.mark.parametrize("isa", _native.CPU_ISAS)


# Those that extend another change its main path for some types, and a plan names them only there.
WHOLE_ISAS = [isa for isa in _native.CPU_ISAS if isa not in EXTENSIONS]


def operands(shape, make):
    _, batch, m, n, k, layouts = shape
    sizes = zip([(m, k), (k, n)], layouts, strict=True)
    return [make((batch, *size)) if layout == "N" else make((batch, *size[::-1])).mT for size, layout in sizes]


@every_shape
def test_explain_and_every_plan_name_the_path_and_the_instruction_set(shape):
    a, b = operands(shape, torch.ones)
    assert str(matmill.explain(a, b)).startswith(f"cpu: {shape[0]} {WHOLE_ISAS[0]},")
    names = {f"{path} {isa}" for path in (shape[0], "blocked") for isa in WHOLE_ISAS}
    assert {name for name, _ in every_plan(a, b)} == names


def test_info_lists_the_instruction_sets():
    assert ", ".join(_native.CPU_ISAS) in CliRunner().invoke(_cli.app, ["info"]).output


def test_an_instruction_set_that_the_cpu_lacks_cannot_be_forced():
    with pytest.raises(ValueError, match="CPU_ISAS"):
        _native.force_cpu("avx2" if "neon" in _native.CPU_ISAS else "neon", False)


@every_shape
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_is_exact_on_every_path(shape, dtype):
    a, b = operands(shape, lambda size: whole_numbers(size, dtype, "cpu"))
    check_every_plan(a, b)


@every_shape
def test_the_bits_do_not_depend_on_the_threads(shape):
    a, b = operands(shape, torch.randn)
    results = []
    for count in (1, 2, 3, 7):
        with threads(count):
            results.append(dict(every_plan(a, b, alpha=0.1, bias=torch.ones(1), activation="gelu")))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("path", "sizes", "layouts"),
    [
        *itertools.product(["tiny"], [(1, 1, 8), (2, 2, 5)], ["NN", "TT"]),
        *itertools.product(["tiny-along"], [(1, 1, 64), (2, 3, 100)], ["NT"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_tiny_product_has_the_same_bits_in_a_batch_of_any_size(path, sizes, layouts, dtype):
    a, b = operands(("", 3 * 1001, *sizes, layouts), lambda size: torch.randn(size, dtype=dtype))
    a, b, bias = a.unflatten(0, (3, -1))[:, 1:], b.unflatten(0, (3, -1))[:, 1:], torch.randn(sizes[1], dtype=dtype)
    assert str(matmill.explain(a, b)).startswith(f"cpu: {path} ")
    few = [matmill.matmul(x, y, bias=bias) for x, y in zip(a.split(10, 1), b.split(10, 1), strict=True)]
    for count in (1, 3):
        with threads(count):
            assert torch.equal(matmill.matmul(a, b, bias=bias), torch.cat(few, 1))


@pytest.mark.parametrize("sizes", [(1, 1, 3), (1, 1, 70), (3, 2, 5), (3, 2, 70), (9, 11, 13)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_nan_stays_in_its_product_of_a_dense_batch(sizes, dtype):
    """A vector that is read from one product runs on into the next."""
    a, b = operands(("", 1003, *sizes, "NT"), lambda size: whole_numbers(size, dtype, "cpu"))
    a[1::3], b[1::3] = torch.nan, torch.inf
    expected = (a.double() @ b.double()).to(dtype)
    for name, result in every_plan(a, b):
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True, msg=name)


@pytest.mark.parametrize("sizes", [(1, 60, 128), (64, 1, 128), (2, 32, 128)], ids=str)
def test_a_batch_of_matrices_times_vectors_reads_the_matrices_in_place(sizes):
    assert " tiny" not in str(matmill.explain(*operands(("", 32, *sizes, "NT"), torch.ones)))


@pytest.mark.parametrize("isa", sorted({"amx", "avx512bf16"} & set(_native.CPU_ISAS)))
def test_an_extension_takes_all_but_the_smallest_bfloat16_matrices(isa):
    with forced_cpu(isa, False):
        plans = [str(matmill.explain(*2 * [torch.ones(100, n, n, dtype=torch.bfloat16)])) for n in (10, 12)]
    assert [plan.split(",")[0] for plan in plans] == ["cpu: small avx512", f"cpu: small {isa}"]


LONG_SUMS = [
    ("skinny-across", 1, 4, 16, 14_336, "NN"),
    ("skinny-across", 1, 4, 16, 2_000_000, "NN"),
    ("skinny-across", 2, 19, 2, 300_001, "TN"),
    ("skinny-along", 1, 3, 5, 1_000_001, "NT"),
    ("blocked", 1, 13, 14, 600_001, "TT"),
]


@pytest.mark.parametrize("shape", LONG_SUMS, ids=lambda shape: "-".join(map(str, shape)))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e4m3fn], ids=str)
def test_the_error_does_not_grow_with_k(shape, dtype):
    torch.manual_seed(0)
    a, b = operands(shape, lambda size: torch.rand(size).to(dtype))  # of one sign, where rounding errors add up most
    expected = a.double() @ b.double()
    results = dict(every_plan(a, b, out_dtype=torch.float32))
    assert f"{shape[0]} {WHOLE_ISAS[0]}" in results
    for name, result in results.items():
        assert (result - expected).norm() / expected.norm() < 1.5e-7, name


@pytest.mark.parametrize("layouts", ["NN", "NT"])
@pytest.mark.parametrize(
    ("dtype", "large", "scaled"),
    [(torch.bfloat16, 2.0**40, False), (torch.float64, 2.0**69, False), (torch.int8, 2.0**40, True)],
)
def test_a_large_first_term_does_not_swallow_the_others(layouts, dtype, large, scaled):
    """Each 32,768 ones are a quarter of its last bit. Those that come with it are lost, but are as little."""
    k = 17 * 2**15
    a, b = operands(("", 1, 2, 3, k, layouts), lambda size: torch.ones(size, dtype=dtype))
    keywords = {"a_scale": torch.ones(1, k // 128)} if scaled else {}
    (keywords["a_scale"] if scaled else a)[..., 0] = large / 128 if scaled else large
    for name, result in every_plan(a, b, out_dtype=torch.promote_types(dtype, torch.float32), **keywords):
        assert (result == large + 2**19).all(), name


@pytest.mark.parametrize("layouts", ["NN", "NT"])
def test_a_long_sum_keeps_infinity_and_nan(layouts):
    a, b = operands(("", 1, 4, 5, 70_000, layouts), torch.ones)
    a[0, :3, 0], a[0, 1, -1], a[0, 2, 0] = torch.inf, -torch.inf, -torch.inf
    expected = torch.tensor([torch.inf, torch.nan, -torch.inf, 70_000])[None, :, None].expand(1, 4, 5)
    for name, result in every_plan(a, b):
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True, msg=name)


def test_a_long_sum_has_the_same_bits_on_any_threads_and_beside_any_rows():
    x, weight = torch.randn(70, 33_000), torch.randn(300, 33_000)
    with matmill.options(batch_invariant=True):
        whole = matmill.linear(x, weight)
        torch.testing.assert_close(whole, x @ weight.T, rtol=0, atol=0.01)
        for count, rows in [(1, slice(None)), (3, slice(7, 8)), (7, slice(3, 20))]:
            with threads(count):
                assert torch.equal(matmill.linear(x[rows], weight), whole[rows])


@every_shape
@pytest.mark.parametrize("addend", ["c", "bias"])
@pytest.mark.parametrize("main_path", [False, True])
def test_out_may_be_an_addend(shape, addend, main_path):
    a, b = operands(shape, lambda size: whole_numbers(size, torch.float32, "cpu"))
    out = whole_numbers(shape[1:4], torch.float32, "cpu")
    expected = a @ b + out
    with forced_cpu(_native.CPU_ISAS[0], main_path):
        assert torch.equal(matmill.matmul(a, b, out=out, **{addend: out}), expected)


@every_isa
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_on_the_main_path_a_row_does_not_depend_on_the_others(isa, dtype):
    x, weight, bias = (torch.randn(size, dtype=dtype) for size in [(150, 1300), (333, 1300), 333])
    with forced_cpu(isa, main_path=True):
        whole = matmill.linear(x, weight, bias, activation="silu")
        for rows in (slice(7, 8), slice(3, 8), slice(100, 117), slice(1, 90)):
            assert torch.equal(matmill.linear(x[rows], weight, bias, activation="silu"), whole[rows])


@every_shape
@every_8_bit_type
@pytest.mark.parametrize("blocks", [((1, None), (None, 1)), ((1, 128), (128, 128)), ((128, None), (128, 1))], ids=str)
def test_scaled_bits_do_not_depend_on_the_threads(shape, dtype, blocks):
    a, b = operands(shape, lambda size: (20 * torch.randn(size)).to(dtype))
    a_scale, b_scale = (
        torch.rand_like(matmill.quantize(x.float(), dtype, block)[1]) for x, block in zip((a, b), blocks, strict=True)
    )
    results = []
    for count in (1, 2, 7):
        with threads(count):
            results.append(dict(every_plan(a, b, a_scale=a_scale, b_scale=b_scale, out_dtype=torch.float32)))
    assert f"{shape[0]} {WHOLE_ISAS[0]}" in results[0]
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


@every_isa
@every_8_bit_type
@pytest.mark.parametrize("x_block", [(1, None), (1, 128)], ids=str)
@pytest.mark.parametrize("weight_block", [(1, None), (1, 128), (128, 128)], ids=str)
def test_on_the_main_path_a_scaled_row_does_not_depend_on_the_others(isa, dtype, x_block, weight_block):
    x, x_scale = matmill.quantize(torch.randn(150, 1300), dtype, x_block)
    weight, weight_scale = matmill.quantize(torch.randn(333, 1300), dtype, weight_block)

    def product(rows):
        scales = {"a_scale": x_scale[rows], "b_scale": weight_scale.T}
        return matmill.matmul(x[rows], weight.T, alpha=0.3, out_dtype=torch.float32, **scales)

    with forced_cpu(isa, main_path=True):
        whole = product(slice(None))
        for rows in (slice(7, 8), slice(3, 8), slice(100, 117), slice(1, 90)):
            assert torch.equal(product(rows), whole[rows])


@every_shape
@pytest.mark.parametrize("out_layout", ["N", "T"])
def test_alpha_multiplies_a_scale_first(shape, out_layout):
    a, b = operands(shape, lambda size: torch.randint(-128, 128, size, dtype=torch.int8))
    _, batch, m, n, _, _ = shape
    a_scale, b_scale = torch.rand(m, 1), torch.rand(1, n)
    out = torch.empty(batch, m, n) if out_layout == "N" else torch.empty(batch, n, m).mT
    expected = (a.double() @ b.double()).float() * ((0.3 * a_scale) * b_scale)
    for name, result in every_plan(a, b, alpha=0.3, a_scale=a_scale, b_scale=b_scale, out=out):
        assert torch.equal(result, expected), name


def quantized_by_torch(x, dtype, block):
    top = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    (m, n), (height, width) = x.shape, (extent or length for extent, length in zip(block, x.shape, strict=True))
    padded = torch.nn.functional.pad(x.float(), (0, -n % width, 0, -m % height))
    blocks = padded.reshape(-1, height, padded.shape[1] // width, width)
    scale = (blocks.abs().amax((1, 3), keepdim=True) / top).clamp(min=2.0**-126)
    q = (blocks / scale).clamp(-top, top).reshape(padded.shape)[:m, :n]
    return (q if dtype.is_floating_point else q.round()).to(dtype), scale[:, 0, :, 0]


@every_block
@pytest.mark.parametrize("size", [(300, 1100), (1, 200_001), (70_001, 3)], ids=str)
@pytest.mark.parametrize(
    ("source", "dtype"),
    [(torch.bfloat16, torch.int8), (torch.float32, torch.float8_e4m3fn), (torch.float64, torch.float8_e5m2)],
    ids=str,
)
def test_quantize_has_the_bits_of_torch_on_any_threads(block, size, source, dtype):
    x = (torch.randn(size) * torch.randn(size).mul(4).exp()).to(source)
    expected, expected_scale = quantized_by_torch(x, dtype, block)
    for isa, count, view in itertools.product(_native.CPU_ISAS, (1, 3), (x, x.T.contiguous().T)):
        with forced_cpu(isa), threads(count):
            q, scale = matmill.quantize(view, dtype, block)
        assert torch.equal(scale, expected_scale)
        assert torch.equal(q.view(torch.int8), expected.view(torch.int8))


@every_shape
def test_int8_is_exact_at_its_extremes(shape):
    check_every_plan(*operands(shape, lambda size: torch.where(torch.rand(size) < 0.99, -128, 127).to(torch.int8)))


@pytest.mark.parametrize("layouts", ["NN", "NT", "TN"])
@pytest.mark.parametrize("m", [2, 20])
def test_offsets_past_2_to_the_31(tmp_path, m, layouts):
    memory = np.memmap(tmp_path / "sparse", np.int8, "w+", shape=2**33)
    starts = iter(range(0, 3000, 1000))

    def spread(size):
        x = np.lib.stride_tricks.as_strided(memory[next(starts) :], size[1:], (2**32 // (size[1] - 1), 1))
        x[...] = np.random.default_rng(0).integers(-1, 2, x.shape)
        return x

    a = spread((1, m, 70)) if layouts[0] == "N" else spread((1, 70, m)).T
    b = spread((1, 70, 90)) if layouts[1] == "N" else spread((1, 90, 70)).T
    out = spread((1, m, 90))
    for isa in _native.CPU_ISAS:
        out[...] = 111
        with forced_cpu(isa):
            matmill.matmul(a, b, out=out)
        np.testing.assert_array_equal(out, a.astype(int) @ b.astype(int))


def test_threads_may_call_at_once():
    pairs = [operands(shape, torch.randn) for shape in SHAPES]
    expected = [matmill.matmul(a, b) for a, b in pairs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: matmill.matmul(*pair), pairs * 4))
    torch.testing.assert_close(results, expected * 4, rtol=0, atol=0)


def test_memory_does_not_grow_with_the_operands():
    code = """
        import re, torch, matmill
        def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
        torch.set_num_threads(2)
        a, out = (torch.ones(size, dtype=torch.bfloat16) for size in [(3000, 3000), (3000, 3000)])
        matmill.matmul(a[:8, :8], a[:8, :8])
        before = peak()
        matmill.matmul(a, a.T, out=out)
        matmill.matmul(a[:3], a, out=out[:3])
        print(peak() - before)
    """
    assert int(output_of(start_python(code)).split()[-1]) <= 14  # MiB; one operand in float32 is 34


def test_scales_and_quantize_need_no_memory_of_an_operands_size():
    code = """
        import re, torch, matmill
        def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
        torch.set_num_threads(2)
        x, out = (torch.ones(3000, 3000, dtype=torch.bfloat16) for _ in range(2))
        matmill.quantize(x[:8, :8], torch.int8)
        before = peak()
        kept = [matmill.quantize(x.T, torch.int8, (None, None)), matmill.quantize(x, torch.int8, (1, 128))]
        quantized, (q, scale) = peak(), kept[1]
        matmill.linear(q, q, x_scale=scale, weight_scale=scale, out=out)
        print(quantized - before - 2 * q.numel() // 2**20, peak() - quantized)
    """
    quantizing, multiplying = map(int, output_of(start_python(code)).split()[-2:])
    assert quantizing <= 6  # MiB; x in float32 is 34
    assert multiplying <= 14


def test_a_product_that_needs_few_threads_does_not_end_the_others():
    code = """
        import os, numpy, torch, matmill
        torch.set_num_threads(8)
        large, middling = numpy.ones((300, 300), "float32"), numpy.ones((70, 70), "float32")
        matmill.matmul(large, large)
        before = set(os.listdir("/proc/self/task"))
        matmill.matmul(middling, middling)
        matmill.matmul(large, large)
        print("new threads", len(set(os.listdir("/proc/self/task")) - before))
    """
    assert "new threads 0" in output_of(start_python(code))
