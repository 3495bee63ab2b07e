"""Measures the candidate plans of a call on copies of its tensors, and stores the fastest."""

import functools
from typing import Any

import torch

from matmill import _native
from matmill._backends.triton import UnknownConventionError
from matmill._call import arguments
from matmill._cli.shapes.record import Stored
from matmill._plan.plan import Plan
from matmill._plan.problem import Problem
from matmill._planner import ranking, tuning_file
from matmill._tuner import timing

_ENTRANTS = 32  # the cheapest by the cost model
_FINALISTS = 5


def _span(x: torch.Tensor) -> int:
    return Stored(str(x.dtype), x.shape, x.stride()).span if x.numel() else 0


def _twin(x: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment, which therefore has the same plans."""
    offset = x.data_ptr() % 128 // x.element_size()
    memory = torch.empty(offset + _span(x), dtype=x.dtype, device=x.device)
    memory[offset:] = x.detach().as_strided((_span(x),), (1,))
    return memory.as_strided(x.shape, x.stride(), offset)


def rehearsals(a: torch.Tensor, b: torch.Tensor, keywords: dict[str, Any]) -> list[arguments.Call]:
    """Calls like this one that write to scratch memory, on enough copies of the operands to outlast the L2 cache."""
    signature = _native.signature(arguments.parse(a, b, **keywords)[1])
    if (out := keywords.get("out")) is not None:
        keywords = keywords | {"out": _twin(out)}
        if _native.signature(arguments.parse(a, b, **keywords)[1]) != signature:  # `out` overlaps an input
            keywords = keywords | {"out": None, "out_dtype": out.dtype}
    copies = timing.rotation((_span(a) + _span(b)) * a.element_size(), a.device)
    operands = [(a, b)] + [(_twin(a), _twin(b)) for _ in range(copies - 1)]
    return [arguments.parse(x, y, **keywords)[1] for x, y in operands]


def _rehearse(program: _native.Program, call: arguments.Call) -> object:
    return _native.multiply(call, None, program)


def measure(plans: list[Plan], calls: list[arguments.Call], rounds: int, sample_us: float) -> dict[Plan, float]:
    """The microseconds that each plan takes."""
    device = calls[0][0].device
    ranking.load_kernels(plans, device.index)
    runs = {plan: functools.partial(_rehearse, ranking.load(plan, device.index)) for plan in plans}
    return timing.compare(runs, calls, device, rounds, sample_us)


def tune(a: Any, b: Any, keywords: dict[str, Any]) -> Plan:
    call = arguments.parse(a, b, **keywords)[1]
    if not arguments.is_native(call):
        return ranking.explain(call)
    signature, empty = _native.signature(call)
    if empty or signature[0] == _native.CPU:
        return ranking.explain(call)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("tune() has to synchronise, so it cannot run while a CUDA graph is captured; call it before")
    problem, machine = Problem.from_signature(signature), ranking.machine_of(signature[0])
    tuning_file.check_storable(machine)

    plans = [build() for build in list(ranking.ranked(problem, machine).values())[:_ENTRANTS]]
    calls = rehearsals(a, b, keywords)
    try:
        heats = measure(plans, calls, rounds=3, sample_us=1000)
    except UnknownConventionError:  # Triton's own launcher runs only its default plan
        return ranking.explain(call)
    finalists = [plans[0], *sorted(plans[1:], key=heats.__getitem__)[:_FINALISTS]]
    times = measure(finalists, calls, rounds=9, sample_us=3000)
    best = min(finalists, key=times.__getitem__)
    tuning_file.store(problem, machine, best._configuration, times[best])
    return ranking.explain(call)
