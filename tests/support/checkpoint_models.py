"""Tiny transformers models, from which the tests write quantised checkpoints."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

_TOKENS = {"vocab_size": 128, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_DECODER = _TOKENS | {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2}

# An expert's inner size differs from the hidden size and from half of it, so that a transposed stack does not fit.
CONFIGS = {
    "llama": _DECODER,
    "qwen2": _DECODER,
    "gpt2": _TOKENS | {"n_embd": 256, "n_inner": 384, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 384, "head_dim": 64, "norm_topk_prob": True},
    "deepseek_v3": _EXPERTS
    | {
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "moe_intermediate_size": 384,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        # As in the real model, kv_a_proj_with_mqa then has a number of outputs that 128 does not divide.
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 64,
    },
    "gpt_oss": _EXPERTS
    | {"num_local_experts": 4, "head_dim": 64, "sliding_window": 16, "max_position_embeddings": 131072},
}
DENSE = ("llama", "qwen2", "gpt2")
MIXTURES = ("mixtral", "qwen3_moe", "deepseek_v3")


def tiny(kind, dtype=torch.bfloat16, **config_overrides):
    """A model of two layers in eval mode, which is the same on each call and leaves the global generator alone."""
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | config_overrides)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        generator = torch.Generator().manual_seed(0)
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(_values(name, tensor.shape, generator))
    model.config.architectures = [type(model).__name__]
    return model.eval()


def _values(name, shape, generator):
    """No tensor keeps its initial value, so that a loader which passes over one is found out."""
    noise = torch.randn(shape, generator=generator)
    if name.endswith(("bias", "sinks")):
        return 0.05 * noise
    if len(shape) == 1:
        return 1 + 0.1 * noise
    # Rows and runs of columns differ in size, so that a scale taken from the wrong place gives a wrong weight.
    rows = 0.5 + torch.rand(*shape[:-1], 1, generator=generator)
    runs = 0.5 + torch.rand(shape[-1], generator=generator)
    return 0.02 * noise * rows * runs[torch.arange(shape[-1]) // 32]
