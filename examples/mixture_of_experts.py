"""Trains a small top-2 mixture-of-experts layer twice: with matmill.ragged_matmul, and with a loop in PyTorch.

    python examples/mixture_of_experts.py

The two start from the same weights, and their losses must stay together.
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
        self.up = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5)
        self.bias = nn.Parameter(torch.zeros(EXPERTS, HIDDEN))
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / HIDDEN**0.5)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the numbers of each token's two experts."""
        scores, experts = self.router(x).topk(2)
        return scores.softmax(-1), experts


def with_matmill(layer: Mixture, x: Tensor) -> Tensor:
    """Nothing here waits for the GPU: the offsets are made and read on it."""
    weights, experts = layer.route(x)
    sorted_experts, order = experts.flatten().sort()
    offsets = torch.searchsorted(sorted_experts, torch.arange(EXPERTS, device=x.device), right=True, out_int32=True)
    hidden = matmill.ragged_matmul(x[order // 2], layer.up.mT, offsets, bias=layer.bias, activation="silu")
    rows = matmill.ragged_matmul(hidden, layer.down.mT, offsets)
    return torch.zeros_like(x).index_add(0, order // 2, rows * weights.flatten()[order, None])


def with_a_loop(layer: Mixture, x: Tensor) -> Tensor:
    (weights, experts), y = layer.route(x), torch.zeros_like(x)
    for expert in range(EXPERTS):
        tokens, places = torch.where(experts == expert)
        rows = F.linear(F.silu(F.linear(x[tokens], layer.up[expert], layer.bias[expert])), layer.down[expert])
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
