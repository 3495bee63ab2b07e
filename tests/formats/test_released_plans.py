"""The files that `matmill c-library` has written, in each version of their format, still work.

They are for a driver that describes an H100. Commit 35252b9 made those of version 1. Never write any of them again.

    plans-vN/                   the plans of products-vN.jsonl, made with TRITON_DISABLE_LINE_INFO=1
    launches-vN.txt             what released_client.py printed for those products, with the library of that time
    planner-v1.txt              lib/matmill/planner, with placeholders for its two paths
    planner-calls-v1.json       the arguments that its library added to that command, and the plans that resulted
"""

import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import matmill

HERE = Path(__file__).parent
DATA = HERE / "data"
PLANNER_CALLS = json.loads((DATA / "planner-calls-v1.json").read_text())

# These describe version 1, so they do not follow the runtime's constants.
MAGIC, HASH_DIGITS, MOST_FILE_BYTES = b"matmill plan 1\n", 16, 16 << 20
INPUT_SLOTS, MOST_SLOTS, MOST_STEPS, MOST_ARGUMENTS, MOST_WORDS = 48, 1024, 16, 64, 40
OPERATION_KINDS, CONSTANT = 6, 0
ARGUMENT_KINDS, TENSOR_MAP, TABLE = 4, 2, 3
TENSOR_MAP_SLOTS = 11


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def hash_text(content):
    """It is 64-bit FNV-1a."""
    value = 0xCBF29CE484222325
    for byte in content:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return f"{value:016x}"


def read_fields(path):
    content = path.read_bytes()
    assert content.startswith(MAGIC) and len(content) <= MOST_FILE_BYTES
    digits, rest = content[len(MAGIC) :][:HASH_DIGITS], content[len(MAGIC) + HASH_DIGITS :]
    assert digits.decode() == hash_text(rest)
    fields = []
    while rest:
        (length,) = struct.unpack_from("<Q", rest)
        assert 8 + length <= len(rest)
        fields.append(rest[8 : 8 + length])
        rest = rest[8 + length :]
    return fields


def check_program(content, kernel_count):
    """Accepts exactly the programs that a library of version 1 accepts."""
    words = (word for (word,) in struct.iter_unpack("<q", content))

    def between(least, most, count=1):
        """Reads `count` words, and returns the last."""
        word = None
        for _ in range(count):
            word = next(words)
            assert least <= word <= most
        return word

    between(1, 1 << 20, count=2)  # the tile
    workspace_slot = between(0, MOST_SLOTS - 1)
    slots = INPUT_SLOTS + between(0, MOST_SLOTS - INPUT_SLOTS)
    assert workspace_slot < slots
    for slot in range(INPUT_SLOTS, slots):
        if between(0, OPERATION_KINDS - 1) == CONSTANT:
            next(words)
        else:
            between(0, slot - 1)
        between(0, slot - 1)
    assert between(0, MOST_STEPS) == kernel_count
    for _ in range(kernel_count):
        between(0, slots - 1, count=3)  # the grid
        between(1, 16, count=2)  # the cluster
        between(1, 1024)  # the threads
        between(0, (1 << 20) - 1)  # the shared bytes
        between(0, 1)  # whether the launch is dependent
        for position in range(between(0, MOST_ARGUMENTS)):
            kind, length = between(0, ARGUMENT_KINDS - 1), between(0, MOST_WORDS)
            between(0, slots - 1, count=length)
            assert kind != TENSOR_MAP or length == TENSOR_MAP_SLOTS
            assert kind != TABLE or (position, length) == (0, 1)
    assert next(words, None) is None


def checked_key(plan):
    """Reads a plan and its kernels as a library of version 1 does."""
    key, program, *kernels = read_fields(plan)
    assert plan.stem == hash_text(key) and kernels
    check_program(program, len(kernels))
    for kernel in kernels:
        function, binary, *_ = read_fields(plan.with_name(kernel.decode()))
        assert binary.startswith(b"\x7fELF") and b".text." + function + b"\0" in binary
    return key


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc (Debian: gcc)")
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_released_plans_give_the_same_launches_without_a_planner(version, tmp_path):
    driver, lib = tmp_path / "libcuda.so.1", tmp_path / "written" / "lib"
    run("gcc", "-shared", "-fPIC", f"-Wl,-soname,{driver.name}", HERE / "logging_driver.c", "-o", driver)
    run(sys.executable, "-m", "matmill", "c-library", lib.parent)
    (lib / "matmill" / "planner").unlink()
    shutil.copytree(DATA / f"plans-{version}", lib / "matmill" / "plans")
    products = DATA / f"products-{version}.jsonl"
    client = (sys.executable, HERE / "released_client.py", driver, lib / "libmatmill.so", products)
    launches = run(*client, env=os.environ | {"MATMILL_CACHE_DIR": str(tmp_path / "cache")})
    assert launches.splitlines() == (DATA / f"launches-{version}.txt").read_text().splitlines()


@pytest.mark.parametrize("call", PLANNER_CALLS, ids=lambda call: call["product"])
def test_a_released_library_gets_version_1_from_the_planner(call, tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    paths = {"python": sys.executable, "package_parent": Path(matmill.__file__).parents[1], "folder": tmp_path}
    _format, _build, _seconds, *command = (DATA / "planner-v1.txt").read_text().splitlines()
    run(*(argument.format(**paths) for argument in command + call["arguments"]))
    assert sorted(path.name for path in tmp_path.glob("*.plan")) == call["plans"]
    for name in call["plans"]:
        assert checked_key(tmp_path / name) == checked_key(DATA / "plans-v1" / name)
