"""What `--shapes` takes: a CSV file, or the record of a run."""

import csv
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import webencodings  # type: ignore[import-untyped]

from matmill._cli.shapes.csv_file import parse_rows
from matmill._cli.shapes.expert_kernels import steps_around
from matmill._cli.shapes.record import FORMAT, LONGEST_LINE, Record, parse_records
from matmill._cli.shapes.row import Row
from matmill._files import open_at_once
from matmill._plan.machine import Machine
from matmill._plan.plan import Kernel
from matmill._planner import ranking

__all__ = ["Record", "Row", "Shape", "kernels_for", "read_shapes"]

Shape = Row | Record

_CHUNK_BYTES = 4 << 20
_HEAD_CHUNKS = 4  # they hold more than any CSV file that is taken
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # how zip, Microsoft's compound files and gzip begin


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    """Ends with the first line that is too long, so that no line takes much memory."""
    rest = ""
    for chunk in filter(None, chunks):
        *lines, rest = (rest + chunk).splitlines(keepends=True)
        yield from lines
        if len(rest) > LONGEST_LINE:
            break
    yield rest


def _parse(file: BinaryIO, note: Callable[[str], None]) -> list[Record] | list[Row]:
    """The head of a file gives its kind. Only a record may go on, to any length."""
    blocks = iter(functools.partial(file.read, _CHUNK_BYTES), b"")
    if (first := next(blocks, b"")).startswith(_ARCHIVES):
        raise ValueError("it is a workbook (.xlsx, .xls or .ods) or an archive, not text; save the sheet as CSV")
    chunks, _ = webencodings.iter_decode(itertools.chain([first], blocks), "utf-8", "surrogateescape")
    head = "".join(itertools.islice(chunks, _HEAD_CHUNKS))
    if "\0" in head[:2]:
        raise ValueError("it is binary, or UTF-32, or UTF-16 without a byte order mark; save it as CSV in UTF-8")
    if head.lstrip().startswith("{") or f'"{FORMAT}"' in head:
        return parse_records(_lines(itertools.chain([head], chunks)), note)
    return parse_rows(head, note)


def read_shapes(path: Path) -> list[Shape]:
    """Each once. Names on standard error what it passes over, and raises ValueError for what it cannot read."""
    try:
        with open_at_once(path) as file:
            return list(dict.fromkeys(_parse(file, lambda text: print(f"{path}: {text}", file=sys.stderr))))
    except (OSError, ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error.strerror if isinstance(error, OSError) else error}") from None


def kernels_for(shapes: Iterable[Shape], machine: Machine) -> list[Kernel]:
    """Every kernel that these calls will need."""
    problems = {record: problem for shape in shapes for record in shape.records() if (problem := record.problem())}
    steps = [step for each in dict.fromkeys(problems.values()) for step in ranking.choose(each, machine)._steps]
    steps += (step for record in problems for step in steps_around(record, machine))
    return list(dict.fromkeys(step.kernel for step in steps))
