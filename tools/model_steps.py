"""The models that the tools time, with random bfloat16 weights, and the steps that they take."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers  # which loads a class when it is first named, so only workers pay for the models

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PROMPT, STEPS = 128, 32  # tokens in the cache, and the most that are decoded after them


def _random_model(config: Any, **keywords: Any) -> Any:
    torch.manual_seed(0)
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **keywords).eval()


def llama(tiny: bool, layers: int = 4, vocabulary: int = 16032) -> Any:
    """By default an eighth of Llama-3-8B."""
    shrink = 32 if tiny else 1
    config = transformers.LlamaConfig(
        hidden_size=4096 // shrink,
        intermediate_size=14336 // shrink,
        vocab_size=vocabulary // shrink,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=1 if tiny else layers,
    )
    return _random_model(config)


def moe(tiny: bool) -> Any:
    """A sixteenth of Qwen3-30B-A3B."""
    shrink = 8 if tiny else 1
    config = transformers.Qwen3MoeConfig(
        hidden_size=2048 // shrink,
        moe_intermediate_size=768 // shrink,
        num_experts=128 // shrink,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        vocab_size=9496 // shrink,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128 // shrink,
        num_hidden_layers=1 if tiny else 3,
    )
    return _random_model(config, experts_implementation="grouped_mm")


def twin(model: Any) -> Any:
    """A copy that reads the very same weights."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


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


def hardware() -> str:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    return f"{name} with PyTorch {torch.__version__}"


class Step:
    """What a model does to `batch` sequences of `length` random tokens, which are the same for every model."""

    def __init__(self, model: Any, peer: Any, batch: int, length: int) -> None:
        self.model, self.peer = model, peer
        torch.manual_seed(1)
        self.text = torch.randint(peer.config.vocab_size, (batch, length), device=DEVICE)

    def result(self) -> Any:
        """Takes the step, and returns what shows whether it was right."""
        raise NotImplementedError

    def capture(self) -> None:
        """Makes it a CUDA graph, if users would."""

    def advance(self) -> None:
        self.result()

    def sample(self, calls: int) -> float:
        """Milliseconds."""
        return milliseconds(self.advance, calls)


class Prefill(Step):
    @torch.no_grad()
    def result(self) -> Any:
        return self.model(self.text, use_cache=False).logits


class Training(Step):
    """A forward and a backward pass. The gradient of the embeddings has passed through every layer."""

    def result(self) -> Any:
        self.model.train()
        try:
            self.model(self.text, labels=self.text, use_cache=False).loss.backward()
            return self.peer.get_input_embeddings().weight.grad
        finally:
            self.model.zero_grad()


class Decoding(Step):
    """A token with a static cache. A step neither waits for the GPU nor copies from the host.

    Every model picks its next token, but goes on with that of the text, so that all of them route alike.
    """

    def __init__(self, model: Any, peer: Any, batch: int, length: int = PROMPT) -> None:
        """The peer reads the prompt, so that every model starts from the same cache."""
        super().__init__(model, peer, batch, length + STEPS)
        self.prompt, self.cache = length, transformers.StaticCache(config=peer.config, max_cache_len=length + STEPS)
        self.slots, self.position = torch.arange(length + STEPS, device=DEVICE), self.text.new_empty(batch, 1)
        self._forward(peer, self.text[:, :length], self.slots[:length].expand(batch, -1))
        self.graph: torch.cuda.CUDAGraph | None = None

    @torch.no_grad()
    def _forward(self, model: Any, tokens: torch.Tensor, positions: torch.Tensor) -> None:
        mask = self.slots <= positions[:, None, :, None]  # transformers takes one of four dimensions as it is
        self.logits = model(tokens, mask, positions, self.cache, use_cache=True, logits_to_keep=1).logits

    def advance(self) -> None:
        if self.graph is not None:
            self.graph.replay()
            return
        self._forward(self.model, self.text.gather(1, self.position), self.position)
        self.picked = self.logits.argmax(-1)
        self.position.add_(1)

    def _rewind(self) -> None:
        self.position.fill_(self.prompt)
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.prompt)

    def result(self) -> Any:
        self._rewind()
        self.advance()
        return self.logits.clone()

    def capture(self) -> None:
        if DEVICE.type == "cuda":
            self._rewind()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.advance()
            self.graph = graph

    def sample(self, calls: int) -> float:
        self.result()  # wakes the GPU, which another process may have had
        self._rewind()
        return super().sample(calls)
