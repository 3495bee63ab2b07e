"""`quantize` covers experts."""

import copy
import pickle

import pytest
import torch
from support import experts_cases as cases
from support.experts_cases import SCHEMES, experts, routed, with_gradients, with_weights_of
from support.nn_cases import PACKED, TOKENS, assert_same, error, on_each_device
from torch import nn

import matmill
from matmill.nn import convert, report, revert

pytestmark = pytest.mark.filterwarnings("error:matmill.nn.convert")
MIXTRAL, GPT_OSS, NEMOTRON = "mixtral.MixtralExperts", "gpt_oss.GptOssExperts", "nemotron_h.NemotronHExperts"
MARGINS = {"int8": 0.1, "fp8": 0.3}  # for the rounding of activations, which also moves some across gpt-oss's limit
in_two_schemes = pytest.mark.parametrize("quantize", ["fp8", "nvfp4"])


@pytest.mark.parametrize("kind", [MIXTRAL, GPT_OSS, NEMOTRON])
@pytest.mark.parametrize("quantize", SCHEMES)
def test_they_compute_with_the_quantized_weights(kind, quantize):
    original = experts(kind)
    module = convert(copy.deepcopy(original), quantize=quantize)
    assert all(name.endswith("bias") for name, _ in module.named_parameters())
    assert sum(each.nbytes for each in module.buffers()) < 0.3 * sum(each.nbytes for each in original.parameters())
    matrices = original.down_proj.detach().mT if kind == GPT_OSS else original.down_proj.detach()
    if quantize in PACKED:
        expected = matmill.pack(matrices, PACKED[quantize], symmetric=True).dequantize()
    else:
        codes, scales = matmill.quantize(matrices, module.down_codes.dtype)
        expected = codes.float() * scales
    assert_same(module.down_proj.clone(), expected.mT if kind == GPT_OSS else expected)
    for arguments in (routed(1), routed(40)):
        found, wide = with_gradients(module, *arguments), with_gradients(with_weights_of(original, module), *arguments)
        assert max(map(error, found, wide)) < MARGINS.get(quantize, 1e-5)
        assert quantize in PACKED or error(found[0], wide[0]) > 1e-3
    assert report(module).coverage == 1 and f"{quantize} experts" in str(report(module))


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@on_each_device
def test_moving_and_casting_keep_the_codes_and_the_scales(quantize, where):
    module, arguments = convert(experts(GPT_OSS), quantize=quantize), routed()
    buffers, expected = copy.deepcopy(dict(module.named_buffers())), with_gradients(module, *arguments)
    module.to(where, torch.bfloat16)
    assert module.down_proj.dtype is module.down_proj_bias.dtype is torch.bfloat16
    moved = [x.detach().to(where, torch.bfloat16).requires_grad_() for x in arguments[::2]]
    found = with_gradients(module, moved[0], arguments[1].to(where), moved[1])
    assert (
        found[0].dtype is torch.bfloat16 and max(error(x.cpu(), y) for x, y in zip(found, expected, strict=True)) < 0.1
    )
    assert_same(dict(module.to("cpu", torch.float64).named_buffers()), buffers)
    assert error(module(arguments[0].double(), *arguments[1:]), expected[0]) < 0.03


@in_two_schemes
@pytest.mark.parametrize("kind", [GPT_OSS, NEMOTRON])
def test_compile_export_and_autocast(kind, quantize):
    torch.compiler.reset()
    module, arguments = convert(experts(kind), quantize=quantize), routed()
    expected = with_gradients(module, *arguments)
    program = torch.export.export(module, tuple(each.detach() for each in arguments))
    for each in (torch.compile(module, fullgraph=True, backend="aot_eager"), program.module()):
        assert max(map(error, with_gradients(each, *arguments), expected)) < 1e-5
    with torch.autocast("cpu", torch.bfloat16):
        result = module(*arguments)
    assert result.dtype is torch.float32 and error(result, expected[0]) < 0.1


@in_two_schemes
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_and_pickles(quantize, clone):
    module, arguments = convert(experts(GPT_OSS), quantize=quantize), routed()
    twin = clone(module)
    assert_same(twin.state_dict(), module.state_dict())
    assert_same(twin(*arguments), module(*arguments))


@in_two_schemes
def test_the_weights_are_read_only_but_may_be_assigned(quantize):
    original, arguments = experts(GPT_OSS), routed()
    module, expected = convert(experts(GPT_OSS), quantize=quantize), convert(copy.deepcopy(original), quantize=quantize)
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        module.down_proj.data.zero_()
    with pytest.raises(TypeError, match="target_parameters"):
        del module.down_proj
    with pytest.raises(TypeError, match="swapped"):
        torch.func.functional_call(module, {"down_proj": original.down_proj}, arguments)
    for name, parameter in original.named_parameters():
        setattr(module, name, parameter)
    assert_same(module(*arguments), expected(*arguments))


@in_two_schemes
def test_ties_are_kept(quantize):
    model = nn.ModuleList([experts() for _ in range(3)])
    model[1].gate_up_proj, model[1].down_proj = model[0].gate_up_proj, model[0].down_proj
    model.needed_whole = model[2].down_proj
    with pytest.warns(UserWarning, match=r"not quantized \(a weight is tied.*: 2$"):
        convert(model, quantize=quantize)
    assert model[0].down_codes is model[1].down_codes and model[2].down_proj is model.needed_whole
    assert revert(model)[0].down_proj is model[1].down_proj


def test_a_weight_that_cannot_be_packed_changes_nothing():
    model = cases.model()
    model.model.layers[0].mlp.experts.down_proj.data[2, 0, 0] = torch.nan
    classes = list(map(type, model.modules()))
    with pytest.raises(ValueError, match=r"experts\.down_proj' cannot be quantized.*NaN.*skip"):
        convert(model, quantize="int4")
    assert list(map(type, model.modules())) == classes


def test_a_second_call_quantizes_once():
    module = convert(convert(experts()), quantize="int4", group_size=32)
    codes = module.gate_up_codes
    assert module.gate_up_scales.shape == (cases.EXPERTS, 2 * cases.INNER, 2)
    convert(convert(module), quantize="int4")
    for keywords in ({"quantize": "int8"}, {"quantize": "int4", "group_size": 64}):
        with pytest.warns(UserWarning, match="already quantized to 'int4' in groups of 32"):
            convert(module, **keywords)
    assert module.gate_up_codes is codes


@pytest.mark.parametrize("name", cases.MODELS)
@pytest.mark.parametrize("quantize", ["int8", "int8-weights"])
def test_a_model_keeps_its_routers_and_reverts(name, quantize):
    original = cases.model(name).eval()
    model = convert(copy.deepcopy(original), quantize=quantize)
    mlp = model.model.layers[0].mlp
    router = mlp.router if name == "GptOss" else mlp.gate
    logits = model(TOKENS).logits
    assert error(logits, original(TOKENS).logits) < 0.25 and report(model).coverage > 0.99
    assert torch.autograd.grad(logits.square().sum(), router.weight)[0].norm() > 0
    weight = mlp.experts.gate_up_proj.clone()
    revert(model)
    assert list(map(type, model.modules())) == list(map(type, original.modules()))
    assert list(model.state_dict()) == list(original.state_dict()) and not model._load_state_dict_pre_hooks
    assert vars(mlp.experts).keys() == vars(original.model.layers[0].mlp.experts).keys()
    assert all(type(x) is nn.Parameter and x.requires_grad and x.is_contiguous() for x in mlp.experts.parameters())
    assert torch.equal(mlp.experts.gate_up_proj, weight)


def test_experts_with_an_adapter_stay_wide():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    model = peft.get_peft_model(cases.model("Qwen3Moe"), config)
    with pytest.warns(UserWarning, match=r"not quantized \(PEFT adapts their parameters"):
        convert(model, quantize="nf4")
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)
