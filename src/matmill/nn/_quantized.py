"""A linear layer with an 8-bit weight, and its stored state."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import torch
import torch.fx
from torch import Tensor, nn

from matmill._api import quantize
from matmill._call.frozen import FrozenParameter, thawed
from matmill.nn._inputs import FLOATS, can_multiply, is_making_graph, is_tracing
from matmill.nn._no_gradient import quantized_linear
from matmill.nn._read_only import ReadOnlyWeight

DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
STATE_VERSION = 1
_FROZEN = ("_extra_state", "weight_scale", "qweight")  # the parameters that follow the bias, in their order

torch.fx.wrap("quantized_linear")


def quantized_parameters(weight: Tensor, dtype: torch.dtype, transposed: bool) -> tuple[nn.Parameter, nn.Parameter]:
    """`qweight` and `weight_scale`. One scale to a row is the fastest, and costs distilgpt2 no perplexity in int8."""
    with torch.inference_mode(False), torch.no_grad():
        q, scale = quantize(weight.mT if transposed else weight, dtype)
        return nn.Parameter(q, requires_grad=False), nn.Parameter(scale, requires_grad=False)


def _refuse_change(change: str) -> NoReturn:
    raise TypeError(
        f"the weight of a quantized layer cannot be {change}; assign a Parameter to layer.weight, do this before "
        "quantizing and make it permanent, or name the layer in matmill.nn.convert's `skip`"
    )


class Quantized(nn.Module):
    """Goes before a converted class among the bases. It has `qweight` and `weight_scale` in place of `weight`.

    `weight` stays among the parameters as None, so that torch's parametrizations get far enough for us to refuse them.
    """

    qweight: Tensor  # (N, K)
    weight_scale: Tensor  # (N, 1)
    bias: Tensor | None
    # The version of the state. As a parameter it has the dtype that the weight would have now, and it comes before the
    # other two, because a model's dtype is commonly read from its first parameter.
    _extra_state: Tensor
    _last_dtype: torch.dtype  # for while torch.func.functional_call has put the stored integer in its place
    _transposed: bool  # whether the weight would be (K, N)

    def forward(self, input: Tensor) -> Any:
        own: Any = self._parameters  # quicker than Module.__getattr__
        if own.get("weight") is not None:
            self._check_weight()
        if "qweight" in own and "bias" in own:
            qweight, scale, bias = own["qweight"], own["weight_scale"], own["bias"]
        else:  # as in a replica of DataParallel, or with a pruned bias
            qweight, scale, bias = self.qweight, self.weight_scale, self.bias
        if can_multiply(input):
            return quantized_linear(input, qweight, scale, bias)
        if not isinstance(input, Tensor) or input.dtype not in FLOATS:
            what = f"has dtype {input.dtype}" if isinstance(input, Tensor) else f"is a {type(input).__name__}"
            raise TypeError(f"input {what}, but a quantized layer takes a tensor of {', '.join(map(str, FLOATS))}")
        weight = (qweight.float() * scale).to(input.dtype)
        return nn.functional.linear(input, weight, bias if bias is None else bias.to(input.dtype))

    def _can_share(self, weight: Any) -> bool:
        """Whether it is the `weight` of a layer that is quantized and oriented like this one."""
        return getattr(weight, "form", None) == (self.qweight.dtype, self._transposed)

    def _check_weight(self) -> None:
        """torch.func.functional_call writes straight into `_parameters`, and afterwards puts back what it had read."""
        written: Any = self._parameters.get("weight")
        if written is not None and not (self._can_share(written) and written.parts[0] is self.qweight):
            _refuse_change("swapped for another tensor")
        self._parameters["weight"] = None

    def store(self, qweight: nn.Parameter, weight_scale: nn.Parameter, weight_dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            version = torch.full((1,), STATE_VERSION, dtype=weight_dtype, device=qweight.device)
        self._parameters["weight"] = None
        for name, parameter in zip(_FROZEN, (nn.Parameter(version, False), weight_scale, qweight), strict=True):
            self._parameters.pop(name, None)
            self._parameters[name] = parameter
        self._freeze()

    def _freeze(self) -> None:
        """torch makes ordinary Parameters when it moves, loads or unpickles them. Changing the class keeps ties."""
        for parameter in map(self._parameters.get, _FROZEN):
            if type(parameter) is nn.Parameter:
                parameter.requires_grad_(False).__class__ = FrozenParameter
        if (version := self._parameters.get("_extra_state")) is not None and version.is_floating_point():
            self._last_dtype = version.dtype

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_weight_dtype" in state:  # a pickle of the first release
            self.store(self.qweight, self.weight_scale, vars(self).pop("_weight_dtype"))  # type: ignore[arg-type]
        self._freeze()

    @property
    def weight(self) -> Any:
        """Some parents ask for its dtype or multiply by it themselves, and bare 8-bit values would mislead them."""
        q, scale, dtype, transposed = self.qweight, self.weight_scale, self._extra_state.dtype, self._transposed
        if dtype is torch.int32:
            dtype = self._last_dtype

        def dequantized() -> Tensor:
            wide = (q.float() * scale).to(dtype)
            return wide.mT if transposed else wide

        if torch.compiler.is_compiling() or is_tracing() or isinstance(q, torch.fx.Proxy):
            return dequantized()
        if is_making_graph():
            with thawed(q, scale):
                return dequantized()
        weight = ReadOnlyWeight(q.mT if transposed else q, dtype, dequantized)
        weight.parts, weight.form = (q, scale, dtype), (q.dtype, transposed)  # for a layer that is tied to it
        weight._is_param = True  # isinstance() then takes it for a Parameter
        return weight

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
            self._freeze()
        elif self._can_share(param):
            self.store(*param.parts)
        else:
            wide = param.clone() if isinstance(param, ReadOnlyWeight) else param
            self.store(*quantized_parameters(wide, self.qweight.dtype, self._transposed), param.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets `.to()` and its kin move the weight and the scales, but not cast them."""

        def without_casting(tensor: Tensor) -> Tensor:
            if tensor is self.qweight or tensor is self.weight_scale:
                effect = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
                if effect.dtype != tensor.dtype:
                    return tensor.to(effect.device)
            return fn(tensor)

        self._check_weight()
        super()._apply(without_casting, recurse)  # type: ignore[no-untyped-call]
        self._freeze()
        return self

    def __repr__(self) -> str:
        n, k = self.qweight.shape
        sizes = f"in_features={k}, out_features={n}, bias={self.bias is not None}"
        return f"{type(self).__name__}({sizes}, dtype={self.qweight.dtype})"

    def get_extra_state(self) -> Tensor:
        """The version is a tensor, as safetensors stores nothing else."""
        return torch.tensor([STATE_VERSION], dtype=torch.int32, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        """`_fault_in` has read it, before anything was copied."""

    def _fault_in(self, state: Mapping[str, Any], prefix: str) -> str | None:
        """Loading would cast a tensor of another dtype silently, and with strict=False pass over a wide weight."""
        version = state.get(prefix + "_extra_state")
        if version is not None and not version.is_meta and version.tolist() != [STATE_VERSION]:
            return (
                f"{prefix}_extra_state is {version.tolist()}, but this matmill reads only version {STATE_VERSION} "
                "of a quantized layer's state; upgrade matmill"
            )
        if prefix + "weight" in state:
            return f"{prefix}weight is not quantized, but its layer is; load this state first, and then convert"
        for name in ("qweight", "weight_scale"):
            stored, wanted = state.get(prefix + name), getattr(self, name).dtype
            if stored is not None and stored.dtype != wanted:
                return (
                    f"{prefix}{name} has dtype {stored.dtype}, but its layer has {wanted}; convert with the "
                    "`quantize` that the state was saved with, and do not cast the state"
                )
        return None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._check_weight()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "_extra_state"] = destination.pop(prefix + "_extra_state")  # it is the layer's last key
        for name in () if keep_vars else ("weight_scale", "qweight"):
            destination[prefix + name] = Tensor.detach(getattr(self, name))  # an ordinary tensor, not a Parameter

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if fault := self._fault_in(state_dict, prefix):
            raise RuntimeError(fault)
        self._check_weight()
        if prefix + "_extra_state" in state_dict:  # the stored one is an integer on the CPU, so it is not loaded
            state_dict = state_dict | {prefix + "_extra_state": self._extra_state}
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        missing = rest[1]
        if missing.count(prefix + "_extra_state") > 1:  # as a parameter, and as extra state
            missing.remove(prefix + "_extra_state")
        if metadata.get("assign_to_params_buffers"):  # the version follows to the new device and dtype
            wide = self._extra_state if self.bias is None else self.bias
            self.store(self.qweight, self.weight_scale, wide.dtype)  # type: ignore[arg-type]
