"""The programs in c/, against a C library built with AddressSanitizer and UBSan. A leak fails them too."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.native_builds import CPU_SOURCES, NATIVE, SANITIZERS, TESTS, made_once, needs, run, sanitized

pytestmark = needs("g++", "g++")
on_fake_driver = pytest.mark.skipif(
    torch.version.cuda is not None, reason="a CUDA build of torch needs the real driver"
)

CAPI = NATIVE / "capi"
NO_PLAN, DAMAGED_PLAN = "status 9:", "status 10:"
DECODE, ODD, OTHER = (16, 4096, 4096), (512, 1024, 1023), (15, 4096, 2048)


def library():
    sources = [*CPU_SOURCES, *sorted(NATIVE.glob("runtime/*.cpp")), *sorted(CAPI.glob("*.cpp"))]
    return made_once("libmatmill.so", "g++", "-shared", "-fopenmp", *SANITIZERS, *sanitized(sources))


def program(name, *sources):
    flags = ("-Wall", "-Wextra", "-Werror", f"-I{CAPI / 'include'}", f"-I{CAPI / 'infiniop' / 'include'}", *SANITIZERS)
    return made_once(name, "gcc", *flags, TESTS / "c" / f"{name}.c", *sources, f"-L{library().parent}", "-lmatmill")


def environment(folder):
    driver = made_once("libcuda.so.1", "gcc", "-shared", "-fPIC", "-O2", TESTS / "c" / "fake_driver.c")
    return os.environ | {"LD_LIBRARY_PATH": f"{folder}:{driver.parent}"}


@pytest.mark.parametrize(("name", "sources"), [("check_cpu", []), ("check_infiniop", [CAPI / "infiniop/infiniop.c"])])
def test_statuses_and_results_on_the_cpu(name, sources):
    assert run(program(name, *sources), env=environment(library().parent)) == "right\n"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    (folder / "shapes.csv").write_text("m,n,k\n9-16,4096,4096\n512,1024,1023\n")
    command = [sys.executable, "-m", "matmill", "c-library", folder, "--shapes", folder / "shapes.csv"]
    assert "plans for Fake H100" in run(*command, env=environment(folder))
    shutil.copy(library(), folder / "lib")
    return folder


class Installation:
    """A moved copy of the written folder, with a cache of its own for plans."""

    def __init__(self, folder):
        self.lib, self.cache = folder / "lib", folder / "cache"
        self.plans, self.planner = self.lib / "matmill" / "plans", self.lib / "matmill" / "planner"
        self.cache.mkdir()
        (self.cache / "kernels").symlink_to(Path(os.environ["MATMILL_CACHE_DIR"], "kernels"))

    def set_planner(self, seconds, *command):
        head = self.planner.read_text().splitlines()[:2]
        self.planner.write_text("\n".join([*head, str(seconds), *command, ""]))

    def run(self, *arguments, **variables):
        variables |= {"MATMILL_CACHE_DIR": str(self.cache)}
        return run(program("check_plans"), *arguments, env=environment(self.lib) | variables)


@pytest.fixture
def installed(written, tmp_path):
    return Installation(shutil.copytree(written, tmp_path / "moved here"))


@on_fake_driver
def test_stored_plans_need_no_python_and_have_a_fallback(installed):
    installed.set_planner(10, "/no/python")
    assert installed.run(11, *DECODE[1:]) == "status 0: \nworkspace: no\noffset 0: tile_split\noffset 2: product\n"
    assert "workspace: yes" in installed.run(*ODD)
    miss = installed.run(*OTHER)
    assert miss.startswith(NO_PLAN) and "/no/python could not be started" in miss
    assert "matmill c-library DIR --shapes FILE" in miss


@on_fake_driver
def test_a_miss_runs_the_planner_once_and_damage_in_the_cache_is_mended(installed, tmp_path):
    assert installed.run(*OTHER, MATMILL_RECORD=str(tmp_path / "record")).startswith("status 0")
    assert '"shape": [15, 2048]' in (tmp_path / "record").read_text()
    assert (installed.cache / "plans").stat().st_mode & 0o777 == 0o700
    working = installed.planner.read_text()
    installed.set_planner(10, "/no/python")
    assert installed.run(*OTHER).startswith("status 0")
    next(installed.cache.glob("plans/*/*.plan")).write_bytes(b"")
    assert installed.run(*OTHER).startswith(DAMAGED_PLAN)
    installed.planner.write_text(working)
    assert installed.run(*OTHER).startswith("status 0")
    installed.set_planner(10, "/no/python")
    installed.planner.write_text(installed.planner.read_text().replace(working.splitlines()[1], "another build"))
    assert installed.run(*OTHER).startswith(NO_PLAN)


@on_fake_driver
def test_a_cache_that_cannot_be_written_still_gives_a_plan(installed, tmp_path):
    (installed.cache / "plans").write_text("a file in the folder's place stops even root")
    (tmp_path / "tmp").mkdir()
    assert installed.run(*OTHER, TMPDIR=str(tmp_path / "tmp")).startswith("status 0")
    assert not list((tmp_path / "tmp").glob("matmill-*"))


@on_fake_driver
def test_the_planners_warning_of_a_slow_kernel_is_printed(installed):
    warning, working = "RuntimeWarning: matmill's kernel is slow", installed.planner.read_text().splitlines()[3:]
    installed.set_planner(300, "/bin/sh", "-c", 'echo "nvrtc.py:1: $0"; echo more; exec "$@"', warning, *working)
    variables = environment(installed.lib) | {"MATMILL_CACHE_DIR": str(installed.cache)}
    output = run("sh", "-c", '"$@" 2>&1', "", program("check_plans"), *OTHER, env=variables)
    assert output.startswith(f"{warning}\nstatus 0")


@on_fake_driver
def test_a_planner_that_fails_or_hangs_is_reported(installed):
    installed.set_planner(10, sys.executable, "-c", "raise SystemExit('$(no shell); it broke')")
    assert "($(no shell); it broke)" in installed.run(*OTHER)
    for first in ("pass", "os.closerange(1, 3)"):
        installed.set_planner(1, sys.executable, "-c", f"import os, time; {first}; time.sleep(1000)")
        assert "it was stopped after 1 s" in installed.run(*OTHER)
    installed.planner.unlink()
    assert "names no planner" in installed.run(*OTHER)


@on_fake_driver
@pytest.mark.parametrize("pattern", ["*.plan", "*.kernel"])
@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:]])
def test_a_damaged_file_beside_the_library_gets_its_status(installed, pattern, damage):
    for path in installed.plans.glob(pattern):
        path.write_bytes(damage(path.read_bytes()))
    assert installed.run(*DECODE).startswith(f"{DAMAGED_PLAN} the plan file {installed.plans}")


@on_fake_driver
def test_fuzzed_plans(installed):
    installed.set_planner(10, "/no/python")
    used = []
    for path in sorted(installed.plans.glob("*.plan")):
        hidden = path.rename(path.with_suffix(".hidden"))
        used += [path] * installed.run(*ODD).startswith(NO_PLAN)
        hidden.rename(path)
    assert len(used) == 2
    for path in used:
        assert installed.run(*ODD, path).endswith("damage: survived\n")
