"""Layers whose float8 weights have scales for blocks quantize their inputs by 128, fused or not."""

import pytest
import torch
from support.checkpoint_models import tiny
from support.checkpoint_writers import write_fine_fp8
from support.nn_cases import error, on_each_device
from support.tensors import dequantized
from torch.nn.functional import linear, silu

import matmill

SIZES = [{}, {"hidden_size": 320, "intermediate_size": 208}]
for_each_size = pytest.mark.parametrize("sizes", SIZES, ids=["whole", "partial"])
for_each_count = pytest.mark.parametrize("rows", [1, 40, 600])


def loaded(kind, sizes, folder, where):
    reference = write_fine_fp8(tiny(kind, torch.float32, num_hidden_layers=1, **sizes), folder)
    model = matmill.nn.from_pretrained(folder, device_map=where)
    return model.model.layers[0], reference.model.layers[0].to(where)


def inputs(rows, layer, where):
    """With a scale to the whole row, the small values would vanish."""
    x = torch.randn(rows, layer.hidden_size, device=where)
    x[:, 128:] /= 2**20
    return x


def product(x, weight):
    return linear(dequantized(*matmill.quantize(x.detach(), torch.float8_e4m3fn, (1, 128))).float(), weight)


@on_each_device
@for_each_size
@for_each_count
@torch.no_grad()
def test_layers_and_gated_blocks(tmp_path, sizes, rows, where):
    layer, reference = loaded("llama", sizes, tmp_path, where)
    x, mlp = inputs(rows, layer, where), reference.mlp
    assert error(layer.mlp.up_proj(x), product(x, mlp.up_proj.weight)) < 1e-3
    inner = silu(product(x, mlp.gate_proj.weight)) * product(x, mlp.up_proj.weight)
    assert error(layer.mlp(x), product(inner, mlp.down_proj.weight)) < 0.015
    large = torch.eye(len(x.T), device=where)[:1] * 2**30
    layer.mlp.up_proj.qweight.view(torch.uint8)[:, 0] = 0
    x[:, :128] = 0
    assert error(layer.mlp.up_proj(x + large), product(x, mlp.up_proj.weight)) < 1e-3


@on_each_device
@for_each_size
@for_each_count
@torch.no_grad()
def test_layers_that_share_an_input(tmp_path, sizes, rows, where):
    layer, _ = loaded("llama", sizes, tmp_path, where)
    x, attention = inputs(rows, layer, where)[None], layer.self_attn
    turns = (x.new_ones(1, rows, attention.head_dim), x.new_zeros(1, rows, attention.head_dim))
    shared = attention(x, turns, None)[0]
    attention.k_proj.register_forward_hook(lambda *_: None)
    assert error(shared, attention(x, turns, None)[0]) < 0.015


@on_each_device
@for_each_size
@for_each_count
@torch.no_grad()
def test_experts(tmp_path, sizes, rows, where):
    layer, reference = loaded("mixtral", sizes, tmp_path, where)
    x, experts = inputs(rows, layer, where), reference.mlp.experts
    weights, ids = torch.rand(rows, 4, device=where).topk(2)
    expected = torch.zeros_like(x)
    for expert, (first, down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
        gate, up = product(x, first).chunk(2, 1)
        expected += product(silu(gate) * up, down) * (weights * (ids == expert)).sum(1, keepdim=True)
    assert error(layer.mlp.experts(x, ids, weights), expected) < 0.015
