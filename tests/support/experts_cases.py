"""Tiny experts of transformers, alone and in whole models."""

import copy
import importlib
import types

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5")

EXPERTS, HIDDEN, INNER = 4, 64, 32
SCHEMES = ("int8", "fp8", "int4", "nf4", "mxfp4", "nvfp4", "int8-weights", "fp8-weights")


class Config(types.SimpleNamespace):
    """Has whatever any class of experts asks for."""

    def __getattr__(self, name):
        if name.endswith("experts"):
            return EXPERTS
        if "intermediate" in name or "ffn" in name:
            return INNER
        if name.endswith("hidden_size"):
            return HIDDEN
        if name.endswith("eps"):
            return 1e-5
        if name.endswith(("_act", "activation")):
            return "silu"
        if name.endswith(("limit", "softcap")):
            return 1.5
        raise AttributeError(name)


def config(**changes):
    settings = {"moe_latent_size": None, "swiglu_alpha": 1.702, "swiglu_limits": [1.5]}
    return Config(**settings | {"_experts_implementation": "eager", "swiglu_limit_after_act": True} | changes)


def filled(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


def experts_class(name):
    """From "model.Class"."""
    model, cls = name.split(".")
    try:
        return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), cls)
    except (ImportError, AttributeError):
        pytest.skip(f"transformers {transformers.__version__} has no {cls}")


def experts(name="mixtral.MixtralExperts", **changes):
    cls = experts_class(name)
    return filled(cls(config(**changes), *([0] if "Step3p7" in name else [])))


def routed(tokens=9, device="cpu", dtype=torch.float32):
    """The arguments of a call of experts."""
    weights, ids = torch.rand(tokens, EXPERTS).topk(2)
    x = torch.randn(tokens, HIDDEN)
    return x.to(device, dtype).requires_grad_(), ids.to(device), weights.to(device, dtype).requires_grad_()


def with_gradients(module, x, ids, weights):
    """The result, and the gradients of the input, the routing weights and the trainable parameters."""
    result = module(x, ids, weights)
    wanted = [x, weights, *(each for each in module.parameters() if each.requires_grad)]
    change = torch.arange(result.numel(), device=result.device).view(result.shape).cos().to(result.dtype)
    return [result, *torch.autograd.grad(result, wanted, change)]


def with_weights_of(original, quantized):
    """A copy of the original experts, with the values of the quantized ones, and frozen where those are."""
    twin = copy.deepcopy(original)
    for name, parameter in twin.named_parameters(recurse=False):
        if name.endswith("_proj"):
            parameter.requires_grad_(False).copy_(getattr(quantized, name))
    return twin


_COMMON = {"vocab_size": 32, "hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": 1}
_COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.2}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_GROUPS = {"n_routed_experts": EXPERTS, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
MODELS = {
    "Mixtral": {"num_local_experts": EXPERTS},
    "Qwen3Moe": {"num_experts": EXPERTS, "moe_intermediate_size": INNER},
    "DeepseekV3": {"moe_intermediate_size": INNER} | _LATENT | _GROUPS,
    "GptOss": {"num_local_experts": EXPERTS, "head_dim": 32},
}


def model(name="Mixtral"):
    configuration = getattr(transformers, f"{name}Config")(**_COMMON, **MODELS[name])
    built = getattr(transformers, f"{name}ForCausalLM")(configuration)
    filled(built.model.layers[0].mlp)
    return built
