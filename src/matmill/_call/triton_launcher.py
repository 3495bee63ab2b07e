"""Runs the Triton kernels through Triton's own launcher: on ROCm, on the vendors' ports, and in the interpreter.

The native runtime still checks the call, makes its Problem and works out the plan's numbers, from the tensors'
addresses and strides.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch

from matmill import _native
from matmill._backends.triton import compiler, planner
from matmill._call.arguments import Call, names, scale_rule
from matmill._call.arrays import TORCH_DTYPES, Tensors
from matmill._plan.plan import Loaded, Plan, program_of
from matmill._plan.problem import OPERANDS, OUT, Machine, Problem, Quantization
from matmill._plan.slots import Encoder

_TILES = compiler.PARAMETERS - 2  # among the slots of a launch: the last of the extents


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
    """Returns that of the first."""
    first = next(iter(tensors))
    device = tensors[first].device
    for name, x in tensors.items():
        if x.device != device:
            remedy = "move all the tensors to one device"
            if operand := name.endswith("_scale") and name.removesuffix("_scale"):
                remedy = scale_rule(operand, tensors[operand], k_is_last=operand != "b")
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


def _device_of_product(call: Call) -> torch.device:
    *_, linear, _ = call
    return _check_device({name: x for name, x in zip(names(linear), call, strict=False) if x is not None})


def _description(x: torch.Tensor) -> tuple[Any, ...]:
    """The tuple that the runtime reads on any device."""
    return x.data_ptr(), TORCH_DTYPES.index(x.dtype), 0, tuple(x.shape), x.stride()


def _described(call: Call) -> Call:
    return (*(None if x is None else _description(x) for x in call[: len(OPERANDS)]), *call[len(OPERANDS) :])


class _Prepared(NamedTuple):
    plan: Plan
    kernel: compiler.Kernel
    program: _native.Program  # works out the plan's numbers
    slots: list[list[int]]  # for each launch: of the grid and the arguments


@functools.lru_cache(maxsize=1024)
def _prepared(problem: Problem | Quantization, device: torch.device) -> _Prepared:
    machine, encoder = _machine(device), Encoder()
    if isinstance(problem, Quantization):
        plan = planner.build_quantization(problem, machine)
    else:
        tiling = min(
            planner.candidates(problem, machine), key=lambda each: planner.microseconds(each, problem, machine)
        )
        plan = planner.build(tiling, problem, machine)
    kernel = cast(compiler.Kernel, plan._steps[-1].kernel)
    if device.type == "cpu" and "bfloat16" in kernel.dtypes:
        raise TypeError("Triton's interpreter computes bfloat16 wrongly; use another dtype, or a GPU")
    program = program_of(plan, [Loaded(0)] * len(plan._steps), encoder)
    values = [
        (step.grid[0], *(each.values[0] for each in step.arguments)) for step in plan._steps if step.kernel == kernel
    ]
    return _Prepared(plan, kernel, program, [list(map(encoder.slot, each)) for each in values])


def explain(call: Call) -> Plan:
    device = _device_of_product(call)
    signature, empty = _native.signature(_described(call))
    return Plan.of_nothing("triton") if empty else _prepared(Problem.from_signature(signature), device).plan


def _pointer(x: torch.Tensor | None, address: int, dtype: str, device: torch.device) -> torch.Tensor:
    """Triton takes a tensor for its address and type. float8 goes as bytes."""
    wanted = torch.uint8 if dtype.startswith("float8") else getattr(torch, dtype)
    if x is None or not address:  # it is absent or empty, and is not read
        return torch.empty(16, dtype=wanted, device=device)
    offset = int(x.storage_offset()) + (address - x.data_ptr()) // x.element_size()
    return x.detach().as_strided((), (), offset).view(wanted)


def _start(
    prepared: _Prepared, values: list[int], pointer: Callable[[int, int], torch.Tensor], device: torch.device
) -> None:
    """`pointer(operand, address)` gives the tensor that stands for an address."""
    kernel = prepared.kernel
    with contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device):
        for slots in prepared.slots:
            words = (values[slot] for slot in slots)
            blocks, data = next(words), tuple(pointer(x, next(words)) for x in range(len(OPERANDS)))
            *strides, extents, factors = (
                tuple(itertools.islice(words, count)) for count in (*[4] * len(OPERANDS), 5, 2)
            )
            options = {"num_warps": kernel.warps, "num_stages": kernel.stages}
            kernel.function()[blocks,](data, tuple(strides), extents, factors, **kernel.constants(), **options)


def _launch(call: Call, kind: type[Problem] | type[Quantization], device: torch.device) -> None:
    described = _described(call)
    signature, empty = _native.signature(described)
    if empty:
        return
    prepared = _prepared(kind.from_signature(signature), device)
    launches, transposed = prepared.program.evaluate(described, 0)
    a, b, c, bias, out, a_scale, b_scale, offsets = call[: len(OPERANDS)]
    tensors = (b, a, c, bias, out, b_scale, a_scale, offsets) if transposed else call
    for values in launches:
        _start(prepared, values, lambda x, at: _pointer(tensors[x], at, prepared.kernel.dtypes[x], device), device)


def multiply_list(call: Call, view: Callable[[int, int], torch.Tensor], *_: Any) -> list[tuple[int, torch.Tensor]]:
    """As `_native.multiply_list`. The table goes in a tensor, so this cannot be captured in a graph."""
    first, held = call[0][0], []
    device = _check_device({"a[0]": first})

    def described(operand: int, index: int) -> tuple[Any, ...]:
        held.append(x := view(operand, index))
        name = f"{OPERANDS[operand]}[{index}]"
        if x.device != device:
            raise ValueError(f"{name} is on {x.device} and a[0] is on {device}; move all the tensors to one device")
        Tensors.check_dense(name, x)
        return _description(x)

    def allocate(shape: tuple[int, ...], code: int) -> tuple[torch.Tensor, tuple[Any, ...]]:
        made = first.new_empty(shape, dtype=TORCH_DTYPES[code])
        return made, _description(made)

    def start(signature: tuple[Any, ...], values: list[int], words: list[int]) -> None:
        problem = Problem.from_signature(signature)
        prepared, entries = _prepared(problem, device), torch.tensor(words).view(-1, problem.entry_words)
        tiles = entries[:, 0].diff(append=torch.tensor([values[prepared.slots[0][_TILES]]]))
        owners = torch.repeat_interleave(tiles).int()
        table = torch.cat([entries.view(-1), torch.cat([owners, owners[: len(owners) % 2]]).view(torch.int64)]).to(
            device
        )
        dtypes = prepared.kernel.dtypes
        _start(
            prepared,
            values,
            lambda x, _: table if dtypes[x] == "int64" else _pointer(None, 0, dtypes[x], device),
            device,
        )

    def program(signature: tuple[Any, ...]) -> _native.Program:
        return _prepared(Problem.from_signature(signature), device).program

    return _native.multiply_list(call, described, allocate, False, (program, start))


def multiply(call: Call, *_: Any) -> torch.Tensor | None:
    """As `_native.multiply`: None if the result went to `out`, and otherwise the tensor that holds it."""
    device = _device_of_product(call)
    shape, code, in_place = _native.result(_described(call))
    made: torch.Tensor | None = None if in_place else call[0].new_empty(shape, dtype=TORCH_DTYPES[code])
    _launch(call if in_place else (*call[:OUT], made, *call[OUT + 1 :]), Problem, device)
    return made


def quantize(call: Call) -> None:
    _launch(call, Quantization, _check_device({"x": call[0]}))
