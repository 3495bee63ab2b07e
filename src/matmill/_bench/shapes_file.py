"""Reads a CSV file of shapes, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

import charset_normalizer

from matmill import _native
from matmill._bench.cases import LAYOUTS, SCALES, Case

MOST_BYTES = 16 << 20
_SIZES = ("m", "n", "k")
_COLUMNS = (*_SIZES, "batch", "dtype", "layout", "scales")
_SYNONYMS = {
    "b": "batch",
    "batches": "batch",
    "batchsize": "batch",
    "datatype": "dtype",
    "type": "dtype",
}
_DTYPES = {name: name for name in _native.DTYPES} | {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    "i8": "int8",
    "i32": "int32",
    "e5m2": "float8_e5m2",
    **dict.fromkeys(("fp8", "e4m3", "e4m3fn"), "float8_e4m3fn"),
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
}


def parse_size(name: str, text: str) -> int:
    """A whole number of at least 1, perhaps grouped in thousands or with a fraction of zeros."""
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        raise ValueError(
            f"{name} is {text!r}, which could be {text[:-4]} or {text[:-4]}000; write it with digits alone"
        )
    plain = text
    if grouped := re.fullmatch(r"([1-9]\d{0,2}([ ,.'\u2019_])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d+)?", text):
        plain = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
    if re.fullmatch(r"\+?\d{1,19}([.,]\d*)?([eE]\+?\d{1,2})?", plain):
        number = Decimal(plain.replace(",", "."))
        if number == number.to_integral_value() and 1 <= number < 2**63:
            return int(number)
    raise ValueError(f"{name} is {repr(text) if text else 'empty'}, but must be a whole number of at least 1")


def _case(cells: dict[str, str]) -> Case:
    dtype = (cells.get("dtype") or Case.dtype).lower().removeprefix("torch.")
    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {cells['dtype']!r}, but must be one of {', '.join(_DTYPES)}")
    layout = (cells.get("layout") or Case.layout).upper()
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {cells['layout']!r}, but must be one of {', '.join(LAYOUTS)}")
    scales = (cells.get("scales") or "none").lower()
    scales = f"{scales}s" if f"{scales}s" in SCALES else scales
    if scales not in ("none", *SCALES):
        raise ValueError(f"scales is {cells['scales']!r}, but must be one of none, {', '.join(SCALES)}")
    if scales != "none" and _native.DTYPES[_DTYPES[dtype]] > 1:
        raise ValueError(f"scales is {cells['scales']!r}, but only int8 and float8 take scales, not {_DTYPES[dtype]}")
    m, n, k = (parse_size(name, cells.get(name, "")) for name in _SIZES)
    batch = parse_size("batch", cells.get("batch") or "1")
    return Case(m, n, k, _DTYPES[dtype], layout, batch, scales=None if scales == "none" else scales)


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not empty, a comment or a spreadsheet's total."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip().lstrip("'") for cell in row]  # a spreadsheet marks text with an apostrophe
        summary = any(re.fullmatch(r"((grand |sub)?totals?|sum|average|mean):?", cell.lower()) for cell in cells)
        if any(cells) and not summary and not re.match(r"#(?![A-Z/0]+[!?]?$)|```", cells[0]):  # #N/A is no comment
            yield reader.line_num, cells


def _names(cells: list[str]) -> list[str]:
    names = (re.sub(r"\(.*\)|[\W_]", "", cell.lower()) for cell in cells)
    return [_SYNONYMS.get(name, name) for name in names]


def _cases(header: list[str], rows: Iterator[tuple[int, list[str]]]) -> Iterator[Case]:
    for name in _COLUMNS:
        if header.count(name) > 1:
            raise ValueError(f"the header has the column {name} twice; remove one")
    for line, cells in rows:
        try:
            if any(cells[len(header) :]):
                raise ValueError("it has more cells than the header; write numbers with digits alone")
            if _names(cells) != header:  # files that were joined repeat it
                yield _case(dict(zip(header, cells, strict=False)))
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None


def _parse(content: bytes) -> list[Case]:
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES >> 20} MB")
    decoded = charset_normalizer.from_bytes(
        content, threshold=1, cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"]
    ).best()
    text = unicodedata.normalize("NFKC", str(decoded or ""))
    for delimiter in ",;\t| ":
        rows = _rows(text, delimiter)
        if header := next((names for _, cells in rows if set(names := _names(cells)) >= set(_SIZES)), None):
            if cases := list(_cases(header, rows)):
                return cases
            raise ValueError("it has a header, but no shapes")
    raise ValueError("no row names the columns m, n and k; it must be a CSV file with a header such as m,n,k,dtype")


def read_shapes(path: Path) -> list[Case]:
    """Raises ValueError, with the line and the remedy, for a file that cannot be read whole."""
    try:
        with path.open("rb") as file:
            return _parse(file.read(MOST_BYTES + 1))
    except (OSError, ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error.strerror if isinstance(error, OSError) else error}") from None
