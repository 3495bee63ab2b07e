"""Times what a small call costs the host, and a forked worker beside a spawned one. It needs no GPU."""

import multiprocessing
import time
from collections.abc import Callable
from typing import Literal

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


def eager_and_compiled(quantize: Literal["int8"] | None) -> list[float]:
    model, x = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(LAYERS))), torch.randn(1, 64)
    matmill.nn.convert(model, quantize=quantize)
    compiled = torch.compile(model, fullgraph=True)
    with torch.no_grad():
        return [each / LAYERS for each in least_microseconds([lambda: model(x), lambda: compiled(x)], calls=10)]


def main() -> None:
    turns = [(in_worker("fork"), in_worker("spawn")) for _ in range(4)]
    forked, spawned = (min(times) / 1000 for times in zip(*turns, strict=True))
    print(f"float32 2048 cubed: {forked:.1f} ms in a forked worker, {spawned:.1f} ms in a spawned one")
    tensor = torch.randn(8, 8)
    array = tensor.numpy()
    times = least_microseconds([lambda: matmill.matmul(tensor, tensor), lambda: matmill.matmul(array, array)], 200)
    print("8x8x8: {:.1f} µs with tensors, {:.1f} µs with NumPy arrays".format(*times))
    for quantize in (None, "int8"):
        eager, compiled = eager_and_compiled(quantize)
        print(f"Each of {LAYERS} {quantize or 'float32'} layers: {eager:.1f} µs eager, {compiled:.1f} µs compiled")


if __name__ == "__main__":
    main()
