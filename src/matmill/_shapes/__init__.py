"""What `--shapes` takes: a CSV file, or the record of a run."""

import csv
from pathlib import Path

import charset_normalizer

from matmill._files import read_at_most
from matmill._shapes.csv_file import parse_rows
from matmill._shapes.record import FORMAT, Record, parse_records
from matmill._shapes.row import Row

__all__ = ["Record", "Row", "Shape", "read_shapes"]

Shape = Row | Record

MOST_BYTES = 16 << 20


def _parse(content: bytes) -> list[Record] | list[Row]:
    encodings = ["utf_8", "utf_16", "utf_32", "cp1252"]
    decoded = charset_normalizer.from_bytes(content, threshold=1, cp_isolation=encodings).best()
    text = str(decoded or "")
    return parse_records(text) if text.lstrip().startswith("{") or f'"{FORMAT}"' in text else parse_rows(text)


def read_shapes(path: Path) -> list[Shape]:
    """Each once. Raises ValueError, with the line and the remedy, for a file that cannot be read whole."""
    try:
        return list(dict.fromkeys(_parse(read_at_most(path, MOST_BYTES))))
    except (OSError, ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error.strerror if isinstance(error, OSError) else error}") from None
