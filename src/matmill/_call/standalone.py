"""Launches CUDA kernels that compute no product, such as those that route rows to experts.

A kernel's step is written in terms of numbered inputs, as a plan's are, and each launch gives their values.
"""

import functools
import struct
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from matmill import _native
from matmill._call.arguments import IS_NVIDIA
from matmill._plan.plan import Plan, Step


def runs_on(x: Tensor) -> bool:
    """Whether such kernels can read this tensor."""
    return x.is_cuda and IS_NVIDIA


def float_bits(value: float) -> int:
    """What a launch gives for a float32 parameter."""
    return int.from_bytes(struct.pack("<f", value), "little")


@functools.cache
def _program(build: Callable[..., Step], choices: tuple[Hashable, ...], device: int) -> _native.Program:
    from matmill._planner import loading  # importing matmill does not load the planner

    return loading.load(Plan("cuda", "", "", (build(loading.machine_of(device), *choices),)), device)


def launch(build: Callable[..., Step], choices: tuple[Any, ...], device: int, *inputs: int) -> None:
    """Enqueues `build(machine, *choices)` on the current stream. Its input i is `slots.numbered(...)[i]`."""
    _program(build, choices, device).launch(device, inputs)
