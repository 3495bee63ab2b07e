"""Turns the sources in kernels/ into binaries, with NVRTC. It needs no GPU and no CUDA toolkit."""

import functools
import importlib.metadata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matmill import _cache
from matmill._plan.plan import Binary

_SOURCES = Path(__file__).parents[1]


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call opens the library
    except (ImportError, RuntimeError, OSError) as error:
        raise RuntimeError(
            "matmill compiles its GPU kernels with NVRTC, which it cannot load; install a CUDA build of PyTorch, "
            f"or run: pip install cuda-bindings nvidia-cuda-nvrtc ({error})"
        ) from error
    return nvrtc


def nvrtc_version() -> str:
    """Raises RuntimeError, with what to install, if there is no NVRTC."""
    _status, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


@functools.cache
def identity() -> str:
    """Tells compilers apart. Opening NVRTC takes 0.1 s, which a warm cache is spared if pip installed it."""
    try:
        bindings = importlib.metadata.version("cuda-bindings")
        package = "nvidia-cuda-nvrtc-cu12" if bindings.startswith("12.") else "nvidia-cuda-nvrtc"
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return nvrtc_version()


@functools.cache
def _sources() -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(_SOURCES.glob("*/kernels/*.cu*"))}


@dataclass(frozen=True)
class Kernel:
    """The function `name` of kernels/`name`.cu, specialised by generated headers."""

    name: str
    capability: int
    headers: tuple[tuple[str, str], ...]

    def _inputs(self) -> tuple[str, dict[str, str], list[str]]:
        shared = {name: text for name, text in _sources().items() if name.endswith(".cuh")}
        target = f"-arch=sm_{self.capability}{'a' if self.capability == 90 else ''}"
        flags = [target, "-std=c++17", "-default-device", "--ptxas-options=-v"]
        return _sources()[f"{self.name}.cu"], shared | dict(self.headers), flags

    def compile(self) -> tuple[bytes, str]:
        """The cubin, and the compiler's report on registers and spills."""
        nvrtc, (source, headers, flags) = _nvrtc(), self._inputs()
        texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), f"{self.name}.cu".encode(), len(headers), texts, names)
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            report = log.decode(errors="replace").rstrip("\0")
            if status != 0:
                raise RuntimeError(f"NVRTC {nvrtc_version()} could not compile {self.name}.cu ({flags[0]}):\n{report}")
            cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, cubin)
            return bytes(cubin), report
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def binary(self) -> Binary:
        return Binary(_cache.cached_binary(self.name, (identity(), self._inputs()), lambda: self.compile()[0]))


def constants(**values: int | str) -> tuple[str, str]:
    """The header constants.h. A name in capitals is a value, and any other a type."""
    lines = [
        f"constexpr auto {name} = {str(value).lower() if isinstance(value, bool) else value};"
        if name.isupper()
        else f"using {name} = {value};"
        for name, value in values.items()
    ]
    return "constants.h", "\n".join(lines) + "\n"
