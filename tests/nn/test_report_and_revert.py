"""`report` tells what runs on matmill, and `revert` undoes `convert`."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn

import matmill
from matmill.nn import convert, report, revert

transformers = pytest.importorskip("transformers")
SCHEMES = [None, "int8", "fp8", "int4", "nf4", "mxfp4", "nvfp4", "int8-weights", "fp8-weights"]


class Subclass(nn.Linear):
    pass


class OwnForward(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def make_model():
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64, bias=False), Conv1D(32, 64), Subclass(32, 8))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("quantize", SCHEMES)
def test_a_reverted_model_is_as_before_but_for_its_rounding(quantize):
    original, x = make_model(), torch.randn(5, 64)
    model = convert(copy.deepcopy(original), quantize=quantize)
    weights, result = [layer.weight.clone() for layer in model], model(x)
    assert revert(model) is model
    assert list(map(type, model)) == list(map(type, original)) and model[0].weight is model[1].weight
    assert [set(vars(layer)) for layer in model] == [set(vars(layer)) for layer in original]
    assert list(model.state_dict()) == list(original.state_dict())
    assert all(type(p) is nn.Parameter and p.requires_grad and p.is_contiguous() for p in model.parameters())
    assert all(torch.equal(layer.weight, weight) for layer, weight in zip(model, weights, strict=True))
    assert (model(x) - result).norm() <= (0.1 if quantize in ("int8", "fp8") else 1e-5) * result.norm()
    torch.save(model, stored := io.BytesIO())
    assert b"matmill" not in stored.getvalue()
    model.load_state_dict(original.state_dict())
    assert torch.equal(model(x), original(x))
    assert report(model).coverage == 0 and report(convert(model, quantize=quantize)).coverage == 1


def test_unquantized_parameters_and_hooks_stay_the_same_objects():
    model, calls = nn.Sequential(matmill.nn.Linear(4, 4), nn.Linear(4, 4)), []
    model[1].register_forward_hook(lambda *_: calls.append(1))
    before = list(model.parameters())
    revert(convert(model))(torch.randn(4))
    assert {type(layer) for layer in model} == {nn.Linear} and calls == [1]
    assert all(x is y for x, y in zip(before, model.parameters(), strict=True))


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_model_that_is_partly_frozen_keeps_its_weights_frozen_and_its_dtype(quantize):
    model = convert(make_model(), quantize=quantize).bfloat16()
    model[0].bias.requires_grad_(False)
    with torch.inference_mode():
        revert(model)
    assert all(x.weight.dtype is torch.bfloat16 and not x.weight.requires_grad for x in model)
    assert not any(x.weight.is_inference() for x in model)


def test_a_layer_that_cannot_go_back_is_named_before_anything_changes():
    model = convert(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    nn.utils.parametrizations.weight_norm(model[1])
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"matmill's: 1$"):
        revert(model)
    assert report(model).coverage == 1
    with pytest.warns(UserWarning, match=r"matmill's: 1$"):
        revert(model)
    assert type(model[0]) is nn.Linear and isinstance(model[1], matmill.nn.Linear)


@pytest.mark.parametrize("function", [report, revert])
def test_what_is_no_module_is_refused(function):
    with pytest.raises(TypeError, match=r"model is a dict, but must be a torch\.nn\.Module"):
        function({})


def test_the_report_counts_each_weight_once_and_gives_each_reason():
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(100, 32),
            "blocks": nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))),
            "router": nn.Linear(32, 4),
            "own": OwnForward(32, 8),
            "skipped": nn.Linear(32, 2),
            "convolution": nn.Conv1d(2, 2, 4),
            "attention": nn.MultiheadAttention(4, 1),
            "head": nn.Linear(32, 100),
        }
    )
    model.head.weight = model.embedding.weight
    with pytest.warns(UserWarning, match="could not do all"):
        found = report(convert(model, quantize="int4", skip="skipped"))
    ours, others = 3 * 1024 + 128 + 3200, 256 + 64 + 16 + 48 + 16
    assert found.coverage == ours / (ours + others)
    on, off = str(found).split("Not on matmill:")
    assert "int4 in groups of 32, 3,072 elements\n    blocks.* (3 of them)" in on
    assert "float32, 3,328 elements\n    router\n    head" in on
    for reason in ("its own forward", "or skipped", "Conv1d is not", "never calls it", "attention.in_proj_weight"):
        assert reason in off


def test_a_model_without_weights_or_without_memory():
    assert report(nn.Sequential(nn.ReLU(), nn.LazyLinear(4))).coverage == 0
    with torch.device("meta"):
        model = convert(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), quantize="nf4", skip="1")
    assert report(model).coverage == 0.5
    assert revert(model)[0].weight.is_meta
