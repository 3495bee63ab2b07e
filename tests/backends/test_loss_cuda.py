"""The loss's kernels compile without spills, and fit their GPUs. It needs no GPU."""

from dataclasses import replace

import pytest
from support.plans import H100

from matmill._backends.cuda import loss_rows

pytest.importorskip("cuda.bindings.nvrtc")
T4 = replace(H100, name="Tesla T4", capability=75, multiprocessors=40, shared_bytes=65536)


@pytest.mark.parametrize(
    "step",
    [
        loss_rows.cross_entropy(H100, "bfloat16", 1000, False, False, True, None),
        loss_rows.cross_entropy(H100, "float16", 1000, True, True, True, None),
        loss_rows.cross_entropy(H100, "float32", 1000, False, True, False, None),
        loss_rows.cross_entropy(T4, "bfloat16", 1000, False, False, True, None),
        loss_rows.rescale(T4, "bfloat16"),
    ],
)
def test_it_compiles_without_spills(step):
    assert "0 bytes stack frame, 0 bytes spill stores" in step.kernel.compile()[1]


@pytest.mark.parametrize("machine", [H100, T4])
def test_a_row_of_any_length_gets_blocks_that_fit(machine):
    for columns in (1, 9, 4000, 14_000, 32_001, 60_000, 115_000, 300_000):
        step = loss_rows.cross_entropy(machine, "bfloat16", columns, False, False, True, None)
        assert 1024 // step.threads * (step.shared_bytes + 1024 + 768) <= machine.shared_bytes
        assert step.shared_bytes >= 2 * columns or step.shared_bytes % (16 * step.threads) == 0
