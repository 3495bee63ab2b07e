"""Records of calls with packed weights, and the commands that replay them."""

import json
import os
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STORED_FILES
from support.commands import assert_refused_or_planned, command
from support.damage import damaged_lines
from support.plans import H100, problem_of_call
from support.processes import output_of, start_python

import matmill
from matmill._cli import c_library
from matmill._cli.bench.case import WrongResultError
from matmill._cli.shapes import Row, kernels_for, read_shapes
from matmill._cli.shapes.cases import cases_of

STORED = (STORED_FILES / "record-v2.jsonl").read_text()
A100 = replace(H100, name="NVIDIA A100", capability=80, multiprocessors=108, shared_bytes=166912)
RUN = """
    import torch, matmill
    x, weight = (torch.ones(shape, dtype=torch.bfloat16) for shape in [(2, 9, 256), (2, 48, 256)])
    for rows in (x, x, x[:0]):
        matmill.linear(rows, matmill.pack(weight[0]), weight[0, 0, :48], activation="gelu")
    matmill.linear(x, weight[0])
    with matmill.options(batch_invariant=True):
        matmill.matmul(x[0], matmill.pack(weight[0], "fp8")[1::2].mT, out=x.new_empty(24, 9).mT)
    matmill.matmul(x, matmill.pack(weight, "nvfp4").mT)
    matmill.linear(x[0, 0, :131].float(), matmill.pack(weight[0, :, :131].float(), "nf4")[3:])
    matmill.linear(x.half(), matmill.pack(weight[0].float(), "int8", group_size=32), out_dtype=torch.float32)
    matmill.ragged_matmul(x[0], matmill.pack(weight, "mxfp4").mT, torch.tensor([4, 9], dtype=torch.int32))
"""


@pytest.fixture
def record(tmp_path):
    (tmp_path / "record").write_text(STORED)
    return tmp_path / "record"


def test_only_a_packed_call_is_recorded_as_version_2(tmp_path):
    output_of(start_python(RUN, env=os.environ | {"MATMILL_RECORD": str(tmp_path / "new")}))
    assert (tmp_path / "new").read_text() == STORED
    assert [json.loads(line)["version"] for line in STORED.splitlines()] == [2, 1, 2, 2, 2, 2, 2]


def test_a_record_has_all_that_decides_a_plan(record):
    int4, wide, fp8, nvfp4, nf4, int8, ragged = (each.problem() for each in read_shapes(record))
    assert (int4.m, int4.b.dtype, int4.b.aligned, int4.activation) == (24, "uint4", True, "gelu")
    assert (str(int4.scales), str(int4.zeros), wide.scales) == ("128 by 1 bfloat16", "128 by 1 uint8", None)
    assert (fp8.n, fp8.scales.rows, fp8.out.order, fp8.batch_invariant) == (24, None, "column_major", True)
    assert (nvfp4.batches, nvfp4.scales.dtype, bool(nvfp4.global_scale)) == (2, "float8_e4m3fn", True)
    assert (nf4.a.dtype, nf4.b.dtype, nf4.b.aligned) == ("float32", "nf4", False)
    assert (int8.a.dtype, str(int8.scales), int8.zeros, int8.out.dtype) == ("float16", "32 by 1", None, "float32")
    assert (ragged.form, str(ragged.scales)) == ("ragged_rows", "32 by 1 uint8")


def test_a_replayed_call_has_the_recorded_signature_and_is_checked(record, monkeypatch):
    cases = [case for case in cases_of(read_shapes(record), Row.ends_of_plans) if case.record.weight_format]
    assert len(cases) == 5
    for case in cases:
        x = case.make_inputs(torch.device("cpu"))
        with matmill.options(**case.options):
            call = x.b._product(False, x.a, **x.keywords)
        assert problem_of_call(call) == case.record.problem()
        case.check(x)
        with monkeypatch.context() as patch, pytest.raises(WrongResultError):
            patch.setattr(matmill, "matmul", lambda *given, real=matmill.matmul, **named: real(*given, **named) * 1.2)
            case.check(x)


def test_every_command_takes_packed_calls(record, tmp_path, own_cache):
    first, *_, ragged = STORED.splitlines(keepends=True)
    record.write_text(first + ragged)
    name = "18x48x256 NT bfloat16 +bias +gelu by int4/128 with zeros"
    for arguments in (["bench", "--output", tmp_path], ["tune"]):
        result = command(*arguments, "--shapes", record)
        assert (result.exit_code, name in result.output) == (0, True), result.output
        assert "Leaving out 1 calls of ragged_matmul" in result.output
    assert ("1 results in" in command("cache").output) == torch.cuda.is_available()
    assert command("warm", "--shapes", record).exit_code == 0
    result = command("c-library", tmp_path / "c", "--shapes", record)
    assert (result.exit_code, "Leaving out 1 calls with packed weights" in result.output) == (0, True), result.output
    assert c_library.plans(read_shapes(record), H100) == {}


def test_warm_finds_a_kernel_for_each_packed_call(record):
    assert all(kernels_for([each], gpu) for each in read_shapes(record) for gpu in (A100, H100))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 1', "it has weight_format, which needs version 2"),
        ('"weight_format": "int4", ', "", "it lacks 'weight_format'"),
        ('"int4"', '"int3"', "weight_format is 'int3', but must be one of \"int4\""),
        ('"int4"', '"nf4"', "zeros is given, but the format 'nf4' has none"),
        ('"group_size": 128', '"group_size": 100', "group_size is 100, which the format 'int4' lacks"),
        ('"group_size": 128', '"group_size": "128"', "group_size is '128', but must be a whole number"),
        ('"group_size": 128', '"group_size": 64', r"scales has shape \(48, 2\), but must be \(48, 4\)"),
        ('"scales":', '"scale":', "it lacks 'scales'"),
        ("[48, 128]", "[48, 256]", "needs a row of 128 bytes"),
        ("[128, 1]", "[1, 48]", "rows that are not contiguous"),
        ('"b": {"dtype": "uint8"', '"b": {"dtype": "int8"', "codes has dtype int8, but must be uint8"),
        ('"b": {"dtype": "uint8"', '"b": {"dtype": "uint4"', "the dtype of b is 'uint4'"),
        ('"bias": {"dtype": "bfloat16"', '"bias": {"dtype": "uint8"', "the dtype of bias is 'uint8'"),
        ('[48, 128], "strides": [128, 1]', '[128], "strides": [1]', "b two or three"),
        ('"matmul"', '"grouped_matmul"', "the function of a packed weight is 'grouped_matmul'"),
    ],
)
def test_a_damaged_packed_call_is_refused(record, old, new, message):
    record.write_text(STORED.replace(old, new, 1))
    with pytest.raises(ValueError, match=f"line 1 is not a recorded call: .*{message}"):
        read_shapes(record)


@settings(max_examples=200)
@given(damaged_lines(STORED, st.none() | st.integers() | st.integers(-3, 300) | st.floats() | st.lists(st.integers())))
def test_fuzzed_packed_calls_are_refused_or_planned(line):
    assert_refused_or_planned(line, A100)
