"""The hazards that reach the C library by a way of its own: its descriptions, its stored plans and its threads."""

import os

import pytest
import torch
from support.c_client import DEVICES, Library, Plan
from support.native_builds import TESTS, made_once, needs, run
from support.processes import output_of, start_python
from support.tensors import assert_right, blank, reference, surroundings_intact, whole_numbers

from matmill._cli import c_library

F16 = torch.float16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("c")
    c_library.write(path, c_library.files([], [], []))
    return path


def check(folder, a, b, out, **keywords):
    result = Plan(Library(folder), a, b, out=out, **keywords)(a, b, out, **keywords)
    assert_right(result, reference(a, b, **keywords), keywords.get("activation"))


@pytest.mark.parametrize("device", DEVICES)
def test_strides_past_2_to_the_31(folder, device):
    a, out = (torch.empty_strided((2, 64), (2**31 + 64, 1), dtype=F16, device=device) for _ in "ao")
    check(folder, a.copy_(whole_numbers((2, 64), F16, device)), whole_numbers((64, 64), F16, device), out)


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_above_65535_with_odd_strides_and_nan(folder, device):
    """An axis of length 1 with any stride, an expanded one, NaN in a row, and NaN in a c that is not read."""
    a, b = whole_numbers((70001, 2, 8), F16, device), whole_numbers((70001, 1, 3), F16, device).expand(-1, 8, -1)
    a = a.as_strided((1, *a.shape), (2**40 + 1, *a.stride()))
    a[0, -1, 1, 7] = torch.nan
    c, out = (blank((1, 70001, 2, 3), F16, device) for _ in "co")
    check(folder, a, b, out, c=c, beta=0, activation="relu")
    assert out.isnan().sum() == 3 and surroundings_intact(out)


@pytest.mark.parametrize("device", DEVICES)
def test_an_empty_result_and_a_scale_the_wrong_way_round(folder, device):
    a, out = whole_numbers((256, 256), torch.int8, device), blank((256, 256), F16, device)
    check(folder, a[:0], a, out[:0])
    with pytest.raises(RuntimeError, match=r"status 3: a_scale has shape \(1, 256\), but .* \(256, 1\)"):
        check(folder, a, a, out, a_scale=torch.ones(1, 256, device=device))
    assert out.isnan().all()


def test_a_child_forked_after_a_threaded_product_has_threads_too(folder, request):
    code = """
        import os, signal, sys, torch
        sys.path.insert(0, sys.argv[2])
        from pathlib import Path
        from support.c_client import Library, Plan

        library, a, out = Library(Path(sys.argv[1])), torch.ones(300, 300), torch.zeros(2, 300, 300)
        library.call("set_threads", 2)
        plan = Plan(library, a, a, out=out[0])
        plan(a, a, out[0])
        if os.fork() == 0:
            signal.alarm(60)
            right = plan(a, a, out[1]).numpy().min() == 300
            os._exit(len(os.listdir("/proc/self/task")) if right else 0)
        print("threads:", os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert "threads: 2" in output_of(start_python(code, folder, request.path.parents[1]))


@needs("gcc", "gcc")
@pytest.mark.parametrize(("limit", "threads"), [("none", 8), ("memory", 2), ("full", 1)])
def test_a_product_takes_fewer_threads_if_the_system_refuses_some(folder, limit, threads):
    flags = (f"-I{folder / 'include'}", f"-L{folder / 'lib'}", "-lmatmill", "-pthread")
    program = made_once("check_threads", "gcc", TESTS / "c" / "check_threads.c", *flags)
    output = run(program, limit, env=os.environ | {"LD_LIBRARY_PATH": str(folder / "lib")})
    assert output.split() == [str(threads), str(8 if limit == "full" else threads)]
