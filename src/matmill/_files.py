"""Reads a file that may be anything: huge, endless, or a pipe that nobody writes to."""

import os
from pathlib import Path
from typing import BinaryIO


def open_at_once(path: Path) -> BinaryIO:
    """Only opening does not wait, so a pipe without a writer is empty."""

    def opener(name: str, flags: int) -> int:
        descriptor = os.open(name, flags | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        return descriptor

    return open(path, "rb", opener=opener)


def read_at_most(path: Path, most_bytes: int) -> bytes:
    """Raises ValueError if there is more."""
    with open_at_once(path) as file:
        content = file.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise ValueError(f"it is larger than {most_bytes >> 20} MB")
    return content
