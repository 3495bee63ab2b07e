"""Times the C library: its products beside Python's, and on a GPU its calls on the host.

    PYTHONPATH=tests python tools/bench_c_library.py

What an execution costs beyond the driver's own calls is its time on a driver that does nothing, tests/c/fake_driver.c.
"""

import functools
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from support.c_client import Library, Plan

import matmill
from matmill._cli import c_library
from matmill._cli.bench.case import Case
from matmill._cli.bench.peers import Inputs
from matmill._cli.shapes import Row
from matmill._planner import loading
from matmill._tuner import timing

ROOT = Path(__file__).parents[1]
ON_GPU = [
    Case(1, 4096, 4096),
    Case(16, 6144, 4096),
    Case(1024, 1024, 1024),
    Case(4096, 4096, 4096),
    Case(511, 1023, 1023),
]
ON_CPU = [Case(1, 4096, 4096), Case(16, 4096, 4096), Case(1024, 1024, 1024, "float32")]


def compare(library: Library, case: Case, device: torch.device) -> None:
    def call(function: Any, x: Inputs) -> object:
        return function(x.a, x.b, out=out)

    sets = [case.make_inputs(device) for _ in range(timing.rotation(case.input_bytes, device))]
    out = matmill.matmul(sets[0].a, sets[0].b)
    functions = {"Python": matmill.matmul, "C": Plan(library, sets[0].a, sets[0].b, out=out)}
    calls = {name: functools.partial(call, each) for name, each in functions.items()}
    times = timing.compare(calls, sets, device, 25, sample_us=3000 if device.type == "cuda" else 100_000)
    print(f"{case}: {times['C']:.1f} µs, {times['Python'] / times['C']:.3f}x Python")


def time_calls(folder: Path) -> None:
    lib, program = folder / "lib", folder / "time_c_calls"
    flags = [f"-I{folder / 'include'}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lmatmill", "-ldl"]
    subprocess.run(["gcc", "-O2", ROOT / "tools/time_c_calls.c", *flags, "-o", program], check=True)
    subprocess.run(
        ["gcc", "-O2", "-shared", "-fPIC", ROOT / "tests/c/fake_driver.c", "-o", folder / "libcuda.so.1"], check=True
    )
    for case in ON_GPU:
        command = [str(each) for each in (program, case.m, case.n, case.k)]
        creation, execution = map(float, subprocess.check_output(command).split())
        own = float(subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": str(folder)}).split()[1])
        print(f"{case}: created in {creation / 1e3:.2f} ms; executed in {execution:.2f} µs, {own:.2f} of them ours")


def main() -> None:
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as name:
        folder, machines = Path(name), [loading.machine_of(0)] if on_gpu else []
        c_library.write(folder, c_library.files([], [Row(case, case.m) for case in ON_GPU], machines))
        library = Library(folder)
        library.call("set_threads", torch.get_num_threads())
        for case in ON_GPU if on_gpu else ON_CPU:
            compare(library, case, torch.device("cuda:0" if on_gpu else "cpu"))
        if on_gpu:
            time_calls(folder)


if __name__ == "__main__":
    main()
