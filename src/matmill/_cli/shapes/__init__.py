"""What `--shapes` takes: a CSV file, or the record of a run."""

import csv
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import charset_normalizer

from matmill._cli.shapes.csv_file import parse_rows
from matmill._cli.shapes.record import FORMAT, LONGEST_LINE, Record, parse_records
from matmill._cli.shapes.row import Row
from matmill._files import open_at_once
from matmill._plan.machine import Machine
from matmill._plan.plan import Kernel
from matmill._planner import ranking

__all__ = ["Record", "Row", "Shape", "kernels_for", "read_shapes"]

Shape = Row | Record

_HEAD_BYTES = 16 << 20  # more than any CSV file that is taken


def _parse(file: BinaryIO) -> list[Record] | list[Row]:
    """The head of a file gives its kind and its encoding. Only a record may go on, in UTF-8, and to any length."""
    head = file.read(_HEAD_BYTES)
    rest = iter(lambda: file.readline(LONGEST_LINE + 1).decode(errors="replace"), "")
    if end_of_line := next(rest, ""):
        text = head.decode(errors="replace") + end_of_line
    else:
        encodings = ["utf_8", "utf_16", "utf_32", "cp1252"]
        text = str(charset_normalizer.from_bytes(head, threshold=1, cp_isolation=encodings).best() or "")
    if text.lstrip().startswith("{") or f'"{FORMAT}"' in text:
        return parse_records(itertools.chain(text.splitlines(), rest))
    if end_of_line:
        raise ValueError(f"it is larger than {_HEAD_BYTES >> 20} MB, which only a record in UTF-8 may be")
    return parse_rows(text)


def read_shapes(path: Path) -> list[Shape]:
    """Each once. Raises ValueError, with the line and the remedy, for a file that cannot be read whole."""
    try:
        with open_at_once(path) as file:
            return list(dict.fromkeys(_parse(file)))
    except (OSError, ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error.strerror if isinstance(error, OSError) else error}") from None


def kernels_for(shapes: Iterable[Shape], machine: Machine) -> list[Kernel]:
    """Every kernel that these calls will need."""
    problems = dict.fromkeys(filter(None, (record.problem() for shape in shapes for record in shape.records())))
    return list(dict.fromkeys(step.kernel for each in problems for step in ranking.choose(each, machine)._steps))
