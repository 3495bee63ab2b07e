"""Quantized layers: their results and memory, the layers that stay wide, and the parents that read their weight."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.nn_cases import (
    DTYPES,
    ERRORS,
    Conv1D,
    assert_same,
    error,
    in_8_bits,
    in_each_format,
    in_each_mode,
    on_each_device,
    small_model,
    through_torch,
)
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import matmill
from matmill import _native
from matmill._call.call import Call
from matmill.nn import Linear, _eight_bit, convert

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:matmill.nn.convert")


@on_each_device
@in_8_bits
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_quantized_layer_multiplies_the_quantized_values(where, quantize, dtype):
    def rounded(x):
        q, scale = matmill.quantize(x, DTYPES[quantize])
        return q.double() * scale

    conv = Conv1D(48, 160)
    nn.init.normal_(conv.bias, std=0.1)
    x = torch.randn(2, 9, 160, dtype=dtype, device=where)
    for layer in (nn.Linear(160, 48).to(where, dtype), conv.to(where, dtype)):
        weight = rounded(layer.weight.mT if layer is conv else layer.weight)
        y = convert(layer, quantize=quantize)(x)
        assert (layer.qweight.dtype, layer.qweight.stride()) == (DTYPES[quantize], (160, 1))
        assert y.dtype == dtype
        assert error(y, F.linear(rounded(x), weight, layer.bias.double())) < (1e-3 if dtype == torch.float32 else 4e-3)


@in_each_mode
@pytest.mark.parametrize("shape", [(32,), (0, 32), (2, 1, 3, 32)])
@torch.no_grad()
def test_any_leading_dimensions(quantize, shape):
    model, x = small_model(), torch.randn(shape)
    expected = model(x)
    assert_close(convert(model, quantize=quantize)(x), expected, rtol=0, atol=ERRORS[quantize])


@in_8_bits
@pytest.mark.parametrize("cast", [nn.Module.half, lambda m: m.to("cpu", torch.bfloat16), lambda m: m.type(torch.half)])
@torch.no_grad()
def test_casting_the_model_spares_weights_and_scales(quantize, cast):
    model, x = convert(small_model(), quantize=quantize), torch.randn(4, 32)
    expected, before = model(x), copy.deepcopy(model[0])
    dtype = cast(model)[0].bias.dtype
    assert model[0].weight.dtype == dtype != torch.float32
    assert_same([model[0].qweight, model[0].weight_scale], [before.qweight, before.weight_scale])
    assert error(model(x.to(dtype)), expected) < ERRORS[quantize]
    moved = model.to("meta", torch.float64)[0]
    assert (moved.qweight.device.type, moved.qweight.dtype) == ("meta", DTYPES[quantize])


@in_each_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(quantize, dtype):
    model, x = small_model().to(dtype), torch.randn(4, 32)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(x)
        y = convert(model, quantize=quantize)(x)
    assert y.dtype == (x.dtype if quantize in DTYPES else torch.bfloat16)
    assert error(y, expected) < ERRORS[quantize] + 0.01


def test_each_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model = small_model()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    storages = [weakref.ref(model[index].weight.untyped_storage()) for index in (0, 2, 3)]
    alive = []

    def counting(*arguments):
        alive.append(sum(storage() is not None for storage in storages))
        return matmill.quantize(*arguments)

    monkeypatch.setattr(_eight_bit, "quantize", counting)
    convert(model, quantize="int8")
    assert alive == [3, 2, 1]
    assert storages[-1]() is None


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, *DTYPES])
def test_peak_memory_is_one_quantized_layer_more(quantize):
    model = nn.Sequential(*(nn.Linear(2048, 2048, False, "cuda", torch.bfloat16) for _ in range(4)))
    before, one = torch.cuda.memory_allocated(), 2048 * (2048 + 4) if quantize else 0
    torch.cuda.reset_peak_memory_stats()
    convert(model, quantize=quantize)
    assert torch.cuda.max_memory_allocated() - before <= 1.3 * one
    assert before - torch.cuda.memory_allocated() >= 3.5 * one


@pytest.mark.parametrize("tie", [lambda weight: weight, lambda weight: nn.Parameter(weight.detach())])
def test_tied_layers_share_one_quantized_weight(tie):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = tie(model[0].weight)
    convert(model, quantize="fp8").half()
    assert model[0].qweight is model[1].qweight
    assert model[0].weight_scale is model[1].weight_scale


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("other", [nn.Embedding, Conv1D, nn.Linear])
def test_a_weight_that_is_needed_whole_is_not_quantized(quantize, other):
    model = nn.ModuleDict({"other": other(8, 8), "head": nn.Linear(8, 8), "free": nn.Linear(8, 8)})
    weight = model.head.weight = model.other.weight
    with pytest.warns(UserWarning, match="converted but not quantized .*head$"):
        convert(model, quantize=quantize, skip="other" if other is nn.Linear else ())
    assert isinstance(model.head, Linear)
    assert model.head.weight is model.other.weight is weight
    assert "free.weight" not in model.state_dict()


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_routers_stay_wide(quantize):
    def block(*names, **others):
        return nn.ModuleDict({name: nn.Linear(8, 8) for name in names} | others)

    model = block(
        "head",
        gated=block("gate", "up"),
        mixture=block("gate", "shared_expert_gate", experts=nn.ModuleList([block("gate", "gate_proj")])),
        routed=block("input", router=block("layer")),
    )
    wide = [key for key in convert(model, quantize=quantize).state_dict() if key.endswith(".weight")]
    assert wide == ["mixture.gate.weight", "mixture.shared_expert_gate.weight", "routed.router.layer.weight"]
    assert isinstance(model.mixture.gate, Linear)
    assert "weight" not in convert(model.mixture.gate, quantize=quantize).state_dict()


@on_each_device
@in_8_bits
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[0, 0], lambda x: x.transpose(0, 1)[::2, :, :]])
@torch.no_grad()
def test_the_single_native_call_gives_the_bits_of_the_two_functions(where, quantize, view):
    layer = convert(nn.Linear(160, 48).to(where, torch.bfloat16), quantize=quantize)
    x = view(torch.randn(2, 9, 160, dtype=torch.bfloat16, device=where))
    q, scale = matmill.quantize(x, DTYPES[quantize])
    expected = matmill.linear(q, layer.qweight, layer.bias, x_scale=scale, weight_scale=layer.weight_scale)
    call = Call(x, layer.qweight, bias=layer.bias, b_scale=layer.weight_scale, linear=True)
    assert_same([layer(x), _native.quantize_and_multiply(call)], [expected, expected])


@in_each_format
@torch.no_grad()
def test_a_wrong_input_is_refused(quantize):
    layer = convert(nn.Linear(8, 4), quantize=quantize)
    with pytest.raises(ValueError, match=r"x has shape \(3, 7\) and weight has shape \(4, 8\)"):
        layer(torch.ones(3, 7))
    with pytest.raises(TypeError, match=r"input has dtype torch\.int64"):
        layer(torch.ones(3, 8, dtype=torch.int64))


@in_each_format
def test_the_input_need_not_have_the_models_dtype(quantize):
    layer, x = convert(nn.Linear(32, 4).bfloat16(), quantize=quantize), torch.randn(3, 32)
    assert_same(layer(x), copy.deepcopy(layer).float()(x))


def test_cast_scales_are_refused():
    layer = convert(nn.Linear(8, 4, bias=False), quantize="int8")
    with pytest.raises(TypeError, match=r"weight_scale has been cast to torch\.float16"):
        torch.func.functional_call(layer, {"weight_scale": layer.weight_scale.half()}, torch.ones(8))


@in_each_format
@torch.no_grad()
def test_profilers_and_counters_see_one_product(quantize):
    layer, x = convert(nn.Linear(32, 8), quantize=quantize), torch.randn(4, 32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x)
    assert sum(event.name.startswith("matmill::") for event in profile.events()) == 1
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * 4 * 32 * 8


@in_each_format
def test_a_quantized_layer_takes_tensors_that_stand_in_for_its_parameters(quantize):
    layer, x = convert(nn.Linear(32, 16), quantize=quantize), torch.randn(3, 32)
    wanted, replica = layer(x), layer._replicate_for_data_parallel()
    for name, parameter in layer.named_parameters():  # as DataParallel does
        setattr(replica, name, parameter.detach())
    assert torch.equal(replica(x), wanted)
    assert torch.equal(prune.identity(layer, "bias")(x), wanted)


# Parents that read a quantized layer's weight


@in_each_format
def test_the_weight_reads_as_before(quantize):
    reference = small_model()
    model = convert(copy.deepcopy(reference), quantize=quantize)
    for index in (0, 2):
        weight, expected = model[index].weight, reference[index].weight
        assert (weight.shape, weight.dtype, weight.device) == (expected.shape, expected.dtype, expected.device)
        assert error(weight.T[1:] @ weight.float(), expected.T[1:] @ expected) < ERRORS[quantize]
        for twin in (torch.tensor(weight.tolist()), copy.deepcopy(weight), through_torch(weight)):
            assert_same(twin, weight.clone())


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.reset_parameters(),
        lambda layer: layer.weight.data.add_(1),
        lambda layer: setattr(layer.weight, "data", torch.ones(4, 4)),
        lambda layer: layer.weight.data_ptr(),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: torch.neg(torch.ones(4, 4), out=layer.weight),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_the_weight_is_refused_rather_than_lost(write, mode):
    layer = convert(nn.Linear(4, 4), quantize="int8")
    with mode(), pytest.raises(RuntimeError, match="cannot be changed in place"):
        write(layer)


@torch.no_grad()
def test_an_assigned_weight_is_quantized():
    layer, other, x = convert(Conv1D(8, 32), quantize="int8"), Conv1D(8, 32), torch.randn(4, 32)
    layer.weight = other.weight
    assert_same(layer(x), convert(other, quantize="int8")(x))


@in_each_format
@torch.no_grad()
def test_t5_which_casts_to_its_weights_dtype(quantize):
    config = transformers.T5Config(vocab_size=32, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    model, tokens = transformers.T5EncoderModel(config).eval(), torch.arange(8)[None]
    expected = model(tokens).last_hidden_state
    assert 0 < error(convert(model, quantize=quantize)(tokens).last_hidden_state, expected) < ERRORS[quantize]


@in_each_mode
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.no_grad()
def test_pytorchs_encoder_which_has_a_fused_path(quantize):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)
    with pytest.warns(UserWarning, match="out_proj"):
        convert(model, quantize=quantize)
    assert error(model(x, src_key_padding_mask=padding)[~padding], expected[~padding]) < ERRORS[quantize]
