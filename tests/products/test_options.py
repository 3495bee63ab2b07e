import asyncio
import contextvars
import threading

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import matmill
from matmill import _native, _options


@pytest.fixture(autouse=True)
def cleared_defaults():
    yield
    matmill.set_options()


def test_none_inherits_from_the_outer_block_and_then_the_defaults():
    matmill.set_options(allow_tf32=True)
    with matmill.options(backend="cpu"):
        with matmill.options(allow_tf32=False):
            assert (_options.current("backend"), _options.current("allow_tf32")) == ("cpu", False)
        assert _options.current("allow_tf32") is True
    assert _options.current("backend") is None


def test_a_block_is_local_to_its_thread_and_defaults_are_not():
    seen = []
    matmill.set_options(allow_tf32=True)
    with matmill.options(backend="cpu", allow_tf32=False):
        thread = threading.Thread(target=lambda: seen.extend(map(_options.current, ("backend", "allow_tf32"))))
        thread.start()
        thread.join()
    assert seen == [None, True]


def test_a_back_end_refuses_tensors_of_another_device_and_the_block_still_ends():
    a = torch.ones(2, 2)
    with pytest.raises(ValueError, match="a is on cpu, but backend='hopper'"), matmill.options(backend="hopper"):
        matmill.matmul(a, a)
    assert matmill.explain(a, a).backend == "cpu"


def test_bad_values_change_nothing():
    matmill.set_options(backend="cpu")
    with pytest.raises(ValueError, match="backend is 'cublas', but must be"):
        matmill.set_options(backend="cublas")
    with pytest.raises(TypeError, match="allow_tf32 is 1"), matmill.options(allow_tf32=1):
        pass
    assert _options.current("backend") == "cpu"


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(ValueError, match="device is 'gpu', but must be"):
        matmill.set_options(device="gpu")
    with pytest.raises(ValueError, match=r"'cuda:99'.* PyTorch sees \d+ GPUs"), matmill.options(device="cuda:99"):
        matmill.matmul(np.ones(2), np.ones(2))


@pytest.fixture
def launched(monkeypatch):
    """The back end, batch_invariant and sm_limit of each product, as the runtime gets them."""
    seen = []

    def spying(function):
        def spy(call, *rest):
            backend, _, batch_invariant, sm_limit = call.options
            seen.append((backend or "any", batch_invariant, sm_limit or 0))
            return function(call, *rest)

        return spy

    for name in ("multiply", "multiply_list"):
        monkeypatch.setattr(_native, name, spying(getattr(_native, name)))
    return seen


def products(x):
    (y,) = matmill.grouped_matmul([matmill.linear(x, x, activation="gelu")], [x])
    return matmill.ragged_matmul(y, x[None], torch.tensor([2], dtype=torch.int32)).sum()


CHOSEN, SEEN = {"backend": "cpu", "batch_invariant": True, "sm_limit": 7}, ("cpu", True, 7)
DEFAULTS = ("any", False, 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_has_the_options_of_its_forward_pass(compiled, launched):
    torch.compiler.reset()
    function = torch.compile(products, fullgraph=True, backend="aot_eager") if compiled else products
    x = torch.ones(2, 2, requires_grad=True)
    for chosen, defaults, expected in [
        ({}, {}, DEFAULTS),
        (CHOSEN, {}, SEEN),
        ({"sm_limit": 9}, CHOSEN, ("cpu", True, 9)),
        ({}, {"sm_limit": 5}, ("any", False, 5)),
        ({}, {}, DEFAULTS),
    ]:
        matmill.set_options(**defaults)
        with matmill.options(**chosen):
            loss = function(x)
        with matmill.options(backend="hopper", batch_invariant=not expected[1], sm_limit=1):
            loss.backward()
        assert launched == [expected] * 10
        launched.clear()


def test_options_inside_a_compiled_function_and_on_another_thread(launched):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(x):
        with matmill.options(backend="cpu", batch_invariant=True):
            x = matmill.matmul(x, x)
        return matmill.matmul(x, x)

    x = torch.ones(2, 2)
    with matmill.options(sm_limit=7):
        function(x)
        thread = threading.Thread(target=function, args=(x,))
        thread.start()
        thread.join()
        function(x)
    assert launched == [SEEN, ("any", False, 7), ("cpu", True, 0), DEFAULTS, SEEN, ("any", False, 7)]
    assert not _options.chosen()


@pytest.mark.parametrize("compiled", [False, True] if torch.__version__ >= "2.13" else [False])
def test_options_inside_a_checkpointed_function_hold_when_it_runs_again(compiled, launched):
    def block(x):
        with matmill.options(**CHOSEN):
            return products(x)

    def function(x):
        return checkpoint(block, x, use_reentrant=False)

    torch.compiler.reset()
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    function(torch.ones(2, 2, requires_grad=True)).backward()
    assert set(launched) == {SEEN} and len(launched) > 10


@pytest.mark.parametrize("compiled", [False, True])
def test_overlapping_tasks_each_see_their_own_options(compiled, launched):
    torch.compiler.reset()
    square = torch.compile(matmill.matmul, fullgraph=True, backend="aot_eager") if compiled else matmill.matmul
    x = torch.ones(2, 2)

    async def task(pauses, **chosen):
        with matmill.options(**chosen):
            for _ in range(pauses):
                await asyncio.sleep(0)
                square(x, x)
        square(x, x)

    async def main():
        await asyncio.gather(task(1, batch_invariant=True), task(2, sm_limit=3))

    square(x, x)
    asyncio.run(main())
    square(x, x)
    assert launched == [DEFAULTS, ("any", True, 0), DEFAULTS, ("any", False, 3), ("any", False, 3), DEFAULTS, DEFAULTS]


def test_options_follow_a_task_to_a_thread_and_a_generator_may_end_elsewhere():
    async def main():
        with matmill.options(sm_limit=3):
            return await asyncio.to_thread(_options.current, "sm_limit")

    def generate():
        with matmill.options(sm_limit=4):
            yield _options.current("sm_limit")

    assert asyncio.run(main()) == 3
    generator = generate()
    assert contextvars.copy_context().run(next, generator) == 4
    generator.close()
    assert not _options.chosen()


def test_options_hold_across_a_graph_break(launched):
    @torch.compile(backend="aot_eager")
    def function(x):
        with matmill.options(**CHOSEN):
            x = matmill.matmul(x, x)
            torch._dynamo.graph_break()
            x = matmill.matmul(x, x)
        return matmill.matmul(x, x)

    for _ in range(2):
        function(torch.ones(2, 2))
    assert launched == [SEEN, SEEN, DEFAULTS] * 2 and not _options.chosen()


def test_a_generator_that_is_abandoned_in_a_block_leaves_nothing_set():
    async def stream():
        with matmill.options(sm_limit=4):
            yield
            yield

    async def main():
        async for _ in stream():
            break
        for _ in range(3):  # until the loop has closed it, in another task
            await asyncio.sleep(0)
        return _options.chosen()

    def generate():
        with matmill.options(sm_limit=4):
            yield

    assert not asyncio.run(main())
    with matmill.options(batch_invariant=True):
        next(generator := generate())
    generator.close()
    assert not _options.chosen()
