"""A torch that lacks one of the private names loses only the feature that needs it, and is told why."""

import json
import re
from pathlib import Path

import pytest
from support.processes import output_of, start_python

from matmill import _torch_internals

NAMES = sorted(set(re.findall(r'"(torch[\w.]*:[\w.]+)"', Path(_torch_internals.__file__).read_text())))
LOST = {
    "_DisableAutocast": {"gradient", "operator", "func"},
    "_has_storage": {"gradient", "operator", "func"},
    "is_legacy_batchedtensor": {"gradient", "operator", "func"},
    "_AutoDispatchBelowAutograd": {"operator", "func"},
    "_after_autograd_keyset": {"operator", "func"},
    "_set_fwd_grad_enabled": {"func"},
    "_SingleLevelFunction": {"func"},
    "enable_single_level_autograd_function": {"func"},
}
# Each name is away only while matmill is imported, as torch itself needs it. A child is forked for each.
SCRIPT = """
    import json, os, pkgutil, sys, torch, torch._dynamo

    def failures(name):
        module, path = name.split(":")
        *parents, last = path.split(".")
        owner = pkgutil.resolve_name(f"{module}:{'.'.join(parents)}")
        hidden = vars(owner)[last]
        delattr(owner, last)
        import matmill
        setattr(owner, last, hidden)

        x, leaf = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
        features = {
            "product": lambda: matmill.nn.Linear(2, 2).requires_grad_(False)(x) * 0 + 2 * matmill.matmul(x, x),
            "gradient": lambda: 2 * torch.autograd.grad(matmill.matmul(leaf, x).sum(), leaf)[0],
            "operator": lambda: 2 * torch.autograd.grad(torch.ops.matmill.matmul(leaf, x).sum(), leaf)[0],
            "func": lambda: torch.func.grad(lambda x: matmill.matmul(x, x).sum())(x),
        }
        for feature, run in features.items():
            try:
                assert (run() == 4).all()
            except Exception as error:
                yield feature, repr(error)

    for name in sys.argv[1:]:
        if not (child := os.fork()):
            print("found", json.dumps([name, dict(failures(name))]), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
"""


@pytest.fixture(scope="module")
def failures():
    lines = output_of(start_python(SCRIPT, *NAMES)).splitlines()
    return dict(json.loads(line.removeprefix("found")) for line in lines if line.startswith("found"))


def test_only_what_needs_a_name_fails_without_it(failures):
    assert len(NAMES) > 15 and sorted(failures) == NAMES
    for name, errors in failures.items():
        last = re.split("[.:]", name)[-1]
        assert set(errors) == LOST.get(last, set()), (name, errors)
        assert all(f"{last}, which torch" in error for error in errors.values()), errors
