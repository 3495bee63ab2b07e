"""Measures the candidate plans of a call on copies of its tensors, and stores the fastest."""

import functools
from collections.abc import Iterable

import torch

from matmill import _native
from matmill._backends.triton import UnknownConventionError
from matmill._call import runtime
from matmill._call.arrays import span_of
from matmill._call.call import Call
from matmill._call.explain import explain
from matmill._plan.operands import with_role
from matmill._plan.plan import Plan
from matmill._plan.problem import problem_of
from matmill._planner import loading, ranking, tuning_file
from matmill._tuner import timing

_ENTRANTS = 32  # the cheapest by the cost model
_FINALISTS = 5
_MOST_TURNS = 64


def _twin(x: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment, which therefore has the same plans."""
    offset = x.data_ptr() % 128 // x.element_size()
    memory = torch.empty(offset + span_of(x), dtype=x.dtype, device=x.device)
    memory[offset:] = x.detach().as_strided((span_of(x),), (1,))
    return memory.as_strided(x.shape, x.stride(), offset)


def _twins(x: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies of an array of a gate and of the up's. If the two lie in each other's gaps, so do the copies."""
    apart = (second.data_ptr() - x.data_ptr()) // x.element_size()
    if abs(apart) >= span_of(x) or x.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return _twin(x), _twin(second)
    both = _twin((second if apart < 0 else x).as_strided((span_of(x) + abs(apart),), (1,)))
    start = both.storage_offset() + max(-apart, 0)
    return both.as_strided(x.shape, x.stride(), start), both.as_strided(x.shape, x.stride(), start + apart)


def _with_twins(call: Call, names: Iterable[str]) -> Call:
    for name in names:
        if (second := call.gate and getattr(call.gate.up, name)) is None:
            call = call._replace(**{name: _twin(getattr(call, name))})
        else:
            first, second = _twins(getattr(call, name), second)
            call = call._replace(**{name: first}, gate=call.gate._replace(up=call.gate.up._replace(**{name: second})))
    return call


def _with_other_ids(calls: list[Call]) -> list[Call]:
    """An indexed product reads only a few of its experts, so the ids take turns too."""
    ids, experts = calls[0].offsets, len(calls[0].b)
    turns = range(max(len(calls), min(experts // ids.numel(), _MOST_TURNS)))
    return [calls[turn % len(calls)]._replace(offsets=(ids + turn * ids.numel()) % experts) for turn in turns]


def rehearsals(call: Call) -> list[Call]:
    """Calls like this one that write to scratch memory, on enough copies of the factors to outlast the L2 cache.

    All the tensors of a packed weight are copied, and those of a gate's up.
    """
    if call.out is not None:
        twin = _with_twins(call, ["out"])
        overlaps = _native.signature(twin) != _native.signature(call)  # so the result goes to new memory first
        call = call._replace(out=None, out_dtype=call.out.dtype) if overlaps else twin
    rotated = {name: x for name in with_role("factor", "decoding") if (x := getattr(call, name)) is not None}
    size = sum(span_of(x) * x.element_size() for x in rotated.values()) * (2 if call.gate else 1)
    calls = [call, *(_with_twins(call, rotated) for _ in range(timing.rotation(size, call.a.device) - 1))]
    if _native.signature(call)[0]["symmetric"]:
        calls = [x._replace(b=x.a.as_strided(x.b.shape, x.b.stride())) for x in calls]
    return _with_other_ids(calls) if call.indexed else calls


def measure(plans: list[Plan], calls: list[Call], rounds: int, sample_us: float) -> dict[Plan, float]:
    """The microseconds that each plan takes."""
    device = calls[0].a.device
    loading.load_kernels(plans, device.index)
    runs = {plan: functools.partial(runtime.multiply, program=loading.load(plan, device.index)) for plan in plans}
    return timing.compare(runs, calls, device, rounds, sample_us)


def tune(call: Call) -> Plan:
    if not runtime.is_native(call):
        return explain(call)
    signature, empty = _native.signature(call)
    if empty or signature["device"] == _native.CPU:
        return explain(call)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("tune() has to synchronise, so it cannot run while a CUDA graph is captured; call it before")
    problem, machine = problem_of(signature), loading.machine_of(signature["device"])
    tuning_file.check_storable(machine)

    plans = [build() for build in list(ranking.ranked(problem, machine).values())[:_ENTRANTS]]
    calls = rehearsals(call)
    try:
        heats = measure(plans, calls, rounds=3, sample_us=1000)
    except UnknownConventionError:  # Triton's own launcher runs only its default plan
        return explain(call)
    finalists = [plans[0], *sorted(plans[1:], key=heats.__getitem__)[:_FINALISTS]]
    times = measure(finalists, calls, rounds=9, sample_us=3000)
    best = min(finalists, key=times.__getitem__)
    tuning_file.store(problem, machine, best._configuration, times[best])
    return explain(call)
