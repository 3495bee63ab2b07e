"""Every kernel compiles for sm_90a without spills. NVRTC needs no GPU for that."""

import itertools
import os
import re
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.edge_cases import EDGES, TF32_EDGES, Edge
from support.plans import H100, problem_of, quantization_of
from support.ragged_cases import RAGGED_EDGES
from support.tensors import FLOAT8S, FLOATS

from matmill import _native
from matmill._backends.cuda import nvrtc
from matmill._backends.hopper import planner, quantizer
from matmill._cli.bench.roofline import probe_plan
from matmill.compat import wgmma


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


LISTS = [
    (torch.float16, {}),
    (torch.float16, {"c": meta(256, 256, dtype=torch.float16), "bias": meta(256), "activation": "silu"}),
    (torch.int8, {"a_scale": meta(256, 1), "b_scale": meta(1, 256), "out_dtype": torch.int8}),
    (torch.float8_e4m3fn, {"a_scale": meta(256, 2), "b_scale": meta(2, 256)}),
]
INVARIANT_EDGES = [
    Edge(1301, 3464, 70, bias="row", activation="gelu_tanh"),
    Edge(1301, 3464, 130, dtype=torch.int8, out_dtype=torch.bfloat16, scales="line line", bias="row"),
    Edge(1301, 3464, 130, dtype=torch.int8, out_dtype=torch.bfloat16, scales="line none", bias="row"),
]


def kernels_of_the_edge_cases():
    kernels = {plan._steps[0].kernel for plan in (probe_plan(1 << 20, 90), wgmma._plan())}
    for edge in EDGES + RAGGED_EDGES:
        a, b, keywords = edge.arguments("meta")
        problem = problem_of(a, b, **keywords)
        plans = (planner.build(each, problem, H100) for each in planner.candidates(problem, H100))
        kernels.update(step.kernel for plan in plans for step in plan._steps)
    for edge, option in [*((x, "batch_invariant") for x in INVARIANT_EDGES), *((x, "allow_tf32") for x in TF32_EDGES)]:
        a, b, keywords = edge.arguments("meta")
        problem = replace(problem_of(a, b, **keywords), **{option: True})
        kernels.update(
            planner.build(each, problem, H100)._steps[-1].kernel for each in planner.candidates(problem, H100)
        )
    for dtype, keywords in LISTS:
        a = meta(256, 256, dtype=dtype)
        problem = replace(problem_of(a, a.mT, **keywords), form="list")
        plans = (planner.build(each, problem, H100) for each in planner.candidates(problem, H100))
        kernels.update(step.kernel for plan in plans for step in plan._steps)
    blocks, targets = [(1, None), (1, 128), (None, 1), (128, 128)], itertools.cycle([torch.int8, *FLOAT8S])
    for source, block, layout in itertools.product(FLOATS[1:], blocks, ("N", "Tu")):
        plan = quantizer.build(quantization_of(source, next(targets), block, layout), H100)
        kernels.update(step.kernel for step in plan._steps)
    return list(kernels)


def a_third_of(kernels):
    """The same ones in every run, and at least one of each source."""
    ordered = sorted(kernels, key=repr)
    one_of_each = {kernel.name: kernel for kernel in ordered}.values()
    return [kernel for kernel in ordered if kernel in one_of_each or zlib.crc32(repr(kernel).encode()) % 3 == 0]


def test_no_kernel_spills_or_draws_a_warning(pytestconfig):
    kernels = kernels_of_the_edge_cases()
    if len(os.sched_getaffinity(0)) < 4 and not pytestconfig.getoption("long"):  # all take one core seven minutes
        kernels = a_third_of(kernels)
    assert {kernel.name + ".cu" for kernel in kernels} == {name for name in nvrtc._sources() if name.endswith(".cu")}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        reports = list(pool.map(lambda kernel: kernel.compile()[1], kernels))
    # Codes C75xx say that ptxas serialised the wgmmas, or ignored setmaxnreg.
    faults = [
        f"{kernel.headers[0][1]}{report}"
        for kernel, report in zip(kernels, reports, strict=True)
        if " 0 bytes spill stores" not in report or re.search(r"[1-9]\d* bytes (spill|stack)|warning|C75\d\d", report)
    ]
    assert not faults, "\n".join(faults)


def test_a_compiler_error_shows_the_report():
    with pytest.raises(RuntimeError, match=r"(?s)could not compile plain\.cu.*is undefined"):
        nvrtc.Kernel("plain", 90, (nvrtc.constants(),)).compile()


def test_a_missing_nvrtc_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(RuntimeError, match="pip install cuda-bindings nvidia-cuda-nvrtc"):
        nvrtc._nvrtc.__wrapped__()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a driver")
def test_a_missing_driver_says_what_to_install():
    with pytest.raises(RuntimeError, match=r"install a driver|cuInit"):
        _native.gpu_properties(0)
