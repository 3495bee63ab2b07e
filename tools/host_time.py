"""Times what a small call costs the host, and a forked worker beside a spawned one. It needs no GPU."""

import copy
import functools
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import torch

import matmill

LAYERS = 20


def least_microseconds(functions: list[Callable[[], object]], calls: int, rounds: int = 40) -> list[float]:
    """The functions take turns, so that they meet the same noise."""

    def once(function: Callable[[], object]) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls * 1e6

    return [min(times) for times in zip(*([once(each) for each in functions] for _ in range(rounds)), strict=True)]


def large_product() -> float:
    x = torch.ones(2048, 2048)
    return least_microseconds([lambda: matmill.matmul(x, x)], calls=1, rounds=8)[0]


def in_worker(method: str) -> float:
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(large_product)


def layer_times(device: str) -> dict[str, float]:
    """Of small layers on one row, which no device takes as long to compute as the host takes to call."""
    wide = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(LAYERS))).to(device, torch.bfloat16)
    models: dict[str, Any] = {"torch.nn.Linear": wide}
    for quantize in (None, "int8", "int4"):
        name, model = quantize or "converted", matmill.nn.convert(copy.deepcopy(wide), quantize=quantize)
        models |= {name: model, f"{name}, compiled": torch.compile(model, fullgraph=True)}
    x = torch.randn(1, 1, 64).to(device, torch.bfloat16)
    with torch.no_grad():
        times = least_microseconds([functools.partial(model, x) for model in models.values()], calls=10)
    return {name: each / LAYERS for name, each in zip(models, times, strict=True)}


def main() -> None:
    turns = [(in_worker("fork"), in_worker("spawn")) for _ in range(4)]
    forked, spawned = (min(times) / 1000 for times in zip(*turns, strict=True))
    print(f"float32 2048 cubed: {forked:.1f} ms in a forked worker, {spawned:.1f} ms in a spawned one")
    tensor = torch.randn(8, 8)
    array = tensor.numpy()
    times = least_microseconds([lambda: matmill.matmul(tensor, tensor), lambda: matmill.matmul(array, array)], 200)
    print("8x8x8: {:.1f} µs with tensors, {:.1f} µs with NumPy arrays".format(*times))
    for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        print(f"Each of {LAYERS} bfloat16 layers on {device}:")
        for name, each in layer_times(device).items():
            print(f"  {name:20} {each:5.1f} µs")


if __name__ == "__main__":
    main()
