"""MATMILL_RECORD, ranges of M, and `matmill warm`."""

import json
import os
import re
from dataclasses import astuple, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STORED_FILES
from support.commands import assert_refused_or_planned, command
from support.damage import damaged_lines
from support.plans import H100, problem_of, quantization_of
from support.processes import output_of, start_python

import matmill
from matmill import _cache, _native
from matmill._backends.cuda import nvrtc
from matmill._cli.shapes import Row, read_shapes
from matmill._cli.shapes.cases import cases_of
from matmill._cli.shapes.recorded import Recorded
from matmill._planner import loading, ranking

STORED = (STORED_FILES / "record-v1.jsonl").read_text()
RUN = """
    import torch, matmill
    x, weight, bias = (torch.ones(shape, dtype=torch.bfloat16) for shape in [(2, 9, 64), (48, 64), (48,)])
    for rows in (x, x, x[:, 1:], x.view(18, 64)[:17], x[:0]):
        matmill.linear(rows, weight, bias, activation="gelu")
    with matmill.options(batch_invariant=True, sm_limit=100):
        wide = torch.ones(20, 33)
        matmill.matmul(wide[:, 1:], wide[:, 1:].mT, c=(c := torch.ones(20, 20)), out=c)
    (q, scale), (w, w_scale) = matmill.quantize(x[0], torch.int8), matmill.quantize(weight, torch.int8)
    matmill.linear(q, w, x_scale=scale, weight_scale=w_scale)
    matmill.ragged_matmul(x[0], weight.mT.expand(2, 64, 48), torch.tensor([4, 9], dtype=torch.int32))
    matmill.grouped_matmul([x[0], x[1, :5]], [weight.mT] * 2)
"""


def rows_of(tmp_path, text):
    (tmp_path / "shapes.csv").write_text(text)
    return read_shapes(tmp_path / "shapes.csv")


@pytest.fixture
def record(tmp_path):
    (tmp_path / "record").write_text(STORED)
    return tmp_path / "record"


def test_each_new_problem_is_appended_as_version_1_has_it(record):
    record.write_text(STORED + STORED[:50])  # as a full disk leaves it
    output_of(start_python(RUN, env=os.environ | {"MATMILL_RECORD": str(record)}))
    assert record.read_text() == f"{STORED}{STORED[:50]}\n{STORED}"
    functions = [each.function for each in read_shapes(record)]
    assert functions == ["matmul"] * 3 + ["quantize"] * 2 + ["matmul", "ragged_matmul", "grouped_matmul"]


@pytest.mark.parametrize("shift", [0, 1, 200])  # 16 MB end after a line, before its line feed, and inside one
def test_a_record_of_over_16_mb_is_read_whole(record, shift):
    expected, (*others, last) = read_shapes(record), STORED.splitlines(keepends=True)
    copies, spare = divmod(2**24 + shift - len(last) - 2, len(runs := "".join(others)))
    late = last.replace('"sm_limit": 0', '"sm_limit": 9')
    text = "#" + " " * spare + "\n" + runs * copies + last + runs + late
    record.write_text(text)
    assert read_shapes(record) == [*expected, replace(expected[-1], sm_limit=9)]
    for damage, message in [("{]\n", "Expecting"), (" " * 2**21, "it is longer than 1 MB")]:
        record.write_text(text + damage + last)
        with pytest.raises(ValueError, match=f"line {len(text.splitlines()) + 1} is not a recorded call: {message}"):
            read_shapes(record)


def test_a_record_gives_the_signatures_of_its_calls(record):
    first, _, limited, quantized, *_ = read_shapes(record)
    x, weight = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(18, 64), (48, 64)])
    assert first.problem() == problem_of(x, weight.mT, bias=weight[0, :48], activation="gelu")
    problem = limited.problem()
    assert (problem.batch_invariant, problem.sm_limit, problem.a.aligned, bool(problem.c)) == (True, 100, False, True)
    expected = quantization_of(torch.bfloat16, torch.int8, (1, None))
    assert quantized.problem().scale == expected.scale
    for case in cases_of(read_shapes(record), Row.ends_of_plans):
        a, b, keywords = case.make_inputs(torch.device("cpu"))
        with matmill.options(**case.options):
            assert problem_of(a, b, **keywords) == case.record.problem()


def test_a_record_that_cannot_be_written_only_warns(tmp_path):
    code = "import numpy, matmill; print([matmill.matmul(numpy.ones(n), numpy.ones(n)).item() for n in (2, 3)])"
    output = output_of(start_python(code, env=os.environ | {"MATMILL_RECORD": str(tmp_path / "no" / "file")}))
    assert output.count("cannot write to MATMILL_RECORD") == 1 and "[2.0, 3.0]" in output


def test_a_record_that_is_full_warns_and_keeps_whole_lines(tmp_path):
    code = """
        import resource, signal, numpy, matmill
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # as in a C program
        matmill.matmul(numpy.ones((1, 8)), numpy.ones((8, 8)))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        print([matmill.matmul(numpy.ones((m, 8)), numpy.ones((8, 8))).sum().item() for m in (2, 3, 4)])
    """
    output = output_of(start_python(code, env=os.environ | {"MATMILL_RECORD": str(path := tmp_path / "record")}))
    assert output.count("cannot write to MATMILL_RECORD") == 1 and "[128.0, 192.0, 256.0]" in output
    assert [json.loads(line)["a"]["shape"] for line in path.read_text().splitlines()] == [[1, 8], [2, 8]]


def test_a_line_that_was_cut_short_anywhere_costs_only_itself(record, capsys):
    first, second, third = STORED.splitlines(keepends=True)[:3]
    expected = read_shapes(record)[:3]
    for length in range(1, len(second) - 1):
        for rest, shapes in {"": expected[:1], third: expected[::2], "\n" + third: expected[::2]}.items():
            record.write_text(first + second[:length] + rest)
            assert read_shapes(record) == shapes
            assert "a call on line 2, which was cut short" in capsys.readouterr().err
    record.write_text(first + second[:-1] + third)
    assert read_shapes(record) == expected


def test_every_command_takes_a_record(record, tmp_path, own_cache):
    result = command("bench", "--shapes", record, "--output", tmp_path)
    assert result.exit_code == 0, result.output
    assert (
        "18x48x64 NT bfloat16 +bias +gelu" in result.output
        and "Leaving out 4 calls of grouped_matmul," in result.output
    )
    assert len(json.loads((tmp_path / "results.json").read_text())["results"]) == 4
    for arguments in (["tune"], ["warm"], ["c-library", tmp_path / "c"]):
        result = command(*arguments, "--shapes", record)
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 4', "line 1 .* its version is 4, and this matmill reads versions 1 to 3"),
        ('"gelu"', '"tanh"', "activation is 'tanh', but must be one of"),
        ("[2, 9, 64]", "[2, 9, 65]", "the last dimension of a"),
        ("[2, 9, 64]", "[2, 9]", "a needs as many strides as sizes"),
        ("[2, 9, 64]", f"[2, {2**60}, 64]", r"fewer than 2\^56"),
        ('"sm_limit": 100}', '"sm_li}', "line 3 is not a recorded call"),
        ('"b":', '"d":', "it lacks 'b'"),
    ],
)
def test_a_damaged_record_is_refused(record, old, new, message):
    record.write_text(record.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        read_shapes(record)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=4
)


@settings(max_examples=300)
@given(damaged_lines(STORED, JSON | st.integers(-3, 200)))
def test_fuzzed_records_are_refused_or_planned(line):
    assert_refused_or_planned(line, H100)


@pytest.mark.parametrize("text", ["1-300", "1 - 300", "1\u2013300", "1..300", "1 to 300"])
def test_ranges_as_people_write_them(text, tmp_path):
    (row,) = rows_of(tmp_path, f"m,n,k\n{text},8,8\n")
    assert row.ends_and_powers_of_two() == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300]
    assert list(row.ends_of_plans()) == [*range(1, 8), *range(8, 64, 8), 64, 128, 192, 256, 300]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("9-1,,,", "a range must rise"),
        ("1-9999999,,,", "end by 1048576"),
        ("0-4,,,", "m is '0'"),
        ("Jan-92,,,", "m is 'Jan-92'"),
        ("1,maybe,,", "bias is 'maybe'"),
        ("1,,tanh,", "activation is 'tanh'"),
        ("1,,gelu,int8", "an int32 result takes only 'relu'"),
        (f"{2**60},,,", r"fewer than 2\^56"),
    ],
)
def test_bad_cells_are_named(cells, message, tmp_path):
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        rows_of(tmp_path, f"n,k,m,bias,activation,dtype\n8,8,{cells}\n")


@pytest.mark.parametrize("cells", ["NT,bf16,,yes,gelu", "TN,fp16,,,", "NT,fp8,blocks,,", "TT,int8,rows,yes,"])
def test_a_range_stands_for_every_m_in_it(cells, tmp_path):
    (row,) = rows_of(tmp_path, f"m,n,k,layout,dtype,scales,bias,activation\n1-400,520,384,{cells}\n")
    covered = {record.problem() for record in row.records()}
    assert {row.record(m).problem() for m in range(1, 401)} <= covered
    a, b, keywords = replace(row.case, m=77).make_inputs(torch.device("cpu"))
    keywords |= {"bias": torch.ones(520, dtype=getattr(torch, row.case.out_dtype))} if row.bias else {}
    keywords |= {"activation": row.activation} if row.activation != "none" else {}
    assert problem_of(a, b, **keywords) == row.record(77).problem()
    assert isinstance(next(cases_of([row], Row.ends_of_plans)), Recorded) == row.bias


@pytest.mark.parametrize("cells", ["1,4096,1,bf16,", "4096,1,3,bf16,", "104,96,3,int8,rows"])
def test_a_range_covers_single_columns_and_quantized_batches(cells, tmp_path):
    (row,) = rows_of(tmp_path, f"m,n,k,batch,dtype,scales\n1-200,{cells}\n")
    singles = (replace(row, case=replace(row.case, m=m), last_m=m) for m in range(1, 201))
    wanted = {record.problem() for single in singles for record in single.records()}
    assert {record.problem() for record in row.records()} == wanted


@pytest.fixture
def gpus(monkeypatch, own_cache):
    """Sets what the driver reports: a list of machines and errors, or an error of its own."""

    def given(value):
        if isinstance(value, Exception):
            raise value
        return value

    def install(found):
        monkeypatch.setattr(_native, "gpu_count", lambda: len(given(found)))
        monkeypatch.setattr(_native, "gpu_properties", lambda index: astuple(given(given(found)[index]))[:6])
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        loading.machine_of.cache_clear()

    yield install
    loading.machine_of.cache_clear()


@pytest.fixture(params=["warm", "c-library", "info", "tune"])
def asks_for_gpus(request, tmp_path):
    rows_of(tmp_path, "m,n,k\n1,256,256\n")
    folder = [tmp_path / "c"] if request.param == "c-library" else []
    return [request.param, *folder, *([] if request.param == "info" else ["--shapes", tmp_path / "shapes.csv"])]


def test_a_gpu_that_fails_is_named_and_the_others_are_served(gpus, asks_for_gpus, tmp_path):
    gpus([RuntimeError("cuDeviceGet failed with CUDA error 999: unknown error"), H100])
    result = command(*asks_for_gpus)
    assert (result.exit_code, "cuda:0 failed: cuDeviceGet failed" in result.output) == (1, True), result.output
    served = {"warm": "kernels for NVIDIA", "c-library": "plans for NVIDIA", "info": "cuda:1 is", "tune": "1x256x256"}
    assert served[asks_for_gpus[0]] in result.output and "no NVIDIA GPU" not in result.output
    assert bool(list(tmp_path.glob("c/lib/matmill/plans/*.plan"))) == (asks_for_gpus[0] == "c-library")


@pytest.mark.parametrize(("code", "status"), [(100, 0), (34, 0), (803, 1), (999, 1)])
def test_a_driver_that_fails_is_not_taken_for_no_gpu(code, status, gpus, asks_for_gpus):
    gpus(RuntimeError(f"cuInit failed with CUDA error {code}: some reason"))
    result = command(*asks_for_gpus)
    assert (result.exit_code, "the NVIDIA driver failed: cuInit" in result.output) == (status, bool(status))
    assert not status or not re.search("no NVIDIA GPU|there is none", result.output)


@pytest.mark.parametrize("asks_for_gpus", ["warm", "c-library"], indirect=True)
def test_a_gpu_that_nothing_compiles_for_does_not_stop_the_others(gpus, asks_for_gpus, monkeypatch):
    def choose(problem, machine, *rest, real=ranking.choose, **keywords):
        if machine.name == "Old":
            raise RuntimeError("no kernel compiles for it")
        return real(problem, machine, *rest, **keywords)

    monkeypatch.setattr(ranking, "choose", choose)
    gpus([replace(H100, name="Old"), H100])
    result = command(*asks_for_gpus)
    assert (result.exit_code, "for Old failed: no kernel" in result.output) == (1, True), result.output
    assert "s for NVIDIA H100" in result.output


def test_warm_fills_the_cache(tmp_path, gpus, monkeypatch):
    gpus([H100])
    (row,) = rows_of(tmp_path, "m,n,k\n1-16,256,256\n")
    result = command("warm", "--shapes", tmp_path / "shapes.csv")
    assert f"{len(_cache.kernel_files())} kernels for NVIDIA H100" in result.output
    monkeypatch.setattr(nvrtc.Kernel, "compile", None)
    assert all(
        step.kernel.binary() for m in range(1, 17) for step in ranking.choose(row.record(m).problem(), H100)._steps
    )


@pytest.mark.gpu
def test_no_call_compiles_after_warm(tmp_path, own_cache, monkeypatch):
    rows_of(tmp_path, "m,n,k,dtype,scales,bias\n1-2048,1024,512,bf16,,yes\n1-2048,1024,512,fp8,rows,\n")
    assert command("warm", "--shapes", tmp_path / "shapes.csv").exit_code == 0
    x, weight = (torch.randn(rows, 512, dtype=torch.bfloat16, device="cuda") for rows in (2048, 1024))
    q, scale = matmill.quantize(weight, torch.float8_e4m3fn)
    before = _cache.kernel_files()
    monkeypatch.setattr(loading, "_functions", {})
    _native.forget_programs()
    for m in range(1, 2049):
        matmill.linear(x[:m], weight, weight.view(-1)[:1024])
        rows, row_scale = matmill.quantize(x[:m], q.dtype)
        matmill.linear(rows, q, x_scale=row_scale, weight_scale=scale)
    assert _cache.kernel_files() == before
