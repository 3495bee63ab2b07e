"""Chooses the layers of a model that can be converted, and converts them."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from matmill._call.arrays import ORDINARY_TENSORS
from matmill.nn._inputs import FLOATS
from matmill.nn._layers import Linear, change_class, has_own_forward, is_conv1d, loaded_class
from matmill.nn._quantized import DTYPES, Quantized, quantized_parameters

_Model = TypeVar("_Model", bound=nn.Module)
_Names = dict[nn.Module, list[str]]  # every module, and all the names that it has


def _skipped(names: _Names, skip: Any) -> set[nn.Module]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    skipped: set[nn.Module] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip has a {type(pattern).__name__}, but must hold module names or fnmatch patterns")
        found = [each for each in names if any(name == pattern or fnmatchcase(name, pattern) for name in names[each])]
        if not found:
            deeper = any(fnmatchcase(name, f"*.{pattern}") for name in chain(*names.values()))
            hint = f"did you mean '*.{pattern}'?" if deeper else "model.named_modules() gives the names"
            raise ValueError(f"skip has {pattern!r}, which matches the whole name of no module; {hint}")
        skipped.update(*(each.modules() for each in found))
    return skipped


def _never_called(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """The layers of PyTorch's own modules that only hold a weight for their parent."""
    parents = (nn.MultiheadAttention, loaded_class("torch.nn", "LinearCrossEntropyLoss"))
    forwards = {parent.forward for parent in parents if parent}
    return {child for each in modules if type(each).forward in forwards for child in each.children()}


def _obstacle(layer: nn.Module, dtype: torch.dtype | None) -> str | None:
    """Why matmill cannot stand in for this layer's forward."""
    if isinstance(layer, loaded_class("torch.ao.nn.quantized", "Linear")):
        return "already quantized by torch.ao"
    if "forward" in vars(layer):
        return "forward is replaced on the instance"
    if has_own_forward(type(layer)):
        return "a subclass with its own forward"
    if isinstance(layer, Quantized):
        return None if dtype in (None, layer.qweight.dtype) else f"already quantized to {layer.qweight.dtype}"
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return "lazy, and not yet called"
    if layer._parameters.get("weight") is None or "bias" not in layer._parameters:
        return "the weight or bias is not a parameter, as with a parametrization, weight_norm or pruning"
    for tensor in (layer._parameters["weight"], layer._parameters["bias"]):
        if tensor is None:
            continue
        if type(tensor) not in (*ORDINARY_TENSORS, loaded_class("torch.distributed.tensor", "DTensor")):
            return f"a parameter is a {type(tensor).__name__}"
        if tensor.layout != torch.strided:
            return "a parameter is sparse"
        if tensor.dtype not in FLOATS:
            return f"a parameter has dtype {tensor.dtype}"
    return None


def _refuse_wrapped(names: _Names, layers: set[nn.Module]) -> None:
    """These wrappers keep the parameters that they found, and would put them back or wait for their gradients."""
    fsdp = (loaded_class("torch.distributed.fsdp", name) for name in ("FSDPModule", "FullyShardedDataParallel"))
    wrappers = (nn.parallel.DistributedDataParallel, *fsdp)
    for each in names:
        if isinstance(each, wrappers) and not layers.isdisjoint(each.modules()):
            raise ValueError(
                f"quantize is given, but {type(each).__name__} already manages the weights; convert before wrapping"
            )


def _place(tensor: torch.Tensor) -> Hashable:
    """Tied tensors have one place, even where load_state_dict(assign=True) has made them two Parameters."""
    address = tensor.data_ptr() if type(tensor) in ORDINARY_TENSORS and tensor.layout == torch.strided else 0
    return (tensor.device, address) if address else id(tensor)


def _ties(names: _Names, layers: set[nn.Module]) -> list[list[nn.Module]]:
    """Groups the layers by their weight. One whose weight is also needed in any other form is in no group."""
    uses: dict[Hashable, list[tuple[nn.Module, Hashable]]] = defaultdict(list)
    for each in names:
        for name, tensor in chain(each._parameters.items(), each._buffers.items()):
            if tensor is not None:
                is_weight = name == "weight" and each in layers
                form = (tensor.shape, tensor.stride(), tensor.dtype, is_conv1d(type(each))) if is_weight else None
                uses[_place(tensor)].append((each, form))
    alike = (group for group in uses.values() if all(form and form == group[0][1] for _, form in group))
    return [[layer for layer, _ in group] for group in alike]


def _quantize(tied: list[Any], dtype: torch.dtype) -> None:
    """The old weight is freed on return, before the next is touched."""
    weight = tied[0].weight
    parameters = quantized_parameters(weight, dtype, is_conv1d(type(tied[0])))
    for layer in tied:
        change_class(layer, quantized=True)
        layer.store(*parameters, weight.dtype)


def _warn(names: _Names, notes: dict[nn.Module, str]) -> None:
    by_note = defaultdict(list)
    for layer, note in notes.items():
        by_note[note].append(names[layer][0] or "the model itself")
    lines = (f"\n  {note}: {', '.join(layers)}" for note, layers in by_note.items())
    warnings.warn(f"matmill.nn.convert could not do all that was asked:{''.join(lines)}", stacklevel=3)


def convert(model: _Model, *, quantize: Literal["int8", "fp8"] | None = None, skip: str | Iterable[str] = ()) -> _Model:
    """Makes a model's `nn.Linear` layers, and the `Conv1D` layers of transformers, run on matmill. Returns the model.

    Each layer stays the same object, with its hooks. Unquantized, it also keeps its parameters and `state_dict` keys.
    Layers that cannot be converted safely are left alone, and one warning names them all.

    Args:
        quantize: "int8" or "fp8" replaces each weight by an 8-bit one, and quantizes activations as they come. Such
            a layer has no gradient. A weight that is tied to a module that needs it whole is not quantized.
        skip: names from `model.named_modules()`, or `fnmatch` patterns. These modules and all within them stay as
            they are.

    Raises:
        TypeError, ValueError: for a wrong argument, such as a pattern that matches nothing. Nothing has changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if quantize is not None and not (isinstance(quantize, str) and quantize in DTYPES):
        error = ValueError if isinstance(quantize, str) else TypeError
        raise error(f"quantize is {quantize!r}, but must be None or one of {', '.join(map(repr, DTYPES))}")
    dtype = None if quantize is None else DTYPES[quantize]

    names: _Names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    skipped, never_called = _skipped(names, skip), _never_called(names)
    linears = (nn.Linear, loaded_class("torch.ao.nn.quantized", "Linear"))
    layers, notes = [], {}
    for module in names:
        is_done = dtype is None and isinstance(module, Linear) and not has_own_forward(type(module))
        if (isinstance(module, linears) or is_conv1d(type(module))) and not is_done and module not in skipped:
            if obstacle := "its parent never calls it" if module in never_called else _obstacle(module, dtype):
                notes[module] = f"left alone ({obstacle})"
            elif not isinstance(module, Quantized):
                layers.append(module)

    ties = []
    if dtype is not None:
        _refuse_wrapped(names, set(layers))
        ties = _ties(names, set(layers))
        grouped = set(chain(*ties))
        tied_note = "converted but not quantized (the weight is tied to a module that needs it whole)"
        notes |= {layer: tied_note for layer in layers if layer not in grouped}
    if notes:
        _warn(names, notes)  # before any change, as a filter may make it an error

    for layer in layers:
        change_class(layer, quantized=False)
    if dtype is not None:
        for tied in ties:
            _quantize(tied, dtype)
    return model


convert.__module__ = "matmill.nn"  # as pickles name it
