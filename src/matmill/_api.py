"""The public functions."""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from matmill._calls import parse, run

if TYPE_CHECKING:
    from matmill._plan import Plan

Array = TypeVar("Array", torch.Tensor, np.ndarray[Any, Any])


def _multiply(out: Any, *arguments: Any) -> Any:
    if is_dynamo_compiling():  # break the graph here, and run eagerly
        return torch.compiler.disable(_multiply)(out, *arguments)
    kind, call = parse(*arguments)
    return run(kind, call, out)


def matmul(
    a: Array,
    b: Array,
    *,
    c: Array | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Array | None = None,
    activation: str | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """Returns `activation(alpha * a @ b + beta * c + bias)`, rounded once.

    Shapes are those of `torch.matmul`, with any strides. Sums are float32, or float64 for float64 operands.

    Args:
        a, b: torch tensors or NumPy arrays that share one of float16, bfloat16, float32 and float64.
        c, bias: arrays that broadcast to the result, with its dtype or float32. With `beta=0`, `c` is not read.
        alpha, beta: real numbers. `beta` counts only with `c`.
        activation: None, "relu", "gelu", "gelu_tanh" or "silu".
        out: where to write the result. It may be `c`, or overlap any input.
        out_dtype: the result's dtype, if it is not that of the operands.

    Raises:
        TypeError: for a wrong type. Nothing has been written.
        ValueError: for a wrong shape, device or value. Nothing has been written.
        NotImplementedError: where a gradient, autocast or tracing would be needed.
    """
    result: Array = _multiply(out, a, b, c, alpha, beta, bias, activation, out, out_dtype)
    return result


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """Returns `activation(x @ weight.mT + bias)`, for a weight stored as (N, K). The rules are those of `matmul`."""
    result: Array = _multiply(out, x, weight, None, 1.0, 1.0, bias, activation, out, out_dtype, True)
    return result


def _keywords_of_matmul(function: str, keywords: dict[str, Any]) -> dict[str, Any]:
    known = matmul.__kwdefaults__ or {}
    for name in keywords.keys() - known.keys():
        raise TypeError(f"{function}() has no keyword {name!r}; it takes those of matmul: {', '.join(known)}")
    return keywords


def explain(a: Array, b: Array, **keywords: Any) -> "Plan":
    """Returns the plan that `matmul(a, b, **keywords)` would run, without compiling or running anything.

    A plan is opaque, but for `str(plan)`, which is meant for people, and `plan.backend`.
    """
    from matmill import _planning

    return _planning.explain(parse(a, b, **_keywords_of_matmul("explain", keywords))[1])


def tune(a: Array, b: Array, **keywords: Any) -> "Plan":
    """Times the candidate plans of `matmul(a, b, **keywords)`, and stores and returns the fastest.

    From then on, every process on the same GPU model uses it for products of this kind and about this size. No
    argument is written to. The CPU has one plan for each product, which is returned as it is.
    """
    from matmill import _tuner

    return _tuner.tune(a, b, _keywords_of_matmul("tune", keywords))
