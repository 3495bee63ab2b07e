"""A linear layer with an 8-bit weight, and its stored state."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.fx
from torch import Tensor, nn

from matmill._api import linear, quantize
from matmill.nn._read_only import ReadOnlyWeight

DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
STATE_VERSION = 1


def quantized_parameters(weight: Tensor, dtype: torch.dtype, transposed: bool) -> tuple[nn.Parameter, nn.Parameter]:
    """`qweight` and `weight_scale`. One scale to a row is the fastest, and costs distilgpt2 no perplexity in int8."""
    with torch.inference_mode(False), torch.no_grad():
        q, scale = quantize(weight.mT if transposed else weight, dtype)
        return nn.Parameter(q, requires_grad=False), nn.Parameter(scale, requires_grad=False)


def _product(x: Tensor, qweight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    if weight_scale.dtype is not torch.float32:
        raise TypeError(
            f"a quantized layer's weight_scale has been cast to {weight_scale.dtype}; if by FSDP's mixed precision, "
            "leave param_dtype unset, or put qweight and weight_scale in ignored_params"
        )
    dtype = x.dtype
    if bias is not None and bias.dtype is not dtype:  # as under autocast
        bias = bias.float()
    q, scale = quantize(x, qweight.dtype)
    return linear(q, qweight, bias, x_scale=scale, weight_scale=weight_scale, out_dtype=dtype)


def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise NotImplementedError(
        "a quantized layer has no gradient; to train it, or any layer before it, convert the model without `quantize`"
    )


# An operator, so that torch.compile can trace a backward pass that may never run.
torch.library.define("matmill::refuse_gradient", "(Tensor gradient) -> Tensor")
torch.library.impl("matmill::refuse_gradient", "default", _refuse_gradient)
torch.library.register_fake("matmill::refuse_gradient", lambda gradient: gradient.new_empty(()))


class _WithoutGradient(torch.autograd.Function):
    """Lets a model run outside torch.no_grad(), and fails only if a gradient is then asked for."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, qweight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
        return _product(x, qweight, weight_scale, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, _, _, bias = inputs
        ctx.shapes = x.shape, None if bias is None else bias.shape

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling():
            _refuse_gradient(gradient)
        never = torch.ops.matmill.refuse_gradient(gradient)
        of_x, of_bias = (None if shape is None else never.expand(shape) for shape in ctx.shapes)
        return of_x, None, None, of_bias


def quantized_linear(x: Tensor, qweight: Any, weight_scale: Any, bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled():
        return _WithoutGradient.apply(x, qweight, weight_scale, bias)  # type: ignore[no-any-return, no-untyped-call]
    return _product(x, qweight, weight_scale, bias)


torch.fx.wrap("quantized_linear")
# Pickled graphs store this name, so it is the same in every release.
quantized_linear.__module__ = "matmill._quantised_layer"
quantized_linear.__name__ = quantized_linear.__qualname__ = "quantised_linear"


class Quantized(nn.Module):
    """Goes before a converted class among the bases. It has `qweight` and `weight_scale` in place of `weight`."""

    qweight: Tensor  # (N, K)
    weight_scale: Tensor  # (N, 1)
    bias: Tensor | None
    _weight_dtype: torch.dtype  # what the weight would have now, had it not been quantized
    _transposed: bool  # whether it would be (K, N)

    def forward(self, input: Tensor) -> Tensor:
        own = self._parameters  # quicker than Module.__getattr__
        if "qweight" not in own or "bias" not in own:  # as in a replica of DataParallel, or with a pruned bias
            return quantized_linear(input, self.qweight, self.weight_scale, self.bias)
        return quantized_linear(input, own["qweight"], own["weight_scale"], own["bias"])

    def store(self, qweight: nn.Parameter, weight_scale: nn.Parameter, weight_dtype: torch.dtype) -> None:
        self._parameters.pop("weight", None)
        self.weight_scale, self.qweight, self._weight_dtype = weight_scale, qweight, weight_dtype

    @property
    def weight(self) -> Tensor:
        """Some parents ask for its dtype or multiply by it themselves, and bare 8-bit values would mislead them."""
        q, scale, dtype = self.qweight, self.weight_scale, self._weight_dtype
        if self._transposed:
            q, scale = q.mT, scale.mT

        def dequantized() -> Tensor:
            return (q.float() * scale).to(dtype)

        return dequantized() if torch.compiler.is_compiling() else ReadOnlyWeight(q, dtype, dequantized)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Quantizes a `weight` that is assigned, as RowwiseParallel assigns one."""
        if name == "weight" and param is not None:
            self.store(*quantized_parameters(param, self.qweight.dtype, self._transposed), param.dtype)
        else:
            super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets `.to()` and its kin move the weight and the scales, but not cast them."""

        def effect_on(dtype: torch.dtype) -> Tensor:
            return fn(torch.empty(0, dtype=dtype, device=self.qweight.device))

        def without_casting(tensor: Tensor) -> Tensor:
            if tensor is self.qweight or tensor is self.weight_scale:
                effect = effect_on(tensor.dtype)
                if effect.dtype != tensor.dtype:
                    return tensor.to(effect.device)
            return fn(tensor)

        self._weight_dtype = effect_on(self._weight_dtype).dtype
        return super()._apply(without_casting, recurse)  # type: ignore[no-any-return, no-untyped-call]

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

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        if fault := self._fault_in(state_dict, prefix):
            raise RuntimeError(fault)
        super()._load_from_state_dict(state_dict, prefix, *rest)
