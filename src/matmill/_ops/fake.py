"""Results without data, for meta and fake tensors, whose sizes may be symbols. The native runtime does the checks."""

import itertools
from typing import Any

import torch
from torch import Tensor

from matmill import _native
from matmill._call import arguments, quantization
from matmill._call.arrays import TORCH_DTYPES, Tensors
from matmill._ops.schemas import TENSORS, Product, is_grouped, names, problems, tensors

Axis = int | str  # a batch axis, counted back from -1; or "m", "k" or "n"


def is_one(size: Any) -> bool:
    """A size that depends on data is taken not to be."""
    if type(size) is int:
        return size == 1
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(size == 1)


def is_turned(x: Tensor) -> bool:
    """Whether its columns are contiguous, and its rows are not."""
    strides = x.stride()
    return len(strides) > 1 and is_one(strides[-2]) and not is_one(strides[-1])


def result_axes(p: Product) -> list[Axis]:
    """Of a dense product. A vector's axis is missing."""
    matrix = [axis for axis, x in (("m", p.a), ("n", p.b)) if x.dim() > 1]
    return [*range(2 - max(p.a.dim(), p.b.dim()), 0), *matrix]


def axes(p: Product) -> list[list[Axis]]:
    """For each tensor of a dense product, what its dimensions stand for."""
    batch: list[Axis] = [*range(2 - max(p.a.dim(), p.b.dim()), 0)]
    a, b, result = [*batch, "m", "k"], [*batch, *("nk" if p.linear else "kn")], result_axes(p)
    found: list[list[Axis]] = []
    for x, operand, full in zip(p, (p.a, p.b, None, None, p.a, p.b), (a, b, result, result, a, b), strict=False):
        rank = 0 if x is None else x.dim()
        found.append(["k"] if operand is not None and rank == operand.dim() == 1 else full[len(full) - rank :])
    return found


def result_dtype(p: Product) -> torch.dtype:
    """Checks the product, at the sizes that its symbols had when it was traced."""
    for name, x in zip(names(p), p, strict=False):
        if x is not None and x.device != p.a.device:
            raise ValueError(
                f"{names(p)[0]} is on {p.a.device} and {name} is on {x.device}; move all the tensors to one device"
            )

    def hints(x: Tensor) -> tuple[Any, ...]:
        return tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in x.shape)

    known = all(None not in hints(x) for x in tensors(p))

    def stand_in(name: str, x: Tensor | None) -> Any:
        if x is None:
            return None
        shape = tuple(map(int, hints(x))) if known else (1,) * x.dim()
        return 0, Tensors.code_of(name, x), _native.CPU, shape, shape

    a, b, c, bias, a_scale, b_scale, offsets = map(stand_in, names(p), p[:TENSORS])
    settings = arguments.settings(Tensors, None, p.alpha, p.beta, p.activation, p.out_dtype, p.linear)
    dtype: torch.dtype = TORCH_DTYPES[_native.result((a, b, c, bias, None, a_scale, b_scale, offsets, *settings))[1]]
    return dtype


def result_shape(p: Product) -> list[Any]:
    a, b = p.a.shape, p.b.shape
    k, n = (-1, -2) if p.linear or len(b) == 1 else (-2, -1)
    torch._check_value(a[-1] == b[k], lambda: f"the operands have shapes {a} and {b}, which cannot be multiplied")
    if p.offsets is not None:
        return [*(p.offsets.shape if len(a) == len(b) else ()), a[-2], b[-1]]
    shape: list[Any] = []
    for in_a, in_b in itertools.zip_longest(reversed(a[:-2]), reversed(b[:-2]), fillvalue=1):
        if not is_one(in_a) and not is_one(in_b):
            torch._check_value(in_a == in_b, lambda: f"the operands have shapes {a} and {b}, which do not broadcast")
        shape.insert(0, in_b if is_one(in_a) else in_a)
    return [*shape, *a[-2:-1], *([b[n]] if len(b) > 1 else [])]


def multiply(p: Product) -> Any:
    if not is_grouped(p):
        dtype = result_dtype(p)
        return p.a.new_empty(result_shape(p), dtype=dtype)
    results = []
    for index, each in enumerate(problems(p)):
        try:
            for name, x in (("a", each.a), ("b", each.b)):
                if x.dim() != 2:
                    raise ValueError(f"{name} has shape {tuple(x.shape)}, but must be a matrix")
            results.append(multiply(each))
        except (TypeError, ValueError) as error:
            raise type(error)(f"problem {index}: {error}") from None
    return results


def check_quantize(x: Tensor, dtype: Any, rows: int | None = 1, columns: int | None = None, *_: Any) -> None:
    quantization.check(Tensors, x, dtype, (rows, columns))


def quantize(x: Tensor, dtype: Any, rows: int | None = 1, columns: int | None = None, *_: Any) -> tuple[Any, Any]:
    check_quantize(x, dtype, rows, columns)
    scale_shape = quantization.scale_shape(x.shape, (rows, columns))
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(scale_shape, dtype=torch.float32)
