import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import H100, check, output_of, problem_of, start_python, whole_numbers

import matmill
from matmill import _cache, _planning, _tuning
from matmill._problem import Scale

BF16 = torch.bfloat16


def problem(m):
    x, weight, bias = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((m, 4096), (4096, 4096), (4096,)))
    return problem_of(x, weight.mT, bias=bias, activation="silu")


@pytest.fixture
def path(own_cache):
    _cache.make_folder(_cache.tuning_folder())
    return _tuning.path_for(H100)


def test_a_file_of_version_1_opens_whole_and_wins_over_the_cost_model(path):
    shutil.copy(Path(__file__).parent / "data" / "tuning-v1.json", path)
    assert "persistent-128x64 (tuned)" in str(_planning.choose(problem(990), H100))
    assert "tuned" not in str(_planning.choose(problem(2000), H100))
    assert "tuned" not in str(_planning.choose(problem(990), replace(H100, name="NVIDIA H200")))


def test_scales_are_part_of_what_is_stored(path):
    rows, blocks = (replace(problem(64), a_scale=Scale("element", grain)) for grain in ("whole", "block"))
    _tuning.store(blocks, H100, "plain", 1.0)
    assert json.loads(path.read_text())["results"][0]["problem"]["a_scale"] == "1 by 128"
    assert [_tuning.lookup(each, H100) for each in (problem(64), rows, blocks)] == [None, None, "plain"]


def test_an_unknown_name_is_ignored_but_kept(path):
    _tuning.store(problem(64), H100, "a-plan-of-another-release", 1.0)
    assert "tuned" not in str(_planning.choose(problem(64), H100))
    _tuning.store(problem(128), H100, "plain", 2.0)
    assert [entry["plan"] for entry in json.loads(path.read_text())["results"]] == [
        "a-plan-of-another-release",
        "plain",
    ]


def test_results_stored_at_once_are_all_kept(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: _tuning.store(problem(m), H100, "plain", m), range(64, 64 * 17, 64)))
    assert len(_tuning.read(path)) == 16


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"format": "matmill-tuning", "version": 2, "results": []}', "its version is 2"),
        ('{"format": "matmill-tuning", "version": 1, "results": [{}]}', "it lacks 'problem'"),
        ('{"format": "matmill-tun', "Unterminated"),
        ("[]", "repair or remove it"),
    ],
)
def test_a_file_that_cannot_be_read_is_reported_and_never_overwritten(content, reason, path):
    path.write_text(content)
    with pytest.warns(UserWarning, match=reason):
        assert "tuned" not in str(_planning.choose(problem(64), H100))
    with pytest.raises(ValueError, match=reason):
        _tuning.store(problem(64), H100, "plain", 1.0)
    assert path.read_text() == content


def test_a_folder_that_cannot_be_written_is_found_out_before_tuning(own_cache):
    own_cache.write_text("a file in the folder's place")
    assert "tuned" not in str(_planning.choose(problem(64), H100))
    with pytest.raises(ValueError, match="set MATMILL_CACHE_DIR to a writable folder"):
        _tuning.check_storable(H100)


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
