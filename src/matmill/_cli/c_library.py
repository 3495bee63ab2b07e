"""Writes the C library into a folder. The build leaves its files in trees/: see native/capi/CMakeLists.txt."""

import contextlib
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from matmill import _native
from matmill._backends.cuda import nvrtc
from matmill._backends.triton.compiler import triton_version
from matmill._c_library.planner import plan_files
from matmill._cli.shapes import Record, Row, Shape
from matmill._cli.shapes.record import Stored
from matmill._plan.machine import Machine

_PACKAGE = Path(__file__).parents[1]
_PLANNER_SECONDS = 300
# It finds this very package, whatever the path of the program that runs it.
_START_PLANNER = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from matmill._c_library import planner; planner.main()"
)

Files = dict[Path, bytes]


def _tree(name: str) -> Files:
    root = Path(_native.__file__).parent / "_c_library" / "trees" / name
    if not root.is_dir():
        raise RuntimeError(f"this installation lacks {root}; install matmill again")
    return {path.relative_to(root): path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()}


def _build() -> str:
    """Changes with anything that a cached plan depends on, other than its product and its GPU."""
    sources = (path for path in sorted(_PACKAGE.rglob("*")) if path.suffix in (".py", ".cu", ".cuh", ".json"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    for version in (nvrtc.identity, triton_version):
        with contextlib.suppress(RuntimeError):
            digest.update(version().encode())
    return digest.hexdigest()[:16]


def _planner_file() -> bytes:
    """What `Planner` in native/capi/plan_source.cpp reads."""
    command = [sys.executable, "-P", "-c", _START_PLANNER, str(_PACKAGE.parent)]
    return os.fsencode("\n".join(["matmill planner 1", _build(), str(_PLANNER_SECONDS), *command, ""]))


def takes(record: Record) -> bool:
    return record.function == "matmul" and not record.weight_format and not record.gate


def _products(shape: Shape) -> Iterator[Record]:
    """A CSV file does not say whether c is added in place, as it always is through libinfiniop. So it gets both."""
    for record in filter(takes, shape.records()):
        arrays = record.named_arrays
        if isinstance(shape, Row):
            arrays["c"] = Stored.contiguous(shape.case.out_dtype, *_native.result(record.call())[0])
        yield replace(record, arrays=tuple(arrays.items()), backend="any")


def plans(shapes: Iterable[Shape], machine: Machine) -> Files:
    calls = (record.call() for shape in shapes for record in _products(shape))
    requests = list(dict.fromkeys(request for call in calls for request in _native.requests(call)))
    return {Path("lib/matmill/plans", name): content for name, content in plan_files(requests, machine).items()}


def files(extras: Iterable[str], shapes: Sequence[Shape] = (), machines: Iterable[Machine] = ()) -> Files:
    """All that is to be written, by its path within the folder."""
    found = {Path("lib/matmill/planner"): _planner_file()}
    for name in ("matmill", *extras):
        found |= _tree(name)
    for machine in machines:
        found |= plans(shapes, machine)
    return found


def write(folder: Path, contents: Files) -> None:
    """Each file is replaced at once, as a running program may have it mapped. Any others are left alone."""
    for parent in {path.parent for path in contents}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        for number, content in enumerate(contents.values()):
            Path(staging, str(number)).write_bytes(content)
        for number, path in enumerate(contents):
            Path(staging, str(number)).replace(folder / path)
