"""The tuner and tuning files, with packed weights."""

import json

import pytest
import torch
from support import STORED_FILES
from support.packed_cases import RMS_BOUNDS, random_codes, relative_rms
from support.plans import H100, problem_of_call

import matmill
from matmill import _cache
from matmill._call import runtime
from matmill._planner import tuning_file
from matmill._tuner import timing, tuner

X = torch.zeros(16, 512, dtype=torch.bfloat16)


def problem(*given, **named):
    return problem_of_call(random_codes((256, 512), *given, **named).call(X))


def test_stored_results_are_found_for_their_own_format_only(own_cache):
    _cache.make_folder(_cache.tuning_folder())
    tuning_file.path_for(H100).write_text(stored := (STORED_FILES / "tuning-v1-packed.json").read_text())
    plans = [entry["plan"] for entry in json.loads(stored)["results"]]
    assert [tuning_file.lookup(problem(format), H100) for format in ("int4", "nvfp4", "fp8")] == plans
    others = [problem("int4", zeros=False), problem("int4", 64), problem("int4", scale_dtype=torch.float32)]
    others += [problem("mxfp4"), problem("nf4", 128), problem("int8", zeros=False), problem("fp8", 128)]
    assert [tuning_file.lookup(each, H100) for each in others] == [None] * len(others)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_all_of_a_weights_tensors_are_rotated(format, monkeypatch):
    asked = []
    monkeypatch.setattr(timing, "rotation", lambda size, _: asked.append(size) or 3)
    x, out = torch.randn(4, 256, dtype=torch.bfloat16), torch.zeros(4, 24, dtype=torch.bfloat16)
    call = random_codes((24, 256), format).call(x, out=out)
    calls, names = tuner.rehearsals(call), ("a", "b", "scales", "zeros" if format == "int4" else "global_scale")
    assert asked == [sum(getattr(call, name).nbytes for name in names)]
    assert len({getattr(each, name).data_ptr() for each in calls for name in names}) == 3 * len(names)
    assert {problem_of_call(each) for each in calls} == {problem_of_call(call)}
    expected = runtime.multiply(call._replace(out=None))
    assert all(torch.equal(runtime.multiply(each), expected) for each in calls) and not out.any()


def test_tune_leaves_the_tensors_alone_and_its_plan_is_used(own_cache, device, monkeypatch):
    monkeypatch.setattr(tuner, "_ENTRANTS", 3)
    codes = random_codes((256, 512), "int4", device=device)
    weight = matmill.PackedWeight.from_codes(**vars(codes))
    x, out = torch.randn_like(X, device=device), torch.ones(16, 256, dtype=X.dtype, device=device)
    tensors = (x, out, *weight._tensors[:3])
    copies = [each.clone() for each in tensors]
    plan = matmill.tune(x, weight.mT, out=out)
    assert all(map(torch.equal, tensors, copies))
    assert str(matmill.explain(x, weight.mT)) == str(plan) and ("(tuned)" in str(plan)) == (device.type == "cuda")
    assert relative_rms(matmill.linear(x, weight), x.double() @ codes.values().mT) <= RMS_BOUNDS[x.dtype]
