"""Builds the checker in cpu/, and runs it on each instruction set: under emulation, where this machine lacks it."""

import platform
import re
import sys
from pathlib import Path

import pytest
from support.native_builds import (
    CPU_SOURCES,
    EXTENSIONS,
    NATIVE,
    SANITIZED_ISA,
    SANITIZERS,
    TESTS,
    compiled,
    made_once,
    needs,
    objects,
    plain_flags,
    run,
    sanitized,
)

from matmill import _native

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulators are set up for an x86-64 host")

RUNTIME = [NATIVE / "runtime" / f"{name}.cpp" for name in ("problem", "scales", "array")]
SOURCES = [*CPU_SOURCES, *sorted(TESTS.glob("backends/cpu/*.cpp")), *RUNTIME]
SIMDE = (
    "-DMATMILL_EMULATED_INTRINSICS",
    f"-I{TESTS / 'backends/cpu/simde'}",
    "-mavx2",
    "-mfma",
    "-mf16c",
    "-Og",
    "-Wno-psabi",
)
PATHS = ["blocked", "skinny-across", "skinny-along", "skinny-packed", "small", "tiny", "tiny-along"]
TILES = ("-iquote", str(TESTS / "backends/cpu/tiles"))
OLD_CPU = ["qemu-x86_64", "-cpu", "qemu64"]  # nothing past SSE3


def every_path_of(isa):
    own = ["blocked", "small"] if isa in ("amx", "avx512bf16") else ["blocked"]  # those two widen nothing
    return sorted({*(f"{path} {isa}" for path in own), *(f"{path} {EXTENSIONS.get(isa, isa)}" for path in PATHS)})


def build(compiler, **flags_by_stem):
    parts = objects(compiler, SOURCES, lambda source: flags_by_stem.get(source.stem, plain_flags(source)))
    return made_once("check", compiler, "-fopenmp", "-static", *parts)


@needs("g++", "g++")
def test_under_the_sanitizers():
    checker = made_once("check", "g++", "-fopenmp", *SANITIZERS, *sanitized(SOURCES))
    assert run(checker, SANITIZED_ISA).splitlines() == every_path_of(SANITIZED_ISA)


@needs("g++", "g++")
@pytest.mark.parametrize("isa", _native.CPU_ISAS)
def test_native(isa):
    assert run(build("g++"), isa).splitlines() == every_path_of(isa)


@needs("g++", "g++")
@pytest.mark.skipif(not Path("/usr/include/simde").exists(), reason="needs SIMDe (Debian: libsimde-dev)")
@pytest.mark.skipif(
    "avx512" in _native.CPU_ISAS or "avx2" not in _native.CPU_ISAS, reason="needs a CPU with AVX2 and no AVX-512"
)
def test_avx512_under_simde():
    assert run(build("g++", avx512=SIMDE, isas=SIMDE[:1]), "avx512").splitlines() == every_path_of("avx512")


@needs("g++", "g++")
@pytest.mark.skipif("avx2" not in _native.CPU_ISAS, reason="needs a CPU with AVX2")
def test_amx_under_emulation():
    flags = {"amx": TILES, "isas": ("-DMATMILL_EMULATED_TILES",)}
    if "avx512" not in _native.CPU_ISAS:
        if not Path("/usr/include/simde").exists():
            pytest.skip("needs AVX-512, or SIMDe (Debian: libsimde-dev)")
        flags = {"amx": (*TILES, *SIMDE), "avx512": SIMDE, "isas": (*flags["isas"], SIMDE[0])}
    assert run(build("g++", **flags), "amx").splitlines() == every_path_of("amx")


@needs("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")
@needs("qemu-aarch64", "qemu-user")
def test_neon_under_qemu():
    checker = build("aarch64-linux-gnu-g++", neon=(), portable=("-O0",))
    assert run("qemu-aarch64", "-cpu", "cortex-a53", checker, "neon").splitlines() == every_path_of("neon")


@needs("g++", "g++")
@needs("qemu-x86_64", "qemu-user")
def test_an_old_x86_runs_the_portable_kernels():
    assert run(*OLD_CPU, build("g++")).splitlines() == every_path_of("portable")


@needs("qemu-x86_64", "qemu-user")
@pytest.mark.parametrize(
    ("model", "isas"), [("qemu64", "portable"), ("SandyBridge", "portable"), ("Haswell", "avx2 portable")]
)
def test_the_extension_loads_and_finds_what_the_cpu_has(model, isas):
    code = "import sys; sys.path.append(sys.argv[1]); import _native; print(*_native.CPU_ISAS)"  # without torch
    assert run("qemu-x86_64", "-cpu", model, sys.executable, "-c", code, Path(_native.__file__).parent).strip() == isas


@needs("g++", "g++")
@needs("objdump", "binutils")
@pytest.mark.parametrize("isa", ["avx2", "avx512", *EXTENSIONS])
def test_wide_instructions_stay_out_of_functions_that_the_linker_shares(isa):
    # Unoptimised, every inline function of a header is emitted, in a section of its own.
    listing = run(
        "objdump", "-d", "--no-show-raw-insn", compiled("g++", NATIVE / "cpu" / "isa" / f"{isa}.cpp", ("-O0",))
    )
    sections = dict(part.split(":", 1) for part in listing.split("Disassembly of section ")[1:])
    assert len(sections) > 1
    assert [name for name, code in sections.items() if re.search(r":\tv", code)] == [".text"]
