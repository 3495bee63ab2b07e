"""Trains a small top-2 mixture-of-experts layer twice: with matmill.experts, and with a loop in PyTorch.

    python examples/mixture_of_experts.py

The two start from the same weights, and their losses must stay together. For a model of transformers,
matmill.nn.convert(model) makes this call by itself: see docs/experts.md.
"""

import copy
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import matmill

EXPERTS, WIDTH, HIDDEN, TOKENS, STEPS = 8, 64, 128, 512, 60
TOLERANCE = 0.01  # of a loss; rounding can send a token to another expert


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.gate = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5)
        self.up = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5)
        self.up_bias = nn.Parameter(torch.ones(EXPERTS, HIDDEN))
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / HIDDEN**0.5)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the numbers of each token's two experts."""
        scores, experts = self.router(x).topk(2)
        return scores.softmax(-1), experts


def with_matmill(layer: Mixture, x: Tensor) -> Tensor:
    """Nothing here waits for the GPU: the tokens are sorted by expert on it."""
    weights, experts = layer.route(x)
    return matmill.experts(x, experts, weights, layer.gate, layer.up, layer.down, up_bias=layer.up_bias)


def with_a_loop(layer: Mixture, x: Tensor) -> Tensor:
    (weights, experts), y = layer.route(x), torch.zeros_like(x)
    for expert in range(EXPERTS):
        tokens, places = torch.where(experts == expert)
        gate, up = F.linear(x[tokens], layer.gate[expert]), F.linear(x[tokens], layer.up[expert], layer.up_bias[expert])
        rows = F.linear(F.silu(gate) * up, layer.down[expert])
        y = y.index_add(0, tokens, rows * weights[tokens, places, None])
    return y


def train(forward: Callable[[Mixture, Tensor], Tensor], layer: Mixture, batches: Tensor, targets: Tensor) -> Tensor:
    optimizer, losses = torch.optim.Adam(layer.parameters(), lr=3e-3), []
    for x, target in zip(batches, targets, strict=True):
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
            loss = F.mse_loss(forward(layer, x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer, batches = Mixture().to(device), torch.randn(STEPS, TOKENS, WIDTH, device=device)
    targets = torch.tanh(batches @ torch.randn(WIDTH, WIDTH, device=device) / WIDTH**0.5)
    ours, theirs = (train(forward, copy.deepcopy(layer), batches, targets) for forward in (with_matmill, with_a_loop))
    print("step  matmill   PyTorch")
    for step in (*range(0, STEPS, 10), STEPS - 1):
        print(f"{step:4}  {ours[step]:.5f}   {theirs[step]:.5f}")
    difference = float((ours / theirs - 1).abs().max())
    print(f"On {device}, the losses differ by at most {difference:.1e} of their size.")
    if not (difference < TOLERANCE and ours[-1] < ours[0] / 2):
        sys.exit("They should have fallen together.")


if __name__ == "__main__":
    main()
