"""What `--shapes` takes: a CSV file, or the record of a run."""

import csv
import unicodedata
from pathlib import Path

import charset_normalizer

from matmill._shapes.csv_file import parse_rows
from matmill._shapes.record import Record, parse_records
from matmill._shapes.row import Row

__all__ = ["Record", "Row", "Shape", "read_shapes"]

Shape = Row | Record

MOST_BYTES = 16 << 20


def _parse(content: bytes) -> list[Record] | list[Row]:
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES >> 20} MB")
    encodings = ["utf_8", "utf_16", "utf_32", "cp1252"]
    decoded = charset_normalizer.from_bytes(content, threshold=1, cp_isolation=encodings).best()
    text = unicodedata.normalize("NFKC", str(decoded or ""))
    return parse_records(text) if text.lstrip().startswith("{") else parse_rows(text)


def read_shapes(path: Path) -> list[Shape]:
    """Each once. Raises ValueError, with the line and the remedy, for a file that cannot be read whole."""
    try:
        with path.open("rb") as file:
            return list(dict.fromkeys(_parse(file.read(MOST_BYTES + 1))))
    except (OSError, ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error.strerror if isinstance(error, OSError) else error}") from None
