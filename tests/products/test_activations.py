"""Every activation of the runtime is in every table and back end. A kernel that lacks one computes another."""

import re
from pathlib import Path

import pytest
import torch
from support import tensors

import matmill
from matmill import _native
from matmill._ops import activations

ROOT = Path(__file__).parents[2]
# What each file must say. The values of the GPU's kernels are checked by test_behaviour.py, where they can run.
MENTIONS = {
    "native/runtime/call.h": r"enum class Activation [^}}]*\b{name}\b",
    "native/capi/include/matmill.h": r"\bMATMILL_{NAME} = {code}\b",
    "src/matmill/_backends/cuda/kernels/prelude.cuh": r"enum Activation [^}}]*\b{NAME}\b",
    "src/matmill/_backends/cuda/kernels/epilogue.cuh": r"ACTIVATION == {NAME}\b",
    "src/matmill/_backends/triton/kernel.py": r'ACTIVATION == "{name}"',
    "src/matmill/_api.py": r'activation: None, .*"{name}"',
    "docs/api.md": r'`"{name}"`',
}


@pytest.mark.parametrize("name", _native.ACTIVATIONS[1:])
def test_an_activation_is_everywhere(name):
    code = _native.ACTIVATIONS.index(name)
    fields = {"name": name, "NAME": name.upper(), "code": code}
    lacking = [
        file for file, says in MENTIONS.items() if not re.search(says.format(**fields), (ROOT / file).read_text())
    ]
    lacking += ["src/matmill/_ops/activations.py"] * (name not in activations.ACTIVATIONS)
    lacking += ["tests/support/tensors.py"] * (list(tensors.ACTIVATIONS)[code : code + 1] != [name])
    assert not lacking

    for dtype in (torch.float32, torch.float64):  # the CPU has a formula for each
        x = torch.linspace(-6, 6, 50, dtype=dtype).view(-1, 1).requires_grad_()
        got, wanted = matmill.matmul(x, x.new_ones(1, 1), activation=name), tensors.ACTIVATIONS[name](x)
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(activations.ACTIVATIONS[name].apply(x), wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, wanted)))
