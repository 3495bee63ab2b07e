"""A list like a recent one is spared its checks, and a tensor of a known kind DLPack. No change may go unseen."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.tensors import whole_numbers

import matmill
from matmill import _native
from matmill._call.call import Call
from matmill._torch_internals import tensor_offsets

F16 = torch.float16
SIZES = [(48, 16, 32), (16, 16, 16), (0, 8, 8), (80, 40, 64)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.fixture(params=["known kinds", "DLPack"], autouse=True)
def way(request):
    _native.connect_known_tensors(tensor_offsets() if request.param == "known kinds" else None)
    yield request.param
    _native.connect_known_tensors(tensor_offsets())


@pytest.fixture
def lists(place):
    """A function that makes new lists of one layout. One such has been multiplied."""
    generator = torch.Generator().manual_seed(0)

    def new():
        problems = [[(m, k), (k, n), (m, n)] for m, n, k in SIZES]
        made = [[torch.randint(-3, 4, x, generator=generator).to(place, F16) for x in each] for each in problems]
        return dict(zip(("a", "b", "out"), map(list, zip(*made, strict=True)), strict=True))

    check(**new())
    return new


def check(a, b, alpha=1, beta=1, c=None, activation=None, **keywords):
    expected = [alpha * x.double() @ y.double() + beta * z for x, y, z in zip(a, b, c or [0] * len(a), strict=True)]
    results = matmill.grouped_matmul(a, b, alpha=alpha, beta=beta, c=c, activation=activation, **keywords)
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(result.double(), wanted.relu() if activation else wanted)
    return results


def repeated(given):
    """The lists, after they have come back often enough to be kept with their addresses."""
    for _ in range(3):
        check(**given)
    return given


def test_a_list_that_comes_back_is_kept_and_takes_new_values_and_settings(way, lists):
    given = lists()
    _native.forget_programs()
    repeated(given)
    assert _native.kept_lists() == (way == "known kinds")
    torch._foreach_neg_(given["a"])
    versions = [x._version for x in given["out"]]
    check(**given)
    assert _native.kept_lists() == (way == "known kinds")
    assert [x._version for x in given["out"]] == [version + 1 for version in versions]
    for settings in ({"alpha": 2}, {"activation": "relu"}, {"c": given["out"]}, {"c": given["out"], "beta": 0}, {}):
        check(**repeated(given | settings))
    check(**{name: items[:2] for name, items in given.items()})


def test_a_kept_list_holds_no_tensor_and_no_more_than_64_are_kept(way, place):
    x = whole_numbers((96, 16), F16, place)
    for start in range(70):
        out = x.new_empty(16, 16)
        repeated({"a": [x[start : start + 16]], "b": [x[:16]], "out": [out]})
    assert way == "DLPack" or _native.kept_lists() == 64
    storage = weakref.ref(out.untyped_storage())
    del out
    assert storage() is None


def test_threads_keep_and_drop_lists_while_others_run_them():
    x = whole_numbers((96, 16), F16, "cpu")

    def work(start):
        given = {"a": [x[start : start + 16]] * 2, "b": [x[:16]] * 2, "out": list(x.new_empty(2, 16, 16))}
        for _ in range(5):
            torch._foreach_zero_(given["out"])
            check(**given)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [*range(80)] * 2))
    assert _native.kept_lists() <= 64


@pytest.mark.gpu
def test_a_graph_has_its_own_tables_and_so_has_a_stream():
    a, out = ([whole_numbers((16, 16), F16, "cuda") for _ in range(3)] for _ in range(2))
    given, stream, graph = repeated({"a": a, "b": a, "out": out}), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        repeated(given)
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(3):
            matmill.grouped_matmul(**given)
    _native.forget_programs()
    with torch.cuda.stream(stream):
        torch._foreach_zero_(out)
        repeated({"a": out, "b": out, "out": [torch.empty_like(x) for x in out]})  # takes the freed tables' memory
        graph.replay()
        assert all(torch.equal(y, x @ x) for x, y in zip(a, out, strict=True))


def test_new_addresses_and_new_settings_are_taken(lists):
    for settings in ({}, {}, {"alpha": 2}, {"activation": "relu"}, {"out": None}, {"out": None}, {}):
        check(**lists() | settings)
    assert check(**lists() | {"out": None, "out_dtype": torch.float32})[0].dtype is torch.float32
    for beta, is_in_place in [(1, False), (1, True), (1, False), (0, True), (0, False), (2, True)]:
        given = lists()
        check(**given, beta=beta, c=(given if is_in_place else lists())["out"])


def shifted(x):
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)


@pytest.mark.parametrize("name", ["a", "b", "out"])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.set_(x + 1),
        lambda x: setattr(x, "data", x + 1),
        lambda x: setattr(x, "data", shifted(x)),
        lambda x: x.t_(),
        lambda x: x.untyped_storage().resize_(1 << 20),
        lambda x: torch.utils.swap_tensors(x, x + 1),
    ],
    ids=["set_", "data", "unaligned", "t_", "storage", "swap"],
)
def test_a_tensor_that_has_changed_in_place_is_read_anew(name, change, lists):
    given = repeated(lists())
    change(given[name][1])
    check(**repeated(given))


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, r"problem 1: out has shape \(16, 8\)", lambda x: x.resize_(16, 8)),
        (ValueError, "problem 1: .*overlap itself", lambda x: x.as_strided_((16, 16), (0, 1))),
        (TypeError, "problem 1: out has dtype bfloat16", lambda x: setattr(x, "data", x.view(torch.bfloat16))),
        (TypeError, r"out\[1\] has no strided data", lambda x: x.untyped_storage().resize_(0)),
        (ValueError, r"out\[1\] is a lazily negated", lambda x: torch._C._set_neg(x, True)),
        (NotImplementedError, r"out\[1\] needs a gradient", lambda x: x.requires_grad_()),
    ],
    ids=range(6),
)
def test_a_list_that_was_right_can_become_wrong(error, message, change, lists):
    given = repeated(lists())
    change(given["out"][1])
    given["out"][0].zero_()
    with pytest.raises(error, match=message):
        matmill.grouped_matmul(**given)
    assert not given["out"][0].any()


def test_overlaps_are_found_among_new_addresses(lists):
    for index in range(2):
        given = lists()
        given["out"][1] = given["a"][3 * index].view(-1)[-256:].view(16, 16)
        check(**given)
        given["out"][1] = given["out"][3 * index].view(-1)[:256].view(16, 16)
        with pytest.raises(ValueError, match=r"out\[\d\] and out\[\d\] overlap"):
            matmill.grouped_matmul(**given)


def test_negation_gradients_and_subclasses_are_seen(lists):
    class Watched(torch.Tensor):
        pass

    given = repeated(lists())
    torch._C._set_neg(given["b"][1], True)
    check(**given)
    check(**(given := lists() | {"out": None}))
    given["b"][1].requires_grad_()
    assert check(**given)[1].requires_grad
    given["b"][1] = given["b"][1].detach().as_subclass(Watched)
    assert type(check(**given)[1]) is Watched


def test_each_out_moves_its_version_on_and_a_lazy_clone_gets_its_own_memory(lists):
    given = lists()
    original = given["out"][1]
    given["out"][1], before = torch._lazy_clone(original), original.clone()
    versions = [x._version for x in given["out"]]
    check(**given)
    assert [x._version for x in given["out"]] == [version + 1 for version in versions]
    assert torch.equal(original, before)
    with torch.inference_mode():
        check(**(given := lists()))
    check(**given)


def test_a_kept_out_that_is_cloned_lazily_gets_its_own_memory(lists):
    given = repeated(lists())
    clone, before = torch._lazy_clone(given["out"][1]), given["out"][1].clone()
    given["a"][1].neg_()
    check(**given)
    assert torch.equal(clone, before)


def test_more_lists_than_are_remembered(place):
    x = whole_numbers((40, 16), F16, place)
    for rows in [*range(1, 20)] * 2:
        check([x[:rows], x], [x.mT, x[:16]])


def test_numpy_arrays_with_new_addresses():
    for start in range(3):
        a, out = np.arange(start, start + 24.0).reshape(4, 6)[::-1], np.empty((4, 4))
        matmill.grouped_matmul([a], [a.T], out=[out])
        assert np.array_equal(out, a @ a.T)


def test_this_torch_has_what_known_kinds_need(way, place):
    """Only the way through DLPack calls methods, which a function mode sees."""

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    x, seen = torch.ones(2, 2, device=place), []
    _native.result(call := Call(x, x))
    with Watching():
        _native.result(call)
    assert bool(seen) == (way == "DLPack")
