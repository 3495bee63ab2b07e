"""Which context a kernel is launched in, and what an old driver is told, against a driver that runs nothing."""

import shutil
import textwrap

import pytest
import torch
from support.native_builds import TESTS, made_once, needs
from support.processes import output_of, start_python

from matmill._cli import c_library

pytestmark = [needs("gcc", "gcc"), pytest.mark.skipif(bool(torch.version.cuda), reason="torch needs the real driver")]
FORMATS = TESTS / "formats"
PRELUDE = """
    import json, sys
    from ctypes import CDLL, c_char_p, c_long
    sys.path.insert(0, sys.argv[3])
    import released_client as client

    driver, library = CDLL(sys.argv[1]), CDLL(sys.argv[2])
    library.matmill_last_message.restype = c_char_p
    record = json.loads(open(f"{sys.argv[3]}/data/products-v2.jsonl").readlines()[1])

    def fake(name):
        return c_long.in_dll(driver, f"fake_{name}")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    c_library.write(folder, c_library.files([], [], []))
    shutil.copytree(FORMATS / "data" / "plans-v2", folder / "lib" / "matmill" / "plans")
    source = TESTS / "c" / "fake_driver.c"
    driver = made_once("libcuda.so.1", "gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source)
    paths = (driver, folder / "lib" / "libmatmill.so", FORMATS)
    return lambda code: output_of(start_python(textwrap.dedent(PRELUDE) + textwrap.dedent(code), *paths))


@pytest.mark.parametrize(("current", "pushes", "loads"), [(-1, 0, 0), (-2, 4, 0), (1, 4, 0), (0, 0, 3)])
def test_the_threads_context_is_kept_if_it_is_on_the_device(run, current, pushes, loads):
    """It is the primary one, none, one of another GPU, or one such as a green context."""
    output = run(f"""
        fake("other_context").value = {current}
        client.create_plan(library, record)
        fake("pushes").value = 0
        for _ in range(2):
            client.run(library, record)
        print(fake("launches").value, fake("pushes").value, fake("library_loads").value, fake("retains").value)
    """)
    assert output.splitlines()[-1] == f"8 {pushes} {loads} 1"


def test_a_driver_too_old_for_a_stored_plan_is_named(run):
    output = run("""
        fake("version").value = 12080
        try:
            client.create_plan(library, record)
        except SystemExit as error:
            print(error)
    """)
    assert "status 12: a kernel was compiled by CUDA 13, but the NVIDIA driver is for CUDA 12.8" in output
    assert "install a driver for CUDA 13 (R580 or later)" in output


def test_a_gpu_that_gives_no_context_does_not_stop_the_others(run, tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k\n1,256,256\n")
    output = run(f"""
        from matmill import _cli, _native
        fake("gpus").value = 2
        assert _native.gpu_properties(1)[0] == "Fake H100"
        sys.argv[1:] = ["warm", "--shapes", "{tmp_path / "shapes.csv"}"]
        try:
            _cli.main()
        except SystemExit as error:
            print(error.code, fake("retains").value)
    """)
    assert "Fake H100" in output and output.endswith("\n0 0\n")
