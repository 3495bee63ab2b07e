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
from matmill.nn import _loss_choice
from matmill.nn._eight_bit import DTYPES, eight_bit_weight
from matmill.nn._experts.conversion import Conversion
from matmill.nn._fusion.blocks import fuse, unfuse
from matmill.nn._inputs import fault_of, place_of
from matmill.nn._kept_wide import kept_wide
from matmill.nn._layers import (
    EIGHT_BIT,
    PACKED,
    WIDE,
    Linear,
    change_class,
    has_own_forward,
    is_conv1d,
    loaded_class,
    quantize_layer,
)
from matmill.nn._packed import PACKED_FORMATS, Packed, group_size_for, packed_weight
from matmill.nn._quantized import Quantized, check_states_first

Scheme = Literal["int8", "fp8", "int4", "nf4", "mxfp4", "nvfp4", "int8-weights", "fp8-weights"]
_Model = TypeVar("_Model", bound=nn.Module)
_Names = dict[nn.Module, list[str]]  # every module, and all the names that it has
_TIED = "the weight is tied to a module that needs it whole"
_SHARDED = "a DTensor cannot be packed, but takes 'int8' and 'fp8'"


def module_names(model: Any) -> _Names:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    names: _Names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return names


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


def never_called(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """The layers of PyTorch's own modules that only hold a weight for their parent."""
    parents = (nn.MultiheadAttention, loaded_class("torch.nn", "LinearCrossEntropyLoss"))
    forwards = {parent.forward for parent in parents if parent}
    return {child for each in modules if type(each).forward in forwards for child in each.children()}


def _difference(layer: Quantized, quantize: str | None, group_size: int | None) -> str | None:
    """What the layer is quantized to, if that is not what is asked for."""
    is_alike = quantize in (None, layer._scheme())
    if not isinstance(layer, Packed):
        return None if is_alike else str(layer.qweight.dtype)
    format, own_size, k = layer._packing
    is_alike = is_alike and (group_size is None or group_size_for(format, group_size, k) == own_size)
    return None if is_alike else f"{layer._scheme()!r} in groups of {own_size}"


def obstacle_of(layer: nn.Module, quantize: str | None, group_size: int | None) -> str | None:
    """Why matmill cannot stand in for this layer's forward."""
    if isinstance(layer, loaded_class("torch.ao.nn.quantized", "Linear")):
        return "already quantized by torch.ao"
    if "forward" in vars(layer):
        return "forward is replaced on the instance"
    if has_own_forward(type(layer)):
        return "a subclass with its own forward"
    if isinstance(layer, Quantized):
        difference = _difference(layer, quantize, group_size)
        return difference and f"already quantized to {difference}"
    if quantize in PACKED_FORMATS and (taken := [name for name in Packed._TENSORS if hasattr(layer, name)]):
        return f"it has an attribute {taken[0]!r}, which a packed layer needs"
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return "lazy, and not yet called"
    if layer._parameters.get("weight") is None or "bias" not in layer._parameters:
        return "the weight or bias is not a parameter, as with a parametrization, weight_norm or pruning"
    parameters = (layer._parameters["weight"], layer._parameters["bias"])
    return next(filter(None, (fault_of(each) for each in parameters if each is not None)), None)


def refuse_wrapped(names: _Names, layers: set[nn.Module], cause: str, remedy: str) -> None:
    """These wrappers keep the parameters that they found, and would put them back or wait for their gradients."""
    fsdp = (loaded_class("torch.distributed.fsdp", name) for name in ("FSDPModule", "FullyShardedDataParallel"))
    wrappers = (nn.parallel.DistributedDataParallel, *fsdp)
    for each in names:
        if isinstance(each, wrappers) and not layers.isdisjoint(each.modules()):
            raise ValueError(f"{cause}, but {type(each).__name__} already manages the weights; {remedy}")


def _ties(names: _Names, layers: set[nn.Module]) -> list[list[nn.Module]]:
    """Groups the layers by their weight. One whose weight is also needed in any other form is in no group."""
    uses: dict[Hashable, list[tuple[nn.Module, Hashable]]] = defaultdict(list)
    for each in names:
        for name, tensor in chain(each._parameters.items(), each._buffers.items()):
            if tensor is not None:
                is_weight = name == "weight" and each in layers
                form = (tensor.shape, tensor.stride(), tensor.dtype, is_conv1d(type(each))) if is_weight else None
                uses[place_of(tensor)].append((each, form))
    alike = (group for group in uses.values() if all(form and form == group[0][1] for _, form in group))
    return [[layer for layer, _ in group] for group in alike]


def _matrix(layer: Any) -> torch.Tensor:
    """Its weight as (N, K)."""
    return layer.weight.mT if is_conv1d(type(layer)) else layer.weight  # type: ignore[no-any-return]


def _quantize(ties: list[list[Any]], dtype: torch.dtype) -> None:
    """Each wide weight is freed before the next is touched."""
    for tied in ties:
        weight = eight_bit_weight(_matrix(tied[0]), dtype)
        for layer in tied:
            quantize_layer(layer, EIGHT_BIT, weight)


def _pack(names: _Names, ties: list[list[Any]], format: str, group_size: int | None) -> None:
    """No layer changes until every weight is packed. They wait on the CPU, so that a GPU needs room for only one."""
    waiting = []
    for first, *_ in ties:
        try:
            place = "meta" if first.weight.is_meta else "cpu"
            waiting.append(packed_weight(_matrix(first), format, group_size).to(place))
        except ValueError as error:
            name = names[first][0]
            layer, remedy = (f"the layer {name!r}", ". To leave it wide, name it in `skip`") if name else ("model", "")
            raise ValueError(f"{layer} cannot be quantized: {error}{remedy}") from None
    for tied in ties:
        with torch.inference_mode(False):  # a backward pass could not save an inference tensor
            weight = waiting.pop(0).to(tied[0].weight.device)
        for layer in tied:
            quantize_layer(layer, PACKED, weight)


def _warn(names: _Names, notes: dict[nn.Module, str]) -> None:
    by_note = defaultdict(list)
    for layer, note in notes.items():
        by_note[note].append(names[layer][0] or "the model itself")
    lines = (f"\n  {note}: {', '.join(layers)}" for note, layers in by_note.items())
    warnings.warn(f"matmill.nn.convert could not do all that was asked:{''.join(lines)}", stacklevel=3)


def _check_arguments(quantize: Any, group_size: Any) -> None:
    schemes = (*DTYPES, *PACKED_FORMATS)
    if quantize is not None and not (isinstance(quantize, str) and quantize in schemes):
        error = ValueError if isinstance(quantize, str) else TypeError
        raise error(f"quantize is {quantize!r}, but must be None or one of {', '.join(map(repr, schemes))}")
    if group_size is not None and quantize not in PACKED_FORMATS:
        raise ValueError(
            f"group_size is {group_size!r}, but quantize={quantize!r} has no groups; leave it out, or choose one of "
            f"{', '.join(map(repr, PACKED_FORMATS))}"
        )


def convert(
    model: _Model,
    *,
    quantize: Scheme | None = None,
    skip: str | Iterable[str] = (),
    group_size: int | None = None,
    fuse_loss: bool = False,
) -> _Model:
    """Makes a model's `nn.Linear` layers, and transformers' `Conv1D` layers and experts, run on matmill. Returns it.

    Each layer stays the same object, with its hooks. Unquantized, it also keeps its parameters and `state_dict` keys.
    Gated blocks, layers with their activations, and layers that share an input are fused, where that computes the same.
    Layers that cannot be converted safely are left alone, and one warning names them all.

    Args:
        quantize: "int8" or "fp8" replaces each weight by an 8-bit one, and quantizes activations as they come. "int4",
            "nf4", "mxfp4", "nvfp4", "int8-weights" and "fp8-weights" pack the weights alone. A quantized weight is
            frozen, but gradients pass through it. Routers, PEFT's adapters and a weight that is tied to a module that
            needs it whole are not quantized.
        skip: names from `model.named_modules()`, or `fnmatch` patterns. These modules and all within them stay as
            they are.
        group_size: how many elements of a packed weight's row share a scale, as for `matmill.pack`. By default "int4"
            takes the first of 128, 64 and 32 that divides the row.
        fuse_loss: whether a causal language model of transformers that is given `labels` in training mode computes its
            loss by `linear_cross_entropy`. Its `logits` are then None.

    Raises:
        TypeError, ValueError: for a wrong argument, such as a pattern that matches nothing, and for a weight that
            cannot be packed. Nothing has changed.
    """
    names = module_names(model)
    _check_arguments(quantize, group_size)
    skipped, uncalled = _skipped(names, skip), never_called(names)
    linears = (nn.Linear, loaded_class("torch.ao.nn.quantized", "Linear"))
    layers, notes = [], {}
    for module in names:
        is_done = quantize is None and isinstance(module, Linear) and not has_own_forward(type(module))
        if (isinstance(module, linears) or is_conv1d(type(module))) and not is_done and module not in skipped:
            obstacle = "its parent never calls it" if module in uncalled else obstacle_of(module, quantize, group_size)
            if obstacle:
                notes[module] = f"left alone ({obstacle})"
            elif not isinstance(module, Quantized):
                layers.append(module)

    experts = Conversion(names, skipped, quantize, group_size)
    notes |= experts.notes
    ties, spared = [], set()
    if quantize is not None:
        spared = kept_wide(names) & set(layers)
        wanted = [layer for layer in layers if layer not in spared]
        refuse_wrapped(names, {*wanted, *experts.wanted}, "quantize is given", "convert before wrapping")
        sharded = {each for each in wanted if quantize in PACKED_FORMATS and type(each.weight) not in ORDINARY_TENSORS}
        ties = _ties(names, set(wanted) - sharded)
        grouped = set(chain(*ties))
        for layer in wanted:
            if layer not in grouped:
                reason = _SHARDED if layer in sharded else _TIED
                notes[layer] = f"converted but not quantized ({reason})"
    losses = _loss_choice.choose(model, fuse_loss)
    if notes := notes | _loss_choice.notes(losses):
        _warn(names, notes)  # before any change, as a filter may make it an error

    experts.pack()
    if quantize in PACKED_FORMATS:
        _pack(names, ties, PACKED_FORMATS[quantize], group_size)
    elif quantize is not None:
        _quantize(ties, DTYPES[quantize])
        for layer in spared:
            vars(layer)["_spared_dtype"] = DTYPES[quantize]
    for layer in layers:
        if not isinstance(layer, Quantized):
            change_class(layer, WIDE)
    experts.finish()
    for module in (each for each in names if each not in skipped):
        unfuse(module)  # as its layers may have changed since an earlier call
        fuse(module, skipped)
    if ties or experts.to_quantize:
        check_states_first(model)
    _loss_choice.fuse(losses)
    return model


convert.__module__ = "matmill.nn"  # as pickles name it
