"""Canonical problems and Hopper plans, for an H100 that need not be there."""

import json
from dataclasses import replace

import pytest
import torch
from support.edge_cases import EDGES
from support.plans import H100, WORKSPACE, as_if_on_gpu, evaluator, problem_of
from support.ragged_cases import RAGGED_EDGES

from matmill import _native
from matmill._backends.cuda.plain import Plain
from matmill._backends.hopper import planner
from matmill._backends.hopper.tile_ring import OVERRUN
from matmill._plan import machine, slots
from matmill._plan.plan import Argument, Loaded, Plan, Step, program_of, struct, word64
from matmill._plan.problem import Scale
from matmill._plan.slots import Encoder
from matmill._planner import ranking


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def default_plan(a, b, gpu=H100, **keywords):
    return ranking.choose(problem_of(a, b, **keywords), gpu)


def sizes_of(problem):
    return problem.batch, problem.m, problem.n, problem.k


def test_batches_fold_into_rows_columns_and_each_other():
    assert sizes_of(problem_of(meta(4, 2, 64, 8), meta(8, 16))) == ((1, 1), 512, 16, 8)
    assert sizes_of(problem_of(meta(64, 8), meta(4, 8, 1))) == ((1, 1), 4, 64, 8)
    assert sizes_of(problem_of(meta(2, 3, 4, 8), meta(2, 3, 8, 16))) == ((1, 6), 4, 16, 8)
    assert sizes_of(problem_of(meta(2, 4, 3, 8).transpose(1, 2), meta(2, 3, 8, 16))) == ((2, 3), 4, 16, 8)


def test_a_column_and_a_transposed_out_become_rows():
    assert problem_of(meta(64, 128), meta(128, 1)) == problem_of(meta(1, 128), meta(64, 128).mT)
    assert problem_of(meta(64, 8), meta(8, 16), out=meta(16, 64).mT) == problem_of(meta(8, 16).mT, meta(64, 8).mT)


def test_alignment_is_part_of_a_problem_and_factors_are_not():
    a, b, c = meta(64, 72), meta(64, 64), meta(64, 64)
    assert problem_of(a[:, :64], b).a.aligned
    assert not problem_of(a[:, 1:65], b).a.aligned
    assert problem_of(b, b, c=c, alpha=2, beta=3) == problem_of(b, b, c=c)
    assert problem_of(b, b, c=c, beta=0) == problem_of(b, b)


def test_one_plan_serves_a_range_of_m():
    weight = meta(4096, 4096).mT
    assert len({problem_of(meta(m, 4096), weight) for m in range(961, 1025)}) == 1
    assert all(size <= _native.top_of_range(size) <= max(size + 63, size * 1.004) for size in range(0, 10**6, 97))


@pytest.mark.parametrize("edge", EDGES + RAGGED_EDGES, ids=str)
def test_every_candidate_keeps_to_the_limits_of_the_hardware(edge):
    a, b, keywords = edge.arguments("meta")
    problem, call = problem_of(a, b, **keywords), as_if_on_gpu(a, b, **keywords)
    candidates = planner.candidates(problem, H100)
    assert len(set(map(str, candidates))) == len(candidates)
    for configuration in candidates:
        plan = configuration.plan(problem, H100)
        value = evaluator(plan, call)
        for step in plan._steps:
            x, y, z = map(value, step.grid)
            assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16, plan
            assert x % step.cluster[0] == y % step.cluster[1] == 0 and step.cluster[0] * step.cluster[1] <= 8, plan
            assert step.shared_bytes <= 227 * 1024, plan
            for argument in (each for each in step.arguments if each.kind == "tensor_map"):
                itemsize, address, *sizes, pitch, inner, outer, box_width, box_rows = map(value, argument.values)
                length = sizes[0] - (OVERRUN if argument in step.arguments[:4:2] and box_rows in (16, 32, 64) else 0)
                assert address % 16 == pitch % 16 == inner % 16 == outer % 16 == 0, plan
                assert min(sizes) > 0 and pitch >= length * itemsize and min(inner, outer) > 0, plan
                assert box_width * itemsize in (32, 64, 128) and 0 < box_rows <= 256, plan
                if address >= WORKSPACE:
                    end = address + pitch * sizes[1] + inner * (sizes[2] - 1) + outer * (sizes[3] - 1)
                    assert end <= WORKSPACE + value(plan._workspace_bytes), plan


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 132, 4096, 65537, 2**31 - 1])
def test_reciprocals_divide_exactly(divisor):
    words = slots.divisor(divisor)
    plan = Plan("hopper", "", "", (Step("", None, (1, 1, 1), 1, (struct(32, **words),)),))
    _, multiplier, shift = (evaluator(plan, as_if_on_gpu(meta(1), meta(1)))(word) % 2**32 for word in words.values())
    top = 2**31 - 1
    for x in (0, divisor - 1, divisor, top // divisor * divisor - 1, top // divisor * divisor, top):
        assert x * multiplier >> shift == x // divisor


WEIGHTS = [(4096, 4096), (28672, 4096), (4096, 14336), (768, 768), (3072, 768), (50257, 768), (64, 7168), (1000, 4095)]
WEIGHTS += [(1024, 4096), (1792, 7168), (2560, 10240)]  # these also take slices of K


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize(("n", "k"), WEIGHTS)
def test_every_m_against_one_weight_needs_at_most_12_kernels(n, k, with_bias):
    keywords = {"bias": meta(n)} if with_bias else {}
    rows = sorted({_native.top_of_range(m) for m in range(1, 8193)})
    plans = [default_plan(meta(m, k), meta(n, k).mT, **keywords) for m in rows]
    assert len({step.kernel for plan in plans for step in plan._steps}) <= 12


def test_the_cost_model_picks_the_family_that_a_shape_calls_for():
    def first_line(m, n, k):
        return str(default_plan(meta(m, k), meta(n, k).mT)).splitlines()[0]

    assert "stream" in first_line(1, 9000, 5120)
    assert "swap" in first_line(24, 5000, 5120)
    assert "split" in first_line(100, 100, 50000)
    assert "persistent" in first_line(5000, 6000, 3072)


def test_swapped_tiles_deal_out_the_live_rows_evenly():
    a, b = meta(393, 4096), meta(4096, 4096).mT
    problem, call = problem_of(a, b), as_if_on_gpu(a, b)
    plan = ranking.ranked(problem, H100)["persistent-128x112-swap"]()  # four of them cover up to 448
    *_, whole, edge = (evaluator(plan, call)(each.values[-1]) for each in plan._steps[0].arguments[:4])
    assert (whole, edge) == (104, 393 - 3 * 104)


def test_a_small_operand_that_is_slow_to_read_may_be_packed():
    def may_pack(m):
        return any("packed" in name for name in ranking.ranked(problem_of(meta(512, m).mT, meta(512, 4096)), H100))

    assert may_pack(8) and may_pack(280)
    assert not may_pack(256) and not may_pack(4104)


@pytest.mark.parametrize(("n", "k", "packs"), [(12000, 1000, True), (20000, 2560, True), (1000, 1000, False)])
def test_a_few_transposed_rows_are_packed_if_many_tiles_read_them(n, k, packs):
    assert default_plan(meta(k, 8).mT, meta(n, k).mT)._configuration.endswith("packed") == packs


def test_small_float32_tiles_of_triton_are_favoured_only_for_aligned_operands():
    def chosen(a, b):
        return default_plan(a, b)._configuration

    a, b = (meta(8, 128, columns, dtype=torch.float32) for columns in (128, 96))
    assert chosen(a.mT, b).startswith("triton-float32")
    a, b = (meta(12, 501, columns, dtype=torch.float32) for columns in (501, 64))
    assert not chosen(a.mT, b).startswith("triton-bf16x6")  # which takes three times as long on such rows


def test_only_what_the_copy_engine_cannot_address_is_copied():
    def steps(a, b):
        return str(default_plan(a, b))

    assert "copy" not in steps(meta(4096, 4096).mT, meta(4096, 4096))
    assert "copy" not in steps(meta(4096, 768), meta(5001, 768).mT)
    assert "directly" in steps(meta(4096, 768), meta(5001, 768).mT)
    assert "copy a" not in steps(meta(4096, 4096), meta(4096, 4095))
    assert "copy b" in steps(meta(4096, 4096), meta(4096, 4095))


def test_8_bit_operands_are_copied_only_if_they_do_not_lie_along_k():
    x, scale = meta(4096, 4096, dtype=torch.int8), meta(4096, 32, dtype=torch.float32)
    assert len(default_plan(x, x.mT, a_scale=scale, b_scale=scale.mT)._steps) == 1
    assert "copy b to aligned memory, transposed" in str(default_plan(x, x))
    assert "copy a to aligned memory, transposed" in str(default_plan(x.mT, x.mT))


def test_scales_fold_with_their_rows_unless_they_cover_several():
    x, weight = meta(4, 256, 64, dtype=torch.int8), meta(64, 16, dtype=torch.int8)
    for rows, sizes in {256: ((1, 1), 1024), 2: ((1, 4), 256), 1: ((1, 4), 256)}.items():
        assert sizes_of(problem_of(x, weight, a_scale=meta(4, rows, 1, dtype=torch.float32)))[:2] == sizes


def test_a_slower_or_smaller_gpu_gets_plans_that_fit_it():
    small = replace(H100, multiprocessors=114, bandwidth=2e12)
    a, b = meta(4096, 4096), meta(4096, 4096)
    plan = default_plan(a, b, small)
    assert evaluator(plan, as_if_on_gpu(a, b))(plan._steps[0].grid[0]) == 114


def test_a_malformed_program_is_refused():
    with pytest.raises(ValueError, match="malformed"):
        _native.Program([1, 1, 0, 1, 1, 0, 1000, 0], [])


def program_with(*arguments):
    return program_of(Plan("hopper", "", "", (Step("", None, (1, 1, 1), 1, arguments),)), [Loaded(0)], Encoder())


def test_a_step_has_all_the_room_that_cuda_gives_and_a_limit_names_itself():
    program_with(Argument("words64", (1,) * 512))
    program_with(*[word64(1)] * 512)
    with pytest.raises(ValueError, match="has 4104 bytes of parameters in a step, but may have 4096"):
        program_with(Argument("words64", (1,) * 513))
    with pytest.raises(ValueError, match=r"has \d+ operations, but may have 1024"):
        program_with(*(word64(slots.M * factor + 1) for factor in range(2, 402)))


@pytest.mark.parametrize("gpu", [H100, replace(H100, capability=80), replace(H100, capability=75)])
@pytest.mark.parametrize("m", [1, 16, 4096])
def test_every_family_refuses_what_it_would_misread(m, gpu):
    x, scale = meta(4096, 4096, dtype=torch.int8), meta(4096, 32, dtype=torch.float32)
    wide, scaled = problem_of(meta(m, 4096), meta(4096, 4096).mT), problem_of(x[:m], x.mT, b_scale=scale.mT)
    for problem in (
        wide.with_operands(b=replace(wide.b, dtype="int8")),
        scaled.with_operands(b_scale=Scale(128, 1, "float16")),
        scaled.with_operands(b_scale=Scale(16, 1)),
    ):
        with pytest.raises(ValueError, match="no kernel for NVIDIA H100"):
            ranking.choose(problem, gpu)
    in_64s = ranking.ranked(scaled.with_operands(b_scale=Scale(64, 1)), gpu)
    assert all(name.startswith(("plain", "triton")) for name in in_64s)


def test_a_family_is_one_entry_and_prices_itself(monkeypatch):
    class Free(Plain):
        def __str__(self):
            return "free"

        def microseconds(self, problem, gpu):
            return 0

        def least_blocks(self, problem):
            return 50

    monkeypatch.setattr(planner, "FAMILIES", [*planner.FAMILIES, Free])
    problem = problem_of(meta(512, 512), meta(512, 512))
    assert ranking.choose(problem, H100)._configuration == "free"
    assert "free" not in ranking.ranked(replace(problem, sm_limit=49), H100)
    assert "free" not in ranking.ranked(replace(problem, batch_invariant=True), H100)


def test_a_gpu_is_priced_from_its_own_file_or_else_as_an_h100(tmp_path, monkeypatch):
    h100 = json.loads((machine.CHIPS / "h100.json").read_text())
    (tmp_path / "h100.json").write_text(json.dumps(h100))
    h100["fitted"]["PlainCosts"] = dict.fromkeys(h100["fitted"]["PlainCosts"], 0)
    (tmp_path / "x900.json").write_text(json.dumps(h100))
    monkeypatch.setattr(machine, "CHIPS", tmp_path)
    a = meta(512, 512)
    assert default_plan(a, a, replace(H100, name="NVIDIA X900 PCIe"))._configuration == "plain"
    assert str(default_plan(a, a, replace(H100, name="NVIDIA X901"))) == str(default_plan(a, a))
