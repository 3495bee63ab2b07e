"""The single wgmma tile. The layouts here are the formulas of docs/wgmma.md, element by element."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import matmill
from matmill._call.call import Call
from matmill._cli.bench import measure
from matmill._cli.bench.case import WrongResultError
from matmill._cli.bench.suites import SUITES
from matmill._plan.machine import Machine
from matmill._plan.plan import Loaded, program_of
from matmill._plan.slots import Encoder
from matmill._planner import loading
from matmill.compat import wgmma

operator = torch.ops.wgmma.wgmma
on_each_device = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def grid(rows, columns):
    return torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")


def scattered(x, offsets):
    flat = torch.empty(x.numel(), dtype=x.dtype)
    flat[offsets] = x
    return flat.view(x.shape)


def packed_a(a):
    m, k = grid(64, 16)
    return scattered(a, m // 8 * 128 + k // 8 * 64 + m % 8 * 8 + k % 8)


def packed_b(b):
    k, n = grid(16, 256)
    return scattered(b, k // 8 * 2048 + n // 8 * 64 + n % 8 * 8 + k % 8)


def in_registers(product):
    t, i = grid(128, 128)
    return product[16 * (t // 32) + 8 * (i // 2 % 2) + t % 32 // 4, 8 * (i // 4) + 2 * (t % 4) + i % 2].view(64, 256)


def example(place):
    """The sums are exact in float32, but most need rounding to bfloat16, many of them from a tie."""
    a, b = (torch.randint(-20, 21, shape).bfloat16() for shape in ((64, 16), (16, 256)))
    return packed_a(a).to(place), packed_b(b).to(place), in_registers(a.double() @ b.double()).bfloat16().to(place)


def test_the_three_layouts():
    a, b, product = (torch.randperm(m * n).view(m, n) for m, n in ((64, 16), (16, 256), (64, 256)))
    assert torch.equal(wgmma.pack_a(a), packed_a(a))
    assert torch.equal(wgmma.pack_b(b.T.contiguous().T), packed_b(b))
    assert torch.equal(wgmma.unpack_result(in_registers(product)), product)


@on_each_device
def test_each_sum_is_rounded_once_and_in_its_place(place):
    a, b, expected = example(place)
    result = operator(a, b)
    assert (result.dtype, result.is_contiguous()) == (torch.bfloat16, True)
    assert torch.equal(result, expected)


@on_each_device
def test_normal_values_and_a_nan(place):
    a, b = (torch.randn(shape).div(4).bfloat16() for shape in ((64, 16), (16, 256)))
    a[37, 9] = torch.nan
    result = wgmma.unpack_result(operator(wgmma.pack_a(a.to(place)), wgmma.pack_b(b.to(place))))
    torch.testing.assert_close(result.cpu().double(), a.double() @ b.double(), rtol=2**-8, atol=1e-5, equal_nan=True)


@on_each_device
@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat_interleave(2, 1)[:, ::2],
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
        lambda x: torch._neg_view(-x),
        lambda x: torch.nn.Parameter(x, requires_grad=False),
    ],
    ids=["transposed", "with gaps", "unaligned", "lazily negated", "parameter"],
)
def test_only_the_values_of_an_operand_count(disguise, place):
    a, b, expected = example(place)
    assert torch.equal(operator(disguise(a), b), expected)
    assert torch.equal(operator(a, disguise(b)), expected)


@on_each_device
def test_modes_and_options_change_nothing(place):
    a, b, expected = example(place)
    for context in (torch.inference_mode(), torch.autocast(place, torch.float16), matmill.options(backend="triton")):
        with context:
            assert torch.equal(operator(a, b), expected)


@pytest.mark.parametrize("place", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bad_operands(place):
    a, b, _ = example(place)
    with pytest.raises(ValueError, match=r"a has shape \(32, 16\), but must have \(64, 16\)"):
        operator(a[:32], b)
    with pytest.raises(ValueError, match=r"b has shape \(256, 16\), but must have \(16, 256\)"):
        operator(a, b.T)
    for operands in ((a.half(), b), (a, b.half()), (a.half(), b.half())):
        with pytest.raises(TypeError, match=r"float16.*both must be torch\.bfloat16"):
            operator(*operands)
    other = example("meta" if place == "cpu" else "cpu")
    for operands in ((a, other[1]), (other[0], b)):
        with pytest.raises(ValueError, match="must be on one device"):
            operator(*operands)


def test_bad_matrices_to_pack():
    with pytest.raises(ValueError, match=r"b has shape \(256, 16\)"):
        wgmma.pack_b(torch.zeros(256, 16))
    with pytest.raises(ValueError, match=r"result has shape \(128, 128\)"):
        wgmma.unpack_result(torch.zeros(128, 128))
    with pytest.raises(TypeError, match=r"a is a ndarray, but must be a torch\.Tensor"):
        wgmma.pack_a(torch.zeros(64, 16).numpy())


def test_another_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(loading, "machine_of", lambda _: Machine("A100", 80, 108, 166912, 40 << 20, 2e12))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    with pytest.raises(ValueError, match="a is on A100, but only an H100 or an H200 has wgmma"):
        wgmma._program.__wrapped__(0)


@on_each_device
def test_a_gradient_is_refused_not_dropped(place):
    a, b, expected = example(place)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="needs a gradient"):
        operator(forward_ad.make_dual(a, a), b)
    with pytest.raises(NotImplementedError, match="needs a gradient"):
        operator(a, b.requires_grad_())
    with torch.no_grad():
        assert torch.equal(operator(a, b), expected)


@on_each_device
def test_it_is_a_proper_operator(place):
    a, b, _ = example(place)
    assert set(torch.library.opcheck(operator, (a, b)).values()) == {"SUCCESS"}
    traced = make_fx(lambda a, b: operator(a, b), tracing_mode="symbolic")(a, b)
    a, b, expected = example(place)
    assert torch.equal(traced(a, b), expected)


def test_the_kernel_gets_the_three_addresses_in_order():
    (a, b, out), plan, encoder = example("cpu"), wgmma._plan(), Encoder()
    (values,), swapped = program_of(plan, [Loaded(0)], encoder).evaluate(Call(a, b, out=out), 0)
    addresses = [values[encoder.slot(argument.values[0])] for argument in plan._steps[0].arguments]
    assert (addresses, swapped) == ([x.data_ptr() for x in (a, b, out)], False)


@pytest.mark.gpu
def test_a_chain_of_calls_in_a_graph_reads_nothing_stale():
    def chain(a, b):
        for _ in range(8):  # a permutation of b times 1/2, whose last rows are the next b
            b = operator(a, b)[48:]
        return b

    a, b = packed_a(torch.eye(16).repeat(4, 1).bfloat16() / 2).cuda(), example("cuda")[1]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(a, b)
    for _ in range(3):
        b.copy_(example("cpu")[1])
        graph.replay()
        expected = chain(a.cpu(), b.cpu())
        assert torch.equal(result.cpu(), expected)
        assert torch.equal(chain(a, b).cpu(), expected)


@pytest.mark.gpu
def test_a_side_stream_in_a_new_thread():
    a, b, expected = example("cuda")
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(a)
            torch.cuda._sleep(5_000_000)
            return operator(late.copy_(a), b).cpu()

    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(work).result(), expected.cpu())


@on_each_device
def test_the_suite_times_it_both_ways_and_checks_it(place, monkeypatch):
    assert [case.eager for case in SUITES["tile"]] == [False, True]
    monkeypatch.setattr(measure, "_CPU_ROUNDS", 1)
    monkeypatch.setattr(measure.Roofline, "measure", lambda *_: None)
    for case in SUITES["tile"]:
        assert list(measure.measure("tile", case, torch.device(place)).peers) == ["torch.mm"]
    monkeypatch.setattr(wgmma, "unpack_result", lambda result: result)
    with pytest.raises(WrongResultError):
        measure.measure("tile", SUITES["tile"][0], torch.device(place))
