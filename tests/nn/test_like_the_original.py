"""What people do with a linear layer works on a converted one too, or raises an error that names the remedy."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.nn_cases import (
    ERRORS,
    TOKENS,
    Conv1D,
    assert_same,
    error,
    in_8_bits,
    in_each_format,
    in_each_mode,
    llama,
    on_each_device,
    small_model,
    through_torch,
)
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from matmill.nn import convert

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:matmill.nn.convert", "ignore:The PyTorch API of nested")


class KnowsOnlyTorch(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert "matmill" not in str(func)
        return super().__torch_function__(func, types, args, kwargs)


# Inputs and parameters that matmill cannot multiply

INPUTS = {
    "sparse": (torch.Tensor.to_sparse, torch.Tensor.to_dense),
    "nested": (lambda x: torch.nested.nested_tensor([x[:1], x[1:]]), lambda y: torch.cat(y.unbind())),
    "jagged": (lambda x: torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged), lambda y: y.values()),
    "mkldnn": (torch.Tensor.to_mkldnn, torch.Tensor.to_dense),
    "subclass": (lambda x: x.as_subclass(KnowsOnlyTorch), lambda y: y.as_subclass(torch.Tensor)),
}


@in_each_mode
@pytest.mark.parametrize("kind", INPUTS)
@torch.no_grad()
def test_any_input_that_the_original_took(quantize, kind):
    (wrap, unwrap), layer, x = INPUTS[kind], nn.Linear(32, 8), torch.randn(4, 32)
    expected, y = layer(wrap(x)), convert(layer, quantize=quantize)(wrap(x))
    assert type(y) is type(expected)
    assert error(unwrap(y), unwrap(expected)) < ERRORS[quantize]


@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 8), lambda: Conv1D(8, 8)])
@pytest.mark.filterwarnings("ignore:Complex")
def test_any_parameter_that_the_original_took(make):
    def subclass(layer):
        layer.weight = nn.Parameter(layer.weight.detach().as_subclass(KnowsOnlyTorch))
        return layer

    for change, dtype in ((subclass, torch.float32), (lambda layer: layer.to(torch.complex64), torch.complex64)):
        layer, x = make(), torch.randn(3, 8, dtype=dtype)
        assert torch.equal(change(convert(copy.deepcopy(layer)))(x), change(layer)(x))


@in_each_mode
@torch.no_grad()
def test_an_encoder_that_makes_nested_tensors_itself(quantize):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    model.layers[1].register_forward_hook(lambda *_: None)
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)
    convert(model, quantize=quantize, skip=["*.out_proj", "layers.0"])
    assert error(model(x, src_key_padding_mask=padding), expected) < ERRORS[quantize]


# A quantized layer's parameters


def swapped(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(copy.deepcopy(model.bfloat16().state_dict()))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    return model


def assigned(model):
    state = model.state_dict()
    model.to("meta").load_state_dict(state, assign=True)
    return model


CHANGES = {
    "none": lambda model: model,
    "deepcopy": copy.deepcopy,
    "torch.save": lambda model: through_torch(model, weights_only=False),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "moved": lambda model: model.to("meta").to_empty(device="cpu"),
    "swapped": swapped,
    "assigned": assigned,
}


@in_8_bits
@pytest.mark.parametrize("change", CHANGES)
def test_the_first_parameter_has_the_models_dtype(quantize, change):
    model = CHANGES[change](convert(nn.Sequential(nn.Linear(8, 8, bias=False)).bfloat16(), quantize=quantize))
    first = next(model.parameters())
    assert (first.dtype, first.device.type) == (torch.bfloat16, "cpu")
    assert transformers.PreTrainedModel.dtype.fget(model) == model[0].weight.dtype == torch.bfloat16
    assert next(model.half().parameters()).dtype == torch.float16
    assert list(model.state_dict()) == ["0.weight_scale", "0.qweight", "0._extra_state"]
    assert_same(model.state_dict()["0._extra_state"], torch.tensor([1], dtype=torch.int32))


@in_each_format
@pytest.mark.parametrize("change", CHANGES)
def test_unfreezing_spares_the_quantized_weights(quantize, change):
    model = CHANGES[change](convert(small_model(), quantize=quantize)).requires_grad_(False).requires_grad_(True)
    for parameter in model.parameters():
        parameter.requires_grad = True
    assert [name for name, each in model.named_parameters() if each.requires_grad] == ["0.bias", "2.bias"]


@on_each_device
@in_each_format
@torch.no_grad()
def test_moving_and_sharing_memory(where, quantize):
    model, x = convert(small_model(), quantize=quantize).share_memory(), torch.randn(4, 32)
    expected = model(x)
    assert all(each.is_shared() for each in (*model.parameters(), *model.buffers()))
    assert error(model.to(where).requires_grad_()(x.to(where)).cpu(), expected) < ERRORS[quantize]
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {where}


def test_the_state_holds_ordinary_tensors_and_misses_each_key_once():
    layer = convert(nn.Linear(4, 4), quantize="int8")
    assert {type(each) for each in layer.state_dict().values()} == {torch.Tensor}
    assert layer.load_state_dict({}, strict=False).missing_keys == list(layer.state_dict())
    assert nn.Parameter(layer.qweight).data_ptr() == layer.qweight.data_ptr()


@torch.no_grad()
def test_tying_after_quantizing():
    first, second, wide = (convert(nn.Linear(8, 8, bias=False), quantize=each) for each in ("int8", "int8", None))
    other_type, x = convert(nn.Linear(8, 8, bias=False), quantize="fp8"), torch.randn(3, 8)
    second.weight = wide.weight = other_type.weight = first.weight
    assert second.qweight is first.qweight
    assert other_type.qweight.dtype == torch.float8_e4m3fn
    first.load_state_dict(convert(nn.Linear(8, 8, bias=False), quantize="int8").state_dict())
    assert_same(second(x), first(x))
    assert error(wide(x), first(x)) < ERRORS["int8"]


@pytest.mark.parametrize(
    "array", [lambda w: w.detach().numpy(), lambda w: w.numpy(force=True), np.asarray, lambda w: w.data.T[1].numpy()]
)
def test_an_array_of_the_weight_is_read_only(array):
    weight = convert(nn.Linear(4, 4), quantize="int8").weight
    assert np.array_equal(array(weight), array(weight.clone()))
    with pytest.raises(ValueError, match="read-only"):
        array(weight)[:] = 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_copy_of_the_weight_may_be_written(mode):
    layer = convert(nn.Linear(4, 4), quantize="int8")
    with mode():
        for twin in (layer.weight.double(), layer.weight.T.reshape(-1), layer.weight.T.contiguous()):
            assert twin.fill_(1).sum() == 16
    np.array(layer.weight.numpy())[:] = 1


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: nn.utils.weight_norm(layer),
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
        lambda layer: torch.func.functional_call(layer, {"weight": torch.ones(4, 4)}, torch.ones(4)),
        lambda layer: delattr(layer, "weight"),
        lambda layer: setattr(layer, "weight", None),
    ],
)
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_quantized_weight_cannot_be_computed(change, quantize):
    layer, x = convert(nn.Linear(4, 4), quantize=quantize), torch.randn(3, 4)
    expected, state = layer(x), copy.deepcopy(layer.state_dict())
    with pytest.raises((TypeError, RuntimeError), match=r"quantized layer cannot be .*`skip`"):
        change(layer)
    assert_same(layer.state_dict(), state)
    assert_same(layer(x), expected)


@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 8), lambda: Conv1D(8, 8)])
@pytest.mark.parametrize(
    ("change", "undo"),
    [
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), prune.remove),
        (parametrizations.weight_norm, parametrize.remove_parametrizations),
    ],
)
def test_a_wide_weight_can_be_computed(make, change, undo):
    reference, x = make(), torch.randn(3, 8)
    layer = convert(change(convert(copy.deepcopy(reference))))
    change(reference)
    assert_close(*(torch.autograd.grad(each(x).square().sum(), [*each.parameters()]) for each in (layer, reference)))
    undo(layer, "weight")
    assert error(convert(layer, quantize="int8")(x), reference(x)) < ERRORS["int8"]


# Gradient modes and graphs


@in_each_mode
@torch.no_grad()
def test_functional_call_with_the_models_own_names(quantize):
    model, other = (convert(small_model(), quantize=quantize) for _ in range(2))
    x = torch.randn(4, 32)
    for tensors in (dict((*other.named_parameters(), *other.named_buffers())), other.state_dict()):
        assert_same(torch.func.functional_call(model, tensors, x, strict=True), other(x))


@on_each_device
@in_each_format
@pytest.mark.parametrize(
    "how", ["export", "strict export", "export without gradients", "decomposed", "trace", "make_fx"]
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_graph_of_a_quantized_model_passes_gradients(where, quantize, how):
    model = convert(nn.Sequential(nn.LayerNorm(32), *small_model()).to(where), quantize=quantize)
    x, file = torch.randn(4, 32, device=where), io.BytesIO()
    if how == "trace":
        graph = torch.jit.trace(model, x)
    elif how == "make_fx":
        graph = make_fx(model)(x)
        assert not any(each.requires_grad for each in model.requires_grad_()[4].parameters())
    else:
        with torch.set_grad_enabled(how != "export without gradients"):
            program = torch.export.export(model, (x,), strict=how == "strict export")
        torch.export.save(program.run_decompositions() if how == "decomposed" else program, file)
        graph = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert error(graph(x), model(x)) < {"decomposed": 1e-3, "export without gradients": 1e-6}.get(how, 1e-7)
    if where == "cuda":  # where test_gradients.py needs fewer kernels
        return
    x.requires_grad_()
    assert error(*(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (graph, model))) < 1e-3
    assert error(*(torch.func.jvp(each, (x,), (x.flip(1),))[1] for each in (graph, model))) < 1e-3


@in_each_format
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracing_a_parent_that_reads_the_weight(quantize):
    class Parent(nn.Sequential):
        def forward(self, x):
            return super().forward(x) @ self[0].weight

    model, x = convert(Parent(nn.Linear(8, 4)), quantize=quantize), torch.randn(3, 8)
    for graph in (torch.fx.symbolic_trace(model), torch.jit.trace(model, x), torch.export.export(model, (x,)).module()):
        assert_same(graph(x), model(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_runs_on_matmill(strict):
    graph = torch.export.export(convert(small_model()), (torch.randn(4, 32),), strict=strict).graph
    assert [node.target for node in graph.nodes].count(torch.ops.matmill.matmul.default) == 3


@in_each_mode
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripting_is_refused(quantize):
    for layer in (nn.Linear(4, 4), Conv1D(4, 4)):
        with pytest.raises(RuntimeError, match=r"use torch\.export"):
            torch.jit.script(nn.Sequential(convert(layer, quantize=quantize)))


# Other libraries


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
@torch.no_grad()
def test_dynamic_quantization_comes_first():
    quantize_dynamic = pytest.importorskip("torch.ao.quantization").quantize_dynamic
    with pytest.raises(TypeError, match=r"quantize with torch\.ao before converting"):
        quantize_dynamic(convert(small_model()))
    model, x = quantize_dynamic(small_model(), {"0"}), torch.randn(4, 32)
    expected = model(x)
    with pytest.warns(UserWarning, match=r"already quantized by torch.ao\): 0$"):
        convert(model)
    assert_close(model(x), expected)


@pytest.mark.parametrize("convert_first", [False, True])
def test_lora_trains_and_merges(convert_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    base = llama()
    model = adapted(convert(copy.deepcopy(base))) if convert_first else convert(adapted(copy.deepcopy(base)))
    both = (model, adapted(base))
    for each in both:
        each(TOKENS, labels=TOKENS).loss.backward()
    assert_close(*([parameter.grad for parameter in each.parameters()] for each in both))
    assert_close(*(each.merge_and_unload()(TOKENS).logits for each in both))


@in_each_format
@pytest.mark.parametrize("use_dora", [False, True])
@torch.no_grad()
def test_lora_runs_on_a_quantized_model(quantize, use_dora):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], use_dora=use_dora)
    model = convert(llama(), quantize=quantize)
    expected, model = model(TOKENS).logits, peft.get_peft_model(model, config)
    assert error(model(TOKENS).logits, expected) < 0.01


@in_each_mode
@torch.no_grad()
def test_offloading_after_converting(quantize):
    accelerate = pytest.importorskip("accelerate")
    model, x = convert(small_model(), quantize=quantize, skip="1"), torch.randn(4, 32)  # a fused GELU has other bits
    expected = model(x)
    accelerate.hooks.attach_align_device_hook(model, "cpu")
    assert_same(model(x), expected)
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert_same(model(x), expected)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_same(model.requires_grad_()(x), expected)


@in_each_mode
@torch.no_grad()
def test_resizing_the_vocabulary(quantize):
    model = convert(llama(), quantize=quantize)
    expected = model(TOKENS).logits
    model.resize_token_embeddings(40, mean_resizing=False)
    assert error(model(TOKENS).logits[..., :32], expected) < ERRORS[quantize]


@in_each_mode
def test_backward_hooks_and_an_output_changed_in_place(quantize):
    layer, x, seen = convert(nn.Linear(8, 8), quantize=quantize), torch.randn(3, 8, requires_grad=True), []
    assert_same(layer(x).relu_(), F.relu(layer(x)))
    layer.register_full_backward_hook(lambda module, of_input, of_output: seen.append(of_input[0]))
    layer(x).sum().backward()
    assert_close(seen, [layer.weight.sum(0).expand(3, 8)])


def test_torch_ao_may_quantize_the_other_modules():
    quantize_dynamic = pytest.importorskip("torch.ao.quantization").quantize_dynamic
    model = convert(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), skip="1")
    model[0].qconfig = None
    changed = quantize_dynamic(model, {"1"})
    assert [type(layer).__module__.split(".")[1] for layer in changed] == ["nn", "ao"]
    assert not hasattr(changed[0], "qconfig")
    with pytest.raises(TypeError, match=r"torch\.ao cannot quantize"):
        quantize_dynamic(convert(small_model()), {"0"})


@in_each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_parent_that_reads_the_weight_under_functional_call_and_make_fx(quantize, dtype):
    class Parent(nn.Sequential):
        def forward(self, x):
            return F.linear(x, self[0].weight) + x @ self[1].weight

    model = convert(Parent(nn.Linear(8, 4), Conv1D(4, 8)), quantize=quantize).to(dtype)
    x = torch.randn(3, 8, dtype=dtype)
    assert_same(torch.func.functional_call(model, model.state_dict(), (x,)), model(x))
    assert_same(make_fx(model)(x)(x), model(x))


@pytest.mark.parametrize(("quantize", "operator"), [("int8", "quantized_linear"), ("int4", "packed_matmul")])
@torch.no_grad()
def test_a_compiled_quantized_layer_is_one_operator(quantize, operator):
    targets = []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes if "matmill" in str(node.target))
        return graph

    torch.compiler.reset()
    torch.compile(convert(nn.Linear(8, 8), quantize=quantize), backend=backend, fullgraph=True)(torch.ones(1, 8))
    assert targets == [f"matmill.{operator}.default"]
