"""The part that experts have in `convert`, `report` and `revert`."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

from matmill._call.arrays import ORDINARY_TENSORS
from matmill._packed.weight import PackedWeight
from matmill.nn._accelerate import OFFLOADED, has_other_forward, offloaded
from matmill.nn._experts.interface import (
    bias_names,
    departure,
    follows_interface,
    projections,
    reroute,
    stop_rerouting,
)
from matmill.nn._experts.quantized import QuantizedExperts, matrices, quantize_experts
from matmill.nn._experts.weights import PARTS, Stack, key, quantized_stack
from matmill.nn._experts.wide import Experts, change_class, original_class
from matmill.nn._inputs import fault_of, place_of
from matmill.nn._layers import loaded_class
from matmill.nn._packed import PACKED_FORMATS, is_as_asked

Names = Mapping[nn.Module, list[str]]


def is_experts(module: nn.Module, name: str) -> bool:
    """Those with another interface are known by their name, and by holding a stack of matrices or several."""
    if follows_interface(module):
        return True
    if "expert" not in f"{type(module).__name__} {name.rpartition('.')[2]}".lower():
        return False
    own = (each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each))
    return sum(max(each.dim() - 1, 0) for each in own) >= 2


def _obstacle(module: Any) -> str | None:
    """Why matmill does not or cannot stand in for the forward of these experts."""
    if not follows_interface(module):
        return "experts that do not follow transformers' experts interface"
    if isinstance(module, Experts):
        return None if type(module).forward is Experts.forward else "a subclass with its own forward"
    for name in (*projections(module), *bias_names(module)):
        if (tensor := module._parameters.get(name)) is None or nn.utils.parametrize.is_parametrized(module):
            return f"{name} is not a parameter, as with a parametrization or pruning"
        if fault := fault_of(tensor):
            return fault
        if name in projections(module) and tensor.dim() != 3:
            return f"{name} does not have three dimensions"
    return departure(module)


def _difference(module: Any, quantize: str | None, group_size: int | None) -> str | None:
    for scheme, size, k in module._encodings.values():
        if not is_as_asked(scheme, size, k, quantize, group_size):
            return f"already quantized to {scheme!r}" + (f" in groups of {size}" if scheme in PACKED_FORMATS else "")
    return None


def _why_wide(module: Any, adapted: Collection[nn.Module]) -> str | None:
    if offloaded([module]):
        return OFFLOADED
    if module in adapted:
        return "PEFT adapts their parameters"
    if not all(type(module._parameters.get(name)) in (*ORDINARY_TENSORS, type(None)) for name in projections(module)):
        return "they are sharded"
    if has_other_forward(module) or (isinstance(module, Experts) and not original_class(module)):
        return "something has wrapped or parametrized them"
    if any(module._parameters.get(name) is None for name in projections(module)):
        return "a weight is not a parameter"
    taken = (key(name, part) for name in projections(module) for part in (*PARTS, "version"))
    return next(
        (f"they have an attribute {each!r}, which would be needed" for each in taken if hasattr(module, each)), None
    )


def _identity(module: Any, name: str) -> Hashable:
    """The same for modules that share the weight."""
    if isinstance(module, QuantizedExperts):
        return place_of(module._codes(name)), module.is_transposed, module._weight_dtype
    weight = getattr(module, name)
    return place_of(weight), weight.shape, weight.stride(), weight.dtype, module.is_transposed


def _tied_elsewhere(names: Names, wanted: list[Any]) -> list[Any]:
    """Those with a weight that something else needs whole, or in another form."""
    forms: dict[Hashable, set[Hashable]] = defaultdict(set)
    for module in names:
        for name, tensor in chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None:
                is_stack = module in wanted and name in projections(module)
                forms[place_of(tensor)].add(_identity(module, name) if is_stack else None)
    return [x for x in wanted if any(len(forms[place_of(getattr(x, name))]) > 1 for name in projections(x))]


class Conversion:
    """What `convert` is to do with a model's experts. Nothing changes before `finish`."""

    def __init__(
        self, names: Names, skipped: Collection[nn.Module], quantize: str | None, group_size: int | None
    ) -> None:
        self._names, self._scheme, self._group_size = names, quantize, group_size
        self.taken: list[Any] = []  # those to convert
        self._packed: dict[Hashable, Stack] = {}
        self.wanted: list[Any] = []  # those that `quantize` asks for
        self.to_quantize: list[Any] = []  # those of them that can be
        self.notes: dict[nn.Module, str] = {}  # for the warning
        wrapper = loaded_class("peft.tuners.lora.layer", "ParamWrapper")
        adapted = {each.get_base_layer() for each in names if isinstance(each, wrapper)}
        for module in (each for each in names if each not in skipped and is_experts(each, names[each][0])):
            is_quantized = isinstance(module, QuantizedExperts)
            if obstacle := _obstacle(module) or (is_quantized and _difference(module, quantize, group_size)):
                self.notes[module] = f"left alone ({obstacle})"
                continue
            self.taken.append(module)
            if quantize is not None and not is_quantized:
                self.wanted.append(module)
                if reason := _why_wide(module, adapted):
                    self.notes[module] = f"converted but not quantized ({reason})"
                else:
                    self.to_quantize.append(module)
        while self.to_quantize and (tied := _tied_elsewhere(names, self.to_quantize)):
            self.notes |= dict.fromkeys(tied, "converted but not quantized (a weight is tied to one that stays whole)")
            self.to_quantize = [each for each in self.to_quantize if each not in tied]

    def pack(self) -> None:
        """This can fail, so it comes before any change. The weights wait on the CPU, as those of linear layers do."""
        for module in self.to_quantize if self._scheme in PACKED_FORMATS else ():
            for name in (each for each in projections(module) if _identity(module, each) not in self._packed):
                try:
                    stack: Any = quantized_stack(wide := matrices(module, name), str(self._scheme), self._group_size)
                except ValueError as error:
                    own = self._names[module][0]
                    remedy = f". To leave it wide, name {own!r} in `skip`" if own else ""
                    raise ValueError(f"{f'{own}.{name}'.lstrip('.')!r} cannot be quantized: {error}{remedy}") from None
                self._packed[_identity(module, name)] = stack.to("meta" if wide.is_meta else "cpu")

    def finish(self) -> None:
        """One module's wide weights are freed before the next one's are touched."""
        stacks = self._packed
        identities = [{name: _identity(each, name) for name in projections(each)} for each in self.to_quantize]
        for module, own in zip(self.to_quantize, identities, strict=True):
            for name, identity in own.items():
                if isinstance(stack := stacks.get(identity), PackedWeight):
                    with torch.inference_mode(False):  # a backward pass could not save an inference tensor
                        stacks[identity] = stack.to(getattr(module, name).device)
                elif stack is None:
                    stacks[identity] = quantized_stack(matrices(module, name), str(self._scheme), None)
            quantize_experts(module, {name: stacks[identity] for name, identity in own.items()})
        for module in (each for each in self.taken if each not in self.to_quantize):
            if not isinstance(module, Experts):
                reroute(module)
                change_class(module, Experts)
            module.find_gate()


def reported(module: Any) -> tuple[str | None, dict[str, tuple[Hashable, int, str]]]:
    """Why the experts do not run on matmill, or else the identity, the size and the format of each weight."""
    if (obstacle := _obstacle(module)) or not isinstance(module, Experts):
        return obstacle or "not converted, or skipped", {}
    manner = f" experts, unfused as {why}" if (why := module.why_unfused()) else " experts, fused"
    weights = {}
    for name in projections(module):
        if isinstance(module, QuantizedExperts):
            scheme, size, _ = module._encodings[name]
            format, place = scheme, place_of(module._codes(name))
            groups = f", in groups of {size}" if scheme in PACKED_FORMATS else ""
        else:
            is_computed = nn.utils.parametrize.is_parametrized(module, name)
            stored = (
                next(module.get_submodule(f"parametrizations.{name}").parameters())
                if is_computed
                else getattr(module, name)
            )
            format, place, groups = str(stored.dtype).removeprefix("torch."), place_of(stored), ""
        weights[name] = place, module.shape_of(name).numel(), format + manner + groups
    return None, weights


def _dequantized(modules: Collection[nn.Module], is_trainable: bool) -> Iterator[tuple[Any, dict[str, nn.Parameter]]]:
    """The wide weights of each of the quantized experts. Modules that share their codes get one."""
    made: dict[Hashable, nn.Parameter] = {}
    for module in (each for each in modules if isinstance(each, QuantizedExperts)):
        for name in projections(module):
            if _identity(module, name) not in made:
                made[_identity(module, name)] = module.dequantized(name, is_trainable)
        yield module, {name: made[_identity(module, name)] for name in projections(module)}


def revert_experts(modules: Collection[Any], is_trainable: bool) -> None:
    """Nothing changes until all the weights have been dequantized."""
    for module, weights in list(_dequantized(modules, is_trainable)):
        module.widen(weights, Experts)
    for module in modules:
        stop_rerouting(module)
        for name in ("_gate", "_spared_scheme"):
            vars(module).pop(name, None)
        module.__class__ = original_class(module)
