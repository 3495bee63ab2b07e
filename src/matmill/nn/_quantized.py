"""What all quantized layers share: the read-only `weight`, moving without casting, and the checks on a state."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ClassVar, NoReturn, Protocol, Self

import torch
from torch import Tensor, nn

from matmill._call.frozen import thawed
from matmill._torch_internals import is_symbolic_tracing
from matmill.nn._inputs import FLOATS, can_multiply, is_making_graph, is_tracing
from matmill.nn._libraries import HoldsCodes
from matmill.nn._read_only import ReadOnlyWeight

# The key by which the state of each kind of layer is known, and what to tell a layer of another kind.
_SAME_QUANTIZE = "convert with the `quantize` that the state was saved with"
_KINDS = {
    "weight": "is not quantized, but its layer is; load this state first, and then convert",
    "qweight": f"is of an 'int8' or 'fp8' layer, but its layer is packed; {_SAME_QUANTIZE}",
    "codes": f"is of a packed layer, but its layer is 'int8' or 'fp8'; {_SAME_QUANTIZE}",
}


class Weight(Protocol):
    """A quantized weight of (N, K)."""

    @property
    def shape(self) -> torch.Size: ...
    def dequantize(self, dtype: torch.dtype) -> Tensor: ...


def _refuse_change(change: str) -> NoReturn:
    raise TypeError(
        f"the weight of a quantized layer cannot be {change}; assign a Parameter to layer.weight, do this before "
        "quantizing and make it permanent, or name the layer in matmill.nn.convert's `skip`"
    )


def check_version(key: str, found: Any, version: int) -> None:
    if found != [version]:
        raise RuntimeError(
            f"{key} is {found}, but this matmill reads only version {version} of a quantized layer's state; "
            "upgrade matmill"
        )


def check_are_tensors(state: Mapping[str, Any], keys: Iterable[str]) -> None:
    """torch would notice only after it has loaded the others."""
    for key in keys:
        if key in state and not (isinstance(x := state[key], Tensor) and x.layout is torch.strided):
            found = f"has layout {x.layout}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
            raise RuntimeError(f"{key} {found}, but must be a dense tensor")


def moved_without_cast(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`fn` is what `.to()` or its kin does to a module's tensors."""
    effect = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
    return fn(tensor) if effect.dtype == tensor.dtype else tensor.to(effect.device)


def moved_in_place(fn: Callable[[Tensor], Tensor], buffer: Tensor) -> Tensor:
    """torch moves a parameter in place, but would give each module that shares a buffer a copy of its own."""
    moved = moved_without_cast(fn, buffer)
    if buffer.is_inference() or moved.is_inference() or {buffer.device.type, moved.device.type} != {"cpu", "cuda"}:
        return moved
    buffer.data = moved
    return buffer


class ChecksState(nn.Module):
    def check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        """Raises RuntimeError for a state that the module cannot load."""
        raise NotImplementedError


class Quantized(ChecksState, HoldsCodes):
    """A subclass goes before a converted class among the bases, and has other tensors in place of `weight`.

    `weight` stays among the parameters as None, so that torch's parametrizations get far enough for us to refuse them.
    """

    _TENSORS: ClassVar[tuple[str, ...]]  # those that keep their bits; the first has the codes
    _transposed: bool  # whether the weight would be (K, N)
    _wide_class: Any  # that it would have, had it only been converted
    bias: Tensor | None

    # What a subclass provides.

    def _scheme(self) -> str:
        """The `quantize` that makes such a layer."""
        raise NotImplementedError

    def _settings_text(self) -> str:
        raise NotImplementedError

    def _held(self) -> Weight:
        raise NotImplementedError

    def _wide_dtype(self) -> torch.dtype:
        """What the weight would have now, had it not been quantized."""
        raise NotImplementedError

    def _quantized_alike(self, wide: Tensor) -> Weight:
        raise NotImplementedError

    def _check_version(self, state: Mapping[str, Any], prefix: str) -> None:
        raise NotImplementedError

    def store(self, weight: Any, wide_dtype: torch.dtype) -> None:
        """Takes the very tensors of the weight, so that layers can share them."""
        raise NotImplementedError

    def forget(self) -> None:
        """Removes all that `store` has added."""
        raise NotImplementedError

    def _product(self, x: Tensor) -> Any:
        raise NotImplementedError

    def _any_forward(self, input: Any) -> Any:
        """Right for any input. The host's time decides the speed of a small call, so `forward` first tries to go
        straight to the runtime. It comes here if torch must see the call, or if the runtime does not take it."""
        if self._parameters.get("weight") is not None:
            self._check_weight()
        if can_multiply(input):
            return self._product(input)
        if not isinstance(input, Tensor) or input.dtype not in FLOATS:
            what = f"has dtype {input.dtype}" if isinstance(input, Tensor) else f"is a {type(input).__name__}"
            raise TypeError(f"input {what}, but a quantized layer takes a tensor of {', '.join(map(str, FLOATS))}")
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return nn.functional.linear(input, self._held().dequantize(input.dtype), bias)

    # The weight

    @property
    def weight(self) -> Any:
        """Some parents ask for its dtype or multiply by it themselves, and bare codes would mislead them."""
        held, dtype, transposed = self._held(), self._wide_dtype(), self._transposed

        def dequantized() -> Tensor:
            wide = held.dequantize(dtype)
            return wide.mT if transposed else wide

        if torch.compiler.is_compiling() or is_tracing():
            return dequantized()
        tensors = [getattr(self, name) for name in self._TENSORS]
        if is_making_graph() or is_symbolic_tracing():
            with thawed(*tensors):
                return dequantized()
        n, k = held.shape
        shape, strides = ((k, n), (1, k)) if transposed else ((n, k), (k, 1))
        weight = ReadOnlyWeight(shape, strides, dtype, tensors[0].device, dequantized)
        weight.held, weight.codes, weight.form = held, tensors[0], (self._scheme(), transposed)  # for a tied layer
        weight.assign = functools.partial(self.register_parameter, "weight")
        weight._is_param = True  # isinstance() then takes it for a Parameter
        return weight

    def quantized_names(self) -> tuple[str]:
        return ("weight",)

    def dequantized(self, is_trainable: bool) -> nn.Parameter:
        """The weight as the original layer had it."""
        with torch.inference_mode(False), torch.no_grad():
            wide = self._held().dequantize(self._wide_dtype())
            return nn.Parameter((wide.mT if self._transposed else wide).contiguous(), is_trainable)

    def make_trainable(self) -> None:
        weight = self.dequantized(True)
        self.forget()
        self._parameters["weight"] = weight
        self.__class__ = self._wide_class

    def weight_identity(self) -> Hashable:
        """The same for layers that share their weight."""
        return id(getattr(self, self._TENSORS[0])), self._transposed, self._wide_dtype()

    def _can_share(self, weight: Any) -> bool:
        """Whether it is the `weight` of a layer that is quantized and oriented like this one."""
        return getattr(weight, "form", None) == (self._scheme(), self._transposed)

    def _check_weight(self) -> None:
        """torch.func.functional_call writes straight into `_parameters`, and afterwards puts back what it had read."""
        written: Any = self._parameters.get("weight")
        if written is not None and not (self._can_share(written) and written.codes is getattr(self, self._TENSORS[0])):
            _refuse_change("swapped for another tensor")
        self._parameters["weight"] = None

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            _refuse_change("deleted or parametrized")
        super().__delattr__(name)

    def register_parameter(self, name: str, param: Any) -> None:
        """Another quantized layer's `weight` is shared. Any other is quantized, as when RowwiseParallel assigns one."""
        if name in ("weight_orig", "weight_g") or (name == "weight" and param is None):
            _refuse_change("pruned, normalized or removed")
        if name != "weight":
            super().register_parameter(name, param)
        elif self._can_share(param):
            self.store(param.held, param.dtype)
        else:
            wide = (param.clone() if isinstance(param, ReadOnlyWeight) else param).detach()
            self.store(self._quantized_alike(wide.mT if self._transposed else wide), param.dtype)

    def _moved(self, fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        return moved_without_cast(fn, tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets `.to()` and its kin move the codes and the scales, but not cast them."""

        def without_casting(tensor: Tensor) -> Tensor:
            is_own = any(tensor is getattr(self, name) for name in self._TENSORS)
            return self._moved(fn, tensor) if is_own else fn(tensor)

        self._check_weight()
        return super()._apply(without_casting, recurse)  # type: ignore[no-untyped-call, no-any-return]

    def __repr__(self) -> str:
        n, k = self._held().shape
        sizes = f"in_features={k}, out_features={n}, bias={self.bias is not None}"
        return f"{type(self).__name__}({sizes}, {self._settings_text()})"

    # The state

    def _dtypes_for(self, name: str) -> tuple[torch.dtype, ...]:
        """Those that a state may have for one of the tensors."""
        return (getattr(self, name).dtype,)

    def check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        """Loading would cast a tensor of another dtype silently, and with strict=False pass over another kind."""
        if isinstance(weight := state.get(prefix + "weight"), Tensor) and weight.itemsize == 1:
            raise RuntimeError(f"{prefix}weight is of a quantized checkpoint; load that by matmill.nn.from_pretrained")
        for name, fault in _KINDS.items():
            if prefix + name in state and name not in self._TENSORS:
                raise RuntimeError(f"{prefix}{name} {fault}")
        check_are_tensors(state, (prefix + name for name in (*self._TENSORS, "_extra_state")))
        self._check_version(state, prefix)
        for name in self._TENSORS:
            stored, own = state.get(prefix + name), getattr(self, name)
            is_whole = all(prefix + each in state for each in (self._TENSORS[0], self._TENSORS[-1]))
            if is_whole and (stored is None) != (own is None):
                raise RuntimeError(
                    f"the state has {'no ' * (stored is None)}{prefix}{name}, unlike its layer; load it into a model "
                    "that was made in the same way"
                )
            if not isinstance(stored, Tensor) or own is None:
                continue
            if stored.dtype not in self._dtypes_for(name):
                raise RuntimeError(
                    f"{prefix}{name} has dtype {stored.dtype}, but its layer has {own.dtype}; {_SAME_QUANTIZE}, and do "
                    "not cast the state"
                )
            if stored.shape != own.shape:
                raise RuntimeError(
                    f"size mismatch for {prefix}{name}: the state has {tuple(stored.shape)}, but its layer has "
                    f"{tuple(own.shape)}; build the model with the sizes that the state was saved with"
                )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._check_weight()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        self.check_state(state_dict, prefix)
        self._check_weight()
        super()._load_from_state_dict(self._to_load(state_dict, prefix), prefix, metadata, *rest)
        if metadata.get("assign_to_params_buffers"):  # the layer follows to the new device and dtype
            self.store(self._held(), self._wide_dtype() if self.bias is None else self.bias.dtype)

    def _to_load(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        """Prepares for a state that has been checked, and returns what torch is to load."""
        raise NotImplementedError


def _check_whole_state(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Pickles store this function's name."""
    for name, layer in model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(layer, ChecksState) and layer is not model:
            layer.check_state(state, f"{name}.")


_check_whole_state.__module__ = "matmill._layers"


def check_states_first(model: nn.Module) -> None:
    """From now on, a state that one of the model's layers would refuse is refused before anything is loaded."""
    hooks = (getattr(each, "hook", None) for each in model._load_state_dict_pre_hooks.values())
    if not isinstance(model, ChecksState) and _check_whole_state not in hooks:
        model.register_load_state_dict_pre_hook(_check_whole_state)


def stop_checking_states(model: nn.Module) -> None:
    hooks = model._load_state_dict_pre_hooks
    for key in [key for key, each in hooks.items() if getattr(each, "hook", None) is _check_whole_state]:
        del hooks[key]
