"""What matmill is measured against. Where there are several ways to do a case, the fastest counts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from matmill._bench.cases import Case, Inputs

Peer = Callable[[Inputs], object]


def _matmul(x: Inputs) -> object:
    return torch.matmul(x.a, x.b)


def _addmm_then_gelu(x: Inputs) -> object:
    return F.gelu(torch.addmm(x.keywords["bias"], x.a, x.b), approximate="tanh")


def _addmm_activation(x: Inputs) -> object:
    return torch._addmm_activation(x.keywords["bias"], x.a, x.b, use_gelu=True)


def _addmm(x: Inputs) -> object:
    add = torch.baddbmm if x.a.dim() == 3 else torch.addmm
    return add(x.keywords["c"], x.a, x.b, alpha=x.keywords["alpha"], beta=x.keywords["beta"], out=x.keywords["c"])


def _numpy(x: Inputs) -> object:
    a, b = x.a.numpy(), x.b.numpy()
    if not x.keywords:
        return np.matmul(a, b)
    c, alpha, beta = x.keywords["c"].numpy(), x.keywords["alpha"], x.keywords["beta"]
    if beta:
        return np.add(c if beta == 1 else beta * c, a @ b if alpha == 1 else alpha * (a @ b), out=c)
    np.matmul(a, b, out=c)
    return c if alpha == 1 else np.multiply(c, alpha, out=c)


def converted(x: Inputs, dtype: torch.dtype) -> Inputs:
    """Copies with the same strides."""

    def copy(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=dtype, device=value.device).copy_(value)

    return Inputs(copy(x.a), copy(x.b), {name: copy(value) for name, value in x.keywords.items()})


def reference(x: Inputs) -> torch.Tensor:
    """The result in a wider type, where there is one."""
    narrow = x.a.is_floating_point() and x.a.element_size() <= 2
    a, b, keywords = converted(x, torch.float32 if narrow else torch.float64)
    result = torch.matmul(a, b)
    if "c" in keywords:
        return keywords["alpha"] * result + keywords["beta"] * keywords["c"]  # type: ignore[no-any-return]
    return F.gelu(result.add_(keywords["bias"]), approximate="tanh") if keywords else result


def peers_of(case: Case, sets: list[Inputs]) -> dict[str, Callable[[int], object]]:
    """Each takes the number of a set of inputs.

    Where PyTorch has no product of this type, or on the CPU one that can take minutes, they work on float32 copies.
    """
    on_cpu = sets[0].a.device.type == "cpu"
    peers: dict[str, Peer] = {"torch.addmm": _addmm} if case.factors else {"torch.matmul": _matmul}
    if case.fused:
        peers = {"addmm + gelu": _addmm_then_gelu, "torch._addmm_activation": _addmm_activation}
    elif on_cpu:
        peers["numpy.matmul"] = _numpy
    if case.dtype not in ("float32", "float64") and (on_cpu or not case.dtype.endswith("float16")):
        sets = [converted(x, torch.float32) for x in sets]
        peers = {f"{name} in float32": peer for name, peer in peers.items()}
    return {name: on_sets(peer, sets) for name, peer in peers.items()}


def on_sets(function: Peer, sets: list[Inputs]) -> Callable[[int], object]:
    return lambda number: function(sets[number])
