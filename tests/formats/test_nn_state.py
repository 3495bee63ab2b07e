"""The stored state of quantized layers."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from support.nn_cases import DTYPES, PACKED, Conv1D, assert_same, in_each_format, small_model, through_torch
from torch import nn
from torch.testing import assert_close

from matmill.nn import convert

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("error:matmill.nn.convert")
DATA = Path(__file__).parent / "data"


def through_safetensors(state):
    return safetensors.load(safetensors.save(state))


@pytest.mark.parametrize("quantize", [*DTYPES, *PACKED])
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


@in_each_format
def test_a_model_converted_in_inference_mode_loads_outside_it(quantize):
    model, source = small_model(), convert(small_model(), quantize=quantize)
    with torch.inference_mode():
        convert(model, quantize=quantize)
    model.load_state_dict(source.state_dict())
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("quantize", "change", "message"),
    [
        (None, {}, "0.weight is not quantized"),
        ("int4", {}, "0.codes is of a packed layer, but its layer is 'int8' or 'fp8'"),
        ("int8", {"3._extra_state": torch.tensor([2])}, r"3._extra_state is \[2\]"),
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
    model.load_state_dict(safetensors.load_file(DATA / "quantized-layers-v1.safetensors"))
    for layer in model.values():
        assert_close(layer(torch.eye(3)), torch.tensor([[1.5, 7], [-1.5, -1], [4.5, -9]]), rtol=0, atol=0.02)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("keywords", "change", "message"),
    [
        ({}, {}, "1.weight is not quantized"),
        ({"quantize": "int8"}, {}, "1.qweight is of an 'int8' or 'fp8' layer, but its layer is packed"),
        ({"quantize": "fp8-weights"}, {}, "state has quantize='fp8-weights', .* layer has quantize='int8-weights'"),
        ({"quantize": "int8-weights", "group_size": 64}, {}, "2.version .* group_size=64 .* layer has .*size=100"),
        ({"quantize": "int8-weights"}, {"2.version": torch.tensor([2, 1, 100, 100])}, "reads only version 1"),
        ({"quantize": "int8-weights"}, {"2.version": torch.tensor([1])}, "2.version has dtype torch.int64"),
        ({"quantize": "int8-weights"}, {"2.codes": torch.ones(4, 100)}, "2.codes has dtype torch.float32"),
        ({"quantize": "int8-weights"}, {"2.scales": torch.ones(4, 2)}, "size mismatch for 2.scales"),
    ],
)
def test_a_wrong_state_is_refused_before_any_of_it_is_loaded(keywords, change, message, assign):
    def build(**keywords):
        return convert(nn.Sequential(nn.Embedding(3, 32), nn.Linear(32, 100), nn.Linear(100, 4)), **keywords)

    model = build(quantize="int8-weights")
    before = copy.deepcopy(model.state_dict())
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match=message):
            each.load_state_dict(build(**keywords).state_dict() | change, strict=False, assign=assign)
        assert_same(each.state_dict(), before)


@pytest.mark.parametrize("assign", [False, True])
def test_loaded_scales_keep_their_bits(assign):
    state = convert(small_model(), quantize="int4").half().state_dict()
    model = convert(small_model().half(), quantize="int4")
    model.load_state_dict(state, assign=assign)
    assert_same(model.state_dict(), state)
    assert (model[0].scales.dtype, model[0].weight.dtype) == (torch.float32, torch.float16)


@pytest.mark.parametrize("quantize", ["int4", "nvfp4"])
@torch.no_grad()
def test_accelerate_loads_a_packed_state(quantize, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, x = convert(small_model(), quantize=quantize), torch.randn(4, 32)
    safetensors.save_file(model.state_dict(), file := tmp_path / "model.safetensors", {"format": "pt"})
    with accelerate.init_empty_weights():
        empty = small_model()
    loaded = accelerate.load_checkpoint_and_dispatch(convert(empty, quantize=quantize), str(file), {"": "cpu"})
    assert_same(loaded(x), model(x))


# packed-layers-v1/ was made with PyTorch 2.11 from `one_in_each_packing()`, and is never to be written again. It has
# the model's state, its bare pickle, the trace of its int4 layer by torch.fx, and each layer's output for one input.


def one_in_each_packing():
    layers = {name: Conv1D(3, 133) if name == "nf4" else nn.Linear(133, 3) for name in PACKED}
    model = nn.ModuleDict(layers)
    for name in PACKED:
        convert(model, quantize=name, skip=[other for other in PACKED if other != name])
    return model


@pytest.mark.parametrize("form", ["state", "pickle", "graph"])
@torch.no_grad()
def test_packed_layers_of_version_1_still_load(form):
    folder = DATA / "packed-layers-v1"
    if form == "state":
        model = one_in_each_packing()
        model.load_state_dict(safetensors.load_file(folder / "state.safetensors"))
    elif form == "pickle":
        model = pickle.loads((folder / "model.pickle").read_bytes())
    else:
        model = {"int4": torch.load(folder / "graph.pt", weights_only=False)}
    stored = safetensors.load_file(folder / "outputs.safetensors")
    for name, layer in model.items():
        assert_close(layer(stored["input"]), stored[name])
