"""Every activation of the runtime has a code in C, a slope, and a formula in each back end."""

import re
import traceback
from dataclasses import replace

import pytest
import torch
from support.native_builds import NATIVE
from support.plans import H100, problem_of
from support.tensors import ACTIVATIONS

import matmill
from matmill._backends.cuda import nvrtc
from matmill._ops import activations
from matmill._plan.operands import ACTIVATION_EFFORTS
from matmill._planner import ranking

NAMES = list(ACTIVATION_EFFORTS)[1:]


def kernel_with(activation, target):
    x = torch.empty(16, 16, device="meta")
    return ranking.choose(replace(problem_of(x, x), activation=activation, backend=target), H100)._steps[0].kernel


@pytest.mark.parametrize("name", NAMES)
def test_an_activation_has_its_code_its_values_and_its_slope(name):
    header = (NATIVE / "capi/include/matmill.h").read_text()
    assert re.search(rf"\bMATMILL_{name.upper()} = {1 + NAMES.index(name)}\b", header)
    assert f'`"{name}"`' in (NATIVE.parent / "docs/api.md").read_text()
    for dtype in (torch.float32, torch.float64):  # the CPU has a formula for each
        x = torch.linspace(-6, 6, 50, dtype=dtype).view(-1, 1).requires_grad_()
        got, wanted = matmill.matmul(x, x.new_ones(1, 1), activation=name), ACTIVATIONS[name](x)
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(activations.ACTIVATIONS[name].apply(x), wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, wanted)))


@pytest.mark.parametrize("target", ["hopper", "triton"])
def test_each_activation_compiles_to_its_own_kernel(target):
    """test_behaviour.py checks their values, where they can run."""
    assert len({kernel_with(name, target).binary().cubin for name in ("none", *NAMES)}) == 1 + len(NAMES)


@pytest.mark.parametrize("target", ["hopper", "triton"])
def test_an_activation_that_a_kernel_lacks_does_not_compile(target, monkeypatch):
    for folder in nvrtc.KERNELS.parents[1].glob("*/kernels"):
        headers = nvrtc._headers(folder)
        monkeypatch.setitem(headers, "runtime.h", headers["runtime.h"].replace("{ NONE,", "{ NONE, NEW,"))
    monkeypatch.setitem(ACTIVATION_EFFORTS, "new", "light")
    with pytest.raises(Exception) as caught:
        kernel_with("new", target).compile()
    assert "lacks this activation" in "".join(traceback.format_exception(caught.value))
