"""Chooses the plan of a call, and loads it. The native runtime comes here only when its cache has no plan."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from matmill import _native
from matmill._backends.hopper import planner as hopper
from matmill._backends.hopper import quantizer as hopper_quantizer
from matmill._backends.triton import planner as triton
from matmill._call import arguments, triton_launcher
from matmill._plan.plan import Binary, Kernel, Loaded, Plan, program_of
from matmill._plan.problem import Machine, Problem, Quantization, is_quantization
from matmill._plan.slots import Encoder
from matmill._planner import tuning_file

_functions: dict[tuple[int, Kernel], Loaded] = {}  # by device; never unloaded, as captured graphs hold them


@functools.cache
def machine_of(device: int) -> Machine:
    return Machine(*_native.gpu_properties(device))


def _is_hopper(machine: Machine, backend: str) -> bool:
    if backend == "hopper" and machine.capability != hopper.CAPABILITY:
        raise ValueError(f"backend='hopper' takes an H100 or an H200, not {machine.name}; leave the back end unset")
    return machine.capability == hopper.CAPABILITY


def _planners(problem: Problem, machine: Machine, with_triton: bool = True) -> list[Any]:
    """The back ends that compete for a problem. Each has candidates(), microseconds() and build()."""
    is_hopper = _is_hopper(machine, problem.backend)
    if problem.backend == "triton":
        return [triton]
    narrow = problem.a.itemsize <= 2
    if problem.form == "list":  # which of its problems the tile kernel takes depends on their strides
        narrow = not problem.batch_invariant and len(hopper.candidates(problem, machine)) > 1
    if problem.backend == "hopper" or (is_hopper and narrow) or not (with_triton and triton.takes(machine)):
        return [hopper]  # whose plain kernel runs on any NVIDIA GPU
    return [hopper, triton] if is_hopper and not problem.batch_invariant else [triton]


def ranked(problem: Problem, machine: Machine, planners: Sequence[Any] = ()) -> dict[str, Callable[[], Plan]]:
    """A builder for each candidate by its name, the cheapest by the cost models first."""
    if problem.sm_limit:
        machine = replace(machine, multiprocessors=min(machine.multiprocessors, problem.sm_limit))
    planners = planners or _planners(problem, machine)
    found = [(planner, each) for planner in planners for each in planner.candidates(problem, machine)]
    found.sort(key=lambda pair: pair[0].microseconds(pair[1], problem, machine))
    return {str(each): functools.partial(planner.build, each, problem, machine) for planner, each in found}


def choose(problem: Problem, machine: Machine, with_triton: bool = True) -> Plan:
    """The tuned plan if one is stored and still exists, and otherwise the cheapest."""
    builders = ranked(problem, machine, _planners(problem, machine, with_triton))
    if tuned := problem.form == "dense" and builders.get(tuning_file.lookup(problem, machine) or ""):
        return replace(tuned(), _tuned=True)
    return next(iter(builders.values()))()


def choose_without_workspace(problem: Problem, machine: Machine, with_triton: bool = True) -> Plan:
    """The cheapest plan that needs no workspace, of any back end. Batch invariance may leave none, and then wins."""
    anyone = with_triton and triton.takes(machine) and problem.backend == "any" and not problem.batch_invariant
    planners = [hopper, triton] if anyone else _planners(problem, machine, with_triton)
    plans = (build() for build in ranked(problem, machine, planners).values())
    return next((plan for plan in plans if plan._workspace_bytes == 0), None) or choose(problem, machine, with_triton)


def _plan_quantization(problem: Quantization, machine: Machine) -> Plan:
    if _is_hopper(machine, problem.backend) and problem.backend != "triton":
        return hopper_quantizer.build(problem, machine)
    return triton.build_quantization(problem, machine)


def explain(call: tuple[Any, ...]) -> Plan:
    if not arguments.is_native(call):
        return triton_launcher.explain(call)
    signature, empty = _native.signature(call)
    device, problem = signature[0], Problem.from_signature(signature)
    if device != _native.CPU:
        plan = choose(replace(problem, batch=(1, 1), m=1, n=1) if empty else problem, machine_of(device))
        return Plan.of_nothing(plan.backend) if empty else plan
    return Plan.of_nothing("cpu") if empty else Plan("cpu", f"sizes up to {problem}", _native.cpu_plan(call))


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


def plan_for(signature: tuple[Any, ...], machine: Machine) -> Plan:
    if is_quantization(signature):
        return _plan_quantization(Quantization.from_signature(signature), machine)
    return choose(Problem.from_signature(signature), machine)


def find_program(signature: tuple[Any, ...]) -> _native.Program:
    device = signature[0]
    return load(plan_for(signature, machine_of(device)), device)
