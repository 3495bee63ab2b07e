"""Times a step of LoRA on a quantized base, against the same step on PyTorch's bfloat16 base.

    python tools/bench_lora.py [--kernels N]

The model is an eighth of Llama-3-8B with random weights, and adapters of rank 16 on every linear layer but the head,
which stays wide. A step is a forward pass, a backward pass and AdamW, on 4 x 1,024 tokens and without compiling.
bitsandbytes takes part if it is installed. A ratio is the bfloat16 step's time over the other's.
"""

import argparse
import functools
import importlib.util
import sys
import tempfile
from typing import Any

import peft
import torch
from model_steps import DEVICE, Step, difference, hardware, llama, twin

from matmill._cli.bench.kernels import top_kernels
from matmill._tuner import timing
from matmill.nn import convert, revert

PEER = "bfloat16"
TOLERANCE = 0.1  # of the adapters' gradients, against those on the dequantized base


class Tuning(Step):
    def __init__(self, base: Any, tiny: bool) -> None:
        super().__init__(base, base, 4, 16 if tiny else 1024)
        config = peft.LoraConfig(r=16, target_modules=r".*_proj")
        self.model = peft.get_peft_model(base, config, autocast_adapter_dtype=False).train()
        self.trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-5, fused=True)

    def _backward(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.text, labels=self.text, use_cache=False).loss.backward()

    def result(self) -> Any:
        self._backward()
        return torch.cat([each.grad.flatten() for each in self.trained])

    def advance(self) -> None:
        self._backward()
        self.optimizer.step()


def in_bitsandbytes(model: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, device_map=DEVICE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="show where each step's time goes")
    parser.add_argument("--tiny", action="store_true", help="try the tool out on small sizes")
    arguments = parser.parse_args()
    if DEVICE.type != "cuda" and not arguments.tiny:
        parser.error("it needs a GPU, or --tiny")

    wide = llama(arguments.tiny)
    formats: tuple[Any, ...] = ("nf4", "int4")
    bases = {PEER: twin(wide)} | {each: convert(twin(wide), quantize=each, skip="lm_head") for each in formats}
    expected = {name: Tuning(revert(twin(base)), arguments.tiny).result() for name, base in bases.items()}
    if importlib.util.find_spec("bitsandbytes"):
        bases["bitsandbytes"], expected["bitsandbytes"] = in_bitsandbytes(bases["nf4"]), expected["nf4"]
    steps = {name: Tuning(base, arguments.tiny) for name, base in bases.items()}
    errors = {name: difference(step.result(), expected[name]) for name, step in steps.items()}
    samplers = {name: functools.partial(step.sample, 3) for name, step in steps.items()}
    times = timing._median_of_rounds(samplers, 3 if arguments.tiny else 15)
    print(hardware())
    for name, ms in times.items():
        print(f"  {name:13}{ms:8.2f} ms {times[PEER] / ms:6.3f}x   differs by {errors[name]:.2%}")
        if arguments.kernels:
            print(top_kernels(name, steps[name].advance, DEVICE, arguments.kernels))
    if wrong := [name for name, error in errors.items() if not error <= TOLERANCE]:
        sys.exit(f"The gradients are wrong with {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
