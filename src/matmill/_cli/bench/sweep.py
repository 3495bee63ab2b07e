"""The `sweep` and `long-sums` suites: seeded random products of the kinds that transformers run.

Any change here draws other cases, whose figures cannot be compared with earlier ones.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from matmill._cli.bench.case import Case

Item = TypeVar("Item")

_CASES, _MOST_BYTES, _MOST_OPERATIONS = 200, 2**30, 2**41
_LONGEST_FLOAT32_SUM = 4096  # only small models run in float32

# The widths of the hidden state, of queries, keys and values together, of the MLP, and of the vocabulary.
_MODELS = (
    (384, 1152, 1536, 30522),  # MiniLM
    (768, 2304, 3072, 50257),  # GPT-2
    (896, 1152, 4864, 151936),  # Qwen2.5 0.5B
    (1024, 3072, 4096, 30522),  # BERT large
    (1280, 3840, 5120, 51866),  # Whisper large
    (2048, 3072, 8192, 128256),  # Llama 3.2 1B
    (2304, 4096, 9216, 256000),  # Gemma 2 2B
    (3072, 9216, 8192, 32064),  # Phi-3 mini
    (3584, 4608, 18944, 152064),  # Qwen2.5 7B
    (4096, 12288, 11008, 32000),  # Llama 2 7B
    (4096, 6144, 14336, 128256),  # Llama 3 8B
    (5120, 15360, 13824, 32000),  # Llama 2 13B
    (8192, 10240, 28672, 128256),  # Llama 3 70B
)


class _Dice:
    """Of Python's generator, only random() is promised to stay the same in every version."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random

    def pick(self, items: Sequence[Item]) -> Item:
        return items[int(self._random() * len(items))]

    def weighted(self, weights: Mapping[Item, int]) -> Item:
        return self.pick([item for item, weight in weights.items() for _ in range(weight)])

    def length(self, least: int, most: int, steps: Sequence[int]) -> int:
        """Between two powers of two, each octave as likely as another; a power itself, or a multiple of a step."""
        low = 1 << self.pick(range(least.bit_length() - 1, most.bit_length() - 1))
        step = min(self.pick([low, *steps]), low)
        return self.pick(range(low, 2 * low + 1, step))


def _layer(dice: _Dice) -> Case:
    """A linear layer or one of its gradients. Tensor parallelism may have split the weights of a larger model."""
    hidden, qkv, mlp, vocabulary = dice.pick(_MODELS)
    shards, rank = dice.pick((1, 1, 1, 2, 4, 8)) if hidden >= 4096 else 1, dice.pick((8, 16, 32, 64))
    weights = {
        "attention in": (qkv // shards, hidden),
        "attention out": (hidden, hidden // shards),
        "up": (dice.pick((1, 2)) * mlp // shards, hidden),  # a gate may be joined to it
        "down": (hidden, mlp // shards),
        "logits": (vocabulary // shards, hidden),
        "adapter": dice.pick(((rank, hidden), (hidden, rank))),
    }
    outputs, inputs = weights[dice.weighted(dict(zip(weights, (3, 3, 3, 3, 1, 1), strict=True)))]
    part = dice.weighted({"forward": 7, "input gradient": 1, "weight gradient": 2})
    if part == "forward":
        tokens, layout = dice.length(1, 16384, (1, 1)), dice.weighted({"NT": 7, "NN": 2, "TT": 1})
        # Whoever stores the tokens along a row pads them to 16 bytes, as cuBLAS is slow otherwise.
        return Case(tokens + (-tokens % 8 if layout == "TT" else 0), outputs, inputs, layout=layout)
    tokens = dice.length(256, 16384, (1, 64))
    if part == "input gradient":
        return Case(tokens, inputs, outputs, layout="NN")
    return Case(outputs, inputs, tokens, layout="TN")


def _attention(dice: _Dice) -> Case:
    """The scores of a batch of heads, their product with the values, or the gradient of the values."""
    batch = dice.pick((8, 12, 16, 32, 64)) * dice.pick((1, 1, 2, 4, 8))
    width, keys = dice.pick((64, 64, 80, 96, 128, 128, 256)), dice.length(64, 4096, (1, 8, 64))
    queries = dice.pick((1, 4, keys, keys))  # decoding, alone or with grouped queries, or a whole sequence
    scores, values = Case(queries, keys, width, batch=batch), Case(queries, width, keys, layout="NN", batch=batch)
    return dice.weighted({scores: 2, values: 2, Case(keys, width, keys, layout="TN", batch=batch): 1})


def sweep(seed: int = 0, count: int = _CASES) -> list[Case]:
    """A draw is only made again if it repeats a case or exceeds a limit. The suite has the default seed."""
    dice, cases = _Dice(seed), list[Case]()
    while len(cases) < count:
        case = dice.weighted({_layer: 17, _attention: 3})(dice)
        case = replace(case, dtype=dice.weighted({"bfloat16": 13, "float16": 6, "float32": 1}))
        too_long = case.dtype == "float32" and case.k > _LONGEST_FLOAT32_SUM
        if case.bytes <= _MOST_BYTES and case.operations <= _MOST_OPERATIONS and not too_long and case not in cases:
            cases.append(case)
    return cases


def long_sums(seed: int = 0, count: int = 30) -> list[Case]:
    """Too few large tiles to fill a GPU. By turns a layer on 100 to 1,500 tokens, and a small weight's gradient."""
    dice, cases = _Dice(seed), list[Case]()
    while len(cases) < count:
        if len(cases) % 2:
            m, n = (dice.length(256, 2048, (64, 128)) for _ in "mn")
            case = Case(m, n, dice.length(8192, 32768, (64, 1024)), layout="TN")
        else:
            m, n, k = dice.length(64, 2048, (1, 8)), dice.length(1024, 8192, (128,)), dice.length(4096, 16384, (128,))
            case = Case(m, n, k, layout=dice.weighted({"NT": 3, "NN": 1}))
        if 100 <= case.m <= 1536 and (case.layout != "TN" or case.n <= 1536) and case not in cases:
            cases.append(case)
    return cases
