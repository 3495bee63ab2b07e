"""Chooses the plan of a call, and loads it. The native runtime comes here only when its cache has no plan."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from matmill import _native, _tuning
from matmill._backends.hopper import planner
from matmill._plan import Kernel, Plan, encode
from matmill._problem import Machine, Problem
from matmill._slots import Encoder

_functions: dict[tuple[int, Kernel], int] = {}  # by device; never unloaded, as captured graphs hold them


@functools.cache
def machine_of(device: int) -> Machine:
    return Machine(*_native.gpu_properties(device))


def choose(problem: Problem, machine: Machine) -> Plan:
    """The tuned plan if one is stored and still exists, and otherwise the cheapest by the cost model."""
    if (name := _tuning.lookup(problem, machine)) is not None:
        for configuration in planner.candidates(problem, machine):
            if str(configuration) == name:
                return replace(planner.build(configuration, problem, machine), _tuned=True)
    return planner.build(planner.ranked(problem, machine)[0], problem, machine)


def explain(call: tuple[Any, ...]) -> Plan:
    signature, empty = _native.signature(call)
    device, problem = signature[0], Problem.from_signature(signature)
    if empty:
        return Plan("cpu" if device == _native.CPU else "hopper", "an empty result", "nothing")
    if device == _native.CPU:
        return Plan("cpu", f"sizes up to {problem}", _native.cpu_plan(call))
    return choose(problem, machine_of(device))


def load_kernels(plans: Iterable[Plan], device: int) -> None:
    """Compiles, in parallel, and loads whichever kernels of these plans the device does not have yet."""
    missing = list({step.kernel for plan in plans for step in plan._steps if (device, step.kernel) not in _functions})
    if len(missing) > 1:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            binaries = list(pool.map(lambda kernel: kernel.binary(), missing))
    else:
        binaries = [kernel.binary() for kernel in missing]
    for kernel, binary in zip(missing, binaries, strict=True):
        _functions[device, kernel] = _native.load_kernel(device, binary, kernel.name)


def load(plan: Plan, device: int) -> _native.Program:
    load_kernels([plan], device)
    return encode(plan, [_functions[device, step.kernel] for step in plan._steps], Encoder())


def find_program(signature: tuple[Any, ...]) -> _native.Program:
    device = signature[0]
    return load(choose(Problem.from_signature(signature), machine_of(device)), device)
