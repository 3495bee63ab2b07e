"""Autocast casts a weight once in a block, for converted layers and for the products themselves."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.nn_cases import Conv1D, assert_same, on_each_device
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import matmill
from matmill.nn import convert


def saved_weights(function, x, calls=5):
    """The distinct 64 x 64 tensors that the calls save for the backward pass."""
    saved = {}

    def keep(tensor):
        if tensor.shape == (64, 64):
            saved[tensor.data_ptr()] = tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        for _ in range(calls):
            x = function(x)
    return list(saved.values())


def setting(where="cpu"):
    return convert(nn.Linear(64, 64, device=where)), torch.randn(3, 64, device=where, requires_grad=True)


@on_each_device
@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_one_cast_is_kept(where, mode):
    (layer, x), conv = setting(where), convert(Conv1D(64, 64)).to(where)
    products = (lambda x: matmill.linear(x, layer.weight), lambda x: matmill.matmul(x, layer.weight))
    for function in (layer, conv, *products, lambda x: matmill.grouped_matmul([x], [layer.weight])[0]):
        with torch.autocast(where, torch.bfloat16), mode():
            assert [cast.dtype for cast in saved_weights(function, x)] == [torch.bfloat16]


def test_the_cast_lasts_as_long_as_torchs():
    layer, x = setting()
    with torch.autocast("cpu"):
        with torch.autocast("cpu"):
            cast = weakref.ref(saved_weights(layer, x)[0])
        assert saved_weights(layer, x)[0] is cast()
        torch.clear_autocast_cache()
        assert cast() is None
        cast = weakref.ref(saved_weights(layer, x)[0])
        with torch.autocast("cpu", torch.float16):
            assert layer(x).dtype == torch.float16
        with torch.autocast("cpu", cache_enabled=False):
            assert len(saved_weights(layer, x)) == 5
    assert cast() is None


def test_a_changed_weight_is_cast_again():
    layer, x = setting()
    layer.bias = None
    with torch.autocast("cpu"):
        first = layer(x)
    layer.weight.data.mul_(2)  # the version counter does not see this
    with torch.autocast("cpu"):
        assert_same(layer(x), 2 * first)
        with torch.no_grad():
            layer.weight.mul_(2)
        assert_same(layer(x), 4 * first)
        layer.weight.data = layer.weight.data * 2
        assert_same(layer(x), 8 * first)


@pytest.mark.parametrize("first", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_first_call_in_any_mode_leaves_the_gradient(first):
    layer, x = setting()
    with torch.autocast("cpu"):
        with first():
            layer(x)
        for _ in range(2):
            layer(x).sum().backward()
        expected = torch.autograd.grad(F.linear(x, layer.weight).sum(), layer.weight)[0]
    assert_close(layer.weight.grad, 2 * expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "selective"])
def test_checkpointing_a_layer_twice(how):
    layer, x = setting()
    keywords = {"use_reentrant": how == "reentrant"}
    if how == "selective":
        keywords["context_fn"] = lambda: create_selective_checkpoint_contexts([torch.ops.matmill.matmul.default])
    with torch.autocast("cpu"):
        y = checkpoint(layer, checkpoint(layer, x, **keywords), **keywords)
        expected = torch.autograd.grad(layer(layer(x)).sum(), layer.weight)[0]
    y.sum().backward()
    assert_close(layer.weight.grad, expected, rtol=0.02, atol=0.02)


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_casts_the_weight_itself():
    (layer, x), graph = setting("cuda"), torch.cuda.CUDAGraph()
    with torch.autocast("cuda", torch.bfloat16):
        layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
    layer.weight.normal_()
    graph.replay()
    with torch.autocast("cuda", torch.bfloat16):
        assert_same(y, layer(x))


def test_a_fused_optimizers_step_is_seen_in_the_same_block():
    layer, x = convert(nn.Linear(8, 8, bias=False)), torch.ones(1, 8)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1, fused=True)
    with torch.autocast("cpu"):
        layer(x).sum().backward()
        optimizer.step()
        assert_same(layer(x), matmill.linear(x, layer.weight.detach()))
