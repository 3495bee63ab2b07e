"""The stored state of quantized layers."""

import copy
from pathlib import Path

import pytest
import torch
from support.nn_cases import Conv1D, assert_same, in_each_format, small_model, through_torch
from torch import nn
from torch.testing import assert_close

from matmill.nn import convert

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("error:matmill.nn.convert")


def through_safetensors(state):
    return safetensors.load(safetensors.save(state))


@in_each_format
@pytest.mark.parametrize("store", [through_torch, through_safetensors])
@pytest.mark.parametrize("target", ["real", "meta, assigned", "meta, emptied"])
@torch.no_grad()
def test_the_state_saves_and_loads(quantize, store, target):
    model, x = convert(small_model(), quantize=quantize), torch.randn(4, 32)
    with torch.device("cpu" if target == "real" else "meta"):
        fresh = convert(small_model(), quantize=quantize)
    if target == "meta, emptied":
        fresh.to_empty(device="cpu")
    fresh.load_state_dict(store(model.state_dict()), assign=target == "meta, assigned")
    assert_same(fresh(x), model(x))


def test_a_model_converted_in_inference_mode_loads_outside_it():
    model, source = small_model(), convert(small_model(), quantize="int8")
    with torch.inference_mode():
        convert(model, quantize="int8")
    model.load_state_dict(source.state_dict())
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("quantize", "change", "message"),
    [
        (None, {}, "0.weight is not quantized"),
        ("fp8", {}, "0.qweight has dtype torch.float8_e4m3fn, but its layer has torch.int8"),
        ("int8", {"0.weight_scale": torch.ones(48, 1).half()}, "0.weight_scale has dtype torch.float16"),
        ("int8", {"0._extra_state": torch.tensor([2])}, r"is \[2\], but this matmill reads only version 1"),
    ],
)
def test_a_state_of_another_kind_is_refused(quantize, change, message):
    model = convert(small_model(), quantize="int8")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(convert(small_model(), quantize=quantize).state_dict() | change, strict=False)
    assert_same(model.state_dict(), before)


@torch.no_grad()
def test_a_state_of_version_1_still_loads():
    """It holds the weight [[1, -2, 4], [8, 0, -8]] and the bias [0.5, -1], in both formats."""
    model = nn.ModuleDict(
        {"int8": convert(nn.Linear(3, 2), quantize="int8"), "fp8": convert(Conv1D(2, 3), quantize="fp8")}
    )
    model.load_state_dict(safetensors.load_file(Path(__file__).parent / "data/quantized-layers-v1.safetensors"))
    for layer in model.values():
        assert_close(layer(torch.eye(3)), torch.tensor([[1.5, 7], [-1.5, -1], [4.5, -9]]), rtol=0, atol=0.02)
