"""What `matmill c-library` writes, as its clients use it."""

import ctypes
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p

import pytest
import torch
from support.c_client import DEVICES, Library, Plan
from support.edge_cases import E4M3, EDGES, F16, F32, I8, I32, Edge
from support.native_builds import TESTS, needs, run
from support.plans import H100, as_if_on_gpu
from support.tensors import FLOATS, assert_right, blank, reference, surroundings_intact, whole_numbers
from typer.testing import CliRunner

import matmill
from matmill import _native
from matmill._backends.triton import UnknownConventionError, compiler
from matmill._c_library.planner import plan_files
from matmill._cli import app
from matmill._plan.plan import Binary
from matmill._planner import loading

# Each miss on a GPU starts an interpreter, so it gets few.
ON_GPU = [
    Edge(1, 257, 1031),
    Edge(300, 520, 130, "N N T", c="N", bias="row32", activation="relu"),
    Edge(193, 321, 131, "Nu Tu Nu"),
    Edge(4, 9, 4100, a_batch=(2, 1, 2), b_batch=(3, 2)),
    Edge(131, 145, 161, "N N N", F32),
    Edge(19, 391, 4200, dtype=E4M3, out_dtype=F16, scales="run square"),
    Edge(300, 520, 130, "N T T", I8, F16, scales="row tensor"),
    Edge(131, 145, 161, dtype=I8, out_dtype=I32, c="N"),
    Edge(5, 7, 0, bias="row"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "new folder"
    result = CliRunner().invoke(app, ["c-library", str(path), "--infiniop", "--wgmma"])
    assert result.exit_code == 0, result.output
    return path


@pytest.fixture(scope="module")
def library(folder):
    return Library(folder)


@needs("nm", "binutils")
@pytest.mark.parametrize(("name", "count"), [("matmill", 11), ("infiniop", 8)])
def test_only_the_public_symbols_are_exported_and_python_is_not_needed(folder, name, count):
    symbols = run("nm", "-D", "--defined-only", "-j", folder / "lib" / f"lib{name}.so").split()
    headers = "".join(path.read_text() for path in (folder / "include").rglob("*.h"))
    assert len(symbols) == count and all(symbol.startswith(name) and f" {symbol}(" in headers for symbol in symbols)
    needed = run("ldd", folder / "lib" / f"lib{name}.so")
    assert not any(word in needed for word in ("libpython", "libtorch", "libcuda", "not found"))


def test_a_bad_shapes_file_writes_nothing_and_writing_again_loses_nothing(tmp_path):
    result = CliRunner().invoke(app, ["c-library", str(tmp_path / "c"), "--shapes", "missing.csv"])
    assert (result.exit_code, (tmp_path / "c").exists()) == (2, False)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "own.so").write_text("kept")
    assert [CliRunner().invoke(app, ["c-library", str(tmp_path)]).exit_code for _ in range(2)] == [0, 0]
    assert sorted(path.name for path in tmp_path.glob("lib/*.so")) == ["libmatmill.so", "own.so"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["include", "lib"]


@needs("cmake", "cmake")
@pytest.mark.parametrize("device", DEVICES)
def test_the_example_builds_with_cmake(folder, tmp_path, device):
    run("cmake", "-S", TESTS.parent / "examples" / "c", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={folder}")
    run("cmake", "--build", tmp_path)
    name = "cpu" if device == "cpu" else "gpu"
    assert run(tmp_path / "linear", name) == f"384 of 384 results are right, on the {name.upper()}\n"


@needs("pkg-config", "pkg-config")
@pytest.mark.parametrize("language", [("gcc", "-std=c99", "-xc"), ("g++", "-xc++")], ids=lambda x: x[0])
def test_pkg_config_and_the_headers_serve_c_and_cpp(folder, tmp_path, language):
    moved = shutil.copytree(folder, tmp_path / "moved")
    flags = run("pkg-config", "--cflags", "--libs", "matmill", env={"PKG_CONFIG_PATH": str(moved / "lib/pkgconfig")})
    source = "#include <matmill.h>\n#include <infiniop.h>\nint main(void) { return matmill_set_threads(1); }\n"
    run(*language, "-pedantic", "-Wall", "-Werror", "-", *flags.split(), "-o", tmp_path / "main", input=source)
    assert run(tmp_path / "main", env={"LD_LIBRARY_PATH": str(moved / "lib")}) == ""


@pytest.mark.parametrize(
    ("edge", "device"),
    [
        *((edge, "cpu") for edge in EDGES[::2] + ON_GPU if edge.m * edge.n < 10**6),
        *(pytest.param(edge, "cuda", marks=pytest.mark.gpu) for edge in ON_GPU),
    ],
    ids=str,
)
def test_one_plan_is_right_for_any_addresses_and_beta(library, edge, device):
    def shifted(x):
        memory = torch.empty(0, dtype=x.dtype, device=device).set_(x.untyped_storage())
        return torch.cat([memory[:1], memory]).as_strided(x.shape, x.stride(), x.storage_offset() + 1)

    a, b, keywords = edge.arguments(device)
    plan = Plan(library, a, b, **keywords)
    for x, changes in ((a, {}), (shifted(a), {}), (a, {"beta": 0}), (a, {"beta": 0, "out": shifted(keywords["out"])})):
        call = keywords | changes
        result = plan(x, b, **call | {"out": call["out"].fill_(111)})
        assert_right(result, reference(x, b, **call), edge.activation, str(changes))
        assert surroundings_intact(result)


@pytest.mark.parametrize("device", DEVICES)
def test_it_gives_the_bits_of_python_and_holds_to_batch_invariance(library, device):
    memory, b = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in [(16 * 2048 + 1,), (2048, 512)])
    a, out = memory[:-1].view(16, -1), b.new_empty(16, 512)
    assert torch.equal(Plan(library, a, b, out=out)(a, b, out), matmill.matmul(a, b))
    plan, unaligned = Plan(library, a, b, out=out, batch_invariant=True), memory[1:].view(16, -1)
    with matmill.options(batch_invariant=True):
        assert torch.equal(plan(unaligned, b, out)[:1], matmill.matmul(unaligned[:1].clone(), b))


@pytest.mark.gpu
def test_threads_streams_and_a_graph_share_a_plan(library):
    a, b = (whole_numbers(shape, F16, "cuda", "Nu") for shape in [(512, 1023), (1023, 1024)])
    outs = [blank((512, 1024), F16, "cuda") for _ in range(5)]
    plan, graph = Plan(library, a, b, out=outs[0]), torch.cuda.CUDAGraph()
    assert plan.workspace_bytes
    torch.cuda.synchronize()

    def work(out):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(50):
                plan(a, b, out)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, outs[1:]))
    with torch.cuda.graph(graph):
        plan(a, b, outs[0])
    plan = None
    graph.replay()
    torch.cuda.synchronize()
    for out in outs:
        assert_right(out, reference(a, b))


class TensorDescriptor(ctypes.Structure):
    _fields_ = (("dtype", ctypes.c_int), ("ndim", c_size_t), ("shape", c_void_p), ("strides", c_void_p))


# InfiniCore's five: alpha, beta, the shapes of a, b and c, and their strides.
INFINICORE = [
    (1, 0, [(1, 2048), (2048, 2048), (1, 2048)], [None] * 3),
    (1, 0, [(2, 4, 2048), (2, 2048, 2048), (2, 4, 2048)], [None] * 3),
    (1, 0, [(1, 2048), (2048, 2048), (1, 2048)], [(4096, 1)] * 3),
    (1, 1, [(6, 2048), (2048, 2560), (6, 2560)], [None, (1, 2048), None]),
    (1 / 8, 0, [(4, 48, 64), (4, 64, 6), (4, 48, 6)], [None] * 3),
]
ANY_STRIDES = (2, -1, [(3, 5, 7), (7, 9), (3, 5, 9)], [(2, 6, 30), (3, 21), (2, 6, 30)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, dtype) for case in INFINICORE for dtype in (F16, F32)), *((ANY_STRIDES, each) for each in FLOATS[1::2])],
)
def test_infinicore_as_its_own_test_drives_it(folder, case, dtype, device):
    c_library, (alpha, beta, shapes, strides) = ctypes.CDLL(str(folder / "lib" / "libinfiniop.so")), case
    a, b, c = tensors = [
        torch.empty_strided(shape, own or torch.empty(shape, device="meta").stride(), dtype=dtype, device=device)
        for shape, own in zip(shapes, strides, strict=True)
    ]
    expected = reference(a.uniform_(), b.uniform_(), c.fill_(1), alpha, beta)
    handle, matmul, size, descriptors = c_void_p(), c_void_p(), c_size_t(), []
    assert c_library.infiniopCreateHandle(byref(handle), int(device == "cuda"), 0) == 0
    for x in tensors:
        descriptors.append(ctypes.POINTER(TensorDescriptor)())
        arrays = (c_size_t * x.dim())(*x.shape), (c_int64 * x.dim())(*x.stride())
        code = dict(zip(FLOATS, (12, 19, 13, 14), strict=True))[dtype]
        assert c_library.infiniopCreateTensorDescriptor(byref(descriptors[-1]), c_size_t(x.dim()), *arrays, code) == 0
    assert c_library.infiniopCreateMatmulDescriptor(handle, byref(matmul), descriptors[2], *descriptors[:2]) == 0
    for each in descriptors:
        for address in (each.contents.shape, each.contents.strides):
            ctypes.memset(address, 0, 8 * each.contents.ndim)
    assert c_library.infiniopGetMatmulWorkspaceSize(matmul, byref(size)) == 0
    workspace = torch.zeros(size.value, dtype=torch.uint8, device=device)
    scratch, *pointers = (c_void_p(x.data_ptr()) for x in (workspace, c, a, b))
    assert c_library.infiniopMatmul(matmul, scratch, size, *pointers, c_float(alpha), c_float(beta), None) == 0
    torch.testing.assert_close(c.double(), expected, atol=0, rtol=1e-2)
    assert c_library.infiniopDestroyMatmulDescriptor(matmul) == c_library.infiniopDestroyHandle(handle) == 0


@pytest.mark.parametrize("device", DEVICES)
def test_load_library_registers_the_tile(folder, device):
    code = f"""if True:
        import torch
        torch.ops.load_library("wgmma.so")
        a, b = (torch.ones(shape, dtype=torch.bfloat16, device="{device}") for shape in [(64, 16), (16, 256)])
        print(torch.ops.wgmma.wgmma(a, b).unique().tolist())
    """
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    assert run(sys.executable, "-c", code, cwd=folder, env=os.environ | {"PYTHONPATH": path}) == "[16.0]\n"


def test_plans_do_without_a_triton_whose_kernels_cannot_be_launched(monkeypatch):
    def binaries(kernels):
        asked.append(kernels := list(kernels))
        if any(isinstance(kernel, compiler.Kernel) for kernel in kernels):
            raise UnknownConventionError
        return [(kernel, Binary(kernel.name.encode(), 0)) for kernel in kernels]

    asked, a = [], torch.empty(2048, 2048, device="meta")
    monkeypatch.setattr(loading, "compile_kernels", binaries)
    requests = _native.requests(as_if_on_gpu(a, a))
    files = plan_files(requests, H100)
    assert len(asked) == 2 and len(files) == len(set(requests)) + len({kernel.name for kernel in asked[1]})
