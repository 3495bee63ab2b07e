"""Measures what matmill.nn.convert does where the GPU's speed is not what counts.

    python tools/bench_convert.py [PART ...]

On a GPU, with a Llama of the 8B model's sizes and random bfloat16 weights:
    memory    the peak during convert, with eight layers and the whole vocabulary
    eager     a token at batch 1 and 16 without a CUDA graph, where the host sets the pace, with four layers
    formats   the same at batch 1 in every format, with the head quantized too; not run by default
On the CPU:
    cpu       distilgpt2 on a prompt of 128 tokens: converted bfloat16 against unconverted float32
    bfloat16  BERT-base on 8 x 128 tokens, and that Llama's prefill and decoding, both sides in bfloat16; not run by
              default. Where there is a GPU, hide it with CUDA_VISIBLE_DEVICES=.

A ratio is the unconverted model's time over the converted one's. A part that fails does not stop the others.
"""

import argparse
import copy
import functools
import sys
import traceback
import typing
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from model_steps import DEVICE, PROMPT, Decoding, Prefill, difference, hardware, llama, twin
from transformers import AutoModelForCausalLM, BertConfig, BertForMaskedLM
from transformers.initialization import no_init_weights

from matmill._tuner import timing
from matmill.nn import convert, revert
from matmill.nn._selection import Scheme

PEER = "unconverted"
# Of the logits. Random weights amplify rounding far more than trained ones, and two formats round activations too.
TOLERANCE, TOLERANCES = 0.1, {"fp8": 0.5, "int8": 0.5}

failures: list[str] = []


def show(title: str, times: dict[str, float], errors: dict[str, float]) -> None:
    print(title)
    for name, ms in times.items():
        print(f"  {name:12} {ms:9.3f} ms {times[PEER] / ms:6.3f}x   differs by {errors[name]:.2%}", flush=True)
        if not errors[name] <= TOLERANCES.get(name, TOLERANCE):
            failures.append(f"{title}: the result of {name} is too far from the peer's")


def decode(tiny: bool, batches: tuple[int, ...], formats: tuple[Any, ...]) -> None:
    """Each model is checked against PyTorch's with the dequantized weights."""
    peer = llama(tiny)
    models = {PEER: peer} | {format or "converted": convert(twin(peer), quantize=format) for format in formats}
    for batch in batches:
        steps = {name: Decoding(model, peer, batch) for name, model in models.items()}
        expected = {name: Decoding(revert(twin(model)), peer, batch).result() for name, model in models.items()}
        errors = {name: difference(step.result(), expected[name]) for name, step in steps.items()}
        samplers = {name: functools.partial(step.sample, 4) for name, step in steps.items()}
        show(f"A token at batch {batch}, in eager mode", timing._median_of_rounds(samplers, 5 if tiny else 35), errors)


def memory(tiny: bool) -> None:
    model = llama(tiny, layers=8, vocabulary=128256)
    for quantize in (None, "fp8"):
        before = torch.cuda.memory_allocated() / 1e6
        torch.cuda.reset_peak_memory_stats()
        convert(model, quantize=quantize)
        peak, after = torch.cuda.max_memory_allocated() / 1e6, torch.cuda.memory_allocated() / 1e6
        print(f"With quantize={quantize}: {before:.0f} MB before, {peak:.0f} at the peak, {after:.0f} after")


@torch.no_grad()
def cpu(tiny: bool) -> None:
    peer = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32).eval()
    models = {
        PEER: peer,
        "converted": convert(copy.deepcopy(peer).bfloat16()),
        "int8": convert(copy.deepcopy(peer), quantize="int8", skip="lm_head"),
    }
    torch.manual_seed(0)
    tokens = torch.randint(peer.config.vocab_size, (1, 8 if tiny else PROMPT))
    for title, keep in (("every token's logits", 0), ("the last token's logits, as generate() asks", 1)):
        calls = {name: functools.partial(model, logits_to_keep=keep) for name, model in models.items()}
        times = {name: us / 1e3 for name, us in timing.compare(calls, [tokens], torch.device("cpu")).items()}
        errors = {name: difference(call(tokens).logits, calls[PEER](tokens).logits) for name, call in calls.items()}
        show(f"distilgpt2 on {tokens.numel()} tokens, with {title}", times, errors)


def drawn_in_threads(make: Callable[[], Any]) -> Any:
    """A model with transformers' usual random weights, which one core would draw for longer than they are timed."""

    def draw(seed: int, weight: torch.Tensor) -> None:
        weight.detach().normal_(std=model.config.initializer_range, generator=torch.Generator().manual_seed(seed))

    with no_init_weights():
        model = make()
    model.tie_weights()
    for name, vector in model.named_parameters():
        if vector.dim() == 1:
            vector.detach().fill_(name.endswith("weight"))  # of a norm; a bias is zero
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(draw, range(len(matrices)), matrices))
    return model


def bfloat16(tiny: bool) -> None:
    def compare(title: str, kind: Callable[..., Any], peer: Any, batch: int, length: int, calls: int) -> None:
        models = {PEER: peer, "converted": convert(twin(peer))}
        steps = {name: kind(model, peer, batch, 8 if tiny else length) for name, model in models.items()}
        results = {name: step.result() for name, step in steps.items()}
        errors = {name: difference(result, results[PEER]) for name, result in results.items()}
        samplers = {name: functools.partial(step.sample, calls) for name, step in steps.items()}
        show(title, timing._median_of_rounds(samplers, 7), errors)

    bert = drawn_in_threads(lambda: BertForMaskedLM(BertConfig(num_hidden_layers=1 if tiny else 12))).bfloat16().eval()
    compare("BERT-base on 8 x 128 tokens", Prefill, bert, 8, 128, 1)
    peer = drawn_in_threads(lambda: llama(tiny))
    compare("Llama's prefill of 2,048 tokens", Prefill, peer, 1, 2048, 1)
    for batch in (1, 16):
        compare(f"Llama's token at batch {batch}", Decoding, peer, batch, PROMPT, 4)


PARTS: dict[str, Callable[[bool], None]] = {
    "cpu": cpu,
    "bfloat16": bfloat16,
    "memory": memory,
    "eager": functools.partial(decode, batches=(1, 16), formats=(None,)),
    "formats": functools.partial(decode, batches=(1,), formats=typing.get_args(Scheme)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default those of the GPU, or without one, cpu")
    parser.add_argument("--tiny", action="store_true", help="try the tool out on small sizes")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    on_gpu = DEVICE.type == "cuda"
    on_cpu = {"cpu", "bfloat16", *(("eager", "formats") if arguments.tiny else ())}
    if on_gpu and "bfloat16" in arguments.parts:
        parser.error("bfloat16 runs on the CPU; hide the GPU with CUDA_VISIBLE_DEVICES=")
    if not on_gpu and (lacking := set(arguments.parts) - on_cpu):
        parser.error(f"{min(lacking)} needs a GPU")
    chosen = arguments.parts or (["memory", "eager"] if on_gpu else ["cpu"])

    print(hardware())
    for name in (name for name in PARTS if name in chosen):
        try:
            PARTS[name](arguments.tiny)
        except Exception as error:
            traceback.print_exc()
            failures.append(f"{name}: {type(error).__name__}")
    if failures:
        sys.exit("\n  ".join(["Failed:", *failures]))


if __name__ == "__main__":
    main()
