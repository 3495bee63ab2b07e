import csv
import gzip
import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STORED_FILES

from matmill._cli.bench.case import Case
from matmill._cli.shapes import read_shapes

EXPECTED = [Case(16, 4096, 1024, "bfloat16", "NT"), Case(1, 32, 14336, "float16", "NN", batch=2)]
SIMPLE = "m,n,k,batch,dtype,layout\n16,4096,1024,1,bfloat16,NT\n1,32,14336,2,float16,NN\n"


def read(tmp_path, content):
    path = tmp_path / "shapes.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_shapes(path)


def sizes(rows):
    return [(row.case.m, row.case.n, row.case.k) for row in rows]


def workbook():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("xl/workbook.xml"), "<workbook/>")
    return content.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        SIMPLE,
        SIMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SIMPLE.replace("\n", "\r"),
        SIMPLE.replace(",", "\t").encode("utf-16"),
        f"\ufeff{SIMPLE}".replace("14336", "14\u202f336").encode("utf-16-be"),
        SIMPLE.replace("14336", "14\u00a0336").replace("4096", "4\u2019096").replace("NN", "NN\u00a0").encode("cp1252"),
        SIMPLE.replace("\n", ",\u00e9\n").replace("m,", "\u201cm\u201d,", 1).replace("t,", "t,n", 1).encode("cp1252"),
        (SIMPLE.replace("\n", ",\u884c\u5217\u7a4d\u306e\u8868\n")).encode("shift_jis"),
        SIMPLE.replace("layout", "layout,note").replace("NN\n", "NN,caf\u00e9").encode("cp1252"),
        "# k,n,m\n" + SIMPLE,
        "# from the profile\n#" + SIMPLE + "# m,n,k,batch,dtype,layout\n#8,8,8\n",
        "#," + SIMPLE.replace("\n1", "\n7,1"),
        "title\n" * 100 + SIMPLE,
        SIMPLE.replace(",", " "),
        SIMPLE.replace("16,", "\uff11\uff16,"),
        SIMPLE.replace("layout", "layout,note").replace("NT", 'NT,"two\nlines, 1 comma"'),
        f"```csv\n{SIMPLE}```\n",
        "name,m,n,k,batch,dtype,layout\nq,16,4096,1024,1,bf16,NT\nup,1,32,14336,2,fp16,NN\nTotal,17,4128,15360,3,,\n",
        "sep=;\n" + SIMPLE.replace(",", ";").replace("4096", "4.096").replace("1024", "1024,0"),
        ("Größen für März\n\n" + SIMPLE + ",,,,,\n# the end\n").encode("cp1252"),
        SIMPLE.replace("4096", '"4,096"').replace("14336", "14\u00a0336").replace("1024", "1.024E+03"),
        'Layer, Layout, "K", N, M, Data type, Batch size\nqkv,,1024,4096,16,BF16\nup, nn ,14336,32,1,torch.half,2\n',
        SIMPLE.replace("\n1,", "\nm,n,k,batch,dtype,layout\n1,"),
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    assert [row.case for row in read(tmp_path, content)] == EXPECTED


@pytest.mark.parametrize("delimiter", ",; \t")
def test_what_numpy_saves(delimiter, tmp_path):
    expected = [(16, 384, 384), (1, 14336, 4096)]
    np.savetxt(tmp_path / "shapes.csv", expected, delimiter=delimiter, header=delimiter.join("mnk"))
    assert sizes(read_shapes(tmp_path / "shapes.csv")) == expected


def test_windows_1252_tells_a_range_from_thousands(tmp_path):
    cells = ["1\u2013300", "1\u2014300", "1\u2026300", "1\u00a0300", "1\u2019300"]
    text = "n\u00ba,m\u00b2,m,n,k\n" + "".join(f"\u00e9,1,{m},{n},8\n" for n, m in enumerate(cells, 1))
    ends = [(row.case.m, row.last_m) for row in read(tmp_path, text.encode("cp1252"))]
    assert ends == [(1, 300)] * 3 + [(1300, 1300)] * 2
    assert sizes(read(tmp_path, ("name,m,n,k\n" + "\u00e9,16,64,128\n" * 10).encode("cp1252"))) == [(16, 64, 128)]


@pytest.mark.parametrize(
    ("row", "is_shape"),
    [
        ("minilm,mean,16,384,384", True),
        ("minilm,mean,16,96,48", True),
        (",mean,16,384,384", True),
        ("Sum,,16,384,384", True),
        ("bert,total,16,384,384", True),
        ("Total,,16,384,384", False),
        ("bert,Subtotal,32,192,96", False),
        ("Sum,,32,192,96", False),
        (",Average:,16,96,48", False),
        ("bert,Mean,16.5,96,48", False),
        ("bert,Sum,32,,", False),
        ("Grand total,all,32,,", False),
    ],
)
def test_a_label_alone_makes_no_row_a_total(row, is_shape, tmp_path, capsys):
    found = sizes(read(tmp_path, f"model,pooling,m,n,k\nbert,cls,8,64,32\nbert,max,24,128,64\n{row}\n"))
    assert found[2:] == ([tuple(map(int, row.split(",")[2:]))] if is_shape else [])
    assert ("line 4, a row of totals" in capsys.readouterr().err) != is_shape


def test_every_row_and_column_that_is_passed_over_is_named(tmp_path, capsys):
    lines = ["Model A", "m,n,k,dytpe,,", "1,2,3,fp8,x,", "", "#4,5,6", "m,n,k,dytpe,,", "1,2,3", "2,4,6,Total"]
    assert sizes(read(tmp_path, "\n".join(lines))) == [(1, 2, 3)]
    output, errors = capsys.readouterr()
    assert not output
    assert [line.partition("shapes.csv: passing over ")[2] for line in errors.splitlines()] == [
        "line 1, above the header: 'Model A'",
        "the column 'dytpe', which is none of m, n, k, batch, dtype, layout, scales, bias, activation",
        "column 5, which has no name",
        "line 5, a comment: '#4, 5, 6'",
        "line 6, the header again: 'm, n, k, dytpe'",
        "line 7, the same shape as line 3: '1, 2, 3'",
        "line 8, a row of totals: '2, 4, 6, Total'",
    ]
    read(tmp_path, SIMPLE)
    assert not capsys.readouterr().err


def test_the_scales_column(tmp_path):
    rows = read(tmp_path, "m,n,k,dtype,Scales\n1,2,3,fp8,Block\n1,2,3,i8,rows\n1,2,3,i8,\n1,2,3,bf16,None\n")
    assert [row.case.scales for row in rows] == ["blocks", "rows", None, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no row names the columns m, n and k"),
        ("1,2,3\n", "no row names the columns"),
        (workbook(), r"it is a workbook \(\.xlsx"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "it is a workbook"),
        (gzip.compress(SIMPLE.encode(), mtime=0), "or an archive"),
        (SIMPLE.encode("utf-16-le"), "UTF-16 without a byte order mark"),
        (SIMPLE.encode("utf-32"), "UTF-32"),
        ("title\n" * 101 + SIMPLE, "the header, on line 102, has more than 100 rows above it"),
        (b"PAR1\x15\x00\xff", "it is binary"),
        ("model,pooling,m,n,k\nminilm,mean,16,,384\n", "line 2: n is empty"),
        ("m,n,hidden\n1,2,3\n", "line 1 lacks k"),
        ("# m,n,k\n1,2,3\n# k,n,m\n1,2,3\n", "line 3: it names other columns than line 1"),
        ("model,pooling,m,n,k,dtype\nminilm,mean,1,2,3,int4\n", "dtype is 'int4'"),
        ("m,n,k\n", "no shapes"),
        ("m,n,k,M\n1,2,3,4\n", "the column m twice"),
        ("m,n,k\n1,2,3\n\n1,2\n", "line 4: k is empty"),
        ("m,n,k\n1,-2,3\n", "line 2: n is '-2', but must be a whole number"),
        ("m,n,k\n1,2.5,3\n", "n is '2.5'"),
        ("m,n,k\n#DIV/0!,2,3\n", "m is '#DIV/0!'"),
        ("m,n,k\n0,2,3\n", "m is '0'"),
        ("m,n,k\n1,4.000,3\n", "could be 4 or 4000"),
        ("m,n,k\n1,4,096,3\n", "more cells than the header"),
        ("m,n,k,dtype\n1,2,3,int4\n", "dtype is 'int4', but must be one of float16"),
        ("m,n,k,dtype,scales\n1,2,3,int8,yes\n", "scales is 'yes', but must be one of none, rows, blocks"),
        ("m,n,k,scales\n1,2,3,rows\n", "only int8 and float8 take scales, not bfloat16"),
        ("m,n,k\n2\u00b9\u00b2,2,3\n", "m is '2\u00b9\u00b2'"),
        ("m,n,k,batch\n1,4,096,3\n", "k is '096', which could end a number in thousands"),
        ('m,n,k,note\n1,2,3,"wide\n4,5,6,tall\n', "takes in the rows up to line 3; close its quotation mark"),
        ("m,n,k\n1,1e99,3\n", "n is '1e99'"),
        ("m,n,k\n1,nan,3\n", "n is 'nan'"),
        ("m,n,k,layout\n1,2,3,row\n", "layout is 'row', but must be one of NN, NT, TN, TT"),
    ],
)
def test_what_cannot_be_read_is_named(content, message, tmp_path):
    with pytest.raises(ValueError, match=rf"shapes\.csv: .*{message}"):
        read(tmp_path, content)


# The last two would take minutes with patterns that backtrack.
BEYOND_THE_LIMITS = {
    "the most for a CSV file": lambda: SIMPLE + " " * 2**24,
    "line 1 is not a recorded call: it is longer than 1 MB": lambda: "{" + " " * 2**24,
    "more than 1000000 characters": lambda: "m,n,k\n" + "1,2,3\n" * 2_000_000,
    "line 29: the rows so far make over 50000 products": lambda: "m,n,k\n" + "1-1048576,2,3\n" * 50_000,
    "line 1 is not a recorded call: maximum recursion": lambda: '{"a":' * 100_000,
    "more than 100 rows above it": lambda: ("(" * 100_000 + "\n") * 5 + "title\n" * 96 + SIMPLE,
    "m has more than 64 characters": lambda: 'm,n,k\n"' + "1-" * 60_000 + '\n1",2,3',
}


@pytest.mark.parametrize("message", BEYOND_THE_LIMITS)
def test_what_is_beyond_a_limit_is_refused(message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, BEYOND_THE_LIMITS[message]())


def test_a_pipe_is_read_and_nothing_else_that_is_no_file_hangs(tmp_path):
    source, sink = os.pipe()
    with open(source), open(sink, "w") as file:  # noqa: PTH123
        file.write(SIMPLE)
        file.close()
        assert [row.case for row in read_shapes(Path(f"/dev/fd/{source}"))] == EXPECTED
    os.mkfifo(tmp_path / "pipe")
    for path, message in {tmp_path / "pipe": "no row", tmp_path: "Is a directory", Path("/dev/zero"): "binary"}.items():
        with pytest.raises(ValueError, match=message):
            read_shapes(path)


def test_a_record_may_have_comments_and_be_saved_in_utf_16(tmp_path, capsys):
    record = (STORED_FILES / "record-v1.jsonl").read_text()
    assert read(tmp_path, f"# prefill\n```json\n{record}```\n".encode("utf-16")) == read(tmp_path, record)
    assert "line 1, a comment: '# prefill'" in capsys.readouterr().err


SIZES = st.integers(1, 2**18).map(lambda size: (size, [str(size), f"{size:_}", f" {size}.0", f"{size:.6e}"]))


@settings(max_examples=100)
@given(st.data())
def test_any_notes_order_and_delimiter_give_the_same_rows(tmp_path, data):
    drawn = data.draw(st.lists(st.tuples(SIZES, SIZES, SIZES), min_size=1, max_size=4))
    notes = st.text("ab7 ,;|\t\"'(-\u00e9").map("x{}".format)
    text, columns = io.StringIO(), data.draw(st.permutations(["m", "n", "k", "note"]))
    writer = csv.DictWriter(text, columns, delimiter=data.draw(st.sampled_from(",;\t|")))
    writer.writeheader()
    for row in drawn:
        cells = {name: data.draw(st.sampled_from(forms)) for name, (_, forms) in zip("mnk", row, strict=True)}
        writer.writerow(cells | {"note": data.draw(notes)})
    expected = dict.fromkeys(Case(*(size for size, _ in row)) for row in drawn)
    assert [row.case for row in read(tmp_path, text.getvalue())] == list(expected)


FULL = "m,n,k,batch,dtype,layout,scales,bias,activation\n1-20,48,256,2,fp8,NT,blocks,yes,gelu\n9,8,7,,int32,TN,,no,\n"
PIECES = [*"\0\r\n,;\"'#{-.e0 9", "9" * 19, "9" * 5000, "1e99", "nan", "\u0663", "\u00b2", "\ufeff", "gelu", "int8"]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(FULL)), st.integers(0, 3), st.sampled_from(PIECES)), max_size=3))
def test_a_damaged_file_is_refused_in_a_line_or_gives_calls(tmp_path, edits):
    text = FULL
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    try:
        rows = read(tmp_path, text)
    except ValueError as error:
        assert len(str(error).partition("shapes.csv: ")[2]) in range(10, 400)
    else:
        assert rows and all(row.record(m).problem() for row in rows for m in (row.case.m, row.last_m))
