"""Chooses the plan of a call, and loads it. The native runtime comes here only when its cache has no plan."""

import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from matmill import _calls, _native, _tuning
from matmill._backends.hopper import planner as hopper
from matmill._backends.hopper import quantizer as hopper_quantizer
from matmill._backends.triton import launcher
from matmill._backends.triton import planner as triton
from matmill._plan import Kernel, Loaded, Plan, encode
from matmill._problem import Machine, Problem, Quantization, is_quantization
from matmill._slots import Encoder

_functions: dict[tuple[int, Kernel], Loaded] = {}  # by device; never unloaded, as captured graphs hold them


@functools.cache
def machine_of(device: int) -> Machine:
    return Machine(*_native.gpu_properties(device))


def _is_hopper(machine: Machine, backend: str) -> bool:
    if backend == "hopper" and machine.capability != hopper.CAPABILITY:
        raise ValueError(f"backend='hopper' takes an H100 or an H200, not {machine.name}; leave the back end unset")
    return machine.capability == hopper.CAPABILITY


def _planners(problem: Problem, machine: Machine) -> list[Any]:
    """The back ends that compete for a problem. Each has candidates(), microseconds() and build()."""
    is_hopper = _is_hopper(machine, problem.backend)
    if problem.backend == "triton":
        return [triton]
    narrow = problem.a.itemsize <= 2 and (problem.form != "list" or len(hopper.candidates(problem, machine)) > 1)
    if problem.backend == "hopper" or (is_hopper and narrow) or not triton.takes(machine):
        return [hopper]  # whose plain kernel runs on any NVIDIA GPU
    return [hopper, triton] if is_hopper else [triton]


def ranked(problem: Problem, machine: Machine) -> dict[str, Callable[[], Plan]]:
    """A builder for each candidate by its name, the cheapest by the cost models first."""
    found = [
        (planner, each) for planner in _planners(problem, machine) for each in planner.candidates(problem, machine)
    ]
    found.sort(key=lambda pair: pair[0].microseconds(pair[1], problem, machine))
    return {str(each): functools.partial(planner.build, each, problem, machine) for planner, each in found}


def choose(problem: Problem, machine: Machine) -> Plan:
    """The tuned plan if one is stored and still exists, and otherwise the cheapest."""
    builders = ranked(problem, machine)
    if tuned := problem.form == "dense" and builders.get(_tuning.lookup(problem, machine) or ""):
        return replace(tuned(), _tuned=True)
    return next(iter(builders.values()))()


def plan_quantization(problem: Quantization, machine: Machine) -> Plan:
    if _is_hopper(machine, problem.backend) and problem.backend != "triton":
        return hopper_quantizer.build(problem, machine)
    return triton.build_quantization(problem, machine)


def explain(call: tuple[Any, ...]) -> Plan:
    if not _calls.is_native(call):
        return launcher.explain(call)
    signature, empty = _native.signature(call)
    device, problem = signature[0], Problem.from_signature(signature)
    if device != _native.CPU:
        plan = choose(replace(problem, batch=(1, 1), m=1, n=1) if empty else problem, machine_of(device))
        return Plan.of_nothing(plan.backend) if empty else plan
    return Plan.of_nothing("cpu") if empty else Plan("cpu", f"sizes up to {problem}", _native.cpu_plan(call))


def load_kernels(plans: Iterable[Plan], device: int) -> None:
    """Compiles, in parallel, and loads whichever kernels of these plans the device does not have yet."""
    missing = list({step.kernel for plan in plans for step in plan._steps if (device, step.kernel) not in _functions})
    if len(missing) > 1:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            binaries = list(pool.map(lambda kernel: kernel.binary(), missing))
    else:
        binaries = [kernel.binary() for kernel in missing]
    for kernel, binary in zip(missing, binaries, strict=True):
        _functions[device, kernel] = Loaded(_native.load_kernel(device, binary.cubin, kernel.name), binary.shared_bytes)


def load(plan: Plan, device: int) -> _native.Program:
    load_kernels([plan], device)
    return encode(plan, [_functions[device, step.kernel] for step in plan._steps], Encoder())


def find_program(signature: tuple[Any, ...]) -> _native.Program:
    device = signature[0]
    if is_quantization(signature):
        return load(plan_quantization(Quantization.from_signature(signature), machine_of(device)), device)
    return load(choose(Problem.from_signature(signature), machine_of(device)), device)
