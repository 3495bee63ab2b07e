"""What matmill is measured against. Where there are several ways to do a case, the fastest counts."""

import contextlib
import functools
import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from matmill._cli.bench import cublas
from matmill._ops.activations import ACTIVATIONS
from matmill._plan.operands import SCALE_BLOCK

_PROBE_SIDE, _MOST_SLOWDOWN = 256, 3


class Inputs(NamedTuple):
    a: torch.Tensor
    b: Any  # a tensor, or a packed weight
    keywords: dict[str, Any]  # of matmill's function


Peer = Callable[[Inputs], object]
Peers = dict[str, Callable[[int], object]]  # each takes the number of a set of inputs
PeerMakers = dict[str, Callable[[], Callable[[int], object]]]


@contextlib.contextmanager
def any_error() -> Iterator[None]:
    """Another library's failure may be of any class, and is not to end the run."""
    try:
        yield
    except RuntimeError:
        raise
    except Exception as error:
        raise RuntimeError(repr(error)) from error


def relative_rms(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result.float() - expected).norm() / expected.float().norm())


def _matmul(x: Inputs) -> object:
    return torch.matmul(x.a, x.b)


def _int_mm(x: Inputs) -> object:
    return torch._int_mm(x.a, x.b)


def _addmm_then_gelu(x: Inputs) -> object:
    return F.gelu(torch.addmm(x.keywords["bias"], x.a, x.b), approximate="tanh")


def _addmm_activation(x: Inputs) -> object:
    return torch._addmm_activation(x.keywords["bias"], x.a, x.b, use_gelu=True)


def _addmm(x: Inputs) -> object:
    add = torch.baddbmm if x.a.dim() == 3 else torch.addmm
    return add(x.keywords["c"], x.a, x.b, alpha=x.keywords["alpha"], beta=x.keywords["beta"], out=x.keywords["c"])


def _numpy(x: Inputs) -> object:
    a, b = x.a.numpy(), x.b.numpy()
    if "c" not in x.keywords:
        return np.matmul(a, b)
    c, alpha, beta = x.keywords["c"].numpy(), x.keywords["alpha"], x.keywords["beta"]
    if beta:
        return np.add(c if beta == 1 else beta * c, a @ b if alpha == 1 else alpha * (a @ b), out=c)
    np.matmul(a, b, out=c)
    return c if alpha == 1 else np.multiply(c, alpha, out=c)


def scaled_mm(x: Inputs) -> torch.Tensor:
    return torch._scaled_mm(x.a, x.b, x.keywords["a_scale"], x.keywords["b_scale"], out_dtype=torch.bfloat16)


def for_scaled_mm(x: Inputs) -> Inputs:
    """It always takes scales, and those of 1x128 only transposed. That is done here, and not timed."""
    a_scale, b_scale = (x.keywords.get(name, torch.ones((), device=x.a.device)) for name in ("a_scale", "b_scale"))
    b_scale = b_scale.contiguous() if b_scale.shape[1:] == x.b.shape[1:] else b_scale
    return Inputs(x.a, x.b, {"a_scale": a_scale.t().contiguous().t(), "b_scale": b_scale})


def quantized(x: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """`quantize` in PyTorch's operators, for a matrix of whole blocks."""
    dtype, (m, n) = x.keywords["dtype"], x.a.shape
    rows, columns = (extent or size for extent, size in zip(x.keywords["block"], (m, n), strict=True))
    blocks = x.a.float().view(m // rows, rows, n // columns, columns)
    largest = x.a.new_full((), torch.finfo(dtype).max if dtype.is_floating_point else 127, dtype=torch.float32)
    scale = blocks.abs().amax((1, 3), keepdim=True) / largest
    q = blocks / scale
    return (q if dtype.is_floating_point else q.round_()).to(dtype).view(m, n), scale[:, 0, :, 0]


def dequantized(x: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    if scale is None:
        return x
    for axis in range(-min(x.dim(), scale.dim(), 2), 0):
        if scale.shape[axis] not in (1, x.shape[axis]):
            scale = scale.repeat_interleave(SCALE_BLOCK, axis).narrow(axis, 0, x.shape[axis])
    return x * scale


def _converted(x: Inputs, dtype: torch.dtype) -> Inputs:
    """Copies with the same strides."""

    def copy(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if 0 in value.stride():
            return value.to(dtype)
        return torch.empty_strided(value.shape, value.stride(), dtype=dtype, device=value.device).copy_(value)

    return Inputs(copy(x.a), copy(x.b), {name: copy(value) for name, value in x.keywords.items()})


def _with_epilogue(product: torch.Tensor, keywords: dict[str, Any]) -> torch.Tensor:
    if "c" in keywords:
        product = product.mul_(keywords.get("alpha", 1)).add_(keywords["c"], alpha=keywords.get("beta", 1))
    if keywords.get("bias") is not None:
        product = product.add_(keywords["bias"])
    return ACTIVATIONS[keywords["activation"]].apply(product) if "activation" in keywords else product


def unfused(x: Inputs) -> torch.Tensor:
    """Any call without scales, with the bias in the product where `linear` takes it."""
    bias = x.keywords.get("bias")
    if bias is None or x.b.dim() != 2 or bias.shape != x.b.shape[1:] or bias.dtype != x.a.dtype or "c" in x.keywords:
        return _with_epilogue(torch.matmul(x.a, x.b), x.keywords)
    return _with_epilogue(F.linear(x.a, x.b.mT, bias), x.keywords | {"bias": None})


def reference(x: Inputs) -> torch.Tensor:
    """The result in a wider type, where there is one."""
    narrow = x.a.element_size() <= 2 and (x.a.is_floating_point() or bool({"a_scale", "b_scale"} & x.keywords.keys()))
    wide = torch.float32 if narrow else torch.float64
    a, b = (dequantized(each.to(wide), x.keywords.get(name)) for each, name in ((x.a, "a_scale"), (x.b, "b_scale")))
    return _with_epilogue(torch.matmul(a, b), x.keywords)


def in_8_bits(sets: list[Inputs]) -> Peers:
    if sets[0].a.dtype == torch.int8:
        return {"cuBLAS, without scaling": on_sets(lambda x: cublas.int8_batched(x.a, x.b), sets)}
    return {"torch._scaled_mm": on_sets(scaled_mm, list(map(for_scaled_mm, sets)))}


@functools.cache
def has_fast_cpu_product(dtype: torch.dtype) -> bool:
    """Whether PyTorch's product in this narrow type is worth timing. On some CPUs a large one takes a minute."""

    def seconds(product: Peer, dtype: torch.dtype) -> float:
        x = torch.ones(_PROBE_SIDE, _PROBE_SIDE, dtype=dtype)
        return min(timeit.repeat(lambda: product(Inputs(x, x, {})), number=1, repeat=5))

    if dtype not in (torch.float16, torch.bfloat16, torch.int8):
        return False
    return seconds(_int_mm if dtype == torch.int8 else _matmul, dtype) < _MOST_SLOWDOWN * seconds(
        _matmul, torch.float32
    )


def dense(sets: list[Inputs]) -> Peers:
    peers: dict[str, Peer] = {"torch.addmm": _addmm} if "c" in sets[0].keywords else {"torch.matmul": _matmul}
    if "activation" in sets[0].keywords:
        peers = {"addmm + gelu": _addmm_then_gelu, "torch._addmm_activation": _addmm_activation}
    a, b, keywords = sets[0]
    if not a.is_cpu:
        return in_a_type_of_theirs(peers, sets)
    own = peers if has_fast_cpu_product(a.dtype) else {}
    if own and a.dtype == torch.int8:
        own = {"torch._int_mm": _int_mm} if a.dim() == b.dim() == 2 and not keywords else {}
    with_numpy = peers if "activation" in keywords else peers | {"numpy.matmul": _numpy}
    return in_a_type_of_theirs(with_numpy, sets) | {name: on_sets(peer, sets) for name, peer in own.items()}


def in_a_type_of_theirs(peers: dict[str, Peer], sets: list[Inputs]) -> Peers:
    """Where PyTorch has no product of this type, or only a very slow one, they take float32 copies without scales."""
    a = sets[0].a
    if a.dtype not in (torch.float32, torch.float64) and (a.is_cpu or a.dtype not in (torch.float16, torch.bfloat16)):
        count = -(-len(sets) * a.element_size() // 4) if a.is_cpu else len(sets)  # as many bytes take turns
        wide = [_converted(x, torch.float32) for x in sets[:count]]
        sets = [wide[number % count] for number in range(len(sets))]
        peers = {f"{name} in float32": peer for name, peer in peers.items()}
    return {name: on_sets(peer, sets) for name, peer in peers.items()}


def on_sets(function: Peer, sets: list[Inputs]) -> Callable[[int], object]:
    return lambda number: function(sets[number])
