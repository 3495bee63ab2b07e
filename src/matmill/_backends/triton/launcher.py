"""Runs the Triton kernel through Triton's own launcher: on ROCm, on the vendors' ports, and in the interpreter.

The native runtime still checks the call, makes its Problem and works out the plan's numbers, from the tensors'
addresses and strides.
"""

import contextlib
import functools
from typing import Any, cast

import torch

from matmill import _native
from matmill._arrays import TORCH_DTYPES
from matmill._backends.triton import compiler, planner
from matmill._plan import Loaded, Plan, encode
from matmill._problem import OPERANDS, Machine, Problem
from matmill._slots import Encoder

Call = tuple[Any, ...]


def _names(call: Call) -> tuple[str, ...]:
    return ("x", "weight", *OPERANDS[2:]) if call[9] else OPERANDS


@functools.cache
def _machine(device: torch.device) -> Machine:
    """Where Triton's driver does not say, the least that a GPU is likely to have."""
    properties: dict[str, int] = {}
    if device.type != "cpu":
        import triton

        properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    multiprocessors, shared_bytes = properties.get("multiprocessor_count", 32), properties.get("max_shared_mem", 49152)
    return Machine(device.type, 0, multiprocessors, shared_bytes, l2_bytes=0, bandwidth=multiprocessors * 2e10)


def _check_device(call: Call) -> torch.device:
    tensors = {name: x for name, x in zip(_names(call), call, strict=False) if x is not None}
    first, device = _names(call)[0], call[0].device
    for name, x in tensors.items():
        if x.device != device:
            raise ValueError(f"{first} is on {device} and {name} is on {x.device}; move all the tensors to one device")
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} has no strided data to read; pass a dense tensor, not a sparse or nested one")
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


def _described(call: Call) -> Call:
    """With each tensor as the tuple that the runtime reads on any device."""
    views = (
        None if x is None else (x.data_ptr(), TORCH_DTYPES.index(x.dtype), 0, tuple(x.shape), x.stride())
        for x in call[: len(OPERANDS)]
    )
    return (*views, *call[len(OPERANDS) :])


@functools.lru_cache(maxsize=1024)
def _prepared(problem: Problem, device: torch.device) -> tuple[Plan, _native.Program, list[int]]:
    """The plan, its numbers as a program, and the slots of the grid and the arguments."""
    if device.type == "cpu" and "bfloat16" in (problem.a.dtype, problem.out.dtype):
        raise TypeError("Triton's interpreter computes bfloat16 wrongly; use another dtype, or a GPU")
    machine, encoder = _machine(device), Encoder()
    tiling = min(planner.candidates(problem, machine), key=lambda each: planner.microseconds(each, problem, machine))
    plan = planner.build(tiling, problem, machine)
    program, (step,) = encode(plan, [Loaded(0)], encoder), plan._steps
    return plan, program, [encoder.slot(x) for x in (step.grid[0], *(each.values[0] for each in step.arguments))]


def explain(call: Call) -> Plan:
    device = _check_device(call)
    signature, empty = _native.signature(_described(call))
    return (
        Plan("triton", "an empty result", "nothing")
        if empty
        else _prepared(Problem.from_signature(signature), device)[0]
    )


def _pointer(x: torch.Tensor | None, address: int, dtype: str, device: torch.device) -> torch.Tensor:
    """Triton takes a tensor for its address and type. float8 goes as bytes."""
    wanted = torch.uint8 if dtype.startswith("float8") else getattr(torch, dtype)
    if x is None or not address:  # it is absent or empty, and is not read
        return torch.empty(16, dtype=wanted, device=device)
    offset = int(x.storage_offset()) + (address - x.data_ptr()) // x.element_size()
    return x.detach().as_strided((), (), offset).view(wanted)


def multiply(call: Call) -> torch.Tensor | None:
    """As `_native.multiply`: None if the result went to `out`, and otherwise the tensor that holds it."""
    device = _check_device(call)
    from matmill._backends.triton.kernel import product

    shape, code, in_place = _native.result(_described(call))
    made: torch.Tensor | None = None if in_place else call[0].new_empty(shape, dtype=TORCH_DTYPES[code])
    call = (*call[:4], call[4] if in_place else made, *call[5:])
    described = _described(call)
    signature, empty = _native.signature(described)
    if empty:
        return made
    plan, program, slots = _prepared(Problem.from_signature(signature), device)
    kernel = cast(compiler.Kernel, plan._steps[0].kernel)
    launches, transposed = program.evaluate(described, 0)
    tensors = [call[transposed], call[not transposed], *call[2:5]]
    with contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device):
        for values in launches:
            blocks, *words = (values[slot] for slot in slots)
            data = tuple(_pointer(*each, device) for each in zip(tensors, words, kernel.dtypes, strict=False))
            strides = tuple(tuple(words[first : first + 4]) for first in range(5, 25, 4))
            options = {"num_warps": kernel.warps, "num_stages": kernel.stages}
            product[blocks,](data, strides, tuple(words[25:29]), tuple(words[29:31]), **kernel.constants(), **options)
    return made
