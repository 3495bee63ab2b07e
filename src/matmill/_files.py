"""Reads a file that may be anything: huge, endless, or a pipe that nobody writes to."""

import os
from pathlib import Path


def read_at_most(path: Path, most_bytes: int) -> bytes:
    """Raises ValueError if there is more. A pipe without a writer is empty."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        content = file.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise ValueError(f"it is larger than {most_bytes >> 20} MB")
    return content
