"""Times whole models before and after matmill.nn.convert, side by side.

    python tools/bench_models.py [PART ...]

On a GPU, a Llama with the 8B model's sizes, eight layers and random bfloat16 weights:
    memory    the peak during convert
    eager     decoding at batch 1 and 16
    train     a step of AdamW on 2 sequences of 2048 tokens
    graphs    decoding under CUDA graphs at batch 1 and 16
    profile   the kernels of those graphs; not run by default
On a GPU, an eighth of that model, with four layers and a vocabulary of 16,032; not run by default:
    formats   a token at batch 1, with the head quantized too: every format in eager mode, and int4 under a CUDA
              graph, both uncompiled and with both sides compiled. Its variants compile side by side.
On the CPU:
    cpu       distilgpt2 on a prompt of 128 tokens: converted bfloat16 against unconverted float32

A ratio is the unconverted model's time over the converted one's. A part that fails does not stop the others.
"""

import argparse
import copy
import functools
import gc
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

from matmill._tuner import timing
from matmill.nn import convert

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PEER = "unconverted"
BATCHES = (1, 16)
PROMPT, STEPS = 128, 32  # tokens in the cache, and those decoded in one sample
FORMATS = ("int8", "fp8", "int4", "nf4", "mxfp4", "nvfp4", "int8-weights", "fp8-weights")
# Of the logits. Random weights amplify rounding far more than trained ones, and two formats round activations too.
TOLERANCE, TOLERANCES = 0.1, {"fp8": 0.5, "int8": 0.5}

failures: list[str] = []


def llama(tiny: bool, layers: int = 8, vocabulary: int = 128256) -> Any:
    shrink = 32 if tiny else 1
    config = LlamaConfig(
        hidden_size=4096 // shrink,
        intermediate_size=14336 // shrink,
        vocab_size=vocabulary // shrink,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=1 if tiny else layers,
    )
    torch.manual_seed(0)
    with DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def twin(model: Any) -> Any:
    """A copy that reads the very same weights."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def variants(model: Any, fp8: bool = True) -> dict[str, Any]:
    made = {PEER: model, "converted": convert(twin(model))}
    return made | ({"fp8": convert(twin(model), quantize="fp8")} if fp8 else {})


def milliseconds(function: Callable[[], object], calls: int = 1) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize()
    return (time.perf_counter() - start) * 1e3 / calls


def difference(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result.float() - expected.float()).norm() / expected.float().norm())


def show(title: str, times: dict[str, float], errors: dict[str, float]) -> None:
    print(title)
    for name, ms in times.items():
        print(f"  {name:12} {ms:9.3f} ms {times[PEER] / ms:6.3f}x   differs by {errors[name]:.2%}", flush=True)
        if not errors[name] <= TOLERANCES.get(name, TOLERANCE):
            failures.append(f"{title}: the result of {name} is too far from the peer's")


def report(title: str, times: dict[str, float], results: dict[str, torch.Tensor]) -> None:
    show(title, times, {name: difference(result, results[PEER]) for name, result in results.items()})


class Decoder:
    """Greedy decoding with a static cache. A step neither waits for the GPU nor copies from the host."""

    def __init__(self, model: Any, peer: Any, batch: int) -> None:
        """The peer reads the prompt, so that every model starts from the same cache."""
        self.model, self.cache = model, StaticCache(config=model.config, max_cache_len=PROMPT + STEPS)
        self.slots = torch.arange(PROMPT + STEPS, device=DEVICE)
        torch.manual_seed(1)
        self.text = torch.randint(model.config.vocab_size, (batch, PROMPT + 1), device=DEVICE)
        self.logits = self.forward(peer, self.text[:, :PROMPT], self.slots[:PROMPT].expand(batch, -1))
        self.token, self.position = self.text.new_empty(batch, 1), self.text.new_empty(batch, 1)
        self.advance: Callable[[], None] = self.step

    def forward(self, model: Any, tokens: torch.Tensor, positions: torch.Tensor) -> Any:
        mask = self.slots <= positions[:, None, :, None]  # transformers takes one of four dimensions as it is
        return model(tokens, mask, positions, self.cache, use_cache=True, logits_to_keep=1).logits

    def step(self) -> None:
        self.logits = self.forward(self.model, self.token, self.position)
        self.token.copy_(self.logits.argmax(-1))
        self.position.add_(1)

    def rewind(self) -> None:
        self.token.copy_(self.text[:, PROMPT:])
        self.position.fill_(PROMPT)
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(PROMPT)

    def capture(self) -> None:
        for _ in range(2):  # torch.compile may compile again for the second
            self.first_logits()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        self.advance = graph.replay

    def first_logits(self) -> Any:
        self.rewind()
        self.advance()
        return self.logits.clone()

    def sample(self, steps: int) -> float:
        self.rewind()
        return milliseconds(self.advance, steps)


def decoders(models: dict[str, Any], batch: int, graphs: bool) -> dict[str, Decoder]:
    made = {name: Decoder(model, models[PEER], batch) for name, model in models.items()}
    if graphs:
        for decoder in made.values():
            decoder.capture()
    return made


@torch.no_grad()
def decode(tiny: bool, graphs: bool) -> None:
    models = variants(llama(tiny))
    for batch in BATCHES:
        made = decoders(models, batch, graphs)
        logits = {name: decoder.first_logits() for name, decoder in made.items()}
        samplers = {name: functools.partial(each.sample, STEPS if graphs else 6) for name, each in made.items()}
        title = f"A token at batch {batch}, {'under CUDA graphs' if graphs else 'in eager mode'}"
        report(title, timing._median_of_rounds(samplers, 9 if graphs else 15), logits)


class Variant:
    """An eighth of the Llama in one format. It is checked against PyTorch's model with the dequantized weights."""

    def __init__(self, peer: Any, name: str) -> None:
        self.peer, self.model = peer, peer if name == PEER else convert(twin(peer), quantize=name)  # type: ignore[arg-type]

    def start(self, graph: bool, compiled: bool = False) -> float:
        """Compiles and captures. Returns the error of the logits."""
        reference = twin(self.peer)
        for layer, source in zip(reference.modules(), self.model.modules(), strict=True):
            if isinstance(layer, torch.nn.Linear):
                layer.weight = torch.nn.Parameter(source.weight.clone())
        expected = Decoder(reference, self.peer, 1).first_logits()
        self.decoder = Decoder(torch.compile(self.model, dynamic=False) if compiled else self.model, self.peer, 1)
        if graph and DEVICE.type == "cuda":
            self.decoder.capture()
        return difference(self.decoder.first_logits(), expected)

    def sample(self, steps: int) -> float:
        return self.decoder.sample(steps)


def eighth_of_llama(tiny: bool, layers: int = 4) -> Any:
    return llama(tiny, layers, vocabulary=16032)


in_this_worker: list[Variant] = []


@torch.no_grad()
def fill_cache(tiny: bool, name: str) -> None:
    Variant(eighth_of_llama(tiny, layers=1), name).start(graph=False)


@torch.no_grad()
def compile_in_worker(tiny: bool, name: str) -> float:
    in_this_worker.append(Variant(eighth_of_llama(tiny), name))
    return in_this_worker[0].start(graph=True, compiled=True)


@torch.no_grad()
def sample_in_worker() -> float:
    return in_this_worker[0].sample(STEPS)


def sample_through(worker: ProcessPoolExecutor) -> float:
    return worker.submit(sample_in_worker).result()


@torch.no_grad()
def formats(tiny: bool) -> None:
    """Each compiled variant has a process of its own. The others are timed in this one, as two processes differ in
    their host's time; more workers compile their kernels into the cache first."""
    pool = functools.partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))
    start, pair = time.perf_counter(), (PEER, "int4")
    with pool(1) as wide_worker, pool(1) as int4_worker:
        workers = dict(zip(pair, (wide_worker, int4_worker), strict=True))
        compiled = {name: worker.submit(compile_in_worker, tiny, name) for name, worker in workers.items()}
        with pool(min(len(FORMATS), (os.cpu_count() or 1) // 2 or 1)) as helpers:
            for name in FORMATS:
                helpers.submit(fill_cache, tiny, name)  # this process will meet any error itself
            peer = eighth_of_llama(tiny)
            made = {name: Variant(peer, name) for name in (PEER, *FORMATS)}
        errors = {name: each.start(graph=False) for name, each in made.items()}
        print(f"(the formats were ready after {time.perf_counter() - start:.0f} s)", flush=True)
        wait(compiled.values())  # as compiling would disturb the host's times
        print(f"(the compiled models were ready after {time.perf_counter() - start:.0f} s)")

        samplers = {name: functools.partial(each.sample, 4) for name, each in made.items()}
        show("A token at batch 1, in eager mode", timing._median_of_rounds(samplers, 5 if tiny else 35), errors)
        title = f"A token at batch 1, {'under a CUDA graph' if DEVICE.type == 'cuda' else 'without a graph'}"
        errors = {name: made[name].start(graph=True) for name in pair}
        samplers = {name: functools.partial(made[name].sample, STEPS) for name in pair}
        show(f"{title}, both uncompiled", timing._median_of_rounds(samplers, 15), errors)
        errors = {name: future.result() for name, future in compiled.items()}
        samplers = {name: functools.partial(sample_through, worker) for name, worker in workers.items()}
        show(f"{title}, both compiled", timing._median_of_rounds(samplers, 15), errors)


@torch.no_grad()
def profile(tiny: bool) -> None:
    """A kernel of matmill may start before the last has ended, so the times can add up to more than a step's."""
    models = variants(llama(tiny))
    for batch in BATCHES:
        for name, decoder in decoders(models, batch, graphs=True).items():
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
                decoder.sample(4)
            kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
            total = sum(kernel.self_device_time_total for kernel in kernels)
            print(f"{name} at batch {batch}: {sum(each.count for each in kernels) // 4} kernels, {total / 4:.0f} µs")
            for kernel in kernels[:8]:
                print(f"  {kernel.self_device_time_total / 4:7.0f} µs in {kernel.count // 4:3} of {kernel.key[:100]}")


def train(tiny: bool) -> None:
    models = variants(llama(tiny).train(), fp8=False)
    tokens = torch.randint(models[PEER].config.vocab_size, (2, 32 if tiny else 2048), device=DEVICE)
    optimizer = torch.optim.AdamW(models[PEER].parameters(), lr=0.0, fused=True)  # all the work, on fixed weights

    def step(model: Any) -> Any:
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        return model.model.layers[0].mlp.up_proj.weight.grad

    gradients = {name: step(model) for name, model in models.items()}
    steps = {name: functools.partial(step, model) for name, model in models.items()}
    times = timing._median_of_rounds({name: functools.partial(milliseconds, f, 2) for name, f in steps.items()}, 7)
    report(f"A training step on {tokens.numel()} tokens", times, gradients)


def memory(tiny: bool) -> None:
    model = llama(tiny)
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
        times = timing.compare(calls, [tokens], torch.device("cpu"))
        logits = {name: call(tokens).logits for name, call in calls.items()}
        report(f"distilgpt2 on {tokens.numel()} tokens, with {title}", {n: us / 1e3 for n, us in times.items()}, logits)


# Graphs come late, as a failed capture can leave CUDA unusable.
PARTS: dict[str, Callable[[bool], None]] = {
    "cpu": cpu,
    "memory": memory,
    "eager": functools.partial(decode, graphs=False),
    "train": train,
    "graphs": functools.partial(decode, graphs=True),
    "formats": formats,
    "profile": profile,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default those of the GPU, or without one, cpu")
    parser.add_argument("--tiny", action="store_true", help="try the tool out on small sizes")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    on_gpu = DEVICE.type == "cuda"
    on_cpu = {"cpu", "eager", "train", "formats"} if arguments.tiny else {"cpu"}
    if not on_gpu and (lacking := set(arguments.parts) - on_cpu):
        parser.error(f"{min(lacking)} needs a GPU")
    chosen = arguments.parts or (["memory", "eager", "train", "graphs"] if on_gpu else ["cpu"])

    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware} with PyTorch {torch.__version__}")
    for name in (name for name in PARTS if name in chosen):
        start = time.perf_counter()
        try:
            PARTS[name](arguments.tiny)
        except Exception as error:
            traceback.print_exc()
            failures.append(f"{name}: {type(error).__name__}")
        gc.collect()  # a Decoder refers to itself
        print(f"({name} took {time.perf_counter() - start:.0f} s)\n", flush=True)
    if failures:
        sys.exit("\n  ".join(["Failed:", *failures]))


if __name__ == "__main__":
    main()
