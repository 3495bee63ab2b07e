"""Turns the sources in kernels/ into binaries, with NVRTC. It needs no GPU and no CUDA toolkit."""

import functools
import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matmill import _cache, _native
from matmill._plan import Binary

_SOURCES = Path(__file__).parent / "kernels"
_WGMMA_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "int8": "s8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float32": "tf32",
}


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
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(_SOURCES.glob("*.cu*"))}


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


def wgmma(a_dtype: str, b_dtype: str, widths: Sequence[int], a_k_major: bool, b_k_major: bool) -> tuple[str, str]:
    """The header wgmma.h: sums += a @ b, or sums = a @ b, for 64 x WIDTH x 32 bytes, from shared-memory descriptors.

    `widths` begins with the largest, which is the default. A narrower product takes the first of its registers.
    """
    a_kind, b_kind = (_WGMMA_TYPES[dtype] for dtype in (a_dtype, b_dtype))
    depth, sums, constraint = 32 // _native.DTYPES[a_dtype], *(("s32", "r") if a_dtype == "int8" else ("f32", "f"))
    signs = ", 1, 1" * (a_dtype != "int8")
    transpositions = f", {int(not a_k_major)}, {int(not b_k_major)}" * (depth == 16)

    def instruction(width: int) -> str:
        count = width // 2
        registers = ", ".join(f"%{i}" for i in range(count))
        outputs = ", ".join(f'"+{constraint}"(sums[{i}])' for i in range(count))
        return f"""  if constexpr (WIDTH == {width})
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0;"
                 "wgmma.mma_async.sync.aligned.m64n{width}k{depth}.{sums}.{a_kind}.{b_kind} {{{registers}}},"
                 "%{count}, %{count + 1}, p{signs}{transpositions}; }}"
                 : {outputs} : "l"(a), "l"(b), "r"(accumulate));
"""

    head = f"DEVICE void wgmma(Dot (&sums)[{widths[0] // 2}], u64 a, u64 b, int accumulate)"
    return "wgmma.h", f"template <int WIDTH = {widths[0]}>\n{head} {{\n{''.join(map(instruction, widths))}}}\n"
