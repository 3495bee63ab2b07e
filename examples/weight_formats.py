"""Prints a checkpoint's perplexity, memory and speed in each format that matmill.nn.convert quantizes to.

    python examples/weight_formats.py [MODEL] [--tokens N] [--formats FORMAT ...]

MODEL is a causal language model: a name on huggingface.co, or a folder. It runs in bfloat16, on the GPU if there is
one. The text is Python's own description of its execution model. KL is the divergence of a format's predictions from
those in bfloat16, which on a short text depends less on luck than the perplexity does. The speed is that of `generate`
in eager mode, which on a GPU the host limits.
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


def quantized(wide: Any, format: Any) -> Any:
    """A copy that runs on matmill. Its head stays wide."""
    model = matmill.nn.convert(copy.deepcopy(wide))
    head = [name for name, module in model.named_modules() if module is model.get_output_embeddings()]
    return matmill.nn.convert(model, quantize=format, skip=head)


def predict(model: Any, tokens: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The perplexity, and the logarithms of the probabilities at each position."""
    output = model(tokens, labels=tokens)
    return float(output.loss.exp()), output.logits[0].float().log_softmax(-1)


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

    print(f"{arguments.model} on {tokens.numel()} tokens, on {device}. The embedding and the head stay in bfloat16.")
    print(f"{'':13}{'perplexity':>11}{'change':>9}{'KL':>8}{'MB':>8}{'tokens/s':>10}")
    before, expected = predict(wide, tokens)
    ruined = []
    for name in ("PyTorch", *arguments.formats):
        model = wide if name == "PyTorch" else quantized(wide, name)
        after, predicted = (before, expected) if model is wide else predict(model, tokens)
        divergence = torch.nn.functional.kl_div(predicted, expected, reduction="batchmean", log_target=True)
        speed = tokens_per_second(model, tokens[:, :1])
        accuracy = f"{after:11.3f}{after / before - 1:+9.1%}{divergence:8.3f}"
        print(f"{name:13}{accuracy}{megabytes(model):8.0f}{speed:10.1f}", flush=True)
        if not divergence < 2:
            ruined.append(name)
    if ruined:
        sys.exit(f"The model's predictions are ruined in {', '.join(ruined)}.")


if __name__ == "__main__":
    main()
