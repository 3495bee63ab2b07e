"""Runs the Triton kernels through Triton's own launcher: on ROCm, on the vendors' ports, and in the interpreter.

The native runtime still checks the call, makes its Problem and works out the plan's numbers, from the tensors'
addresses and strides.
"""

import contextlib
import functools
import itertools
from typing import cast

import torch

from matmill import _native
from matmill._arrays import TORCH_DTYPES
from matmill._backends.triton import compiler, planner
from matmill._calls import LINEAR, Call, scale_rule
from matmill._plan import Loaded, Plan, encode
from matmill._problem import OPERANDS, Machine, Problem, Quantization
from matmill._slots import Encoder

_LINEAR_NAMES = ("x", "weight", "c", "bias", "out", "x_scale", "weight_scale")
_OUT = OPERANDS.index("out")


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
    names = _LINEAR_NAMES if call[1] is None or call[LINEAR] else OPERANDS
    tensors = {name: x for name, x in zip(names, call, strict=False) if x is not None}
    first, device = names[0], call[0].device
    for name, x in tensors.items():
        if x.device != device:
            remedy = "move all the tensors to one device"
            if operand := name.endswith("_scale") and name.removesuffix("_scale"):
                remedy = scale_rule(operand, tensors[operand], k_is_last=operand != "b")
            raise ValueError(f"{first} is on {device} and {name} is on {x.device}; {remedy}")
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
def _prepared(problem: Problem | Quantization, device: torch.device) -> tuple[Plan, _native.Program, list[list[int]]]:
    """The plan, its numbers as a program, and for each step the slots of the grid and the arguments."""
    machine, encoder = _machine(device), Encoder()
    if isinstance(problem, Quantization):
        plan = planner.build_quantization(problem, machine)
    else:
        tiling = min(
            planner.candidates(problem, machine), key=lambda each: planner.microseconds(each, problem, machine)
        )
        plan = planner.build(tiling, problem, machine)
    if device.type == "cpu" and "bfloat16" in cast(compiler.Kernel, plan._steps[0].kernel).dtypes:
        raise TypeError("Triton's interpreter computes bfloat16 wrongly; use another dtype, or a GPU")
    program = encode(plan, [Loaded(0)] * len(plan._steps), encoder)
    values = [(step.grid[0], *(each.values[0] for each in step.arguments)) for step in plan._steps]
    return plan, program, [list(map(encoder.slot, each)) for each in values]


def explain(call: Call) -> Plan:
    device = _check_device(call)
    signature, empty = _native.signature(_described(call))
    return Plan.of_nothing("triton") if empty else _prepared(Problem.from_signature(signature), device)[0]


def _pointer(x: torch.Tensor | None, address: int, dtype: str, device: torch.device) -> torch.Tensor:
    """Triton takes a tensor for its address and type. float8 goes as bytes."""
    wanted = torch.uint8 if dtype.startswith("float8") else getattr(torch, dtype)
    if x is None or not address:  # it is absent or empty, and is not read
        return torch.empty(16, dtype=wanted, device=device)
    offset = int(x.storage_offset()) + (address - x.data_ptr()) // x.element_size()
    return x.detach().as_strided((), (), offset).view(wanted)


def _launch(call: Call, kind: type[Problem] | type[Quantization], device: torch.device) -> None:
    described = _described(call)
    signature, empty = _native.signature(described)
    if empty:
        return
    plan, program, slots = _prepared(kind.from_signature(signature), device)
    kernel = cast(compiler.Kernel, plan._steps[0].kernel)
    launches, transposed = program.evaluate(described, 0)
    a, b, c, bias, out, a_scale, b_scale = call[: len(OPERANDS)]
    tensors = (b, a, c, bias, out, b_scale, a_scale) if transposed else (a, b, c, bias, out, a_scale, b_scale)
    with contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device):
        for values, step_slots in itertools.product(launches, slots):
            words = (values[slot] for slot in step_slots)
            blocks = next(words)
            data = tuple(
                _pointer(x, next(words), dtype, device) for x, dtype in zip(tensors, kernel.dtypes, strict=True)
            )
            *strides, extents, factors = (
                tuple(itertools.islice(words, count)) for count in (*[4] * len(OPERANDS), 4, 2)
            )
            options = {"num_warps": kernel.warps, "num_stages": kernel.stages}
            kernel.function()[blocks,](data, tuple(strides), extents, factors, **kernel.constants(), **options)


def multiply(call: Call) -> torch.Tensor | None:
    """As `_native.multiply`: None if the result went to `out`, and otherwise the tensor that holds it."""
    device = _check_device(call)
    shape, code, in_place = _native.result(_described(call))
    made: torch.Tensor | None = None if in_place else call[0].new_empty(shape, dtype=TORCH_DTYPES[code])
    _launch(call if in_place else (*call[:_OUT], made, *call[_OUT + 1 :]), Problem, device)
    return made


def quantize(call: Call) -> None:
    _launch(call, Quantization, _check_device(call))
