"""matmill.nn: what `convert` changes and keeps, and quantised layers with their stored state."""

import copy
import functools
import io
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import matmill
from matmill import _quantised_layer
from matmill.nn import Linear, convert

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D

pytestmark = pytest.mark.filterwarnings("error:matmill.nn.convert")
on_each_device = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
in_each_format = pytest.mark.parametrize("quantize", ["int8", "fp8"])
in_each_mode = pytest.mark.parametrize("quantize", [None, "int8", "fp8"])
DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
ERRORS = {None: 1e-5, "int8": 0.03, "fp8": 0.1}


def small_model():
    model = nn.Sequential(nn.Linear(32, 48), nn.GELU(), Conv1D(64, 48), nn.Linear(64, 16, bias=False))
    nn.init.normal_(model[2].weight, std=0.2)
    nn.init.normal_(model[2].bias, std=0.2)
    return model


def tiny_gpt2():
    config = transformers.GPT2Config(
        vocab_size=96, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, Linear)]


def error(result, expected):
    return float((result.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def assert_same(result, expected):
    assert_close(result, expected, rtol=0, atol=0)


def through_torch(state, weights_only=True):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


class Tagged(nn.Linear):
    def tag(self):
        return "mine"


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


# Unquantised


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
    assert "aten::gelu" in seen
    assert not seen & {"aten::linear", "aten::addmm", "aten::mm", "aten::matmul"}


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
    quantised = convert(model, quantize="int8")(x)
    assert 0 < error(quantised, expected) < ERRORS["int8"]
    convert(convert(model), quantize="int8")
    with pytest.warns(UserWarning, match=r"already quantised to torch.int8\): 0, 2, 3"):
        convert(model, quantize="fp8")
    assert_same(model(x), quantised)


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
        ({"quantize": "int4"}, ValueError, "quantize is 'int4', but must be None or one of 'int8', 'fp8'"),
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


@pytest.mark.parametrize("quantize", [None, "int8"])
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


# Quantised


@on_each_device
@in_each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_quantised_layer_multiplies_the_quantised_values(where, quantize, dtype):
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


@in_each_format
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
    assert y.dtype == (x.dtype if quantize else torch.bfloat16)
    assert error(y, expected) < ERRORS[quantize] + 0.01


def test_each_weight_is_freed_before_the_next_is_quantised(monkeypatch):
    model = small_model()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    storages = [weakref.ref(model[index].weight.untyped_storage()) for index in (0, 2, 3)]
    alive = []

    def counting(*arguments):
        alive.append(sum(storage() is not None for storage in storages))
        return matmill.quantize(*arguments)

    monkeypatch.setattr(_quantised_layer, "quantize", counting)
    convert(model, quantize="int8")
    assert alive == [3, 2, 1]
    assert storages[-1]() is None


@pytest.mark.gpu
@in_each_mode
def test_peak_memory_is_one_quantised_layer_more(quantize):
    model = nn.Sequential(*(nn.Linear(2048, 2048, False, "cuda", torch.bfloat16) for _ in range(4)))
    before, one = torch.cuda.memory_allocated(), 2048 * (2048 + 4) if quantize else 0
    torch.cuda.reset_peak_memory_stats()
    convert(model, quantize=quantize)
    assert torch.cuda.max_memory_allocated() - before <= 1.3 * one
    assert before - torch.cuda.memory_allocated() >= 3.5 * one


@pytest.mark.parametrize("tie", [lambda weight: weight, lambda weight: nn.Parameter(weight.detach())])
def test_tied_layers_share_one_quantised_weight(tie):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = tie(model[0].weight)
    convert(model, quantize="fp8").half()
    assert model[0].qweight is model[1].qweight
    assert model[0].weight_scale is model[1].weight_scale


@pytest.mark.parametrize("other", [nn.Embedding, Conv1D, nn.Linear])
def test_a_weight_that_is_needed_whole_is_not_quantised(other):
    model = nn.ModuleDict({"other": other(8, 8), "head": nn.Linear(8, 8), "free": nn.Linear(8, 8)})
    weight = model.head.weight = model.other.weight
    with pytest.warns(UserWarning, match="converted but not quantised .*head$"):
        convert(model, quantize="int8", skip="other" if other is nn.Linear else ())
    assert isinstance(model.head, Linear)
    assert model.head.weight is model.other.weight is weight
    assert model.free.qweight.dtype == torch.int8


@in_each_format
@pytest.mark.parametrize("compiled", [False, True])
def test_a_quantised_layer_runs_with_gradients_on_but_refuses_to_give_one(quantize, compiled):
    layer, x = convert(nn.Linear(32, 8), quantize=quantize), torch.randn(4, 32)
    with torch.no_grad():
        expected = layer(x)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    for bias_needs_one in (True, False):
        layer.bias.requires_grad_(bias_needs_one)
        y = run(x.requires_grad_(not bias_needs_one))
        assert_same(y, expected)
        with pytest.raises(NotImplementedError, match="a quantised layer has no gradient"):
            y.sum().backward()


def test_a_head_trains_on_a_frozen_quantised_body():
    body, head, x = convert(small_model(), quantize="int8").requires_grad_(False), Linear(16, 1), torch.randn(4, 32)
    head(body(x)).sum().backward()
    assert_close(head.weight.grad, body(x).sum(0, keepdim=True))


# Parents that read a quantised layer's weight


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
def test_an_assigned_weight_is_quantised():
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


# The stored state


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
        (None, {}, "0.weight is not quantised"),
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
    model.load_state_dict(safetensors.load_file(Path(__file__).parent / "data/quantised-layers-v1.safetensors"))
    for layer in model.values():
        assert_close(layer(torch.eye(3)), torch.tensor([[1.5, 7], [-1.5, -1], [4.5, -9]]), rtol=0, atol=0.02)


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


def test_a_quantised_layer_takes_tensors_that_stand_in_for_its_parameters():
    layer, x = convert(nn.Linear(32, 16), quantize="int8"), torch.randn(3, 32)
    wanted, replica = layer(x), layer._replicate_for_data_parallel()
    for name, parameter in layer.named_parameters():  # as DataParallel does
        setattr(replica, name, parameter.detach())
    assert torch.equal(replica(x), wanted)
    assert torch.equal(prune.identity(layer, "bias")(x), wanted)
