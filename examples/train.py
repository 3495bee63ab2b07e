"""Trains a small Llama twice from the same start, on PyTorch's products and on matmill's, and compares the losses.

    python examples/train.py [STEPS]

It learns the bytes of a source file of Python's: in float32 on the CPU, or on a GPU under bfloat16 autocast.
"""

import copy
import inspect
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import matmill


def losses(model: Any, batches: torch.Tensor) -> Iterator[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for batch in batches:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            loss = model(batch, labels=batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main(steps: int = 40) -> None:
    torch.manual_seed(0)
    device, tolerance = ("cuda", 0.02) if torch.cuda.is_available() else ("cpu", 0.001)
    windows = torch.tensor(list(inspect.getsource(textwrap).encode())).unfold(0, 64, 1)
    batches = windows[torch.randint(len(windows), (steps, 8))].to(device)
    config = LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4
    )
    reference = LlamaForCausalLM(config).to(device)
    model = matmill.nn.convert(copy.deepcopy(reference))

    print(f"step  PyTorch  matmill  (on {device})")
    for step, (expected, loss) in enumerate(zip(losses(reference, batches), losses(model, batches), strict=True), 1):
        is_close = abs(loss / expected - 1) <= tolerance
        if step in (1, steps) or step % 5 == 0 or not is_close:
            print(f"{step:4} {expected:8.4f} {loss:8.4f}")
        if not is_close:
            sys.exit(f"These losses differ by more than {tolerance:.1%}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
