"""Reads a CSV file of shapes, as people and spreadsheets save it."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import NamedTuple

from matmill._cli.bench.case import LAYOUTS, SCALES, Case
from matmill._cli.shapes.record import MOST_ELEMENTS
from matmill._cli.shapes.row import Row
from matmill._plan.operands import ACTIVATION_EFFORTS, DTYPES

LAST_OF_RANGE = 2**20
MOST_CHARACTERS = 1_000_000
MOST_PRODUCTS = 50_000  # a range of M counts once for each plan's range that it meets
_LONGEST_CELL = 64  # of the columns that are read
_MOST_TITLES = 100  # rows above the header
_DELIMITERS = ",;\t| "
# A byte that is not UTF-8 arrives as U+DC00 plus its value. These are the spaces, apostrophes, dashes and dots that
# numbers and ranges have in Windows-1252, and then its letters and exponents, which belong to a column's name.
_WINDOWS_MARKS = {0xDCA0: " ", 0xDC92: "'", 0xDC96: "-", 0xDC97: "-", 0xDC85: "..."}
_WINDOWS_LETTERS = "\udc83\udc88\udc8a\udc8c\udc8e\udc99\udc9a\udc9c\udc9e\udc9f\udcaa\udcb2\udcb3\udcb5\udcb9\udcba"
_WINDOWS_LETTERS += "\udcbc-\udcbe\udcc0-\udcd6\udcd8-\udcf6\udcf8-\udcff"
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


def _names(cells: list[str]) -> list[str]:
    names = (re.sub(rf"\([^()]*\)|[^\w{_WINDOWS_LETTERS}]|_", "", cell.lower()) for cell in cells)
    return [_SYNONYMS.get(name, name) for name in names]


class _Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return bool(re.match(r"#(?![A-Z/0]+[!?]?$)|```", self.cells[0]))  # #N/A is no comment

    @property
    def is_header(self) -> bool:
        return set(_names(self.cells)) >= set(_SIZES)

    def passed_over(self, reason: str) -> str:
        return f"passing over line {self.number}, {reason}: {', '.join(filter(None, self.cells))[:80]!r}"


def _lines(text: str, delimiter: str) -> Iterator[_Line]:
    """Each row that is not empty."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in filter(any, reader):
        if any(_hides_a_row(cell, delimiter) for cell in row):
            raise ValueError(f"a quoted cell takes in the rows up to line {reader.line_num}; close its quotation mark")
        if any(cells := [cell.strip().lstrip("'") for cell in row]):  # a spreadsheet marks text with an apostrophe
            if delimiter == " " and cells[0] == "#" and cells[1:]:  # the mark of a comment is no column
                cells[:2] = [f"# {cells[1]}"]
            yield _Line(reader.line_num, cells)


def _is_total(cells: list[str], named: dict[str, str], groups: list[Counter[str]]) -> bool:
    """Tells a spreadsheet's total or average from a shape that has a label such as "mean".

    It has such a label, and two of three signs: the label says "total", it is the row's only word, or the sizes add up
    or are no shape. Each of `groups` has the sums of the sizes of some rows above, and the count of those rows.
    """
    words = [cell.lower() for cell in cells if re.search(r"[^\W\d_eE]", cell)]  # a number may have an exponent
    label = next((word for word in words if re.fullmatch(r"((grand |sub)?totals?|sum|average|mean):?", word)), None)
    if not label:
        return False
    signs = ["total" in label, len(words) == 1]
    try:
        sizes = {name: parse_size(name, named.get(name, "")) for name in "nk"} | {"m": _range(named.get("m", ""))[0]}
        sizes |= {"batch": parse_size("batch", named["batch"])} if named.get("batch") else {}
    except ValueError:  # a fraction or two gaps are enough, as they are no slip in a shape
        given = [named[name] for name in (*_SIZES, "batch") if named.get(name)]
        return any(signs) or len(given) < 2 or any(re.fullmatch(r"[\d ,.]+[.,]\d+", size) for size in given)

    def adds_up(sums: Counter[str]) -> bool:
        rows = sums["rows"] if label.startswith(("average", "mean")) else 1
        return all(abs(size * rows - sums[name]) < rows for name, size in sizes.items())

    return sum([*signs, any(map(adds_up, groups))]) >= 2


def _rows(header: _Line, lines: Iterator[_Line], note: Callable[[str], None]) -> list[Row]:
    names = _names(header.cells)
    for name in _COLUMNS:
        if names.count(name) > 1:
            raise ValueError(f"the header has the column {name} twice; remove one")
    for cell, name in zip(header.cells, names, strict=True):
        if cell and name not in _COLUMNS:
            note(f"passing over the column {cell[:80]!r}, which is none of {', '.join(_COLUMNS)}")
    unnamed = {index for index, cell in enumerate(header.cells) if not cell}  # named once a row has something there
    rows: dict[Row, int] = {}  # with the number of its line
    products, total, subtotal = 0, Counter[str](), Counter[str]()
    for line in lines:
        number, cells = line
        named = dict(zip(names, cells, strict=False))
        try:
            if _names(cells) == names:  # files that were joined repeat it
                note(line.passed_over("the header again"))
            elif line.is_comment and not (header.is_comment and line.is_header):
                note(line.passed_over("a comment"))
            elif _is_total(cells, named, [total, subtotal]):
                note(line.passed_over("a row of totals"))
                subtotal.clear()
            elif line.is_header:
                raise ValueError(f"it names other columns than line {header.number}; give the file one header")
            elif any(cells[len(names) :]):
                raise ValueError("it has more cells than the header; write numbers with digits alone")
            else:
                row = _row(named)
                if (products := products + len(list(row.ends_of_plans()))) > MOST_PRODUCTS:
                    raise ValueError(
                        f"the rows so far make over {MOST_PRODUCTS} products; split the file or its ranges"
                    )
                if rows.setdefault(row, number) != number:
                    note(line.passed_over(f"the same shape as line {rows[row]}"))
                for sums in (total, subtotal):
                    sums.update(rows=1, m=row.case.m, n=row.case.n, k=row.case.k, batch=row.case.batch)
                for index in sorted(unnamed.intersection(itertools.compress(itertools.count(), cells))):
                    note(f"passing over column {index + 1}, which has no name")
                    unnamed.remove(index)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    if not rows:
        raise ValueError("it has a header, but no shapes")
    return list(rows)


def _normalized(text: str) -> str:
    """With ordinary spaces and digits for their other forms. An exponent stays, or ten cubed would become 103."""
    others = (each for each in set(text) if unicodedata.category(each) != "No")
    return text.translate({ord(each): unicodedata.normalize("NFKC", each) for each in others} | _WINDOWS_MARKS)


def _why_no_header(text: str) -> str:
    if "\0" in text:
        return "it is binary, not text; save it as CSV"
    nearly = ""
    for number, line in enumerate(text.splitlines(), 1):
        missing = set(_SIZES) - set(_names(re.split(f"[{_DELIMITERS}]", line)))
        if not missing and number > _MOST_TITLES:
            return f"the header, on line {number}, has more than {_MOST_TITLES} rows above it; remove them"
        if len(missing) == 1 and not nearly:
            nearly = f" (line {number} lacks {missing.pop()})"
    return f"no row names the columns m, n and k{nearly}; a CSV file must start with a header such as m,n,k,dtype"


def parse_rows(text: str, note: Callable[[str], None]) -> list[Row]:
    """The header may be a comment, as NumPy writes it, but only if no other row is one."""
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"it has more than {MOST_CHARACTERS} characters, which is the most for a CSV file; split it")
    text = _normalized(text)
    for in_comment, delimiter in itertools.product((False, True), _DELIMITERS):
        above, titles = list[_Line](), 0
        for line in (lines := _lines(text, delimiter)):
            if line.is_comment == in_comment and line.is_header:
                for each in above:
                    note(each.passed_over("above the header"))
                return _rows(line, lines, note)
            above.append(line)
            if not line.is_comment and (titles := titles + 1) > _MOST_TITLES:
                break
    raise ValueError(_why_no_header(text))
