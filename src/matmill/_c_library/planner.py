"""Makes the files of native/runtime/stored_plan.h. The C library runs `main()` when it lacks a plan."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from matmill import _cache, _native
from matmill._backends.triton import UnknownConventionError
from matmill._plan.machine import Machine
from matmill._plan.plan import Argument, Plan, encode
from matmill._plan.problem import problem_of
from matmill._plan.slots import ADDRESSES, SCALARS, Encoder
from matmill._planner import loading, ranking

# A library of version 1 runs this planner too, once the package has been upgraded. Its programs begin with these slots,
# and it has room for so many arguments of so many words.
_V1_INPUTS = (*(value for address in list(ADDRESSES.values())[:8] for value in address), *SCALARS)
_V1_ARGUMENTS, _V1_WORDS = 64, 40


def _plan(request: bytes, machine: Machine, with_triton: bool) -> Plan:
    signature, is_fallback, _ = _native.read_request(request)
    choose = ranking.choose_without_workspace if is_fallback else ranking.choose
    return choose(problem_of(signature), machine, with_triton)


def _cut_for_version_1(argument: Argument) -> Argument:
    """The members for later operands come last in a struct. They are zeros that no kernel of such a library reads."""
    if any(value != 0 for value in argument.values[_V1_WORDS:]):
        raise ValueError("the plan is too large for this C library; write it again with `matmill c-library`")
    return replace(argument, values=argument.values[:_V1_WORDS])


def words_of(plan: Plan, shared_bytes: Sequence[int], version: int) -> list[int]:
    if version > 1:
        return encode(plan, shared_bytes, Encoder())
    if any(len(step.arguments) > _V1_ARGUMENTS for step in plan._steps):
        raise ValueError("the plan has too many arguments for this C library; write it again with `matmill c-library`")
    steps = tuple(replace(step, arguments=tuple(map(_cut_for_version_1, step.arguments))) for step in plan._steps)
    return encode(replace(plan, _steps=steps), shared_bytes, Encoder(_V1_INPUTS))


def plan_files(requests: Sequence[bytes], machine: Machine, with_triton: bool = True) -> dict[str, bytes]:
    """By name, with the kernels before the plans that need them."""
    plans = [_plan(request, machine, with_triton) for request in requests]
    try:
        binaries = dict(loading.compile_kernels(step.kernel for plan in plans for step in plan._steps))
    except UnknownConventionError:  # and there is no launcher of Triton's to turn to
        return plan_files(requests, machine, with_triton=False)
    kernels = {kernel: _native.kernel_file(binary.cubin, kernel.name) for kernel, binary in binaries.items()}
    files, gpu = dict(kernels.values()), (machine.capability, machine.multiprocessors, machine.shared_bytes)
    for request, plan in zip(requests, plans, strict=True):
        shared_bytes = [binaries[step.kernel].shared_bytes for step in plan._steps]
        words = words_of(plan, shared_bytes, version=_native.read_request(request)[2])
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
