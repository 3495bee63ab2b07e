"""What the arguments of a fused layer must be. torch.compile traces these checks, so its errors are the eager ones."""

from typing import Any

import torch
from torch import Tensor, strided

from matmill._call import arguments
from matmill._call.arrays import Tensors
from matmill._call.call import Call
from matmill._call.decoding import WIDE_FLOATS
from matmill._fused.layer import (
    EXPERTS,
    GATED,
    GRADIENT_PLACES,
    HALVES,
    INTERLEAVED,
    TENSOR_NAMES,
    Gating,
    Layer,
    Weight,
    hidden_size,
    is_eight_bit,
    tensors,
)

FLOATS = (*WIDE_FLOATS, torch.float64)
MOST_ASSIGNMENTS, MOST_EXPERTS = 2**30, 2**20  # the limits of a ragged product
_FLOAT_NAMES = "float16, bfloat16, float32 or float64"
_EIGHT_BITS = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def check_dense(name: str, x: Any, device: Any = None) -> None:
    if not isinstance(x, Tensor) or x.layout is not strided or x.is_nested:
        if name in ("gate", "up", "down", "weight") and not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, but must be a torch.Tensor or a packed weight")
        Tensors.check_dense(name, x)
    if device is not None and x.device != device:
        raise ValueError(f"x is on {device} and {name} is on {x.device}; move all the tensors to one device")


def checked_gating(gating: Gating) -> Gating:
    """With floats for its numbers."""
    activation, limit, alpha, offset, joined = gating
    if type(activation) is not str or activation not in arguments.ACTIVATIONS:
        arguments.checked_settings(Call(activation=activation), Tensors)
    if type(alpha) is not float or type(offset) is not float or not (limit is None or type(limit) is float):
        limit = None if limit is None else arguments.number("limit", limit)
        alpha, offset = arguments.number("alpha", alpha), arguments.number("up_offset", offset)
        gating = Gating(activation, limit, alpha, offset, joined)
    if limit is not None and not limit >= 0:
        raise ValueError(f"limit is {limit}, but must be None or at least 0")
    if not 2.0**-64 <= abs(alpha) <= 2.0**64:
        raise ValueError(f"alpha is {alpha}, but must be from 2^-64 to 2^64 in size, as it divides the activation")
    if not abs(offset) <= 2.0**64:
        raise ValueError(f"up_offset is {offset}, but must be at most 2^64 in size")
    if joined not in (None, HALVES, INTERLEAVED):
        raise ValueError(f"joined is {joined!r}, but must be None, {HALVES!r} or {INTERLEAVED!r}")
    return gating


def _shape(weight: Weight) -> tuple[Any, ...]:
    shape = weight.values.shape
    return tuple(shape) if weight.format is None else (*shape[:-1], weight.in_features)


def checked_shape(name: str, weight: Weight, x: Tensor, rank: int) -> tuple[Any, ...]:
    """Checks a weight against x, but for its sizes, which it returns."""
    values, dtype = weight.values, x.dtype
    check_dense(name, values, x.device)
    if weight.format is not None:
        if dtype is torch.float64:
            raise TypeError(f"x has dtype {dtype}, but {name} is packed, and takes float16, bfloat16 or float32")
    elif weight.scales is not None:
        if values.dtype not in _EIGHT_BITS:
            raise TypeError(f"{name} has scales and dtype {values.dtype}, but only int8 and float8 take scales")
        if weight.scales.dtype is not torch.float32:
            raise TypeError(
                f"the scales of {name} have been cast to {weight.scales.dtype}, but must be float32; if by FSDP's "
                "mixed precision, leave param_dtype unset, or put the weight and its scales in ignored_params"
            )
    elif values.dtype is not dtype:
        raise TypeError(
            f"x has dtype {dtype} and {name} has dtype {values.dtype}; convert one, so that both have the same dtype"
        )
    shape = _shape(weight)
    if len(shape) != rank:
        wanted = "(outputs, inputs)" if rank == 2 else "(experts, outputs, inputs)"
        raise ValueError(f"{name} has shape {shape}, but must be {wanted}")
    return shape


def check_bias(name: str, weight: Weight, x: Tensor, out_dtype: Any = None) -> None:
    if (bias := weight.bias) is None:
        return
    check_dense(f"{name}_bias", bias, x.device)
    if bias.dtype not in (FLOATS if is_eight_bit(weight) else (x.dtype, torch.float32, out_dtype)):
        raise TypeError(f"{name}_bias has dtype {bias.dtype}, but must have that of x ({x.dtype}) or float32")
    if bias.shape != weight.values.shape[:-1]:
        shape = _shape(weight)
        raise ValueError(f"{name}_bias has shape {tuple(bias.shape)}, but {name} of {shape} needs {shape[:-1]}")


def _kind(weight: Weight) -> str:
    if weight.format is not None:
        return f"packed as {weight.format!r} in groups of {weight.group_size}"
    return "a tensor" if weight.scales is None else f"quantized to {weight.values.dtype}"


def _check_up(layer: Layer, shape: tuple[Any, ...]) -> None:
    gate, up = layer.gate, layer.up
    if layer.gating.joined is not None:
        if shape[-2] % 2 or up.values is not None or up.bias is not None:
            raise ValueError(f"gate has shape {shape}, but a joined one needs an even number of rows, and no up")
        return
    own = checked_shape("up", up, layer.x, len(shape))
    is_same_kind = gate.values.dtype is up.values.dtype and (gate.format is None) == (up.format is None)
    if is_same_kind and own != shape:
        raise ValueError(f"gate has shape {shape} and up has shape {own}, but they must have the same")
    if not is_same_kind or gate.format != up.format or gate.group_size != up.group_size:
        error = ValueError if is_same_kind else TypeError
        raise error(f"gate is {_kind(gate)} and up is {_kind(up)}, but they must be of one kind")


def check_input(x: Any) -> None:
    check_dense("x", x)
    if x.dtype not in FLOATS:
        raise TypeError(f"x has dtype {x.dtype}, but must be {_FLOAT_NAMES}")
    if x.dim() == 0:
        raise ValueError("x has shape (), but needs at least one dimension")


def check_inputs_of(name: str, shape: tuple[Any, ...], x: Tensor) -> None:
    if x.shape[-1] != shape[-1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and {name} has shape {shape}, but their last dimensions must be equal"
        )


def check_routing(x: Tensor, ids: Any, weights: Any, experts: Any) -> None:
    if x.dim() != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}, but must be (tokens, features); pass x.flatten(0, -2)")
    check_dense("expert_ids", ids, x.device)
    check_dense("expert_weights", weights, x.device)
    if ids.dtype is not torch.int64 and ids.dtype is not torch.int32:
        raise TypeError(f"expert_ids has dtype {ids.dtype}, but must be int32 or int64")
    if weights.dtype is not x.dtype and weights.dtype is not torch.float32:
        raise TypeError(f"expert_weights has dtype {weights.dtype}, but must have that of x ({x.dtype}) or float32")
    shape = ids.shape
    if len(shape) != 2 or shape[0] != x.shape[0]:
        raise ValueError(
            f"expert_ids has shape {tuple(shape)}, but must be (tokens, choices), for x of {tuple(x.shape)}"
        )
    if weights.shape != shape:
        raise ValueError(
            f"expert_weights has shape {tuple(weights.shape)}, but must have that of expert_ids, {tuple(shape)}"
        )
    if torch.compiler.is_compiling():  # a limit would narrow the range of a dynamic size
        return
    if type(count := ids.numel()) is int and count > MOST_ASSIGNMENTS:
        raise ValueError(f"expert_ids has shape {tuple(shape)}, but may have at most 2^30 elements")
    if type(experts) is int and experts > MOST_EXPERTS:
        raise ValueError(f"gate has {experts} experts, but there may be at most 2^20")


def check(layer: Layer) -> None:
    kind, x, out_dtype = layer.kind, layer.x, layer.out_dtype
    check_input(x)
    if out_dtype is not None and not (isinstance(out_dtype, torch.dtype) and out_dtype in FLOATS):
        raise TypeError(f"out_dtype is {out_dtype!r}, but must be torch.{_FLOAT_NAMES}")
    shape = checked_shape("gate", layer.gate, x, 3 if kind == EXPERTS else 2)
    _check_up(layer, shape)
    if kind == EXPERTS:
        check_routing(x, layer.expert_ids, layer.expert_weights, shape[0])
    check_inputs_of("gate", shape, x)
    check_bias("gate", layer.gate, x, out_dtype)
    check_bias("up", layer.up, x, out_dtype)
    if kind == GATED:
        return
    own = checked_shape("down", layer.down, x, len(shape))
    wanted = (shape[0], shape[2], hidden_size(layer)) if kind == EXPERTS else (own[0], hidden_size(layer))
    if own != wanted:
        raise ValueError(f"down has shape {own}, but must be {wanted}, as gate has shape {shape}")
    check_bias("down", layer.down, x)


def check_differentiable(layer: Layer) -> None:
    """Refuses a gradient by a tensor that has none."""
    for place, x in enumerate(tensors(layer)):
        if x is not None and x.requires_grad and (place not in GRADIENT_PLACES or x.itemsize == 1):
            raise NotImplementedError(
                f"{TENSOR_NAMES[place]} needs a gradient, which a quantized weight does not have; detach it"
            )
