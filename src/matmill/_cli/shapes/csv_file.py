"""Reads a CSV file of shapes, as people and spreadsheets save it."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal

from matmill._cli.bench.case import LAYOUTS, SCALES, Case
from matmill._cli.shapes.record import MOST_ELEMENTS
from matmill._cli.shapes.row import Row
from matmill._plan.operands import ACTIVATION_EFFORTS, DTYPES

LAST_OF_RANGE = 2**20
MOST_CHARACTERS = 1_000_000
MOST_PRODUCTS = 50_000  # a range of M counts once for each plan's range that it meets
_LONGEST_CELL = 64  # of the columns that are read
_MOST_TITLES = 100  # rows above the header
_SIZES = ("m", "n", "k")
_COLUMNS = (*_SIZES, "batch", "dtype", "layout", "scales", "bias", "activation")
_SYNONYMS = {
    "b": "batch",
    "batches": "batch",
    "batchsize": "batch",
    "datatype": "dtype",
    "type": "dtype",
    "scale": "scales",
    "hasbias": "bias",
    "act": "activation",
    "activationfunction": "activation",
}
_TRUTHS = dict.fromkeys(("yes", "y", "true", "1"), True) | dict.fromkeys(("no", "n", "false", "0", "none"), False)
_DTYPES = {name: name for name in DTYPES} | {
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
    if re.fullmatch(r"0\d\d", text):
        raise ValueError(f"{name} is {text!r}, which could end a number in thousands; write each with digits alone")
    digits = text
    if grouped := re.fullmatch(r"([1-9]\d{0,2}([ ,.'\u2019_])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d+)?", text):
        digits = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
    if re.fullmatch(r"\+?\d{1,19}([.,]\d*)?([eE]\+?\d{1,2})?", digits):
        number = Decimal(digits.replace(",", "."))
        if number == number.to_integral_value() and 1 <= number < 2**63:
            return int(number)
    raise ValueError(f"{name} is {repr(text) if text else 'empty'}, but must be a whole number of at least 1")


def _range(text: str) -> tuple[int, int]:
    ends = re.fullmatch(r"(.*\d) ?(?:[-\u2010-\u2015\u2212]|\.\.+|to) ?(\d.*)", text)
    first, last = (parse_size("m", end) for end in (ends.groups() if ends else (text, text)))
    if ends and not first <= last <= LAST_OF_RANGE:
        raise ValueError(f"m is {text!r}, but a range must rise, and end by {LAST_OF_RANGE}")
    return first, last


def _epilogue(cells: dict[str, str]) -> tuple[bool, str]:
    bias, activation = (cells.get("bias") or "no").lower(), (cells.get("activation") or "none").lower()
    if bias not in _TRUTHS:
        raise ValueError(f"bias is {cells['bias']!r}, but must be yes or no")
    if activation not in ACTIVATION_EFFORTS:
        raise ValueError(f"activation is {cells['activation']!r}, but must be one of {', '.join(ACTIVATION_EFFORTS)}")
    return _TRUTHS[bias], activation


def _row(cells: dict[str, str]) -> Row:
    for name in _COLUMNS:
        if len(cells.get(name, "")) > _LONGEST_CELL:
            raise ValueError(f"{name} has more than {_LONGEST_CELL} characters: {cells[name][:20]!r}...")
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
    if scales != "none" and DTYPES[_DTYPES[dtype]].bits > 8:
        raise ValueError(f"scales is {cells['scales']!r}, but only int8 and float8 take scales, not {_DTYPES[dtype]}")
    m, last_m = _range(cells.get("m", ""))
    n, k = (parse_size(name, cells.get(name, "")) for name in "nk")
    batch = parse_size("batch", cells.get("batch") or "1")
    if batch * max(last_m * n, last_m * k, n * k) >= MOST_ELEMENTS:
        raise ValueError("each matrix, with its batch, must have fewer than 2^56 elements")
    case = Case(m, n, k, _DTYPES[dtype], layout, batch, scales=None if scales == "none" else scales)
    row = Row(case, last_m, *_epilogue(cells))
    if row.activation != "none":
        row.record(m).problem()  # refuses one that the result's type does not take
    return row


def _hides_a_row(cell: str, delimiter: str) -> bool:
    later_lines = (line.split(delimiter) for line in cell.splitlines()[1:])
    return any(sum(part.strip()[:1].isdigit() for part in parts) >= len(_SIZES) for parts in later_lines)


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not empty, a comment or a spreadsheet's total."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in filter(any, reader):
        if any(_hides_a_row(cell, delimiter) for cell in row):
            raise ValueError(f"a quoted cell takes in the rows up to line {reader.line_num}; close its quotation mark")
        cells = [cell.strip().lstrip("'") for cell in row]  # a spreadsheet marks text with an apostrophe
        summary = any(re.fullmatch(r"((grand |sub)?totals?|sum|average|mean):?", cell.lower()) for cell in cells)
        if any(cells) and not summary and not re.match(r"#(?![A-Z/0]+[!?]?$)|```", cells[0]):  # #N/A is no comment
            yield reader.line_num, cells


def _names(cells: list[str]) -> list[str]:
    names = (re.sub(r"\([^()]*\)|[\W_]", "", cell.lower()) for cell in cells)
    return [_SYNONYMS.get(name, name) for name in names]


def _rows(header: list[str], rows: Iterator[tuple[int, list[str]]]) -> Iterator[Row]:
    for name in _COLUMNS:
        if header.count(name) > 1:
            raise ValueError(f"the header has the column {name} twice; remove one")
    products = 0
    for line, cells in rows:
        try:
            if any(cells[len(header) :]):
                raise ValueError("it has more cells than the header; write numbers with digits alone")
            if _names(cells) == header:  # files that were joined repeat it
                continue
            row = _row(dict(zip(header, cells, strict=False)))
            if (products := products + len(list(row.ends_of_plans()))) > MOST_PRODUCTS:
                raise ValueError(f"the rows so far make over {MOST_PRODUCTS} products; split the file or its ranges")
            yield row
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None


def _normalized(text: str) -> str:
    """With ordinary spaces and digits for their other forms. An exponent stays, or ten cubed would become 103."""
    others = (each for each in set(text) if unicodedata.category(each) != "No")
    return text.translate({ord(each): unicodedata.normalize("NFKC", each) for each in others})


def parse_rows(text: str) -> list[Row]:
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"it has more than {MOST_CHARACTERS} characters, which is the most for a CSV file; split it")
    text = _normalized(text)
    for delimiter in ",;\t| ":
        rows = _lines(text, delimiter)
        first_rows = (_names(cells) for _, cells in itertools.islice(rows, _MOST_TITLES + 1))
        if header := next((names for names in first_rows if set(names) >= set(_SIZES)), None):
            if found := list(_rows(header, rows)):
                return found
            raise ValueError("it has a header, but no shapes")
    raise ValueError(
        "no row names the columns m, n and k; it must be a CSV file that starts with a header such as m,n,k,dtype"
    )
