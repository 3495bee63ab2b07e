"""Runs the Triton kernels through Triton's own launcher: on ROCm, on the vendors' ports, and in the interpreter.

The native runtime still checks the call, makes its Problem and works out the plan's numbers, from the tensors'
addresses and strides.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch

from matmill import _native
from matmill._backends.triton import compiler, quantizer
from matmill._backends.triton.steps import second_of
from matmill._call import arguments
from matmill._call.arguments import described, description_of
from matmill._call.arrays import TORCH_DTYPES, Tensors
from matmill._call.call import ARRAYS, Call, Description, QuantizeCall, names, with_arrays
from matmill._options import BACKEND
from matmill._plan.machine import Machine
from matmill._plan.operands import OPERANDS, with_role
from matmill._plan.plan import Loaded, Plan, program_of
from matmill._plan.problem import Problem, Quantization, Signature, problem_of
from matmill._plan.slots import Encoder
from matmill._planner import ranking


@functools.cache
def _machine(device: torch.device) -> Machine:
    """Where Triton's driver does not say, the least that a GPU is likely to have."""
    properties: dict[str, int] = {}
    if device.type != "cpu":
        import triton

        properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    multiprocessors, shared_bytes = properties.get("multiprocessor_count", 32), properties.get("max_shared_mem", 49152)
    return Machine(device.type, 0, multiprocessors, shared_bytes, l2_bytes=0, bandwidth=multiprocessors * 2e10)


def _check_device(tensors: dict[str, Any]) -> torch.device:
    """Checks that the tensors are on one device that Triton drives, and returns it."""
    first = next(iter(tensors))
    device = tensors[first].device
    for name, x in tensors.items():
        if x.device != device:
            remedy = "move all the tensors to one device"
            if name.endswith("_scale") and (operand := name.removesuffix("_scale")) in tensors:
                remedy = arguments.scale_rule(operand, tensors[operand], k_is_last=operand != "b")
            raise ValueError(f"{first} is on {device} and {name} is on {x.device}; {remedy}")
        Tensors.check_dense(name, x)
    try:
        compiler.triton_version()
        import triton

        if (
            device.type != "cpu"
            and (driven := triton.runtime.driver.active.get_active_torch_device().type) != device.type
        ):
            raise RuntimeError(f"this Triton drives {driven}")
    except RuntimeError as error:
        raise ValueError(
            f"{first} is on {device}, which no back end takes here ({error}); matmill runs on the CPU, on NVIDIA GPUs, "
            "and on any other device whose port of Triton is installed"
        ) from None
    return cast(torch.device, device)


def _vetted(call: Call) -> tuple[Call, torch.device]:
    """The call with tensors that can be read where they lie, and their device."""
    needed = [x is not None or name in with_role("factor") for name, x in zip(OPERANDS, call, strict=False)]
    call = with_arrays(call, [arguments.view(call, code) if needed[code] else None for code in range(len(OPERANDS))])
    arguments.check_backend(call.options[BACKEND], names(call)[0], call.a)
    tensors = dict(zip(names(call), call, strict=False))
    if call.gate:
        seconds = [
            x if x is None else arguments.view_second(call, code) for code, x in enumerate(call.gate.up[:ARRAYS])
        ]
        call = call._replace(gate=call.gate._replace(up=Call(*seconds)))
        tensors |= {f"the up's {name}": x for name, x in zip(names(call), seconds, strict=True)}
        tensors["the slopes"] = call.gate.slopes
    return call, _check_device({name: x for name, x in tensors.items() if x is not None})


def _tensors(call: Call) -> dict[str, Any]:
    """The call's tensors, by the names of a kernel's pointers."""
    tensors = dict(zip(OPERANDS, call, strict=False))
    if call.gate:
        tensors |= dict(zip(map(second_of, OPERANDS), call.gate.up, strict=False), slopes=call.gate.slopes)
    return tensors


class _Prepared(NamedTuple):
    plan: Plan
    kernel: compiler.Kernel
    program: _native.Program  # works out the plan's numbers
    slots: list[list[int]]  # for each launch: of the grid and the arguments


@functools.lru_cache(maxsize=1024)
def _prepared(problem: Problem | Quantization, device: torch.device) -> _Prepared:
    plan, encoder = ranking.cheapest(replace(problem, backend="triton"), _machine(device)), Encoder()
    kernel = cast(compiler.Kernel, plan._steps[-1].kernel)
    if device.type == "cpu" and any(x.dtype == "bfloat16" for x in kernel.pointers):
        raise TypeError("Triton's interpreter computes bfloat16 wrongly; use another dtype, or a GPU")
    program = program_of(plan, [Loaded(0)] * len(plan._steps), encoder)
    values = [
        (step.grid[0], *(each.values[0] for each in step.arguments)) for step in plan._steps if step.kernel == kernel
    ]
    return _Prepared(plan, kernel, program, [list(map(encoder.slot, each)) for each in values])


def explain(call: Call) -> Plan:
    call, device = _vetted(call)
    signature, empty = _native.signature(described(call))
    return Plan.of_nothing("triton") if empty else _prepared(problem_of(signature), device).plan


def _pointer(x: torch.Tensor | None, address: int, dtype: str, device: torch.device) -> torch.Tensor:
    """Triton takes a tensor for its address and type. float8 goes as bytes."""
    wanted = torch.uint8 if dtype.startswith("float8") else getattr(torch, dtype)
    if x is None or not x.numel():  # it is not read: it is empty, or a list's table has its addresses
        return torch.empty(16, dtype=wanted, device=device)
    if x.dtype == torch.int64:  # ids, or a list's table, which is no operand, so the plan lacks its address
        return x
    offset = int(x.storage_offset()) + (address - x.data_ptr()) // x.element_size()
    return x.detach().as_strided((), (), offset).view(wanted)


def _start(prepared: _Prepared, values: list[int], tensors: Mapping[str, Any], device: torch.device) -> None:
    _run(prepared.kernel, ([values[slot] for slot in slots] for slots in prepared.slots), tensors, device)


def _run(
    kernel: compiler.Kernel, launches: Iterable[list[int]], tensors: Mapping[str, Any], device: torch.device
) -> None:
    """`tensors` hold the addresses among each launch's words, by the names of the kernel's pointers."""
    with contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device):
        for words in map(iter, launches):
            blocks = next(words)
            data = tuple(_pointer(tensors.get(x.name), next(words), x.dtype, device) for x in kernel.pointers)
            strides = tuple(tuple(itertools.islice(words, 4)) for _ in kernel.pointers)
            scalars = dict(zip(kernel.scalars, words, strict=False))
            kernel.function()[blocks,](data, strides, **scalars, **kernel.constants(), **kernel.options())


def _launch(call: Call | QuantizeCall, tensors: Mapping[str, Any], device: torch.device) -> None:
    signature, empty = _native.signature(call)
    if empty:
        return
    prepared = _prepared(problem_of(signature), device)
    launches, transposed = prepared.program.evaluate(call, 0)
    if transposed:
        tensors = {name: tensors[operand.partner] for name, operand in OPERANDS.items()}
    for values in launches:
        _start(prepared, values, tensors, device)


@dataclass
class _ListLauncher:
    """What `_native.multiply_list` calls instead of launching. No graph can capture its table, a tensor."""

    first: torch.Tensor

    def allocate(self, shape: tuple[int, ...], code: int) -> tuple[torch.Tensor, Description]:
        made = self.first.new_empty(shape, dtype=TORCH_DTYPES[code])
        return made, description_of(made)

    def program(self, signature: Signature) -> _native.Program:
        return _prepared(problem_of(signature), self.first.device).program

    def start(self, signature: Signature, values: list[int], words: list[int]) -> None:
        problem, device = problem_of(signature), self.first.device
        prepared, entries = _prepared(problem, device), torch.tensor(words).view(-1, problem.entry_words)
        tiles = values[prepared.slots[0][1 + prepared.kernel.position_of("tile_count")]]
        owners = torch.repeat_interleave(entries[:, 0].diff(append=torch.tensor([tiles]))).int()
        padded = torch.cat([owners, owners[: len(owners) % 2]]).view(torch.int64)
        _start(prepared, values, {"table": torch.cat([entries.view(-1), padded]).to(device)}, device)


def multiply_list(call: Call, view: Callable[[Call, int, int], torch.Tensor]) -> Any:
    """As `_native.multiply_list`."""
    held = [view(call, 0, 0)]
    arguments.check_backend(call.options[BACKEND], "a", held[0])
    device = _check_device({"a[0]": held[0]})

    def describe(call: Call, code: int, index: int) -> Description:
        held.append(x := view(call, code, index))
        name = f"{names(call)[code]}[{index}]"
        if x.device != device:
            raise ValueError(f"{name} is on {x.device} and a[0] is on {device}; move all the tensors to one device")
        Tensors.check_dense(name, x)
        return description_of(x)

    return _native.multiply_list(call, describe, False, False, _ListLauncher(held[0]))


def multiply(call: Call) -> Any:
    """As `_native.multiply`."""
    out, (call, device) = call.out, _vetted(call)
    shape, code, in_place = _native.result(described(call))
    if not in_place:
        call = call._replace(out=call.a.new_empty(shape, dtype=TORCH_DTYPES[code]))
    _launch(described(call), _tensors(call), device)
    if out is None:
        return call.out
    if not in_place:
        Tensors.deliver(out, call.out)
    torch.autograd.graph.increment_version(out)
    return out


def quantize(call: QuantizeCall) -> None:
    seen = call._replace(x=description_of(call.x), q=description_of(call.q), scale=description_of(call.scale))
    _launch(seen, call._asdict(), _check_device({"x": call.x}))


def quantize_both(choices: tuple[Any, ...], tensors: Sequence[torch.Tensor], tiles: int, m: int, n: int) -> None:
    """For `quantizer.both_ways(machine, *choices)`, with its matrices in order."""
    device = _check_device({"x": tensors[0]})
    kernel = cast(compiler.Kernel, quantizer.both_ways(_machine(device), *choices).kernel)
    values, named = [tiles], {pointer.name: x for pointer, x in zip(kernel.pointers, tensors, strict=True)}
    values += [x.data_ptr() for x in tensors]
    values += [stride for x in tensors for stride in (0, 0, 0, *x.stride())[-4:]]
    _run(kernel, [[*values, m, n]], named, device)
