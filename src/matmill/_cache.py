"""The folder where compiled kernels and tuning results are kept."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

_KERNEL_MAGIC = b"matmill kernel 1\n"  # then the SHA-256 of the rest, then the binary


def folder() -> Path:
    if chosen := os.environ.get("MATMILL_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "matmill"


def kernel_folder() -> Path:
    return folder() / "kernels"


def kernel_files() -> list[Path]:
    """Ours alone, with any that a killed process left half written."""
    return sorted(kernel_folder().glob(f"*-{'[0-9a-f]' * 32}.bin*"))


def tuning_folder() -> Path:
    return folder() / "tuning"


def make_folder(path: Path) -> None:
    """Creates a folder of the cache. It holds code that gets executed, so it is private to its user."""
    for level in (path.parent, path):
        level.mkdir(mode=0o700, parents=True, exist_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part of either."""
    make_folder(path.parent)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=path.name, suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _header(binary: bytes) -> bytes:
    return _KERNEL_MAGIC + hashlib.sha256(binary).digest()


def cached_binary(name: str, inputs: object, build: Callable[[], bytes]) -> bytes:
    """The result of `build()`, which depends only on `repr(inputs)`. A damaged file is built again."""
    path = kernel_folder() / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        binary = content[len(_header(b"")) :]
        if content.startswith(_header(binary)):
            return binary
    binary = build()
    try:
        write_atomically(path, _header(binary) + binary)
    except OSError as error:
        warnings.warn(
            f"matmill cannot write to {kernel_folder()} ({error.strerror}), so every process will compile its kernels "
            "again; set MATMILL_CACHE_DIR to a writable folder",
            stacklevel=1,
        )
    return binary
