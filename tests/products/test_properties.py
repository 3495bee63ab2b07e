"""Random calls against a float64 reference, between guard values. `--long N` runs N times as many, from other seeds."""

import contextlib
import math
from random import Random

import pytest
import torch
from hypothesis import Phase, assume, given, note, seed, settings
from hypothesis import strategies as st
from support.plans import forced_cpu
from support.quantize_cases import BLOCKS, TARGETS
from support.quantize_cases import check as check_quantized
from support.ragged_cases import ragged_reference
from support.random_calls import Drawer, Kind, described
from support.tensors import FLOATS, INTERPRETED, assert_right, reference, surroundings_intact

import matmill
from matmill import _native
from matmill._planner import loading, ranking

MOST_COMPILES = 3  # for one item. After those, it goes on with the calls that need no other kernel.


def bytes_of(tensors):
    return torch.cat([torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()) for x in tensors])


@contextlib.contextmanager
def only_out_changes(*calls):
    note(described(calls))
    inputs = [x for call in calls for x in call.values() if isinstance(x, torch.Tensor) and x is not call.get("out")]
    before = bytes_of(inputs)
    yield
    assert torch.equal(bytes_of(inputs), before), "an input was written to"
    assert all(surroundings_intact(call["out"]) for call in calls if "out" in call), "it wrote outside out"


def compare(result, expected, kind, out):
    assert result is out if out is not None else result.is_contiguous()
    assert (result.dtype, result.shape) == (kind.out_dtype, expected.shape)
    if result.dtype == torch.int8 and kind.activation not in (None, "relu"):  # which may land beside a tie
        assert ((result - expected.clamp(-128, 127)).abs() < 0.501).all()
    else:
        assert_right(result, expected, kind.activation)


def with_a_vector(call, name, axis):
    """Drops the axis of length 1 from an operand, and so from the result."""
    squeezed = {id(call[each]): call[each] for each in (name, "c", "bias", "out") if each in call}
    squeezed = {key: x.squeeze(axis) if x.dim() >= -axis else x for key, x in squeezed.items()}
    return {each: squeezed.get(id(x), x) for each, x in call.items()}


def matmul(drawer, _):
    call = drawer.dense() | drawer.factors() | {"activation": drawer.kind.activation}
    expected = reference(**call)
    if call["a"].shape[:-1] == (1,) and drawer.pick([0, 1]):
        call, expected = with_a_vector(call, "a", -2), expected.squeeze(-2)
    if call["b"].shape[1:] == (1,) and call["b"].dim() == 2 and drawer.pick([0, 1]):
        call, expected = with_a_vector(call, "b", -1), expected.squeeze(-1)
    with only_out_changes(call):
        compare(matmill.matmul(**call), expected, drawer.kind, call.get("out"))


def linear(drawer, _):
    call = drawer.dense() | {"activation": drawer.kind.activation}
    call.pop("c", None)
    expected, names = reference(**call), {"a": "x", "b": "weight", "a_scale": "x_scale", "b_scale": "weight_scale"}
    call = {names.get(name, name): x.mT if name in ("b", "b_scale") else x for name, x in call.items()}
    with only_out_changes(call):
        compare(matmill.linear(**call), expected, drawer.kind, call.get("out"))


def ragged(drawer, number):
    call = drawer.ragged(("rows", "sum", "rows", "columns")[number % 4]) | {"activation": drawer.kind.activation}
    expected = ragged_reference(**call)
    with only_out_changes(call):
        compare(matmill.ragged_matmul(**call), expected, drawer.kind, call.get("out"))


def grouped(drawer, _):
    calls = [drawer.listed() for _ in range(drawer.pick([2, 1, 3, 5]))]
    shared = drawer.factors() | {"activation": drawer.kind.activation, "out_dtype": drawer.kind.out_dtype}
    expected = [reference(**call | shared) for call in calls]
    with only_out_changes(*calls, shared):
        results = matmill.grouped_matmul(**{name: [call[name] for call in calls] for name in calls[0]} | shared)
        for result, wanted, call in zip(results, expected, calls, strict=True):
            compare(result, wanted, drawer.kind, call.get("out"))


def quantize(drawer, number):
    pick = drawer.pick if drawer.device.type == "cpu" else Random(number).choice  # a GPU compiles for these three
    source, dtype, block = pick(FLOATS[::2] if INTERPRETED else FLOATS), pick(TARGETS), pick(BLOCKS)
    m, _, k = (max(size, 1) for size in drawer.sizes())
    shape = [*filter(None, drawer.batch([m, k, 64])), m, k]
    x = drawer.tensor(shape, drawer.kind.layouts[0], source, math.nan)
    x.copy_(torch.randn(shape) * torch.randn(shape).exp() * (torch.rand(m, 1) > 0.1))
    with only_out_changes({"x": x, "from": source, "to": dtype, "block": block}):
        check_quantized(x, dtype, block)


CHECKS = [matmul, ragged, matmul, grouped, linear, quantize, matmul, ragged, matmul, grouped, matmul, ragged, matmul]


def pytest_generate_tests(metafunc):
    rounds = metafunc.config.getoption("long")
    first, count = (len(CHECKS), rounds * len(CHECKS)) if rounds else (0, 6 if INTERPRETED else len(CHECKS))
    metafunc.parametrize("number", range(first, first + count), ids=lambda n: f"{CHECKS[n % len(CHECKS)].__name__}{n}")


@pytest.fixture
def any_plan(number, monkeypatch):
    """On a GPU, two items in three have their own order of plans, as the planner would favour a few at these sizes."""
    ranked, compile_kernels, compiled = ranking.ranked, loading.compile_kernels, set()

    def reordered(*arguments):
        plans = sorted(ranked(*arguments).items(), key=lambda pair: Random(f"{pair[0]} {number}").random())
        plans.sort(key=lambda pair: pair[0] == "plain" and number % 12 != 1)
        note(f"plan: {plans[0][0]}")
        return dict(plans)

    def within_budget(kernels):
        if kernels := set(kernels):
            assume(len(compiled) < MOST_COMPILES)
            compiled.add(frozenset(kernels))
        return compile_kernels(kernels)

    if number % 3:
        monkeypatch.setattr(ranking, "ranked", reordered)
    monkeypatch.setattr(loading, "compile_kernels", within_budget)
    _native.forget_programs()
    yield
    _native.forget_programs()


@pytest.fixture
def threads(number):
    """On a busy machine, many small steps on several threads take six times as long. So few items have several."""
    before = torch.get_num_threads()
    torch.set_num_threads(3 if number % 5 == 2 else 1)
    yield
    torch.set_num_threads(before)


def test_random_calls(backend, device, number, any_plan, threads):
    on_gpu = device.type == "cuda"

    phases = [Phase.generate, Phase.shrink] if backend == "cpu" else [Phase.generate]

    @seed(number)
    @settings(max_examples=3 if INTERPRETED else 30, phases=phases)
    @given(st.randoms(use_true_random=backend != "cpu"))
    def run(random):
        torch.manual_seed(number)
        kind = Kind.draw(Random(f"{backend} {number}") if on_gpu else random)
        forced = random.choice(_native.CPU_ISAS), random.choice([False, True])
        note(f"{kind}, and on the CPU {forced}")
        with matmill.options(**kind.options), forced_cpu(*forced):
            CHECKS[number % len(CHECKS)](Drawer(kind, random, device), number)

    run()
