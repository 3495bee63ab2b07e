"""The three layers that the benchmark measures: a gated block, experts, and a head with its loss."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import matmill
from matmill._cli.bench.layer_case import Layer, Way

_LEAST_ROUTINGS = 8  # of few tokens, whose time depends on how many experts they happen to reach


class _Block(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(hidden, inner, bias=False), nn.Linear(hidden, inner, bias=False)
        self.down = nn.Linear(inner, hidden, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down(F.silu(self.gate(x)) * self.up(x))


@dataclass(frozen=True)
class GatedBlock(Layer):
    """From K features to N, and back."""

    def __str__(self) -> str:
        return f"gated {self.k}x{self.n}, {self._tail}"

    @property
    def weights_for_a_token(self) -> int:
        return 3 * self.n * self.k

    def module(self) -> nn.Module:
        return _Block(self.k, self.n)

    def ways(self) -> dict[str, Way]:
        def functions(block: _Block, x: Tensor) -> Any:
            return matmill.linear(matmill.gated_linear(x, block.gate.weight, block.up.weight), block.down.weight)

        def separate(block: _Block, x: Tensor) -> Any:
            g, u = matmill.linear(x, block.gate.weight), matmill.linear(x, block.up.weight)
            return matmill.linear(F.silu(g) * u, block.down.weight)

        return {"functions": functions, "separate": separate}


class _Parent(nn.Module):
    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        return self.experts(x, ids, weights)


def _fused_experts(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    gate, up = module.experts.gate_up_proj.chunk(2, 1)
    return matmill.experts(x, ids, weights, gate, up, module.experts.down_proj)


def _separate_experts(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    gate_up, down = module.experts.gate_up_proj, module.experts.down_proj
    sorted_ids, order = ids.flatten().sort()
    offsets = torch.searchsorted(sorted_ids, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    g, u = matmill.ragged_matmul(x[order // ids.shape[1]], gate_up.mT, offsets).chunk(2, -1)
    rows = matmill.ragged_matmul(F.silu(g) * u, down.mT, offsets)[order.argsort()]
    return (rows.unflatten(0, ids.shape) * weights[..., None]).sum(1)


@dataclass(frozen=True)
class ExpertLayer(Layer):
    """`batch` gated blocks, of which each token takes `per_token` at random. PyTorch's is that of transformers."""

    per_token: int = 1

    def __str__(self) -> str:
        return f"{self.per_token} of {self.batch} experts {self.k}x{self.n}, {self._tail}"

    @property
    def weights_for_a_token(self) -> int:
        return 3 * self.n * self.k * self.per_token

    @property
    def weights_read(self) -> int:
        """On average."""
        return round(3 * self.n * self.k * self.batch * (1 - (1 - self.per_token / self.batch) ** self.m))

    def module(self) -> nn.Module:
        try:
            from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts
        except ImportError as error:
            raise RuntimeError(f"it needs transformers 5: pip install --upgrade transformers ({error})") from None
        sizes = {"hidden_size": self.k, "moe_intermediate_size": self.n, "num_experts": self.batch}
        config = Qwen3MoeConfig(**sizes, num_experts_per_tok=self.per_token, experts_implementation="grouped_mm")
        return _Parent(Qwen3MoeExperts(config))

    def arguments(self, device: torch.device) -> tuple[Tensor, ...]:
        scores, ids = torch.randn(self.m, self.batch, device=device).topk(self.per_token)
        return ids, scores.softmax(-1).to(getattr(torch, self.dtype))

    def _set_count(self, device: torch.device) -> int:
        is_by_chance = self.m * self.per_token < 16 * self.batch and not self.gradients
        return max(super()._set_count(device), _LEAST_ROUTINGS if is_by_chance else 1)

    def reference(self, module: Any, *arguments: Tensor) -> Any:
        (x, ids, weights), experts = arguments, module.experts
        y = torch.zeros_like(x)
        for number, (gate_up, down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
            tokens, places = torch.where(ids == number)
            g, u = F.linear(x[tokens], gate_up).chunk(2, -1)
            y.index_add_(0, tokens, F.linear(F.silu(g) * u, down) * weights[tokens, places, None])
        return y

    def ways(self) -> dict[str, Way]:
        return {"functions": _fused_experts, "separate": _separate_experts}


class _Head(nn.Module):
    def __init__(self, hidden: int, vocabulary: int) -> None:
        super().__init__()
        self.head = nn.Linear(hidden, vocabulary, bias=False)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(self.head(x).float(), target)


def _liger(module: _Head, x: Tensor, target: Tensor) -> Any:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(x, module.head.weight, target)


def _separate_loss(module: _Head, x: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(matmill.linear(x, module.head.weight).float(), target)


@dataclass(frozen=True)
class Loss(Layer):
    """The mean cross-entropy over a vocabulary of N."""

    against: tuple[str, ...] = ("eager", "compiled", "liger")
    gain = 3  # with flatter logits, the softmax is too small a part of the gradients for their check to see it

    def __str__(self) -> str:
        return f"loss {self.k}x{self.n}, {self._tail}"

    @property
    def weights_for_a_token(self) -> int:
        return self.n * self.k

    def module(self) -> nn.Module:
        return _Head(self.k, self.n)

    def arguments(self, device: torch.device) -> tuple[Tensor, ...]:
        return (torch.randint(self.n, (self.m,), device=device),)

    def _dy(self, device: torch.device) -> None:
        return None

    def on_matmill(self, module: Any, *arguments: Tensor) -> Any:
        x, target = arguments
        return matmill.linear_cross_entropy(x, module.head.weight, target)

    def ways(self) -> dict[str, Way]:
        return {"liger": _liger, "separate": _separate_loss}
