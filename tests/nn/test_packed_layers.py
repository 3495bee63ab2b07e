"""Layers with packed weights. What they share with the 8-bit layers is tested beside those."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.nn_cases import PACKED, Conv1D, assert_same, error, in_each_packing, on_each_device, small_model
from torch import nn

import matmill
from matmill.nn import Linear, _packed, convert

pytestmark = pytest.mark.filterwarnings("error:matmill.nn.convert")


def bits(state):
    return {key: x.view(torch.uint8) for key, x in state.items()}


@on_each_device
@in_each_packing
@torch.no_grad()
def test_a_layer_is_the_product_with_its_packed_weight(where, quantize):
    conv, x = Conv1D(48, 256), torch.randn(2, 3, 256, dtype=torch.bfloat16, device=where)
    nn.init.normal_(conv.bias, std=0.1)
    for layer in (nn.Linear(256, 48).to(x), conv.to(x)):
        weight = matmill.pack(layer.weight.mT if layer is conv else layer.weight, PACKED[quantize])
        y = convert(layer, quantize=quantize)(x)
        assert_same(y, matmill.linear(x, weight, layer.bias))
        assert error(y, F.linear(x.double(), weight.dequantize(torch.float64), layer.bias.double())) < 2**-8
        assert_same(layer.weight.clone(), (weight.mT if layer is conv else weight).dequantize(x.dtype))


@in_each_packing
def test_the_state_is_the_buffers(quantize):
    layer = nn.Linear(67, 5)
    codes, *rest = matmill.pack(layer.weight, PACKED[quantize]).to_codes()
    if "4" in quantize:
        codes = F.pad(codes, (0, 1))
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    expected = dict(zip(("codes", "scales", "zeros", "global_scale"), (codes, *rest), strict=True))
    expected = {name: x for name, x in expected.items() if x is not None}
    state, buffers = convert(layer, quantize=quantize).state_dict(), dict(layer.named_buffers())
    assert list(state) == ["bias", *expected, "version"] == ["bias", *buffers]
    assert all(state[name].data_ptr() == x.data_ptr() for name, x in buffers.items())
    assert_same(bits({name: state[name] for name in expected}), bits(expected))


@pytest.mark.parametrize(
    ("quantize", "k", "asked", "size"),
    [
        ("int4", 384, None, 128),
        ("int4", 576, None, 64),
        ("int4", 96, None, 32),
        ("int4", 200, None, 128),
        ("int4", 256, 32, 32),
        ("int4", 256, 1000, 256),
        ("nf4", 96, None, 64),
        ("int8-weights", 256, None, 256),
        ("fp8-weights", 256, 128, 128),
    ],
)
def test_group_sizes(quantize, k, asked, size):
    layer = convert(nn.Linear(k, 2), quantize=quantize, group_size=asked)
    assert layer.scales.shape == (2, -(-k // size))
    assert repr(layer).endswith(f"quantize={quantize!r}, group_size={size})")


def test_packing_again():
    model = convert(nn.Sequential(nn.Linear(256, 4)), quantize="int4")
    state = copy.deepcopy(model.state_dict())
    convert(convert(convert(model), quantize="int4"), quantize="int4", group_size=128)
    for keywords in ({"quantize": "nf4"}, {"quantize": "int8"}, {"quantize": "int4", "group_size": 32}):
        with pytest.warns(UserWarning, match=r"already quantized to 'int4' in groups of 128\): 0$"):
            convert(model, **keywords)
    assert_same(model.state_dict(), state)


@pytest.mark.parametrize("fault", ["NaN", "group size", "interrupt"])
def test_a_failure_at_the_last_layer_changes_nothing(fault, monkeypatch):
    model = small_model()
    before = [*map(type, model), *map(id, model.parameters())]
    keywords, kind, message = {}, ValueError, "^the layer '3' cannot be quantized: "
    if fault == "NaN":
        model[3].weight.data[5, 7], message = torch.nan, message + "weight holds NaN .* `skip`"
    elif fault == "group size":  # which is the row of the other layers
        keywords, message = {"group_size": 48}, message + "group_size is 48"
    else:

        def interrupted(weight, *arguments, **named):
            if weight is model[3].weight:
                raise KeyboardInterrupt
            return matmill.pack(weight, *arguments, **named)

        monkeypatch.setattr(_packed, "pack", interrupted)
        kind, message = KeyboardInterrupt, None
    with pytest.raises(kind, match=message):
        convert(model, quantize="int4", **keywords)
    assert [*map(type, model), *map(id, model.parameters())] == before


def test_a_layer_that_has_such_a_name_already_is_left_alone():
    layer = nn.Linear(8, 8)
    layer.register_buffer("scales", torch.ones(8))
    with pytest.warns(UserWarning, match="left alone .*'scales'"):
        convert(layer, quantize="int4")
    assert not isinstance(layer, Linear)


@in_each_packing
@pytest.mark.parametrize("cast", [nn.Module.half, nn.Module.double, lambda m: m.type(torch.bfloat16)])
@torch.no_grad()
def test_casting_the_model_spares_the_buffers(quantize, cast):
    model, x = convert(small_model(), quantize=quantize), torch.randn(4, 32)
    expected, before = model(x), copy.deepcopy(dict(model.named_buffers()))
    dtype = cast(model)[0].bias.dtype
    assert model[3].weight.dtype == dtype != torch.float32
    assert_same(bits(dict(model.named_buffers())), bits(before))
    assert error(model(x.to(dtype)), expected) < 0.01
    assert model.to("meta")(x.to("meta", dtype)).shape == (4, 16)
    assert_same(model.to_empty(device="cpu")[0].version, before["0.version"])


def test_a_float64_layer_is_packed():
    layer, x = convert(nn.Linear(32, 4).double(), quantize="int4"), torch.randn(3, 32).double()
    assert layer.weight.dtype == layer(x).dtype == torch.float64
    assert torch.autograd.gradcheck(layer, x.requires_grad_())


@on_each_device
@pytest.mark.parametrize("tie_first", [False, True])
def test_tied_layers_share_one_packed_weight(where, tie_first):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    if not tie_first:
        convert(model, quantize="int4")
    model[1].weight = model[0].weight
    convert(model, quantize="int4").to(where, torch.float16)
    for first, second in (model, copy.deepcopy(model)):
        assert all(getattr(first, name) is getattr(second, name) for name in ("codes", "scales", "zeros"))
        assert first.codes.device.type == first.version.device.type == where


@in_each_packing
@torch.no_grad()
def test_bare_pickle(quantize):
    model, x = convert(small_model(), quantize=quantize), torch.randn(4, 32)
    assert_same(pickle.loads(pickle.dumps(model))(x), model(x))


@torch.no_grad()
def test_an_assigned_weight_keeps_the_group_size():
    layer, other = convert(nn.Linear(128, 4), quantize="int4", group_size=32), nn.Linear(128, 6)
    layer.weight, layer.bias = other.weight, other.bias
    assert_same(layer.state_dict(), convert(other, quantize="int4", group_size=32).state_dict())


def test_a_model_packed_in_inference_mode_passes_gradients_outside_it():
    model, x = small_model(), torch.randn(4, 32, requires_grad=True)
    reference = convert(copy.deepcopy(model), quantize="int4")
    with torch.inference_mode():
        convert(model, quantize="int4")
    assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (model, reference)))
    with torch.inference_mode():
        twin = copy.deepcopy(model[3])
    assert twin.half().weight.dtype == torch.float16


@pytest.mark.gpu
def test_a_gpu_needs_room_for_only_one_weight_being_packed():
    model = nn.Sequential(*(nn.Linear(2048, 2048, False, "cuda", torch.bfloat16) for _ in range(8)))

    def peak_of(function):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        function()
        return torch.cuda.max_memory_allocated() - before

    one = peak_of(lambda: matmill.pack(model[0].weight))
    assert peak_of(lambda: convert(model, quantize="int4")) <= one + 2048 * 2048 / 2
