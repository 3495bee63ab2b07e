"""Experts whose weights are quantized, and lie in buffers."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from matmill._fused.layer import Weight
from matmill._packed.weight import PackedWeight
from matmill.nn._eight_bit import DTYPES, EightBitWeight
from matmill.nn._experts.interface import is_parallelizer, projections
from matmill.nn._experts.weights import (
    PARTS,
    Encoding,
    Stack,
    check_shape,
    check_stored,
    key,
    quantized_like,
    quantized_stack,
    taken_apart,
)
from matmill.nn._experts.wide import Experts, change_class
from matmill.nn._inputs import is_making_graph, is_tracing
from matmill.nn._libraries import HoldsCodes
from matmill.nn._packed import PACKED_FORMATS
from matmill.nn._quantized import ChecksState, moved_in_place
from matmill.nn._read_only import ReadOnlyWeight

_NAMES = ("gate_up_proj", "up_proj", "down_proj")
_KEYS = {name: tuple(key(name, part) for part in (*PARTS, "version")) for name in _NAMES}


def _refuse_change(name: str) -> NoReturn:
    raise TypeError(
        f"{name} of quantized experts cannot be removed, swapped or parametrized, as by PEFT's target_parameters; "
        "name the experts in matmill.nn.convert's `skip`, or add the adapter before converting"
    )


def _read_only(name: str) -> property:
    def weight(self: "QuantizedExperts") -> Any:
        if name not in self._encodings:
            raise AttributeError(name)
        held, dtype, transposed = self._held(name), self._weight_dtype, self.is_transposed

        def dequantized() -> Tensor:
            return held.dequantize(dtype).mT if transposed else held.dequantize(dtype)

        if torch.compiler.is_compiling() or is_tracing() or is_making_graph():
            return dequantized()
        like = torch.empty(held.shape, device="meta")
        like = like.mT if transposed else like
        view = ReadOnlyWeight(like.shape, like.stride(), dtype, self._codes(name).device, dequantized)
        view.stack, view._is_param = held, True  # isinstance() then takes it for a Parameter
        return view

    return property(weight)


class QuantizedExperts(Experts, ChecksState, HoldsCodes):
    """The wide weights stay among the parameters as None, which keeps their places."""

    __module__ = "matmill._layers"  # as pickles name it
    _encodings: dict[str, tuple[str, int, int]]  # of each weight, by its name
    _weight_dtype: torch.dtype  # what the weights would have now, had they not been quantized
    _were_trainable: bool

    gate_up_proj, up_proj, down_proj = map(_read_only, _NAMES)

    def _operand(self, name: str, dtype: torch.dtype) -> Weight:
        if self._parameters[name] is not None:
            self._check_weight(name)
        bias = self._tensor(name + "_bias") if self.has_bias else None
        if bias is not None and bias.dtype is not dtype:
            bias = bias.float()
        buffers, (scheme, group_size, k) = self._buffers, self._encodings[name]
        codes, scales, zeros, global_scale, _ = _KEYS[name]
        if scheme in DTYPES:
            return Weight(buffers[codes], bias, buffers[scales])
        if dtype is torch.float64:
            return Weight(self._held(name).dequantize(dtype), bias)
        format = PACKED_FORMATS[scheme]
        return Weight(
            buffers[codes], bias, buffers[scales], buffers.get(zeros), buffers.get(global_scale), format, group_size, k
        )

    def _codes(self, name: str) -> Any:
        return self._buffers[_KEYS[name][0]]

    def _held(self, name: str) -> Stack:
        return self._stack(name, tuple([self._buffers.get(each) for each in _KEYS[name][:-1]]))

    def _stack(self, name: str, tensors: Any) -> Stack:
        scheme, group_size, k = self._encodings[name]
        if scheme in DTYPES:
            return EightBitWeight(*tensors[:2])
        return PackedWeight(tensors, PACKED_FORMATS[scheme], group_size, k, self._weight_dtype)

    def store(self, name: str, stack: Stack) -> None:
        """Takes the very tensors of the stack, so that modules can share them."""
        encoding, tensors = taken_apart(stack)
        self._parameters[name] = None
        for each, tensor in zip(_KEYS[name], (*tensors, encoding.version(tensors[0].device)), strict=True):
            self._buffers.pop(each, None)
            if tensor is not None:  # torch.export miscounts a module's buffers if some are None
                self._buffers[each] = tensor
        self._encodings = self._encodings | {name: encoding[:]}

    def dequantized(self, name: str, is_trainable: bool) -> nn.Parameter:
        """The weight as the original module had it. Beside the result, it needs memory for one expert."""
        held, codes = self._held(name), self._codes(name)
        experts, n, k = held.shape
        with torch.inference_mode(False), torch.no_grad():
            wide = codes.new_empty((experts, k, n) if self.is_transposed else (experts, n, k), dtype=self._weight_dtype)
            for expert, matrix in enumerate(() if codes.is_meta else wide.mT if self.is_transposed else wide):
                one = held[expert] if isinstance(held, PackedWeight) else EightBitWeight(*(x[expert] for x in held))
                matrix.copy_(one.dequantize(wide.dtype))
            return nn.Parameter(wide, is_trainable)

    def widen(self, weights: Mapping[str, nn.Parameter], kind: type[Experts]) -> None:
        """Becomes experts of that kind, with these wide weights."""
        for name in self._encodings:
            self._parameters[name] = weights[name]
            for each in _KEYS[name]:
                self._buffers.pop(each, None)
        change_class(self, kind)
        del self._encodings, self._weight_dtype, self._were_trainable

    def make_trainable(self) -> None:
        self.widen({name: self.dequantized(name, True) for name in self._encodings}, Experts)

    def quantized_names(self) -> Collection[str]:
        return self._encodings

    def take_from(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        own = {
            each: state.pop(prefix + each) for name in self._encodings for each in _KEYS[name] if each in self._buffers
        }
        return {name: self._stack(name, tuple(map(own.get, _KEYS[name][:-1]))) for name in self._encodings}

    def extra_repr(self) -> str:
        return f"quantize={self._encodings['down_proj'][0]!r}"

    # Changes to the weights

    def _check_weight(self, name: str) -> None:
        """torch.func.functional_call writes straight into `_parameters`, and afterwards puts back what it had read."""
        if not isinstance(self._parameters[name], ReadOnlyWeight | None):
            _refuse_change(name)
        self._parameters[name] = None

    def register_parameter(self, name: str, param: Any) -> None:
        """The weight of experts that are quantized alike is shared. Any other is quantized."""
        if name not in self._encodings:
            return super().register_parameter(name, param)
        if param is None or type(param).__name__ == "DTensor":
            _refuse_change(name)
        if not hasattr(param, "stack") or taken_apart(param.stack)[0] != self._encodings[name]:
            wide = (param.clone() if isinstance(param, ReadOnlyWeight) else param).detach()
            return self.store(name, quantized_like(wide.mT if self.is_transposed else wide, self._held(name)))
        return self.store(name, param.stack)

    def __delattr__(self, name: str) -> None:
        if name in self._encodings:
            _refuse_change(name)
        super().__delattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward" and is_parallelizer(value):
            raise TypeError("transformers cannot shard quantized experts; name them in matmill.nn.convert's `skip`")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets `.to()` and its kin move the codes and the scales, but not cast them."""
        own = {id(self._buffers.get(each)) for name in self._encodings for each in _KEYS[name]}

        def without_casting(tensor: Tensor) -> Tensor:
            return moved_in_place(fn, tensor) if id(tensor) in own else fn(tensor)

        for name in self._encodings:
            self._check_weight(name)
        self._weight_dtype = fn(self._codes("down_proj").new_empty(0, dtype=self._weight_dtype)).dtype
        super()._apply(without_casting, recurse)  # type: ignore[no-untyped-call]
        self._renew_versions()  # `to_empty` loses them
        return self

    def _renew_versions(self) -> None:
        for name in self._encodings:
            self.store(name, self._held(name))

    # The state

    def __getstate__(self) -> dict[str, Any]:
        """Bare pickle cannot load a float8 tensor."""
        float8 = {name: x for name, x in self._buffers.items() if x is not None and x.dtype is torch.float8_e4m3fn}
        as_bytes = {name: x.view(torch.uint8) for name, x in float8.items()}
        return super().__getstate__() | {"_buffers": self._buffers | as_bytes, "_float8": list(float8)}

    def restore(self, state: dict[str, Any]) -> None:
        buffers = self._buffers
        buffers.update({name: state["_buffers"][name].view(torch.float8_e4m3fn) for name in vars(self).pop("_float8")})
        self.check_state(buffers, "")

    def check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        """Raises for a state that cannot be loaded. A wide one can, if the first release may have saved it."""
        is_quantized = any(prefix + each in state for name in self._encodings for each in _KEYS[name])
        for name, encoding in self._encodings.items():
            check_stored(state, prefix, name, Encoding(*encoding), self._buffers)
            if (wide := state.get(prefix + name)) is None:
                continue
            if is_quantized or encoding[0] not in DTYPES:
                raise RuntimeError(
                    f"{prefix}{name} is not quantized, but its experts are; load this state first, and then convert"
                )
            check_shape(prefix + name, wide, getattr(self, name).shape)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in self._encodings:
            self._check_weight(name)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        self.check_state(state_dict, prefix)
        if any(prefix + name in state_dict for name in self._encodings):
            scheme = self._encodings["down_proj"][0]
            self.widen({name: self.dequantized(name, self._were_trainable) for name in self._encodings}, SparedExperts)
            vars(self)["_spared_scheme"] = scheme
            return self._load_from_state_dict(state_dict, prefix, metadata, *rest)
        for name in self._encodings:
            self._check_weight(name)
            own, stored = getattr(self, scales := key(name, "scales")), state_dict.get(prefix + scales)
            if isinstance(stored, Tensor) and stored.dtype != own.dtype:  # stored scales keep their bits
                with torch.inference_mode(False):
                    own.data = own.to(stored.dtype)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        return self._renew_versions()


class SparedExperts(Experts, ChecksState):
    """Experts that were 8-bit until they loaded a state of the first release. A later state makes them so again."""

    __module__ = "matmill._layers"  # as pickles name it
    _spared_scheme: str

    def check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        for name in projections(self):
            encoding, tensors = taken_apart(quantized_stack(matrices(self, name).to("meta"), self._spared_scheme, None))
            own = dict(zip(_KEYS[name], (*tensors, encoding.version(torch.device("meta"))), strict=True))
            check_stored(state, prefix, name, encoding, own)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if not any(prefix + each in state_dict for name in projections(self) for each in _KEYS[name]):
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        self.check_state(state_dict, prefix)
        stacks = {name: quantized_stack(matrices(self, name), self._spared_scheme, None) for name in projections(self)}
        quantize_experts(self, stacks)
        return self._load_from_state_dict(state_dict, prefix, *rest)


def matrices(module: Any, name: str) -> Tensor:
    """A wide weight, as (E, N, K)."""
    weight: Tensor = getattr(module, name).detach()
    return weight.mT if module.is_transposed else weight


def quantize_experts(module: Any, stacks: Mapping[str, Stack]) -> None:
    """Puts a stack in place of each of the weights of experts, which may be on the meta device, by its name."""
    wide = getattr(module, projections(module)[0])
    vars(module).pop("_spared_scheme", None)
    vars(module).update(_encodings={}, _weight_dtype=wide.dtype, _were_trainable=wide.requires_grad)
    change_class(module, QuantizedExperts)
    for name, stack in stacks.items():
        module.store(name, stack)
    module.find_gate()
