"""Gradients pass through a quantized layer as through its dequantized weight, which is not kept."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.nn_cases import (
    DTYPES,
    ERRORS,
    TOKENS,
    assert_same,
    dequantized,
    error,
    in_8_bits,
    in_each_format,
    llama,
    on_each_device,
    small_model,
)
from torch import nn
from torch.testing import assert_close

from matmill.nn import Linear, convert

pytestmark = pytest.mark.filterwarnings("error:matmill.nn.convert")


def runnable(layer, how, x):
    torch.compiler.reset()
    if how == "exported":
        return torch.export.export(layer, (x,)).module()
    return layer if how == "eager" else torch.compile(layer, backend=how, fullgraph=True)


@on_each_device
@in_each_format
@pytest.mark.parametrize("how", ["eager", "aot_eager_decomp_partition", "exported"])
def test_the_input_and_the_bias_get_gradients_and_nothing_wide_is_kept(where, quantize, how):
    layer = convert(nn.Linear(64, 48, device=where, dtype=torch.bfloat16), quantize=quantize)
    x = torch.randn(2, 3, 64, device=where, dtype=torch.bfloat16, requires_grad=True)
    run, change, kept = runnable(layer, how, x), torch.randn_like(layer(x)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: (kept.append(each), each)[1], lambda each: each):
        y = run(x)
    assert_same(y, layer(x))
    assert sum(each.nbytes for each in kept) <= sum(each.nbytes for each in layer.state_dict().values())
    of_x, of_bias = torch.autograd.grad(y, (x, run.bias), change)
    assert error(of_x, change.double() @ layer.weight.double()) < 2**-7
    assert error(of_bias, change.double().sum((0, 1))) < 2**-7


@in_each_format
@pytest.mark.parametrize("shape", [(32,), (0, 32), (5, 32)])
@pytest.mark.parametrize("wanted", ["x", "bias"])
def test_either_gradient_alone(quantize, shape, wanted):
    layer, x = convert(nn.Linear(32, 8), quantize=quantize).requires_grad_(False), torch.randn(shape)
    source = (x if wanted == "x" else layer.bias).requires_grad_()
    ours, theirs = layer(x), F.linear(x, layer.weight.clone(), layer.bias)
    assert_close(*(torch.autograd.grad(y.sum(), source) for y in (ours, theirs)))


@in_each_format
def test_gradients_under_autocast(quantize):
    layer, x = convert(nn.Linear(32, 8), quantize=quantize), torch.randn(4, 32, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        layer(x.requires_grad_()).sum().backward()
    assert error(x.grad, layer.weight.sum(0).expand(4, 32)) < 2**-7
    assert_same(layer.bias.grad, torch.full((8,), 4.0))


@in_each_format
def test_every_derivative_is_that_of_the_weight(quantize):
    layer, x = convert(nn.Linear(32, 8), quantize=quantize), torch.randn(32)
    weight = layer.weight.clone()
    for derivative in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(derivative(layer)(x), weight)

    def energy(x):
        return layer(x).square().sum() / 2

    assert_close(torch.func.hessian(energy)(x), weight.T @ weight)
    assert_close(torch.autograd.functional.hessian(energy, x), weight.T @ weight)


@in_8_bits
def test_a_gradient_of_the_scales_is_refused(quantize):
    layer, x = convert(nn.Linear(8, 8), quantize=quantize), torch.randn(3, 8)
    y = torch.func.functional_call(layer, {"weight_scale": layer.weight_scale.clone().requires_grad_()}, x)
    with pytest.raises(NotImplementedError, match="weight_scale needs a gradient, but has none; freeze them"):
        y.sum().backward()


@in_8_bits
@torch.no_grad()
def test_vmap_over_several_layers(quantize):
    layers, x = [convert(nn.Linear(8, 4), quantize=quantize) for _ in range(3)], torch.randn(2, 8)
    stacked = {
        name: torch.stack([getattr(each, name) for each in layers]) for name in ("qweight", "weight_scale", "bias")
    }
    y = torch.vmap(lambda tensors: torch.func.functional_call(layers[0], tensors, x))(stacked)
    assert_same(y, torch.stack([each(x) for each in layers]))


def test_a_head_trains_on_a_frozen_quantized_body():
    body, head, x = convert(small_model(), quantize="int8").requires_grad_(False), Linear(16, 1), torch.randn(4, 32)
    head(body(x)).sum().backward()
    assert_close(head.weight.grad, body(x).sum(0, keepdim=True))


@in_each_format
@pytest.mark.parametrize(("convert_first", "checkpointing"), [(True, None), (False, "reentrant"), (True, "newer")])
def test_lora_trains_on_a_quantized_model(quantize, convert_first, checkpointing):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, modules_to_save=["lm_head"])
        return peft.get_peft_model(model, config).train()

    base = llama()
    reference = adapted(dequantized(base, quantize, skip="lm_head"))
    if convert_first:
        model = adapted(convert(copy.deepcopy(base), quantize=quantize, skip="lm_head"))
    else:
        model = convert(adapted(copy.deepcopy(base)), quantize=quantize)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        model.enable_input_require_grads()
    for each in (model, reference):
        each(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    ours, theirs = ({n: p.grad for n, p in each.named_parameters() if p.requires_grad} for each in (model, reference))
    assert list(ours) == list(theirs)
    bound = ERRORS[quantize] if quantize in DTYPES else 1e-5  # the reference does not quantize activations
    assert error(*(torch.cat([x.flatten() for x in each.values()]) for each in (ours, theirs))) < bound
    assert_same(peft.get_peft_model_state_dict(model), peft.get_peft_model_state_dict(reference))
