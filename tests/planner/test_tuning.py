import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STORED_FILES
from support.plans import H100, problem_of
from support.processes import output_of, start_python
from support.tensors import check, whole_numbers

import matmill
from matmill import _cache
from matmill._plan.problem import Scale
from matmill._planner import ranking, tuning_file

BF16 = torch.bfloat16
STORED = (STORED_FILES / "tuning-v1.json").read_text()


def problem(m):
    x, weight, bias = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((m, 4096), (4096, 4096), (4096,)))
    return problem_of(x, weight.mT, bias=bias, activation="silu")


@pytest.fixture
def path(own_cache):
    _cache.make_folder(_cache.tuning_folder())
    return tuning_file.path_for(H100)


def test_a_file_of_version_1_opens_whole_and_wins_over_the_cost_model(path):
    path.write_text(STORED)
    assert "persistent-128x64 (tuned)" in str(ranking.choose(problem(990), H100))
    assert "tuned" not in str(ranking.choose(problem(2000), H100))
    assert "tuned" not in str(ranking.choose(problem(990), replace(H100, name="NVIDIA H200")))


def test_scales_are_part_of_what_is_stored(path):
    rows, blocks = (problem(64).with_operands(a_scale=Scale(1, size)) for size in (None, 128))
    tuning_file.store(blocks, H100, "plain", 1.0)
    assert json.loads(path.read_text())["results"][0]["problem"]["a_scale"] == "1 by 128"
    assert [tuning_file.lookup(each, H100) for each in (problem(64), rows, blocks)] == [None, None, "plain"]


def test_an_unknown_name_is_ignored_but_kept(path):
    tuning_file.store(problem(64), H100, "a-plan-of-another-release", 1.0)
    assert "tuned" not in str(ranking.choose(problem(64), H100))
    tuning_file.store(problem(128), H100, "plain", 2.0)
    assert [entry["plan"] for entry in json.loads(path.read_text())["results"]] == [
        "a-plan-of-another-release",
        "plain",
    ]


def test_results_stored_at_once_are_all_kept(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: tuning_file.store(problem(m), H100, "plain", m), range(64, 64 * 17, 64)))
    assert len(tuning_file.read(path)) == 16


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"format": "matmill-tuning", "version": 2, "results": []}', "its version is 2"),
        ('{"format": "matmill-tuning", "version": 1, "results": [{}]}', "it lacks 'problem'"),
        ('{"format": "matmill-tun', "Unterminated"),
        ("[]", "it must be a JSON object; repair or remove it"),
        ('{"format": "matmill-tuning", "version": 1, "results": {}}', "its results must be a list"),
        (STORED.replace('"m": ', '"m": NaN, "was": '), "m is nan, but must be a whole number"),
        (STORED.replace('"m": ', f'"m": {2**63 - 1}, "was": '), "m is 9223372036854775807, but"),
        (STORED.replace('"plan": ', '"plan": 7, "was": '), "a name as its plan"),
        ("[" * 100_000, "maximum recursion depth"),
        (STORED + " " * 2**24, "larger than 16 MB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_file_that_cannot_be_read_is_reported_and_never_overwritten(content, reason, path):
    path.write_text(content)
    with pytest.warns(UserWarning, match=reason):
        assert "tuned" not in str(ranking.choose(problem(64), H100))
    with pytest.raises(ValueError, match=reason):
        tuning_file.store(problem(64), H100, "plain", 1.0)
    assert path.read_text() == content


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_a_pipe_or_a_folder_in_its_place_is_reported(make, path):
    make(path)
    with pytest.warns(UserWarning, match="repair or remove it"):
        assert tuning_file.lookup(problem(64), H100) is None


def test_a_full_file_stays_readable(path, monkeypatch):
    tuning_file.store(problem(64), H100, "plain", 1.0)
    monkeypatch.setattr(tuning_file, "MOST_BYTES", path.stat().st_size)
    with pytest.raises(ValueError, match="is full"):
        tuning_file.store(problem(128), H100, "plain", 1.0)
    assert len(tuning_file.read(path)) == 1


def test_options_are_stored_only_when_set(path):
    problems = [problem(64), replace(problem(64), batch_invariant=True), replace(problem(64), sm_limit=7)]
    for name, each in zip("abc", problems, strict=True):
        tuning_file.store(each, H100, name, 1.0)
    stored = [entry["problem"] for entry in json.loads(path.read_text())["results"]]
    assert stored[1:] == [stored[0] | {"batch_invariant": True}, stored[0] | {"sm_limit": 7}]
    assert not {"batch_invariant", "sm_limit"} & stored[0].keys()
    assert [tuning_file.lookup(each, H100) for each in problems] == list("abc")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["problem", "plan", "m"]), inner),
    max_leaves=4,
)


@settings(max_examples=100)
@given(st.data())
def test_a_fuzzed_file_is_refused_or_kept_whole(path, data):
    document = part = json.loads(STORED)
    while True:
        key = data.draw(st.sampled_from(list(part)[::-1] if isinstance(part, dict) else range(len(part))))
        if not isinstance(part[key], dict | list) or data.draw(st.integers(0, 5)) == 5:
            break
        part = part[key]
    part[key] = data.draw(JSON)
    path.write_text(json.dumps(document))
    try:
        tuning_file.store(problem(64), H100, "plain", 1.0)
    except ValueError as error:
        assert str(error).endswith("repair or remove it") and path.read_text() == json.dumps(document)
    else:
        assert json.dumps(json.loads(path.read_text())["results"][:-1]) == json.dumps(document["results"])
        assert tuning_file.lookup(problem(64), H100) == "plain"


def test_a_folder_that_cannot_be_written_is_found_out_before_tuning(own_cache):
    own_cache.write_text("a file in the folder's place")
    assert "tuned" not in str(ranking.choose(problem(64), H100))
    with pytest.raises(ValueError, match="set MATMILL_CACHE_DIR to a writable folder"):
        tuning_file.check_storable(H100)


def test_tune_leaves_the_tensors_alone_and_its_plan_is_used(own_cache, backend, device):
    a, b, c = (whole_numbers((256, 256), BF16, device) for _ in range(3))
    copies = [x.clone() for x in (a, b, c)]
    for keywords in ({"c": c, "out": c}, {"out": a}):
        plan = matmill.tune(a, b, **keywords)
        assert all(map(torch.equal, (a, b, c), copies))
        assert plan.backend == backend
        assert str(matmill.explain(a, b, **keywords)) == str(plan)
        assert ("(tuned)" in str(plan)) == (device.type == "cuda")
    check(a, b, c=c, out=c)


@pytest.mark.gpu
def test_another_process_finds_the_result(own_cache):
    a = torch.ones(16, 512, dtype=BF16, device="cuda")
    plan = matmill.tune(a, a.mT)
    code = """
        import torch, matmill
        a = torch.ones(16, 512, dtype=torch.bfloat16, device="cuda")
        print(matmill.explain(a, a.mT))
    """
    assert str(plan) in output_of(start_python(code))
