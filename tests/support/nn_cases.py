"""What the tests of matmill.nn share."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from matmill.nn import convert

transformers = pytest.importorskip("transformers")
Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D

DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
PACKED = {name: name for name in ("int4", "nf4", "mxfp4", "nvfp4")} | {"int8-weights": "int8", "fp8-weights": "fp8"}
# Two packed formats have every kind of buffer between them.
ERRORS = {None: 1e-5, "int8": 0.03, "fp8": 0.1, "int4": 0.25, "nvfp4": 0.25}
TOKENS = torch.arange(6)[None]

on_each_device = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
in_8_bits = pytest.mark.parametrize("quantize", DTYPES)
in_each_packing = pytest.mark.parametrize("quantize", PACKED)
in_each_format = pytest.mark.parametrize("quantize", [name for name in ERRORS if name])
in_each_mode = pytest.mark.parametrize("quantize", ERRORS)


def small_model():
    model = nn.Sequential(nn.Linear(32, 48), nn.GELU(), Conv1D(64, 48), nn.Linear(64, 16, bias=False))
    nn.init.normal_(model[2].weight, std=0.2)
    nn.init.normal_(model[2].bias, std=0.2)
    return model


def llama():
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config).eval()


def dequantized(model, quantize, skip=()):
    """An unconverted copy of the model, with the values that its quantized weights would have."""
    twin, quantized = copy.deepcopy(model), convert(copy.deepcopy(model), quantize=quantize, skip=skip)
    for layer, source in zip(twin.modules(), quantized.modules(), strict=True):
        if isinstance(layer, (nn.Linear, Conv1D)):
            layer.weight.data = source.weight.detach().clone()
    return twin


def error(result, expected):
    return float((result.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def assert_same(result, expected):
    assert_close(result, expected, rtol=0, atol=0)


def through_torch(state, weights_only=True):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
