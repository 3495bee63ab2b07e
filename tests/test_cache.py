"""The disk cache of kernels is never stale, and survives damage and competition."""

import hashlib
from dataclasses import replace

import pytest
from support import output_of, start_python

from matmill import _cache
from matmill._backends.hopper import compiler

KERNEL = compiler.Kernel("pad", 90, (compiler.constants(In="float16"),))


@pytest.fixture
def compilations(own_cache, monkeypatch):
    done, real = [], compiler.Kernel.compile
    monkeypatch.setattr(compiler.Kernel, "compile", lambda kernel: (done.append(kernel), real(kernel))[1])
    return done


def test_a_kernel_is_compiled_once_into_a_private_folder(compilations, own_cache):
    assert KERNEL.binary() == KERNEL.binary()
    assert len(compilations) == 1
    assert own_cache.stat().st_mode & 0o777 == _cache.kernel_folder().stat().st_mode & 0o777 == 0o700


def test_a_changed_constant_gpu_compiler_or_source_is_a_new_kernel(compilations, monkeypatch):
    KERNEL.binary()
    replace(KERNEL, headers=(compiler.constants(In="float32"),)).binary()
    replace(KERNEL, capability=80).binary()
    monkeypatch.setattr(compiler, "identity", lambda: "99.0")
    KERNEL.binary()
    for name in ("pad.cu", "prelude.cuh"):
        monkeypatch.setitem(compiler._sources(), name, compiler._sources()[name] + "\n")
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
        from matmill._backends.hopper import compiler

        def build(_):
            barrier.wait()
            kernel = compiler.Kernel("pad", 90, (compiler.constants(In="float16"),))
            return hashlib.sha256(kernel.binary().cubin).hexdigest()

        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(8)
        with context.Pool(8) as pool:
            print(*pool.map(build, range(8), chunksize=1))
    """
    digests = output_of(start_python(code)).split()[-8:]
    assert len(_cache.kernel_files()) == 1
    assert digests == [hashlib.sha256(KERNEL.binary().cubin).hexdigest()] * 8
