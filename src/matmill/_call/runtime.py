"""Connects the native runtime to Python, and runs a product on it."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from matmill import _native
from matmill._call import arguments
from matmill._call.arguments import first_array
from matmill._call.arrays import NUMPY_CODES, ORDINARY_TENSORS, TORCH_DTYPES, NumpyArrays, kind_of
from matmill._call.call import Call, Description, names
from matmill._options import BACKEND
from matmill._plan.problem import Signature
from matmill._torch_internals import current_gpu, empty_on_cpu, empty_on_current_gpu, tensor_offsets

forecasts: list[Callable[[Signature], Iterable[Signature]]] = []  # each gives what is likely to follow a product


def triton_launcher() -> Any:
    """For the calls that the native runtime hands back. Few processes need it."""
    from matmill._call import triton_launcher

    return triton_launcher


def multiply(call: Call, program: _native.Program | None = None) -> Any:
    """Returns `out` or the new result of a dense or a ragged product. It runs its cached plan, or else `program`."""
    result = _native.multiply(call, program)
    return triton_launcher().multiply(call) if result is NotImplemented else result


def is_native(call: Call) -> bool:
    return arguments.is_native(first_array(call), call.options[BACKEND])


def torch_allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _find_program(signature: Signature) -> _native.Program | None:
    from matmill._planner import loading  # only a GPU product needs the planner, so importing matmill does not load it

    return loading.find_program(signature, (each for forecast in forecasts for each in forecast(signature)))


@functools.cache
def warm_up(device: int) -> threading.Thread:
    """Readies the planner and the compiler in the background. The first product meets any error again."""

    def run() -> None:
        with contextlib.suppress(Exception):
            from matmill._planner import loading

            loading.start_compiler(device)

    (thread := threading.Thread(target=run)).start()
    os.register_at_fork(before=thread.join)  # so that no child finds an import half done
    return thread


def _let_torch_set_up_one_thread() -> None:
    """After `torch.set_num_threads` and a fork, the first new thread to use torch rebuilds a pool of torch's own.

    torch takes no lock for that, so the threads of a child's new OpenMP team would race, and fail an assertion.
    """
    with contextlib.suppress(RuntimeError):  # a child that can start no thread has no race
        (thread := threading.Thread(target=torch.get_num_threads)).start()
        thread.join()


os.register_at_fork(after_in_child=_let_torch_set_up_one_thread)
_native.connect_known_tensors(tensor_offsets())
_native.connect(
    SimpleNamespace(
        Call=Call,
        Description=Description,
        dtypes=TORCH_DTYPES,  # by their codes
        ordinary_types=ORDINARY_TENSORS,
        numpy_type=np.ndarray,
        numpy_codes=NUMPY_CODES,
        # For the arguments that are not ordinary.
        view=arguments.view,
        view_second=arguments.view_second,
        checked_settings=lambda call: arguments.checked_settings(call, kind_of(first_array(call))),
        check_backend=lambda call: arguments.check_backend(call.options[BACKEND], names(call)[0], first_array(call)),
        is_native=is_native,
        torch_allows_tf32=torch_allows_tf32,
        # For the result. It is delivered to an `out` that could not be written directly, as it overlaps an input.
        allocate_numpy=NumpyArrays.allocate,
        empty_on_cpu=empty_on_cpu,
        empty_on_current_gpu=empty_on_current_gpu,
        current_gpu=current_gpu,
        deliver=lambda out, result: kind_of(out).deliver(out, result),
        increment_version=torch.autograd.graph.increment_version,
        # For running it.
        find_program=_find_program,
        cpu_threads=torch.get_num_threads,
    )
)
