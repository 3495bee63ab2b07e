"""Generates text with a converted checkpoint, and reports its perplexity before and after: wide, and in int8.

    python examples/generate_text.py [MODEL]

MODEL is a causal language model: a name on huggingface.co, or a folder. It runs on the GPU if there is one.
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import matmill

PROMPT = "The old mill by the river"
TEXT = """\
The mill stands at the bend of the river, where the water runs fastest. It was built more than two hundred years ago \
by a farmer who was tired of carrying his grain to the next town. For most of that time it has belonged to the same \
family. Every morning the miller opens the gate, and the great wooden wheel begins to turn. Inside, two heavy stones \
grind the wheat into flour, which falls through a hole in the floor and into the bags below.

When the railway came, the farmers began to send their grain to the city, where it could be sold at a higher price. \
Many of the small mills in the valley were closed, and some were pulled down. This one survived because the baker in \
the village refused to buy flour from anyone else. He said that the bread did not taste the same, and his customers \
agreed with him.

Today the mill is open to visitors on weekends and during the summer. Children like to watch the wheel, and their \
parents like to sit in the garden and drink tea. The current owner, a retired teacher, has spent the last ten years \
repairing the roof and replacing the old gears. She hopes that her daughter will take over the business one day, but \
she is in no hurry. "There is always something to fix," she says, "and I would not know what to do with myself if \
there were not."
"""


@torch.no_grad()
def show(title: str, model: Any, tokenizer: Any) -> float:
    """Prints the model's perplexity on TEXT and how it continues PROMPT, and returns the first."""
    text, prompt = (tokenizer(each, return_tensors="pt").to(model.device) for each in (TEXT, PROMPT))
    logits = model(**text).logits[0, :-1]
    perplexity = float(torch.nn.functional.cross_entropy(logits, text.input_ids[0, 1:]).exp())
    tokens = model.generate(
        **prompt, max_new_tokens=20, do_sample=False, no_repeat_ngram_size=2, pad_token_id=tokenizer.eos_token_id
    )
    megabytes = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    print(f"{title}: perplexity {perplexity:.3f}, with {megabytes:.0f} MB of parameters")
    print(f"    {tokenizer.decode(tokens[0], skip_special_tokens=True)!r}")
    return perplexity


def main(name: str = "distilbert/distilgpt2") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    before = show("PyTorch", model, tokenizer)

    matmill.nn.convert(model)
    wide = show("matmill", model, tokenizer)

    head = [name for name, module in model.named_modules() if module is model.get_output_embeddings()]  # lm_head
    matmill.nn.convert(model, quantize="int8", skip=head)
    int8 = show("matmill in int8", model, tokenizer)

    for what, after, tolerance in (("Converting", wide, 0.001), ("Quantizing", int8, 0.05)):
        print(f"{what} changed the perplexity by {after / before - 1:+.2%}.")
        if not abs(after / before - 1) <= tolerance:
            sys.exit(f"That is more than {tolerance:.1%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
