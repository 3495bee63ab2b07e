"""matmill.nn.convert: what it changes, keeps and refuses."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.nn_cases import (
    ERRORS,
    Conv1D,
    assert_same,
    error,
    in_each_mode,
    on_each_device,
    small_model,
    through_torch,
)
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from matmill.nn import Linear, convert

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:matmill.nn.convert")


def tiny_gpt2():
    config = transformers.GPT2Config(
        vocab_size=96, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, Linear)]


class Tagged(nn.Linear):
    def tag(self):
        return "mine"


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@on_each_device
def test_results_and_gradients_are_pytorchs(where):
    reference = small_model().to(where)
    model = convert(copy.deepcopy(reference))
    x = torch.randn(3, 5, 32, device=where, requires_grad=True)
    results = [each(x) for each in (model, reference)]
    assert_close(*results)
    ours, theirs = (
        torch.autograd.grad(y.square().sum(), [x, *each.parameters()])
        for y, each in zip(results, (model, reference), strict=True)
    )
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@in_each_mode
@torch.no_grad()
def test_no_product_is_left_to_pytorch(quantize):
    model = convert(small_model(), quantize=quantize)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(torch.randn(4, 32))
    seen = {event.name for event in profile.events()}
    assert "aten::randn" in seen
    assert not seen & {"aten::gelu", "aten::linear", "aten::addmm", "aten::mm", "aten::matmul"}


@torch.no_grad()
def test_linear_is_built_like_pytorchs():
    layer = Linear(8, 4, dtype=torch.float64)
    x = torch.randn(8, dtype=torch.float64)
    assert isinstance(layer, nn.Linear)
    assert_close(layer(input=x), F.linear(x, layer.weight, layer.bias))


@torch.no_grad()
def test_modules_parameters_ties_and_keys_are_kept():
    model, tokens = tiny_gpt2(), torch.arange(8)[None]
    expected, keys = model(tokens).logits, list(model.state_dict())
    before = [*model.modules(), *model.parameters()]
    assert convert(model) is model
    assert len(converted(model)) == 5
    assert all(a is b for a, b in zip(before, [*model.modules(), *model.parameters()], strict=True))
    assert model.lm_head.weight is model.transformer.wte.weight
    assert list(model.state_dict()) == keys
    assert_close(model(tokens).logits, expected)


@in_each_mode
def test_layers_remain_what_they_were_to_isinstance(quantize):
    model = convert(nn.Sequential(nn.Linear(4, 4), Conv1D(4, 4), Tagged(4, 4)), quantize=quantize)
    assert converted(model) == ["0", "1", "2"]
    assert [isinstance(layer, nn.Linear) for layer in model] == [True, False, True]
    assert isinstance(model[1], Conv1D)
    assert model[2].tag() == "mine"


@in_each_mode
@torch.no_grad()
def test_a_root_layer_keeps_its_hooks(quantize):
    layer, x = nn.Linear(32, 8), torch.randn(4, 32)
    layer.register_forward_pre_hook(lambda module, args: (2 * args[0],))
    handle = layer.register_forward_hook(lambda module, args, y: -y)
    expected = layer(x)
    assert isinstance(convert(layer, quantize=quantize), Linear)
    assert error(layer(x), expected) < ERRORS[quantize]
    handle.remove()
    assert error(layer(x), -expected) < ERRORS[quantize]


@in_each_mode
@pytest.mark.parametrize("clone", [copy.deepcopy, functools.partial(through_torch, weights_only=False)])
@torch.no_grad()
def test_copies_are_converted_and_independent(quantize, clone):
    model, x = convert(small_model().append(Tagged(16, 4)), quantize=quantize), torch.randn(4, 32)
    expected, twin = model(x), clone(model)
    model[0].bias.add_(1)
    assert list(map(type, twin)) == list(map(type, model))
    assert_same(twin(x), expected)


@torch.no_grad()
def test_a_parametrization_may_come_afterwards():
    layer, x = parametrizations.weight_norm(convert(nn.Linear(8, 4))), torch.randn(3, 8)
    layer.parametrizations.weight.original0.mul_(3)
    assert_close(layer(x), F.linear(x, layer.weight, layer.bias))


@in_each_mode
def test_fx_and_vmap_take_it(quantize):
    model, x = convert(small_model(), quantize=quantize), torch.randn(4, 32)
    assert_same(torch.fx.symbolic_trace(model)(x), model(x))
    assert_close(torch.vmap(model)(x), model(x))


@torch.no_grad()
def test_converting_again():
    model, x = convert(small_model()), torch.randn(4, 32)
    classes, expected = list(map(type, model)), model(x)
    assert list(map(type, convert(model))) == classes
    quantized = convert(model, quantize="int8")(x)
    assert 0 < error(quantized, expected) < ERRORS["int8"]
    convert(convert(model), quantize="int8")
    with pytest.warns(UserWarning, match=r"already quantized to torch.int8\): 0, 2, 3"):
        convert(model, quantize="fp8")
    assert_same(model(x), quantized)


# What is skipped, left alone or refused


@pytest.mark.parametrize(
    ("skip", "rest"),
    [
        ("head", ["body.0", "body.1.0", "odd[0]"]),
        (["body"], ["head", "odd[0]"]),
        (["*.0"], ["head", "odd[0]"]),
        (iter(["body.1", "odd[0]"]), ["body.0", "head"]),
        ({"alias"}, ["body.1.0", "head", "odd[0]"]),
        ("*", []),
    ],
)
def test_skip(skip, rest):
    body = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))
    model = nn.ModuleDict({"body": body, "head": nn.Linear(2, 2), "odd[0]": nn.Linear(2, 2), "alias": body[0]})
    assert converted(convert(model, skip=skip)) == rest


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"quantize": "int3"}, ValueError, "quantize is 'int3', but must be None or one of 'int8', 'fp8', 'int4', "),
        ({"quantize": "int8", "group_size": 32}, ValueError, "quantize='int8' has no groups; .* 'int8-weights'"),
        ({"group_size": 32}, ValueError, "quantize=None has no groups"),
        ({"quantize": "int4", "group_size": "32"}, TypeError, "group_size is '32'"),
        ({"quantize": "int4", "group_size": 0}, ValueError, "group_size is 0"),
        ({"quantize": torch.int8}, TypeError, "quantize is torch.int8"),
        ({"quantize": False}, TypeError, "quantize is False"),
        ({"skip": None}, TypeError, "skip has a NoneType"),
        ({"skip": ["a", nn.Linear]}, TypeError, "skip has a type"),
        ({"skip": ["a", "c"], "quantize": "int8"}, ValueError, "'c', which matches the whole name of no module"),
        ({"skip": "3"}, ValueError, r"did you mean '\*\.3'"),
    ],
)
def test_a_wrong_argument_changes_nothing(keywords, kind, message):
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": small_model()})
    with pytest.raises(kind, match=message):
        convert(model, **keywords)
    assert not converted(model)


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match="model is a OrderedDict, but must be a torch"):
        convert(small_model().state_dict())


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Lazy", "ignore:Complex")
def test_one_warning_names_all_that_is_left_alone(quantize):
    class Special(torch.Tensor):
        pass

    def with_weight(change):
        layer = nn.Linear(4, 4)
        layer.weight = nn.Parameter(change(layer.weight.detach()))
        return layer

    hooked = nn.Linear(4, 4)
    hooked.forward = functools.partial(nn.Linear.forward, hooked)
    unsafe = {
        "doubling": Doubling(4, 4),
        "doubling_conv": type("Conv1D", (Conv1D,), {"forward": lambda self, x: 2 * x})(4, 4),
        "hooked": hooked,
        "parametrized": parametrizations.weight_norm(nn.Linear(4, 4)),
        "normed": nn.utils.weight_norm(nn.Linear(4, 4)),
        "pruned": prune.identity(nn.Linear(4, 4), "bias"),
        "lazy": nn.LazyLinear(4),
        "complex": nn.Linear(4, 4, dtype=torch.complex64),
        "sparse": with_weight(torch.Tensor.to_sparse),
        "subclass": with_weight(lambda weight: weight.as_subclass(Special)),
    }
    others = {"attention": nn.MultiheadAttention(4, 2), "fine": nn.Linear(4, 4), "skipped": Doubling(4, 4)}
    model = nn.ModuleDict(unsafe | others)
    with pytest.warns(UserWarning, match="left alone") as caught:
        convert(model, quantize=quantize, skip="skipped")
    (warning,) = caught
    named = [name for line in str(warning.message).splitlines()[1:] for name in line.split("): ")[1].split(", ")]
    assert sorted(named) == sorted([*unsafe, "attention.out_proj"])
    assert warning.filename == __file__
    assert converted(model) == ["fine"]


def test_a_warning_made_an_error_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 4), Doubling(4, 4))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        convert(model, quantize="int8")
    assert not converted(model)


# Compiled and captured


@on_each_device
@in_each_mode
@torch.no_grad()
def test_it_compiles_whole_and_exports(where, quantize):
    class Casting(nn.Sequential):
        def forward(self, x):
            return super().forward(x.to(self[0].weight.dtype))

    torch.compiler.reset()
    model = convert(Casting(*small_model()).to(where), quantize=quantize)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (4, 7):
        x = torch.randn(rows, 32, device=where)
        assert_same(compiled(x), model(x))
    assert_same(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.gpu
@in_each_mode
@torch.no_grad()
def test_a_cuda_graph_replays_it(quantize):
    model = convert(small_model().to("cuda", torch.bfloat16), quantize=quantize)
    x, graph = torch.randn(4, 32, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    x.normal_()
    graph.replay()
    assert_same(y, model(x))
