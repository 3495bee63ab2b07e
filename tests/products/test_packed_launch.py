"""Packed weights with streams, graphs, dependent launch and memory, on the GPU."""

from dataclasses import replace

import pytest
import torch
from support.packed_edges import exact_codes, expected_of, weight_of
from support.plans import call_of, every_program
from support.processes import output_of, start_python
from support.tensors import assert_right, whole_numbers

import matmill
from matmill._call import runtime

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)]

BF16, U8, SIZE = torch.bfloat16, torch.uint8, 2048
few_and_many_rows = pytest.mark.parametrize("m", [3, 130])


def inputs(m, k=SIZE):
    return whole_numbers((m, k), BF16, "cuda").contiguous()


@few_and_many_rows
@pytest.mark.parametrize("part", ["codes", "scales", "zeros"])
def test_a_weight_that_the_last_kernel_has_just_written(part, m, backend):
    """The writer is a product of ours, which lets the next kernel start early, and is long enough for it to."""
    x, first = inputs(m), exact_codes((SIZE, SIZE), device="cuda")
    others = [exact_codes((SIZE, SIZE), device="cuda", seed=seed) for seed in (1, 2, 3)]
    versions, weight = [replace(first, **{part: getattr(each, part)}) for each in others], weight_of(first)
    place = ["codes", "scales", "zeros"].index(part)

    def as_factor(weight):
        x = weight._tensors[place]
        return x.view(torch.int8) if x.dtype == U8 else x

    target = as_factor(weight)
    sources = [torch.nn.functional.pad(as_factor(weight_of(each)), (0, 8192 - target.shape[1])) for each in versions]
    eye = torch.eye(target.shape[1], 8192, device="cuda").to(target.dtype)
    call = call_of(x, weight.mT)

    def run(program):
        results = []
        for source in sources:
            with matmill.options(backend="hopper"):
                matmill.linear(source, eye, out=target)
            results.append(runtime.multiply(call, program))
        return results

    expected = [expected_of(x, each) for each in versions]
    for name, program in every_program(call):
        eager, graph = run(program), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = run(program)
        graph.replay()
        for result, wanted in zip(eager + replayed, expected * 2, strict=True):
            assert_right(result, wanted, label=name)


@few_and_many_rows
def test_a_chain_of_calls_reads_nothing_stale(m, backend):
    """Each call shifts the last one's result by a column, between two buffers that the caches have already seen."""
    codes = exact_codes((SIZE, SIZE), device="cuda")
    codes.codes = torch.eye(SIZE, device="cuda").roll(1, 0).to(U8)
    shift = weight_of(replace(codes, scales=torch.ones_like(codes.scales), zeros=torch.zeros_like(codes.zeros))).mT
    start = whole_numbers((m, SIZE), BF16, "cuda", limit=100).contiguous()
    x, y = start.clone(), start.clone()
    there, back = call_of(x, shift, out=y), call_of(y, shift, out=x)
    for name, program in every_program(there):
        x.copy_(start)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(10):
                runtime.multiply(there, program)
                runtime.multiply(back, program)
        graph.replay()
        assert torch.equal(x, start.roll(20, 1)), name


@few_and_many_rows
def test_two_streams_and_two_graphs_share_no_scratch(m, backend):
    """The sum is long and the result small, so that it is split."""
    codes = exact_codes((64, 16384), device="cuda")
    weight, xs, streams = (
        weight_of(codes),
        [inputs(m, 16384) for _ in range(2)],
        [torch.cuda.Stream() for _ in range(2)],
    )
    graphs, replayed = [torch.cuda.CUDAGraph() for _ in xs], []
    for x, graph in zip(xs, graphs, strict=True):
        with torch.cuda.graph(graph):
            replayed.append([matmill.linear(x, weight) for _ in range(10)][-1])
    for _ in range(2):
        new, eager = [inputs(m, 16384) for _ in xs], []
        torch.cuda.synchronize()
        for x, data, graph, stream in zip(xs, new, graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)
                x.copy_(data)
                graph.replay()
                eager.append([matmill.linear(x, weight) for _ in range(10)][-1])
        torch.cuda.synchronize()
        for data, result in zip(new * 2, replayed + eager, strict=True):
            assert_right(result, expected_of(data, codes))


def test_a_graph_with_a_backward_pass_replays_with_new_offsets(backend):
    codes, x = exact_codes((3, 136, 416), zeros=False, device="cuda"), inputs(236, 416).requires_grad_()
    weight, change = weight_of(codes), inputs(236, 136)
    offsets, graph = torch.tensor([1, 2, 3], dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = matmill.ragged_matmul(x, weight.mT, offsets)
        (gradient,) = torch.autograd.grad(result, x, change)
    for ends in ([100, 100, 230], [0, 5, 236]):
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        wide = x.detach().double().requires_grad_()
        expected = expected_of(wide, codes, offsets=offsets)
        assert_right(result, expected)
        assert_right(gradient, torch.autograd.grad(expected, wide, change.double())[0])


def test_the_first_call_of_a_process_may_be_captured(backend, own_cache):
    code = f"""
        import torch, matmill
        matmill.set_options(backend={backend!r})
        x, weight = torch.ones(3, 256, dtype=torch.float16).cuda(), matmill.pack(torch.ones(64, 256), "nf4").to("cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = matmill.linear(x, weight), weight.dequantize()
        x.fill_(2)
        graph.replay()
        print([result.unique().tolist() for result in results])
    """
    assert "[[512.0], [1.0]]" in output_of(start_python(code))


def test_nothing_hangs_while_other_work_holds_multiprocessors(backend):
    codes, xs = exact_codes((SIZE, SIZE), device="cuda"), [inputs(3), inputs(130)]
    weight = weight_of(codes)
    for x in xs:
        matmill.linear(x, weight)
    for _ in range(32):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
    results = [matmill.linear(x, weight) for x in xs]
    torch.cuda.synchronize()
    for x, result in zip(xs, results, strict=True):
        assert_right(result, expected_of(x, codes))


@few_and_many_rows
def test_a_weight_past_2_to_the_32_elements(m, backend):
    rows, x, codes = 2**21 + 136, inputs(m), exact_codes((136, SIZE), device="cuda")
    whole = weight_of(codes)[torch.arange(rows, device="cuda") % 136]
    result, expected = matmill.linear(x, whole), expected_of(x, codes)
    assert_right(result[:, :136], expected)
    assert_right(result[:, -136:], expected.roll(-(rows % 136), 1))


def test_neither_few_rows_nor_a_backward_pass_take_the_memory_of_a_wide_weight(backend):
    rows, x = 2**18, inputs(3).requires_grad_()
    weight = weight_of(exact_codes((128, SIZE), device="cuda"))[torch.arange(rows, device="cuda") % 128]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = matmill.linear(x, weight)
    assert torch.cuda.max_memory_allocated() - before < weight.nbytes / 8
    result.backward(torch.ones_like(result))
    assert torch.cuda.max_memory_allocated() - before < rows * SIZE * 2 / 4


def test_a_weight_on_another_device(backend):
    weight, x = weight_of(exact_codes((8, 64))), inputs(3, 64)
    with pytest.raises(ValueError, match=r"x is on cuda:0 and weight is on cpu; move"):
        matmill.linear(x, weight)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(backend):
    codes, x = exact_codes((136, 416), device="cuda:1"), inputs(3, 416).to("cuda:1")
    assert_right(matmill.linear(x, weight_of(codes)), expected_of(x, codes))
    assert torch.equal(weight_of(codes).dequantize().double(), codes.values())
    assert torch.cuda.current_device() == 0
