"""Prints a checkpoint's perplexity, memory and speed in each format that matmill.nn.convert quantizes to.

    python examples/weight_formats.py [MODEL] [--tokens N] [--formats FORMAT ...]

MODEL is a causal language model: a name on huggingface.co, or a folder. It runs in bfloat16, on the GPU if there is
one. The text is Python's own description of its execution model. The speed is that of `generate` in eager mode, which
on a GPU the host limits.
"""

import argparse
import copy
import sys
import time
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import matmill

FORMATS = ("int8", "fp8", "int8-weights", "fp8-weights", "int4", "nf4", "nvfp4", "mxfp4")
NEW_TOKENS = 8


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    return float(model(tokens, labels=tokens).loss.exp())


def megabytes(model: Any) -> float:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers())) / 1e6


def tokens_per_second(model: Any, prompt: torch.Tensor) -> float:
    """The best of three runs, as the first compiles a GPU's kernels."""
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    times = []
    for _ in range(3):
        start = time.perf_counter()
        model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, pad_token_id=0, **lengths).cpu()
        times.append(time.perf_counter() - start)
    return NEW_TOKENS / min(times)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="MODEL")
    parser.add_argument("--tokens", type=int, default=256, metavar="N", help="of the text, for the perplexity")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS, metavar="FORMAT")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    wide = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device).eval()
    text = " ".join(topics["execmodel"].split())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=arguments.tokens).input_ids.to(device)
    head = [name for name, module in wide.named_modules() if module is wide.get_output_embeddings()]

    print(f"{arguments.model} on {tokens.numel()} tokens, on {device}. The embedding and the head stay in bfloat16.")
    print(f"{'':13}{'perplexity':>11}{'change':>9}{'MB':>8}{'tokens/s':>10}")
    before = perplexity(wide, tokens)
    name: Any
    for name in ("PyTorch", *arguments.formats):
        model = wide if name == "PyTorch" else matmill.nn.convert(copy.deepcopy(wide), quantize=name, skip=head)
        after = before if model is wide else perplexity(model, tokens)
        speed = tokens_per_second(model, tokens[:, :1])
        print(f"{name:13}{after:11.3f}{after / before - 1:+9.1%}{megabytes(model):8.0f}{speed:10.1f}", flush=True)
        if not after < 2 * before:
            sys.exit(f"{name} has more than doubled the perplexity.")


if __name__ == "__main__":
    main()
