import threading

import numpy as np
import pytest
import torch

import matmill
from matmill import _options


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
