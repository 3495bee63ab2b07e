"""Quantizes one linear layer in four ways, and reports the error and the speed of each against PyTorch's bfloat16.

    python examples/quantized_layer.py [ROWS]

The weight is quantized once. The activations are quantized in every call, and that is part of the time.
"""

import functools
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import matmill

Block = tuple[int | None, int | None]

# The type, and the blocks of the activations and of the weight.
RECIPES: dict[str, tuple[torch.dtype, Block, Block]] = {
    "int8, a scale to each row": (torch.int8, (1, None), (1, None)),
    "int8, blocks of 128": (torch.int8, (1, 128), (128, 128)),
    "float8, a scale to each row": (torch.float8_e4m3fn, (1, None), (1, None)),
    "float8, blocks of 128": (torch.float8_e4m3fn, (1, 128), (128, 128)),
}


class QuantizedLinear:
    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor, dtype: torch.dtype, x_block: Block, block: Block
    ) -> None:
        self.weight, self.scale = matmill.quantize(weight, dtype, block)
        self.bias, self.x_block = bias, x_block

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        q, scale = matmill.quantize(x, self.weight.dtype, self.x_block)
        return matmill.linear(q, self.weight, self.bias, x_scale=scale, weight_scale=self.scale)


def microseconds(layer: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> float:
    """The best of five rounds, after one that compiles."""
    times, calls = [], 50 if x.is_cuda else 1
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            y = layer(x)
        y[0, 0].item()  # waits for the GPU
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return min(times[1:])


def main(rows: int | None = None) -> None:
    torch.manual_seed(0)
    device, n, k = ("cuda", 14336, 4096) if torch.cuda.is_available() else ("cpu", 2048, 1024)
    x = torch.randn(rows or (2048 if device == "cuda" else 16), k, device=device)
    x[:, :2] *= 30  # language models have a few channels that are far larger than the rest
    x, weight, bias = (
        each.bfloat16() for each in (x, torch.randn(n, k, device=device) / k**0.5, torch.randn(n, device=device))
    )
    exact = F.linear(x.double(), weight.double(), bias.double())

    layers: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "PyTorch in bfloat16": functools.partial(F.linear, weight=weight, bias=bias),
        **{name: QuantizedLinear(weight, bias, *recipe) for name, recipe in RECIPES.items()},
    }
    times = {name: microseconds(layer, x) for name, layer in layers.items()}
    print(f"{len(x)} rows against a weight of ({n}, {k}), on {device}")
    for name, layer in layers.items():
        error = float((layer(x) - exact).norm() / exact.norm())
        print(f"{name:28} error {error:6.2%} {times[name]:9.0f} µs {times['PyTorch in bfloat16'] / times[name]:6.2f}x")
        if not error < 0.1:
            sys.exit("That error is too large for 8 bits.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
