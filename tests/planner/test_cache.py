"""The disk cache of kernels is never stale, and survives damage and competition."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.plans import H100, problem_of
from support.processes import output_of, start_python

from matmill import _cache
from matmill._backends.cuda import nvrtc
from matmill._backends.triton import compiler as triton
from matmill._backends.triton import planner
from matmill._planner import tuning_file

KERNEL = nvrtc.Kernel(nvrtc.KERNELS / "pad.cu", 90, (nvrtc.constants(Element="u16"),))


@pytest.fixture
def compilations(own_cache, monkeypatch):
    done, real = [], nvrtc.Kernel.compile
    monkeypatch.setattr(nvrtc.Kernel, "compile", lambda kernel: (done.append(kernel), real(kernel))[1])
    return done


def test_a_kernel_is_compiled_once_into_a_private_folder(compilations, own_cache):
    assert KERNEL.binary() == KERNEL.binary()
    assert len(compilations) == 1
    assert own_cache.stat().st_mode & 0o777 == _cache.kernel_folder().stat().st_mode & 0o777 == 0o700


def test_a_changed_constant_gpu_compiler_or_source_is_a_new_kernel(compilations, monkeypatch):
    KERNEL.binary()
    replace(KERNEL, headers=(nvrtc.constants(Element="u32"),)).binary()
    replace(KERNEL, capability=80).binary()
    monkeypatch.setattr(nvrtc, "identity", lambda: "99.0")
    KERNEL.binary()
    headers, text = nvrtc._headers(nvrtc.KERNELS), nvrtc._text
    monkeypatch.setitem(headers, "prelude.cuh", headers["prelude.cuh"] + "\n")
    KERNEL.binary()
    monkeypatch.setattr(nvrtc, "_text", lambda path: text(path) + "\n")
    KERNEL.binary()
    assert len(compilations) == len(_cache.kernel_files()) == 6


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:20], lambda x: x[:-1], lambda x: x[:-9] + b"x" + x[-8:]]
)
def test_a_damaged_file_is_built_again(damage, compilations):
    binary = KERNEL.binary()
    (path,) = _cache.kernel_files()
    path.write_bytes(damage(path.read_bytes()))
    assert KERNEL.binary() == KERNEL.binary() == binary
    assert len(compilations) == 2


def test_a_folder_that_cannot_be_written_only_warns(own_cache):
    own_cache.write_text("a file in the folder's place stops even root")
    with pytest.warns(UserWarning, match="set MATMILL_CACHE_DIR to a writable folder"):
        assert KERNEL.binary().cubin.startswith(b"\x7fELF")


def test_eight_processes_compile_one_kernel(own_cache):
    code = """
        import hashlib, multiprocessing
        from matmill._backends.cuda import nvrtc

        def build(_):
            barrier.wait()
            kernel = nvrtc.Kernel(nvrtc.KERNELS / "pad.cu", 90, (nvrtc.constants(Element="u16"),))
            return hashlib.sha256(kernel.binary().cubin).hexdigest()

        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(8)
        with context.Pool(8) as pool:
            print(*pool.map(build, range(8), chunksize=1))
    """
    digests = output_of(start_python(code)).split()[-8:]
    assert len(_cache.kernel_files()) == 1
    assert digests == [hashlib.sha256(KERNEL.binary().cubin).hexdigest()] * 8


def plan_path(digit):
    return _cache.folder() / "plans" / ("0" * 16) / f"{digit * 16}.plan"


def tune():
    a = torch.empty(8, 8, device="meta")
    tuning_file.store(problem_of(a, a), H100, "plain", 1.0)


@pytest.mark.parametrize(
    "write",
    [lambda: _cache.cached_binary("x", 0, bytes), lambda: _cache.write_atomically(plan_path("1"), b""), tune],
    ids=["kernel", "plan", "tuning"],
)
def test_every_level_and_file_is_private_whatever_the_umask(write, tmp_path, monkeypatch):
    monkeypatch.setenv("MATMILL_CACHE_DIR", str(tmp_path / "new" / "cache"))
    tmp_path.chmod(0o755)
    before = os.umask(0)
    try:
        write()
    finally:
        os.umask(before)
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")} == {(1, 0o700), (0, 0o600)}
    assert tmp_path.stat().st_mode & 0o777 == 0o755


def test_the_files_used_longest_ago_go_when_the_cache_is_full(own_cache, monkeypatch):
    def build(name):
        _cache.cached_binary(name, 0, lambda: bytes(1000))
        return next(path for path in _cache.kernel_files() if path.name.startswith(name))

    tune()
    used, old, foreign = build("used"), build("old"), _cache.kernel_folder() / "notes"
    abandoned, gone = (old.with_name(f"{old.name}{middle}.tmp") for middle in "ab")
    for path in (plan_path("1"), plan_path("2"), foreign, abandoned):
        _cache.write_atomically(path, bytes(1000))
    gone.symlink_to("nowhere")  # as if another process had just renamed it
    times = {used: (9, 1), old: (2, 2), plan_path("1"): (3, 3), plan_path("2"): (4, 8), abandoned: (5, 5)}
    for path, pair in (times | dict.fromkeys([foreign, *tuning_file.files()], (0, 0))).items():
        os.utime(path, pair)
    monkeypatch.setattr(_cache, "MOST_BYTES", 3500)
    monkeypatch.setattr(_cache, "_trims", iter([True]))
    new = build("new")
    assert {*_cache.kernel_files(), *_cache.plan_files()} - {gone} == {new, used, plan_path("2")}
    assert foreign.exists() and tuning_file.files()


def test_many_new_kernels_share_one_trimming(own_cache, monkeypatch):
    trimmed = []
    monkeypatch.setattr(_cache, "trim", lambda: trimmed.append(True))
    for number in range(128):
        _cache.cached_binary("x", number, bytes)
    assert len(trimmed) == 2


def test_a_pipe_or_a_huge_file_in_a_kernels_place_is_replaced(own_cache):
    _cache.cached_binary("x", 0, lambda: b"code")
    (path,) = _cache.kernel_files()
    for damage in (lambda: os.truncate(path, 1 << 32), lambda: (path.unlink(), os.mkfifo(path))):
        damage()
        assert _cache.cached_binary("x", 0, lambda: b"code") == _cache.cached_binary("x", 0, None) == b"code"


def test_a_changed_constant_gpu_triton_or_source_is_a_new_kernel_of_tritons(own_cache, monkeypatch):
    built, a = [], torch.empty(512, 512, dtype=torch.float64, device="meta")
    monkeypatch.setattr(triton.Kernel, "_build", lambda kernel: (built.append(kernel), bytes(8))[1])
    problem = problem_of(a, a)
    kernel = planner.candidates(problem, H100)[0].plan(problem, H100)._steps[0].kernel
    for each in (kernel, kernel, replace(kernel, choices=kernel.choices[1:]), replace(kernel, capability=80)):
        each.binary()
    monkeypatch.setattr(triton, "triton_version", lambda: "99.0")
    kernel.binary()
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"\n")
    kernel.binary()
    assert len(built) == len(_cache.kernel_files()) == 5
