"""Compiles the native sources for tests. Each object is made once in a run, whichever worker asks first."""

import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock

TESTS = Path(__file__).parents[1]
NATIVE = TESTS.parent / "native"
FLAGS = ("-O2", "-ffp-contract=off", "-fopenmp", "-fPIC", f"-I{NATIVE}")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0", "-g1")
CPU_SOURCES = [*sorted(NATIVE.glob("cpu/isa/*.cpp")), *sorted(NATIVE.glob("cpu/*.cpp"))]


def needs(program, package):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program} (Debian: {package})")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def made_once(name, *command):
    """Runs a compiler or a linker. The result lies in a folder of its own."""
    folder = Path(os.environ["MATMILL_TEST_BUILDS"], hashlib.sha256(repr(command).encode()).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / name).exists():
            run(*command, "-o", folder / name)
    return folder / name


def compiled(compiler, source, flags=()):
    return made_once(f"{source.stem}.o", compiler, "-std=c++17", *FLAGS, *flags, "-c", source)


def objects(compiler, sources, flags_of):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda source: compiled(compiler, source, flags_of(source)), sources))


def sanitized(sources):
    """AVX-512 shares its templates with AVX2, and few machines could run it."""
    includes = (f"-I{NATIVE / 'capi' / 'include'}",)
    return objects("g++", sources, lambda x: ("-O0",) if x.stem == "avx512" else (*SANITIZERS, *includes))
