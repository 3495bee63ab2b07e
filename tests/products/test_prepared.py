"""`prepare_grouped` gives a function that computes what `grouped_matmul` does."""

import gc
import weakref

import pytest
import torch
from support.tensors import HALF

import matmill

SIZES = [(48, 16, 16), (80, 136, 40), (17, 65, 35), (0, 8, 8), (8, 8, 0), (1, 1, 1)]


def lists(device, dtype=HALF, sizes=SIZES):
    def each(shape_of):
        return [torch.randint(-3, 4, shape_of(*x), device=device).to(dtype) for x in sizes]

    return each(lambda m, n, k: (m, k)), each(lambda m, n, k: (k, n)), each(lambda m, n, k: (m, n))


def assert_equal(results, expected):
    assert all(torch.equal(x, y) for x, y in zip(results, expected, strict=True))


@pytest.mark.parametrize("dtype", [HALF, torch.float32, torch.float64], ids=str)
def test_it_computes_from_what_the_tensors_hold_now(dtype, device):
    a, b, out = lists(device, dtype)
    bias, before = [x.new_ones(x.shape[1]) for x in out], [x.clone() for x in out]
    versions = [x._version for x in out]
    run = matmill.prepare_grouped(a, b, out=out, bias=bias, alpha=2, activation="relu")
    assert_equal(out, before)
    assert [x._version for x in out] == versions
    for _ in range(2):
        for x in (*a, *bias):
            x.neg_()
        assert run() is out
        assert_equal(out, [(2 * x @ y + z).relu() for x, y, z in zip(a, b, bias, strict=True)])
    assert all(x._version >= version + 2 for x, version in zip(out, versions, strict=True))


def test_it_adds_up_in_place_with_scales(device):
    a, b, _ = lists(device, torch.int8, SIZES[:3])
    out = [torch.zeros(len(x), y.shape[1], device=device) for x, y in zip(a, b, strict=True)]
    scales = {name: [torch.full((1, 1), 0.5, device=device)] * 3 for name in ("a_scale", "b_scale")}
    run = matmill.prepare_grouped(a, b, c=out, out=out, **scales)
    run(), run()
    assert_equal(out, [x.float() @ y.float() / 2 for x, y in zip(a, b, strict=True)])


def test_a_result_may_overwrite_an_input(device):
    a, b, _ = lists(device, sizes=[(16, 16, 16)] * 2)
    expected = [x @ y for x, y in zip(a, b, strict=True)]
    assert_equal(matmill.prepare_grouped(a, b, out=a[::-1])(), expected)


def test_it_follows_a_storage_that_is_resized(device):
    a, b, out = lists(device, sizes=[(16, 16, 16), (24, 8, 8)])
    run = matmill.prepare_grouped(a, b, out=out)
    for x in (a[0], out[1]):
        x.untyped_storage().resize_(1 << 20)
        a[0].neg_()
        assert_equal(run(), [x @ y for x, y in zip(a, b, strict=True)])
    for size in (16, 0):
        b[1].untyped_storage().resize_(size)
        with pytest.raises(ValueError, match=r"b\[1\] reaches past the end of its storage"):
            run()


def test_a_tensor_that_is_given_other_memory_leaves_the_old_to_it(device):
    a, b, out = lists(device)
    run, expected = matmill.prepare_grouped(a, b, out=out), [x @ y for x, y in zip(a, b, strict=True)]
    a[0].data = -a[0]
    assert_equal(run(), expected)


def test_it_keeps_its_tensors_and_not_its_lists(device):
    a, b, out = lists(device)
    expected, first = [x @ y for x, y in zip(a, b, strict=True)], weakref.ref(a[0])
    run = matmill.prepare_grouped(a, b, out=tuple(out))
    a.clear(), b.clear(), gc.collect()
    assert_equal(run(), expected)
    del run
    assert first() is None


def test_it_has_no_gradients_and_takes_a_negated_view(device):
    a, b, out = lists(device, torch.float32)
    a[0].requires_grad_()
    assert not matmill.prepare_grouped(a, b, out=out)()[0].requires_grad
    b[0] = b[0]._neg_view()
    run = matmill.prepare_grouped(a, b, out=out)
    b[0].add_(1)
    assert torch.equal(run()[0], a[0] @ b[0])


def test_a_compiled_function_may_call_it():
    a, b, out = lists("cpu")
    run = matmill.prepare_grouped(a, b, out=out)
    for function in (lambda: run()[0] + 1, lambda: matmill.prepare_grouped(a, b, out=out)()[0] + 1):
        assert torch.equal(torch.compile(function, backend="eager")(), a[0] @ b[0] + 1)


def test_no_problems():
    assert matmill.prepare_grouped([], [], out=[])() == []


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: x.update(out=None), TypeError, "out is None"),
        (lambda x: x["out"].pop(), ValueError, "problem 5 has no out"),
        (lambda x: x["b"].reverse(), ValueError, "problem 0"),
        (lambda x: x["a"].append(x["a"].pop().float().cpu().numpy()), TypeError, r"a\[5\] .* takes only tensors"),
        (lambda x: x.update(activation="tanh"), ValueError, "tanh"),
        (lambda x: x.update(offsets=[]), TypeError, "unexpected keyword argument 'offsets'"),
    ],
)
def test_errors_come_while_preparing(change, error, message, device):
    arguments = dict(zip(("a", "b", "out"), lists(device), strict=True))
    change(arguments)
    with pytest.raises(error, match=message):
        matmill.prepare_grouped(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("allow_tf32", [False, True])
def test_the_options_are_those_of_the_preparing(allow_tf32, monkeypatch):
    a, b, out = ([torch.randn(256, 256, device="cuda")] for _ in range(3))
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32" if allow_tf32 else "ieee")
    run, expected = matmill.prepare_grouped(a, b, out=out), matmill.grouped_matmul(a, b)
    a[0].untyped_storage().resize_(1 << 20)
    with matmill.options(allow_tf32=not allow_tf32):
        assert_equal(run(), expected)


@pytest.mark.gpu
def test_it_runs_on_the_current_stream_and_in_a_graph():
    a, b, out = lists("cuda", sizes=SIZES * 60)
    run, graph = matmill.prepare_grouped(a, b, out=out), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    for x in a:
        x.neg_()
    graph.replay()
    assert_equal(out, [x @ y for x, y in zip(a, b, strict=True)])
