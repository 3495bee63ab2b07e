"""Runs `grouped_matmul` on the native runtime, which walks the lists itself."""

from typing import Any

import torch

from matmill import _native
from matmill._call import arguments, runtime
from matmill._call.arrays import NumpyArrays, kind_of
from matmill._call.call import Call, with_arrays
from matmill._call.dispatch import dispatch_level
from matmill._plan.operands import OPERANDS, with_role

_NAMES, _REQUIRED = tuple(OPERANDS), with_role("factor")


class NeedsTorchError(Exception):
    """torch must see this call. Asking that of hundreds of tensors beforehand would take longer than the rest."""


def with_tuples(call: Call) -> Call:
    """The call with tuples for its lists, since another thread could change a list while it is being read."""
    tuples: list[Any] = []
    for name, items in zip(_NAMES, call, strict=False):
        if items is None and name not in _REQUIRED:
            tuples.append(None)
            continue
        if not isinstance(items, (list, tuple)):
            raise TypeError(f"{name} must be a list or a tuple, with one array for each problem")
        tuples.append(tuple(items))
        if (count := len(tuples[-1])) != len(tuples[0]):
            lacking = name if count < len(tuples[0]) else "a"
            raise ValueError(
                f"a has {len(tuples[0])} items and {name} has {count}, so problem {min(count, len(tuples[0]))} has no "
                f"{lacking}; each list needs one array for each problem"
            )
    return with_arrays(call, tuples)


def _view_unless_torch_is_needed(call: Call, code: int, index: int) -> Any:
    if dispatch_level((call.a[0], call[code][index])):
        raise NeedsTorchError
    return arguments.view(call, code, index)


def multiply(call: Call, torch_has_seen_it: bool) -> list[Any]:
    """May raise `NeedsTorchError`, before anything is written."""
    out, call = call.out, _native.with_tuples(call) or with_tuples(call)
    if not call.a:
        arguments.checked_settings(call, NumpyArrays)
        return out if isinstance(out, list) else []
    is_eager = not torch_has_seen_it  # a compiled graph may allocate from a pool in which nothing else may stay
    view = _view_unless_torch_is_needed if is_eager else arguments.view
    made = _native.multiply_list(call, view, is_eager and torch.is_grad_enabled(), is_eager, None)
    if made is NotImplemented:
        made = runtime.triton_launcher().multiply_list(call, view)
    if out is None:
        return [result for _, result in made]
    for index, result in made:  # those that could not be written in place
        kind_of(call.a[0]).deliver(call.out[index], result)
    if isinstance(call.a[0], torch.Tensor):
        _native.mark_written(call.out)
    return out if isinstance(out, list) else list(out)
