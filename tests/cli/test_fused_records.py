"""Records of gated and indexed products, and the commands that replay them."""

import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STORED_FILES
from support.commands import assert_refused_or_planned, command
from support.damage import damaged_lines
from support.plans import H100, problem_of_call
from support.processes import output_of, start_python

from matmill import _cache
from matmill._backends.cuda import expert_rows
from matmill._call import runtime
from matmill._cli import c_library
from matmill._cli.bench.case import WrongResultError
from matmill._cli.shapes import Row, kernels_for, read_shapes
from matmill._cli.shapes.cases import cases_of
from matmill._cli.shapes.expert_kernels import steps_around
from matmill._cli.shapes.record import parse_records
from matmill._planner import ranking, tuning_file
from matmill._tuner import timing, tuner

CPU = torch.device("cpu")
STORED = (STORED_FILES / "record-v3.jsonl").read_text()
RUN = """
    import torch, matmill
    from matmill._call.call import Call, Gate
    from matmill._call.runtime import multiply

    def ones(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, dtype=dtype)

    def packed(weight):
        tensors = zip(("b", "scales", "zeros"), weight._tensors)
        return dict(tensors, format=weight.format, group_size=weight.group_size, in_features=weight.shape[-1])

    def gated(a, gate, up, *settings, **keywords):
        multiply(Call(a, **gate, gate=Gate(Call(**up), *settings), linear=True, activation="silu", **keywords))

    x, joined, turned = ones(3, 256), ones(4, 96, 256), ones(4, 256, 96).mT
    ids, offsets = torch.tensor([[0, 3], [1, 2], [3, 3]]), torch.tensor([1, 1, 2, 3], dtype=torch.int32)
    for _ in range(2):
        gated(x, dict(b=ones(48, 256)), dict(b=ones(48, 256)))
    with_slopes = None, 1.0, 0.0, ones(3, 2, 48)
    gated(x, dict(b=joined[0, 48:], bias=ones(48)), dict(b=joined[0, :48], bias=ones(48)), *with_slopes)
    gated(x, *(packed(matmill.pack(joined[0, :48])) for _ in range(2)))
    q, scale = ones(4, 96, 256, dtype=torch.int8), ones(4, 96, 1, dtype=torch.float32)
    in_int8 = dict(a_scale=scale[0, :3], out_dtype=x.dtype, offsets=ids.int(), indexed=True)
    gated(q[0, :3], dict(b=q[:, :48], b_scale=scale[:, :48]), dict(b=q[:, 48:], b_scale=scale[:, 48:]), **in_int8)
    gated(x, dict(b=turned[:, ::2]), dict(b=turned[:, 1::2]), 7.0, 1.7, 1.0, offsets=ids, indexed=True)
    down = packed(matmill.pack(ones(4, 256, 64), "mxfp4"))
    multiply(Call(ones(3, 2, 64), **down, bias=ones(4, 256), offsets=ids, linear=True, indexed=True))
    gated(x, dict(b=joined[:, :48]), dict(b=joined[:, 48:]), offsets=offsets)
"""
# It runs on the CPU, and prints the arguments of each step that a GPU would launch besides the products.
EXPERTS = """
    import json, torch, matmill
    from unittest import mock
    from matmill._call import expert_rows, standalone

    def launch(module, name, choices, *inputs):
        print(json.dumps([name, *choices]))

    def spied(function):
        def spy(*given):
            with mock.patch.multiple(standalone, runs_on=lambda _: True, launch=launch):
                with mock.patch.object(expert_rows, "_is_on_cpu", lambda _: False):
                    function(*given)
            return function(*given)

        return spy

    for name in ("route", "gather", "combine", "through_gate"):
        setattr(expert_rows, name, spied(getattr(expert_rows, name)))
    for dtype, of_weights, of_ids, h, i, axis in (
        (torch.bfloat16, torch.bfloat16, torch.int64, 64, 32, 1),
        (torch.float16, torch.float32, torch.int32, 33, 17, 2),
        (torch.float32, torch.float32, torch.int64, 33, 32, 0),
    ):
        shape = [4, i, h]
        shape.insert(axis, 2)
        gate, up = torch.ones(shape, dtype=dtype, requires_grad=True).unbind(axis)
        for tokens, trains in ((1, False), (100, False), (100, True)):
            x, down = (torch.ones(each, dtype=dtype, requires_grad=True) for each in ((tokens, h), (4, h, i)))
            ids, weights = torch.ones(tokens, 2, dtype=of_ids), torch.ones(tokens, 2, dtype=of_weights)
            with torch.set_grad_enabled(trains):
                y = matmill.experts(x, ids, weights, gate, up, down)
            if trains:
                y.sum().backward()
"""


@pytest.fixture
def record(tmp_path):
    (tmp_path / "record").write_text(STORED)
    return tmp_path / "record"


def test_gated_and_indexed_calls_are_recorded_as_version_3_without_addresses(tmp_path):
    output_of(start_python(RUN, env=os.environ | {"MATMILL_RECORD": str(tmp_path / "new")}))
    assert (tmp_path / "new").read_text() == STORED
    assert [json.loads(line)["version"] for line in STORED.splitlines()] == [3] * 7


def test_a_record_has_all_that_decides_a_plan(record):
    apart, trained, int4, int8, interleaved, down, ragged = (each.problem() for each in read_shapes(record))
    assert (str(apart.gate), apart.n, apart.b.aligned, apart.activation) == ("result", 96, True, "silu")
    assert (str(trained.gate), bool(trained.bias)) == ("result_and_slopes", True)
    assert (int4.b.dtype, str(int4.zeros)) == ("uint4", "128 by 1 uint8")
    assert (int8.form, int8.offsets.dtype, str(int8.b_scale), int8.k) == ("indexed", "int32", "all by 1", 256)
    assert (str(interleaved.gate), interleaved.b.interleaved, interleaved.batches) == ("result full", True, 6)
    assert (down.form, down.gate, down.n, down.offsets.dtype) == ("indexed", None, 256, "int64")
    assert (ragged.form, ragged.parts, ragged.b.order) == ("ragged_rows", 2, "column_major")


def test_a_replayed_call_and_its_copies_have_the_recorded_signature_and_are_checked(record, monkeypatch):
    cases = list(cases_of(read_shapes(record), Row.ends_of_plans))
    assert len(cases) == 6
    monkeypatch.setattr(timing, "rotation", lambda *_: 2)
    for case in cases:
        first, copy = case.input_sets(CPU)
        assert first.b.b.data_ptr() != copy.b.b.data_ptr()
        assert problem_of_call(first.b) == problem_of_call(copy.b) == case.record.problem()
        assert case.record.is_indexed != torch.equal(case.run(first), case.run(copy))  # other ids, or the same values
        case.check(copy)
        with monkeypatch.context() as patch, pytest.raises(WrongResultError):
            patch.setattr(runtime, "multiply", lambda call, real=runtime.multiply: real(call) * 1.5)
            case.check(first)


def test_every_command_takes_them(record, tmp_path, own_cache, monkeypatch):
    monkeypatch.setattr(tuner, "_ENTRANTS", 2)
    gated, *_, indexed, ragged = STORED.splitlines(keepends=True)
    record.write_text(gated + indexed + ragged)
    names = ["3x48x256 NT bfloat16 +silu, with a gate", "6x256x64 NT bfloat16 +bias by mxfp4/32, indexed among 4"]
    for arguments in (["bench", "--output", tmp_path, "--profile"], ["tune"]):
        result = command(*arguments, "--shapes", record)
        assert (result.exit_code, [name in result.output for name in names]) == (0, [True, True]), result.output
        assert "Leaving out 1 calls of ragged_matmul" in result.output
    assert ("2 results in" in command("cache").output) == torch.cuda.is_available()
    result = command("c-library", tmp_path / "c", "--shapes", record)
    assert (result.exit_code, "2 calls with expert ids or gates" in result.output) == (0, True), result.output
    assert c_library.plans(read_shapes(record), H100) == {}


def test_warm_has_every_kernel_that_moves_the_rows_of_recorded_experts(record):
    record.unlink()
    printed = output_of(start_python(EXPERTS, env=os.environ | {"MATMILL_RECORD": str(record)}))
    launches = [json.loads(line) for line in printed.splitlines() if line.startswith("[")]
    assert {name for name, *_ in launches} == {"route", "gather", "combine", "through_gate"}
    warmed = {step.kernel for each in read_shapes(record) for step in steps_around(each, H100)}
    assert [each for each in launches if getattr(expert_rows, each[0])(H100, *each[1:]).kernel not in warmed] == []


@pytest.mark.gpu
def test_warm_compiles_all_that_recorded_layers_did(record, tmp_path, own_cache):
    code = """
        import torch, matmill
        with torch.device("cuda"):
            gate, up, down = torch.ones(3, 8, 256, 256, dtype=torch.bfloat16)
            for tokens in (1, 100):
                x, ids = gate[0, :tokens], torch.randint(8, (tokens, 2))
                matmill.experts(matmill.gated_linear(x, gate[0], up[0]), ids, torch.ones(tokens, 2), gate, up, down)
    """
    record.unlink()
    settings = {"MATMILL_RECORD": str(record), "MATMILL_CACHE_DIR": str(tmp_path / "cold")}
    output_of(start_python(code, env=os.environ | settings))
    assert command("warm", "--shapes", record).exit_code == 0
    compiled = {path.name for path in (tmp_path / "cold" / "kernels").iterdir()}
    assert compiled and compiled <= {path.name for path in _cache.kernel_folder().iterdir()}


def test_a_gates_gradient_is_warmed_but_not_timed(record):
    """Only a GPU records one."""
    line = json.loads(STORED.splitlines()[0]) | {"gate": "gradient", "activation": "none"}
    del line["b"]["second"]
    line["c"] = line["out"] = {"dtype": "bfloat16", "shape": [3, 48], "strides": [96, 1], "offset": 0, "second": 48}
    record.write_text(json.dumps(line))
    (gradient,) = read_shapes(record)
    assert (str(gradient.problem().gate), gradient.problem().n) == ("gradient", 48)
    assert kernels_for([gradient], H100) and not list(cases_of([gradient], Row.ends_of_plans))


def test_a_tuned_plan_serves_its_own_product_alone(record, own_cache):
    problems = [each.problem() for each in read_shapes(record)]
    for problem in (problems[0], problems[5]):
        tuning_file.store(problem, H100, list(ranking.ranked(problem, H100))[-1], 1.0)
    assert [number for number, each in enumerate(problems) if ranking.choose(each, H100)._tuned] == [0, 5]


@pytest.mark.parametrize(
    ("number", "old", "new", "message"),
    [
        (0, '"version": 3', '"version": 2', "it has gate, which needs version 3"),
        (5, '"version": 3', '"version": 2', "it has indexed_matmul, which needs version 3"),
        (0, '"result"', '"none"', "gate is 'none', but must be one of \"result\""),
        (0, ', "full_gate": false', "", "it lacks 'full_gate'"),
        (0, ', "second": 12288', "", "b lacks its second, but the call has 2"),
        (0, ', "gate": "result", "full_gate": false', "", "b has a second, but the call has 1"),
        (0, '"second": 12288', '"second": 0.5', "the second of b is 0.5"),
        (0, '"matmul"', '"quantize"', "the function of a gated product is 'quantize'"),
        (0, '"out_dtype": "bfloat16"', '"out_dtype": "int8"', "int8"),
        (5, '"int64"', '"float32"', "the dtype of offsets is 'float32'"),
        (5, '"offsets":', '"ids":', "it lacks 'offsets'"),
        (6, '"int32"', '"int64"', "the dtype of offsets is 'int64'"),
    ],
)
def test_a_damaged_call_is_refused(number, old, new, message):
    with pytest.raises(ValueError, match=f"line 1 is not a recorded call: .*{message}"):
        parse_records([STORED.splitlines()[number].replace(old, new, 1)], print)


@settings(max_examples=200)
@given(damaged_lines(STORED, st.none() | st.integers() | st.integers(-3, 300) | st.floats() | st.lists(st.integers())))
def test_fuzzed_calls_are_refused_or_planned(line):
    assert_refused_or_planned(line, H100)
