"""Converts a real checkpoint with matmill.nn.convert, and compares its sentence embeddings with PyTorch's.

    python examples/sentence_embeddings.py [MODEL]

MODEL is a name on huggingface.co or a folder. It runs in float16, on the GPU if there is one.
"""

import sys

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import matmill

SENTENCES = [
    "The mill by the river grinds wheat into flour.",
    "Grain is turned to meal at the old watermill.",
    "Multiplying two large matrices keeps a GPU busy.",
    "Graphics cards spend most of their time on linear algebra.",
    "She missed the last train and had to walk home in the rain.",
    "With no trains left that night, she went home on foot and got wet.",
]
TOLERANCE = 2e-3  # on embeddings of length 1: a few float16 steps, gathered over all the layers


def embed(model: torch.nn.Module, tokens: dict[str, torch.Tensor]) -> torch.Tensor:
    """The mean of each sentence's token vectors, scaled to length 1."""
    with torch.no_grad():
        states = model(**tokens).last_hidden_state.float()
    return F.normalize((states * tokens["attention_mask"].unsqueeze(-1)).sum(1))


def main(name: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModel.from_pretrained(name, dtype=torch.float16).to(device).eval()
    tokens = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt").to(device)
    expected = embed(model, tokens)

    matmill.nn.convert(model)
    embeddings = embed(model, tokens)

    similarities = matmill.linear(embeddings, embeddings).fill_diagonal_(-1)
    for sentence, row in zip(SENTENCES, similarities, strict=True):
        print(f"{sentence}\n    is closest ({row.max():.2f}) to: {SENTENCES[int(row.argmax())]}")
    difference = float((embeddings - expected).abs().max())
    layers = sum(isinstance(module, matmill.nn.Linear) for module in model.modules())
    print(f"\n{layers} linear layers ran through matmill on {device}.")
    print(f"The largest difference from PyTorch's embeddings is {difference:.1e}.")
    if not difference <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
