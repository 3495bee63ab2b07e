"""The CUDA kernels for packed weights: their plans, their builds, and every candidate on long sums."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from cuda.bindings import nvrtc
from support.packed_cases import RMS_BOUNDS, random_codes, relative_rms
from support.packed_edges import UNEVEN, Packed, expected_of, guarded
from support.plans import H100, call_of, every_program, packed_problem, problem_of_call
from support.tensors import assert_right, poison, surroundings_intact

from matmill import _native
from matmill._backends.cuda.packed_rows import PackedRows
from matmill._backends.hopper import planner
from matmill._call import runtime
from matmill._plan.operands import FORMATS
from matmill._plan.plan import Loaded, program_of
from matmill._plan.slots import Encoder
from matmill._planner import loading, ranking

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
A100 = replace(H100, name="NVIDIA A100", capability=80, multiprocessors=108, shared_bytes=166912)
RTX_4090 = replace(H100, name="NVIDIA RTX 4090", capability=89, multiprocessors=128, shared_bytes=101376)
RTX_5090 = replace(RTX_4090, name="NVIDIA RTX 5090", capability=120, multiprocessors=170)


@pytest.mark.parametrize(
    ("format", "n", "k"), [("int4", 4096, 4096), ("fp8", 28672, 4096), ("nf4", 768, 768), ("mxfp4", 2880, 2880)]
)
def test_every_m_against_one_weight_needs_at_most_12_kernels_and_one_launch(format, n, k):
    rows = sorted({_native.top_of_range(m) for m in range(1, 8193)})
    plans = [ranking.cheapest(packed_problem(format, m, n, k), H100) for m in rows]
    assert all(len(plan._steps) == 1 and plan._configuration != "plain" for plan in plans)
    assert len({plan._steps[0].kernel for plan in plans}) <= 12


@pytest.mark.parametrize("machine", [H100, A100, RTX_4090], ids=lambda machine: machine.name)
@pytest.mark.parametrize("format", ["int4", "int8", "nvfp4"])
def test_every_candidate_fits_its_gpu(format, machine):
    for m in (1, 16, 32, 100, 3000):
        for build in ranking.ranked(packed_problem(format, m, 4096, 4096), machine, [ranking._cuda(machine)]).values():
            step = build()._steps[-1]
            assert step.shared_bytes <= machine.shared_bytes and step.threads <= 1024
            assert step.cluster == (1, 1) or machine is H100


@pytest.mark.parametrize("machine", [A100, RTX_4090, RTX_5090], ids=lambda machine: machine.name)
def test_other_gpus_take_the_cuda_kernel_for_a_few_rows(machine):
    for format in ("int4", "fp8", "nf4"):
        few, many = (ranking.cheapest(packed_problem(format, m, 4096, 4096), machine) for m in (1, 512))
        assert few._steps[0].kernel.name == "packed_rows" and many.backend == "triton"
        assert few._steps[0].kernel.compile()[0]
    invariant = replace(packed_problem("int4", 1, 4096, 4096), batch_invariant=True)
    assert ranking.cheapest(invariant, machine).backend == "triton"


def test_the_hardest_builds_keep_their_wgmmas_overlapped_and_hardly_spill():
    """These have the most scales to hold, and the most to do with each."""
    problems = [packed_problem("int4", m, 4096, 4096, group_size=32, dtype=F16, scale_dtype=F32) for m in (16, 256)] + [
        packed_problem("nvfp4", 16, 4096, 4128)
    ]
    kernels = {each.plan(x, H100)._steps[-1].kernel for x in problems for each in planner.candidates(x, H100)}
    with ThreadPoolExecutor() as pool:
        for report in pool.map(lambda kernel: kernel.compile()[1], kernels):
            assert not re.search(r"warning|C75\d\d", report)
            assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 160


def test_no_scale_is_lost_in_compiling():
    """A stage of these has 16 scales in one load. A lost one shows as a register that is picked from but never set."""
    problem = packed_problem("nvfp4", 64, 328, 8704)
    for name in ("decode-tile-64x64-ways2-by1-split4", "decode-tile-64x128-by1-split8"):
        ptx = ptx_of(ranking.ranked(problem, H100)[name]()._steps[0].kernel).decode()
        written = set(re.findall(r"%r\d+", " ".join(re.findall(r"\t(?!prmt|st\.)[a-z][\w.]*\s+(\{.*?\}|%r\d+),", ptx))))
        picked = set(re.findall(r"prmt\.b32 (%r\d+), \1,", ptx))
        assert picked and picked <= written


@pytest.mark.gpu
@pytest.mark.parametrize("m", [13, 200])
@pytest.mark.parametrize(
    ("format", "group_size", "scale_dtype", "dtype", "k"),
    [
        ("int4", 128, BF16, BF16, 9216),
        ("int4", 32, F32, F16, 4640),
        ("int4", 32, F16, BF16, 4608),
        ("int8", None, F16, F16, 4624),
        ("fp8", 128, F16, BF16, 4864),
        ("mxfp4", 32, None, F16, 8640),
        ("mxfp4", 32, None, BF16, 4608),
        ("nvfp4", 16, None, BF16, 8704),
        ("nf4", 64, F32, BF16, 4608),
    ],
)
def test_every_candidate_on_a_sum_that_goes_round_the_ring(format, group_size, scale_dtype, dtype, k, m):
    weight = random_codes((328, k), format, group_size, scale_dtype=scale_dtype, device="cuda")
    x, bias = (torch.randn(shape, device="cuda").to(dtype) for shape in ((m, k), (328,)))
    call, expected = weight.call(x, bias=bias), x.double() @ weight.values().T + bias.double()
    for name, program in every_program(call):
        out = torch.full(expected.shape, torch.nan, dtype=dtype, device="cuda")
        assert relative_rms(runtime.multiply(call._replace(out=out), program), expected) <= RMS_BOUNDS[dtype], name


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 64])
def test_no_stage_is_overwritten_while_it_is_read(m):
    """With the GPU full, a race shows as a run whose bits differ."""
    call = random_codes((4096, 14336), "int4", device="cuda").call(torch.randn(m, 14336, device="cuda").bfloat16())
    for name, program in every_program(call):
        first, *others = (runtime.multiply(call, program) for _ in range(2 if name == "plain" else 200))
        assert (torch.stack(others) == first).all(), name


def ptx_of(kernel):
    source, headers, flags = kernel._inputs()
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(headers), texts, names)[1]
    assert nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags]) == (0,)
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    return bytes(ptx)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "edge",
    [
        *(Packed(format, 3, 136, 4512) for format in FORMATS),
        Packed("int4", 21, 33, 131, 32, layouts="Nu Nu Nu Nu", dtype=F16, epilogue="bias c"),
        Packed("fp8", 16, 40, 160, dtype=F16, weight_batch=(3,)),
        Packed("int4", tuple(rows // 4 for rows in UNEVEN), 136, 416),
    ],
    ids=str,
)
def test_the_build_for_an_a100_is_right_through_its_ptx(edge):
    x, codes, layouts, keywords = edge.arguments("cuda")
    call, expected = call_of(x, guarded(codes, layouts).mT, **keywords), expected_of(x, codes, **keywords)
    problem, machine = problem_of_call(call), replace(loading.machine_of(0), capability=80, shared_bytes=101376)
    candidates = [each for each in PackedRows.candidates(problem, machine) if each.sharers == 1]
    assert candidates
    for each in candidates:
        plan = each.plan(problem, machine)
        images = [ptx_of(step.kernel) for step in plan._steps]
        assert all(b".target sm_80" in image for image in images)
        functions = [Loaded(_native.load_kernel(0, x, y.kernel.name)) for x, y in zip(images, plan._steps, strict=True)]
        plan = replace(plan, _steps=tuple(replace(step, dependent=False) for step in plan._steps))  # none of them waits
        call.out.fill_(poison(call.out.dtype))
        result = runtime.multiply(call, program_of(plan, functions, Encoder()))
        assert_right(result, expected, None, str(each))
        assert surroundings_intact(result)
