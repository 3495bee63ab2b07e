"""Every CUDA plan of gated and indexed products, and the kernels that move rows to their experts."""

import pytest
import torch
from support.gated_edges import GATED_EDGES, gradient_case
from support.plans import H100, every_program, moved_to_gpu, problem_of_call
from support.tensors import surroundings_intact

from matmill._backends.hopper import planner
from matmill._call import expert_rows, runtime

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
BOUNDS = {BF16: 2**-8, F16: 2**-10, F32: 2**-19, F64: 2**-45}


def assert_near(result, expected, label):
    """No row may be far off, and NaN stands for an element that is not written."""
    error = (result.double() - expected).where(~expected.isnan(), 0).flatten(1)
    size = expected.nan_to_num().flatten(1)
    assert error.norm() <= BOUNDS[result.dtype] * size.norm(), label
    assert error.abs().max() <= 8 * BOUNDS[result.dtype] * size.abs().max(), label


def check(case, program, label):
    call = case.call
    call.out.fill_(torch.nan)
    if case.slopes is not None:
        call.gate.slopes.fill_(torch.nan)
    result = runtime.multiply(call, program)
    assert_near(result, case.expected, label)
    assert result.isnan().equal(case.expected.isnan()) and surroundings_intact(result), label
    if case.slopes is not None:
        assert_near(call.gate.slopes, case.slopes, f"the slopes of {label}")


@pytest.mark.parametrize("edge", GATED_EDGES, ids=str)
def test_the_cpu_agrees_and_every_hopper_plan_fits(edge):
    case = edge.case("cpu")
    check(case, None, "cpu")
    problem = problem_of_call(moved_to_gpu(case.call))
    plans = [each.plan(problem, H100) for each in planner.candidates(problem, H100)]
    assert len(plans) > 1 or edge.dtype == F64
    assert all(step.shared_bytes <= H100.shared_bytes for plan in plans for step in plan._steps)


@pytest.mark.gpu
@pytest.mark.parametrize("edge", GATED_EDGES, ids=str)
def test_every_plan(edge):
    case = edge.case("cuda")
    for name, program in every_program(case.call):
        check(case, program, name)


@pytest.mark.gpu
@pytest.mark.parametrize(("sizes", "in_place"), [((1301, 2056, 136), True), ((131, 72, 75), False)])
def test_every_plan_of_a_gates_gradient(sizes, in_place):
    call, out, expected = gradient_case(*sizes, "cuda", in_place=in_place)
    before = out.clone()
    for name, program in every_program(call):
        out.copy_(before)
        runtime.multiply(call, program)
        assert_near(out, expected, name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "choices", "experts", "dtype"),
    [(1, 1, 1, torch.int64), (37, 3, 5, torch.int32), (4099, 8, 128, torch.int64), (700, 9, 5000, torch.int64)],
)
def test_routing_is_a_stable_sort(tokens, choices, experts, dtype):
    ids = torch.randint(-1, experts + 1, (choices, tokens), dtype=dtype).T
    if dtype == torch.int64:
        ids[1::7] += 2**32
    for found, expected in zip(expert_rows.route(ids.cuda(), experts), expert_rows.route(ids, experts), strict=True):
        assert found.cpu().equal(expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("columns", "dtype", "choices"), [(264, BF16, 3), (67, F16, 11), (6, F64, 2)])
def test_the_row_kernels_agree_with_torchs_indexing(columns, dtype, choices):
    def run(device):
        torch.manual_seed(0)
        ids, count = torch.randint(-1, 6, (29, choices)).to(device), 29 * choices
        x, weights, each = (
            torch.randn(shape).to(device, dtype) for shape in ((columns, 29), (choices, 29), (29, choices, columns))
        )
        rows, slopes = (torch.randn(shape).to(device, dtype) for shape in ((2, count, columns), (count, 2, columns)))
        offsets, places = expert_rows.route(ids, 5)
        used = int(offsets[-1])
        rows[:, used:] = torch.nan
        found = [expert_rows.gather(source, places)[:used] for source in (x.T, x.T.contiguous(), each)]
        found.append(expert_rows.combine(rows, places, None, dtype))
        found.append(expert_rows.combine(rows[0], places, weights.T, dtype))
        found.append(expert_rows.combine(each, ids, weights.T, dtype, 5))
        for out in (slopes.new_empty(count, columns, 2).mT, slopes):
            changes = rows[0].clone()
            found.append(expert_rows.through_gate(changes, rows[1], slopes, weights.T, places, out))
            found += [changes[:used], out[:used]]
        return [x.cpu() for x in found]

    torch.testing.assert_close(run("cuda"), run("cpu"))
