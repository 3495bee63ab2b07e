"""From the arguments of `grouped_matmul` to a call of the native runtime, which walks the lists itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from matmill._call import arguments
from matmill._call.arrays import PLAIN_TENSORS, Kind, NumpyArrays, Tensors
from matmill._call.dispatch import watcher
from matmill._options import Passed
from matmill._plan.problem import OPERANDS, OUT

_NAMES = OPERANDS[:-1]  # a list has no offsets


class WatchedError(Exception):
    """torch must see this call. Asking that of hundreds of tensors beforehand would take longer than the rest."""


def as_tuples(lists: Sequence[Any]) -> list[Any]:
    """Another thread could change a list while it is being read."""
    tuples: list[Any] = []
    for name, items in zip(_NAMES, lists, strict=True):
        if items is None and len(tuples) >= 2:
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
    return tuples


def multiply(
    lists: Sequence[Any], alpha: Any, beta: Any, activation: Any, out_dtype: Any, options: Passed | None = None
) -> list[Any]:
    """`lists` are in the order of `_NAMES`. Raises `WatchedError`, unless an operator calls it, with its `options`."""
    tuples, out = as_tuples(lists), lists[OUT]
    if not tuples[0]:
        arguments.settings(NumpyArrays, None, alpha, beta, activation, out_dtype, False)
        return out if isinstance(out, list) else []
    first = tuples[0][0]
    kind: Kind = NumpyArrays if isinstance(first, np.ndarray) else Tensors

    def view(operand: int, index: int) -> Any:
        arrays = [items and items[index] for items in tuples]
        if options is None and watcher(first, arrays[operand]):
            raise WatchedError
        return arguments.view(kind, arrays, operand, False, f"[{index}]")

    leader = first if type(first) in PLAIN_TENSORS else view(0, 0)
    call = (*tuples, None, *arguments.settings(kind, first, alpha, beta, activation, out_dtype, False, options))
    gradients = options is None and torch.is_grad_enabled()
    made = arguments.launch("multiply_list", call, view, kind.allocate, gradients, first=leader)
    if out is None:
        return [result for _, result in made]
    for index, result in made:  # those that could not be written in place
        kind.deliver(tuples[OUT][index], result)
    if kind is Tensors:
        torch.autograd.graph.increment_version(tuples[OUT])
    return out if isinstance(out, list) else list(out)
