"""Makes the files of native/runtime/stored_plan.h. The C library runs `main()` when it lacks a plan."""

import sys
from collections.abc import Sequence
from pathlib import Path

from matmill import _cache, _native
from matmill._backends.triton import UnknownConventionError
from matmill._plan.plan import Plan, encode
from matmill._plan.problem import Machine, Problem
from matmill._plan.slots import Encoder
from matmill._planner import ranking


def _plan(request: bytes, machine: Machine, with_triton: bool) -> Plan:
    signature, is_fallback = _native.read_request(request)
    choose = ranking.choose_without_workspace if is_fallback else ranking.choose
    return choose(Problem.from_signature(signature), machine, with_triton)


def plan_files(requests: Sequence[bytes], machine: Machine, with_triton: bool = True) -> dict[str, bytes]:
    """By name, with the kernels before the plans that need them."""
    plans = [_plan(request, machine, with_triton) for request in requests]
    try:
        binaries = dict(ranking.compile_kernels(step.kernel for plan in plans for step in plan._steps))
    except UnknownConventionError:  # and there is no launcher of Triton's to turn to
        return plan_files(requests, machine, with_triton=False)
    kernels = {kernel: _native.kernel_file(binary.cubin, kernel.name) for kernel, binary in binaries.items()}
    files, gpu = dict(kernels.values()), (machine.capability, machine.multiprocessors, machine.shared_bytes)
    for request, plan in zip(requests, plans, strict=True):
        words = encode(plan, [binaries[step.kernel].shared_bytes for step in plan._steps], Encoder())
        name, content = _native.plan_file(request, gpu, words, [kernels[step.kernel][0] for step in plan._steps])
        files[name] = content
    return files


def main() -> None:
    """Takes a folder, the fields of a Machine, and requests in hexadecimal digits. It does not touch the GPU."""
    folder, name, *rest = sys.argv[1:]
    capability, multiprocessors, shared_bytes, l2_bytes, bandwidth = map(int, rest[:5])
    machine = Machine(name, capability, multiprocessors, shared_bytes, l2_bytes, bandwidth)
    try:
        for file, content in plan_files(list(map(bytes.fromhex, rest[5:])), machine).items():
            _cache.write_atomically(Path(folder, file), content)
    except (ValueError, RuntimeError, OSError) as error:
        sys.exit(str(error))
    _cache.trim()
