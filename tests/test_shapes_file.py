import pytest

from matmill._bench.cases import Case
from matmill._shapes import read_shapes

EXPECTED = [Case(16, 4096, 1024, "bfloat16", "NT"), Case(1, 32, 14336, "float16", "NN", batch=2)]
PLAIN = "m,n,k,batch,dtype,layout\n16,4096,1024,1,bfloat16,NT\n1,32,14336,2,float16,NN\n"


def read(tmp_path, content):
    path = tmp_path / "shapes.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_shapes(path)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace(",", " "),
        f"```csv\n{PLAIN}```\n",
        "name,m,n,k,batch,dtype,layout\nq,16,4096,1024,1,bf16,NT\nup,1,32,14336,2,fp16,NN\nTotal,17,4128,15360,3,,\n",
        "sep=;\n" + PLAIN.replace(",", ";").replace("4096", "4.096").replace("1024", "1024,0"),
        ("Größen für März\n\n" + PLAIN + ",,,,,\n# the end\n").encode("cp1252"),
        PLAIN.replace("4096", '"4,096"').replace("14336", "14\u00a0336").replace("1024", "1.024E+03"),
        'Layer, Layout, "K", N, M, Data type, Batch size\nqkv,,1024,4096,16,BF16\nup, nn ,14336,32,1,torch.half,2\n',
        PLAIN.replace("\n1,", "\nm,n,k,batch,dtype,layout\n1,"),
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    assert [row.case for row in read(tmp_path, content)] == EXPECTED


def test_the_scales_column(tmp_path):
    rows = read(tmp_path, "m,n,k,dtype,Scales\n1,2,3,fp8,Block\n1,2,3,i8,rows\n1,2,3,i8,\n1,2,3,bf16,None\n")
    assert [row.case.scales for row in rows] == ["blocks", "rows", None, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no row names the columns m, n and k"),
        ("1,2,3\n", "no row names the columns"),
        (b"PK\x03\x04\x00\xff\x81", "no row names the columns"),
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
        ("m,n,k,layout\n1,2,3,row\n", "layout is 'row', but must be one of NN, NT, TN, TT"),
    ],
)
def test_what_cannot_be_read_is_named(content, message, tmp_path):
    with pytest.raises(ValueError, match=rf"shapes\.csv: .*{message}"):
        read(tmp_path, content)
