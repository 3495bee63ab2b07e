"""Compiles and loads a plan's kernels. The native runtime comes here only when its cache has no plan."""

import functools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from matmill import _native
from matmill._backends.triton import UnknownConventionError
from matmill._plan.machine import Machine
from matmill._plan.plan import Binary, Kernel, Loaded, Plan, program_of
from matmill._plan.problem import Signature, problem_of
from matmill._plan.slots import Encoder
from matmill._planner import ranking

_functions: dict[tuple[int, Kernel], Loaded] = {}  # by device; never unloaded, as captured graphs hold them


@functools.cache
def machine_of(device: int) -> Machine:
    return Machine(*_native.gpu_properties(device))


def compile_kernels(kernels: Iterable[Kernel]) -> Iterator[tuple[Kernel, Binary]]:
    """Each distinct kernel with its binary, from the cache or else compiled in parallel."""
    distinct = list(dict.fromkeys(kernels))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        binaries = (pool.map if len(distinct) > 1 else map)(lambda kernel: kernel.binary(), distinct)
        yield from zip(distinct, binaries, strict=True)


def load_kernels(plans: Iterable[Plan], device: int) -> None:
    """Compiles, in parallel, and loads whichever kernels of these plans the device does not have yet."""
    missing = (step.kernel for plan in plans for step in plan._steps if (device, step.kernel) not in _functions)
    for kernel, binary in compile_kernels(missing):
        _functions[device, kernel] = Loaded(_native.load_kernel(device, binary.cubin, kernel.name), binary.shared_bytes)


def load(plan: Plan, device: int) -> _native.Program:
    load_kernels([plan], device)
    return program_of(plan, [_functions[device, step.kernel] for step in plan._steps], Encoder())


def find_program(signature: Signature) -> _native.Program | None:
    """None if only Triton's own launcher can run the plan."""
    device = signature["device"]
    try:
        return load(ranking.choose(problem_of(signature), machine_of(device)), device)
    except UnknownConventionError:
        return None
