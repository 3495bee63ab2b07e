"""The public functions."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from numpy import ndarray
from torch.compiler import is_dynamo_compiling

from matmill import _ops
from matmill._call import lists, offload, quantization, runtime
from matmill._call.call import Call
from matmill._call.dispatch import dispatch_level
from matmill._call.offsets import int32_offsets
from matmill._call.prepared import PreparedList
from matmill._fused import entries
from matmill._fused.layer import Gating, weight_of
from matmill._fused.loss import cross_entropy
from matmill._options import BACKEND, passed
from matmill._packed.weight import PackedWeight
from matmill._torch_internals import disable_autocast

if TYPE_CHECKING:
    from matmill._plan.plan import Plan

Array = TypeVar("Array", torch.Tensor, ndarray[Any, Any])


def _multiply_elsewhere(function: Callable[[Call], Any], call: Call) -> Any:
    """NumPy arrays leave a graph of torch.compile, which breaks here, and go to any device that the options name."""
    if is_dynamo_compiling():
        return torch.compiler.disable(function)(call)
    with disable_autocast():
        return offload.to_array(function(offload.with_tensors(call)), call.out)


def _multiply(call: Call) -> Any:
    if level := dispatch_level(call):
        return _ops.multiply(call, level)
    if isinstance(call.a, ndarray) and (is_dynamo_compiling() or offload.device()):
        return _multiply_elsewhere(_multiply, call)
    return runtime.multiply(call)


def _multiply_lists(call: Call) -> Any:
    first = call.a[0] if isinstance(call.a, (list, tuple)) and call.a else None
    if dispatch_level((first,)):
        return _ops.multiply_lists(call)
    if isinstance(first, ndarray) and (is_dynamo_compiling() or offload.device()):
        return _multiply_elsewhere(_multiply_lists, call)
    try:
        return lists.multiply(call, torch_has_seen_it=False)
    except lists.NeedsTorchError:
        pass
    return _ops.multiply_lists(call)


def matmul(
    a: Array,
    b: Array | PackedWeight,
    *,
    c: Array | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Array | None = None,
    activation: str | None = None,
    a_scale: Array | None = None,
    b_scale: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """Returns `activation(alpha * (a * a_scale) @ (b * b_scale) + beta * c + bias)`, rounded once.

    Shapes are those of `torch.matmul`, with any strides. Sums are float32; float64 for float64, int32 for integers.
    Like it, this has gradients, follows autocast, takes DTensors, and works under torch.compile and torch.func.

    Args:
        a, b: torch tensors or NumPy arrays that share one of float16, bfloat16, float32, float64, int8 and int32,
            or are each float8. `b` may be the `mT` of a packed weight, if `a` is float16, bfloat16 or float32.
        c, bias: arrays that broadcast to the result, with its dtype or float32. With `beta=0`, `c` is not read.
        alpha, beta: real numbers. `beta` counts only with `c`.
        activation: None, or the name of one, such as "relu", "gelu", "gelu_tanh" or "silu".
        a_scale, b_scale: float32 scales of int8 or float8 operands, oriented like them. Each of the last two
            dimensions is 1, the operand's length, or ceil(length / 128) for blocks; along K only 1 or blocks.
        out: where to write the result. It may be `c`, or overlap any input.
        out_dtype: the result's dtype. By default that of the operands, but int32 for int8 without scales,
            and bfloat16 for int8 with scales and for float8.

    Raises:
        TypeError: for a wrong type. Nothing has been written.
        ValueError: for a wrong shape, device or value. Nothing has been written.
        NotImplementedError: for a gradient of an 8-bit operand or a scale, through an integer result, or with `out`.
    """
    if type(b) is PackedWeight:
        return _multiply(b._product(False, a, bias, activation, a_scale, b_scale, out, out_dtype, None, c, alpha, beta))
    return _multiply(Call(
        a, b, c=c, alpha=alpha, beta=beta, bias=bias, activation=activation, a_scale=a_scale, b_scale=b_scale,
        out=out, out_dtype=out_dtype, options=passed(),
    ))  # fmt: skip


def linear(
    x: Array,
    weight: Array | PackedWeight,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    x_scale: Array | None = None,
    weight_scale: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """Returns `activation(x @ weight.mT + bias)`, for a weight stored as (N, K).

    The rules are those of `matmul`, with `weight_scale` oriented like `weight`. The weight may be packed.
    """
    if type(weight) is PackedWeight:
        return _multiply(weight._product(True, x, bias, activation, x_scale, weight_scale, out, out_dtype))
    return _multiply(Call(
        x, weight, bias=bias, activation=activation, a_scale=x_scale, b_scale=weight_scale, out=out,
        out_dtype=out_dtype, linear=True, options=passed(),
    ))  # fmt: skip


def grouped_matmul(
    a: Sequence[Array],
    b: Sequence[Array],
    *,
    c: Sequence[Array] | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Sequence[Array] | None = None,
    activation: str | None = None,
    a_scale: Sequence[Array] | None = None,
    b_scale: Sequence[Array] | None = None,
    out: Sequence[Array] | None = None,
    out_dtype: Any = None,
) -> list[Array]:
    """Returns `matmul` of each pair of matrices `a[i]` and `b[i]`, computed together.

    Each array argument is a list or a tuple with one item for each problem, which has its own sizes and strides. The
    types, the device, `alpha`, `beta` and `activation` are one for all. Every input is read before any `out` that
    overlaps it is written. An error names the problem's index, and nothing has been written.
    """
    return _multiply_lists(Call(
        a, b, c=c, alpha=alpha, beta=beta, bias=bias, activation=activation, a_scale=a_scale, b_scale=b_scale,
        out=out, out_dtype=out_dtype, options=passed(),
    ))  # fmt: skip


def prepare_grouped(
    a: Sequence[torch.Tensor], b: Sequence[torch.Tensor], *, out: Sequence[torch.Tensor], **keywords: Any
) -> Callable[[], Sequence[torch.Tensor]]:
    """Checks and plans a call of `grouped_matmul`, whose keywords it takes. Returns a function that runs it.

    That function computes `out` from what the tensors hold then, on the current stream, and returns it. It keeps the
    tensors alive, has the options that hold now, and has no gradients. Preparing writes nothing, and may synchronise.
    """
    if is_dynamo_compiling():
        return torch.compiler.disable(prepare_grouped)(a, b, out=out, **keywords)
    if unknown := keywords.keys() - grouped_matmul.__kwdefaults__.keys():  # type: ignore[union-attr]
        raise TypeError(f"prepare_grouped() got an unexpected keyword argument {min(unknown)!r}")
    return PreparedList(Call(a, b, out=out, **keywords, options=passed()))


def ragged_matmul(
    a: Array,
    b: Array | PackedWeight,
    offsets: Array,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    a_scale: Array | None = None,
    b_scale: Array | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """Multiplies G groups that lie one after another along an axis of length T, as a mixture of experts does.

        (T, K) @ (G, K, N) -> (T, N)      splits the rows
        (M, T) @ (T, N)    -> (G, M, N)   splits the sum
        (G, M, K) @ (K, T) -> (M, T)      splits the columns

    Rows or columns past the last offset are zero, whatever the epilogue. The other rules are those of `matmul`.

    Args:
        b: in the first form, it may be the `mT` of a packed weight of (G, N, K).
        offsets: the cumulative end of each group: integers, on the operands' device. A GPU reads them without
            synchronising, and clamps any that fall or exceed T; the CPU raises ValueError for those. Any type but int32
            is converted in each call.
        bias: (G, N), in the first form only.
        a_scale, b_scale: with a leading G where the operand has one. Blocks cannot lie along a ragged sum.
    """
    if type(b) is PackedWeight:
        offsets = int32_offsets(None, b, offsets)
        return _multiply(b._product(False, a, bias, activation, a_scale, b_scale, out, out_dtype, offsets))
    offsets = int32_offsets(a, b, offsets)
    return _multiply(Call(
        a, b, offsets=offsets, bias=bias, activation=activation, a_scale=a_scale, b_scale=b_scale, out=out,
        out_dtype=out_dtype, options=passed(),
    ))  # fmt: skip


def gated_linear(
    x: torch.Tensor,
    gate: torch.Tensor | PackedWeight,
    up: torch.Tensor | PackedWeight,
    *,
    gate_bias: torch.Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    activation: str | None = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Returns `activation(g) * u`, with `g = linear(x, gate, gate_bias)` and `u = linear(x, up, up_bias)`.

    In full it is `activation(alpha * min(g, limit)) / alpha * (clamp(u, -limit, limit) + up_offset)`. One kernel
    computes it, and rounds once. It has first derivatives, and otherwise follows the rules of `linear`.

    Args:
        x: (..., H), of float16, bfloat16, float32 or float64.
        gate, up: (I, H), both tensors with any strides, or both packed in one format.
        gate_bias, up_bias: (I,), with the dtype of `x` or float32.
    """
    return entries.gated_linear(
        x, weight_of("gate", gate, gate_bias), weight_of("up", up, up_bias),
        Gating(activation, limit, alpha, up_offset), out_dtype,
    )  # fmt: skip


def experts(
    x: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    gate: torch.Tensor | PackedWeight,
    up: torch.Tensor | PackedWeight,
    down: torch.Tensor | PackedWeight,
    *,
    gate_bias: torch.Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    activation: str | None = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> torch.Tensor:
    """Returns a mixture of gated experts, without synchronising with the host.

    Row t is the sum over j of `expert_weights[t, j] * linear(gated_linear(x[t], gate[e], up[e]), down[e])`, with
    `e = expert_ids[t, j]`. The other rules are those of `gated_linear`.

    Args:
        x: (T, H).
        expert_ids: (T, k), int32 or int64. They may repeat within a row, and one outside 0 to E - 1 is skipped.
        expert_weights: (T, k), with the dtype of `x` or float32.
        gate, up, down: (E, I, H), (E, I, H) and (E, H, I). `down` may be packed or not, whatever the others are.
        gate_bias, up_bias, down_bias: (E, I), (E, I) and (E, H).
    """
    return entries.experts(
        x, expert_ids, expert_weights, weight_of("gate", gate, gate_bias), weight_of("up", up, up_bias),
        weight_of("down", down, down_bias), Gating(activation, limit, alpha, up_offset),
    )  # fmt: skip


def quantize(x: Array, dtype: Any, block: tuple[int | None, int | None] = (1, None)) -> tuple[Array, Array]:
    """Returns `(q, scale)`, with `q * scale` close to `x` once each scale is repeated over its block.

    A block's scale is its largest magnitude over the largest value of `dtype`, but at least 2^-126, and `q` is
    `x / scale`, rounded to nearest even. Both are new and contiguous, and `matmul` and `linear` take them as they are.

    Args:
        x: a torch tensor or NumPy array of float16, bfloat16, float32 or float64, with any strides.
        dtype: int8, float8_e4m3fn or float8_e5m2.
        block: how many rows and columns of the last two dimensions share a scale: 1, 128, or None for all.
    """
    if level := dispatch_level((x,)):
        return _ops.quantize(x, dtype, block, level)
    if isinstance(x, ndarray) and is_dynamo_compiling():
        return torch.compiler.disable(quantize)(x, dtype, block)
    if isinstance(x, ndarray) and offload.device():
        return offload.to_array(quantize(offload.to_tensor("x", x), offload.to_torch_dtype(dtype), block))
    return quantization.quantize(x, dtype, block, passed()[BACKEND])


def linear_cross_entropy(
    x: torch.Tensor,
    weight: torch.Tensor | PackedWeight,
    target: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> torch.Tensor:
    """Returns `F.cross_entropy` of the logits `z = linear(x, weight, bias)`, of which it holds only a chunk at a time.

    The loss is float32, or float64 for float64. It has first derivatives, for every tensor but `target`.

    Args:
        x, weight, bias: (..., H), (V, H) and (V,). The weight may be packed.
        target: (...), int64. Each is a class or `ignore_index`. Any other raises on the CPU, and gives NaN on a GPU.
        reduction, ignore_index, label_smoothing: as for `F.cross_entropy`.
        softcap: if given, the logits are `softcap * tanh(z / softcap)`.
    """
    if type(weight) is PackedWeight:
        product = weight._product(True, x, bias)
    else:
        product = Call(x, weight, bias=bias, linear=True, options=passed())
    return cross_entropy(product, target, reduction, ignore_index, label_smoothing, softcap)


def _call_of_matmul(function: str, a: Any, b: Any, keywords: dict[str, Any]) -> Call:
    known = matmul.__kwdefaults__ or {}
    for name in keywords.keys() - known.keys():
        raise TypeError(f"{function}() has no keyword {name!r}; it takes those of matmul: {', '.join(known)}")
    if type(b) is PackedWeight:
        return b._product(False, a, **keywords)
    call = Call(a, b, **keywords, options=passed())
    return offload.with_tensors(call) if isinstance(a, ndarray) and offload.device() else call


def explain(a: Array, b: Array | PackedWeight, **keywords: Any) -> "Plan":
    """Returns the plan that `matmul(a, b, **keywords)` would run, without compiling or running anything.

    A plan is opaque, but for `str(plan)`, which is meant for people, and `plan.backend`.
    """
    from matmill._call.explain import explain

    return explain(_call_of_matmul("explain", a, b, keywords))


def tune(a: Array, b: Array | PackedWeight, **keywords: Any) -> "Plan":
    """Times the candidate plans of `matmul(a, b, **keywords)`, and stores and returns the fastest.

    From then on, every process on the same GPU model uses it for products of this kind and about this size. No
    argument is written to. Only NVIDIA GPUs are tuned: elsewhere the default plan is returned.
    """
    from matmill._tuner import tuner

    return tuner.tune(_call_of_matmul("tune", a, b, keywords))
