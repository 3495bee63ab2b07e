"""What `convert` fuses, what it must not, and that a fused block goes on doing whatever the original did."""

import copy
import functools
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.nn_cases import (
    ERRORS,
    TOKENS,
    Conv1D,
    assert_same,
    dequantized,
    error,
    in_each_mode,
    llama,
    on_each_device,
    through_torch,
)
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from matmill.nn import convert, report, revert

transformers = pytest.importorskip("transformers")
ACT2FN = pytest.importorskip("transformers.activations").ACT2FN
GATED, WHOLE = "a gated block with {} (w1, w3)", "a gated block with {} (w1, w3, w2)"
SCALE = 1.702


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.both = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(32, 128)
        self.w2, self.one = nn.Linear(64, 32), nn.Linear(32, 1)
        self.stack = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.act_ = nn.SiLU(inplace=True)
        self.act, self.drop, self.hidden, self.limit = nn.SiLU(), nn.Dropout(0.5), 64, 0.5


class SwiGLU(Layers):
    def forward(self, x):
        return self.w2(self.act(self.w1(x)) * self.w3(x))


def block_of(forward):
    return type("Block", (Layers,), {"forward": forward})()


def fusions(model):
    fused = str(report(model)).partition("Fused:\n")[2].partition("Not ")[0]
    return [line.strip() for line in fused.splitlines() if not line.startswith("    ")]


def torchs_operators(function, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*inputs)
    return {event.name.removeprefix("aten::").rstrip("_") for event in profile.events()}


@torch.no_grad()
def runs_fused(model, x):
    return not torchs_operators(model, x) & {"mul", "silu", "gelu", "relu", "tanh"}


def check_like(model, reference, x, tolerance=1e-5):
    """With gradients and without, and with the same random numbers."""
    found = []
    for each in (model, reference):
        torch.manual_seed(1)
        with torch.no_grad():
            plain = each(x.clone())
        leaf = x.clone().requires_grad_()
        result = each(leaf.clone())
        trained = [p for name, p in each.named_parameters() if tolerance <= 1e-5 or "bias" in name]
        gradients = torch.autograd.grad(result.square().sum(), [leaf, *trained], allow_unused=True)
        found.append([plain, result, *gradients])
    for ours, theirs in zip(*found, strict=True):
        assert ours is theirs is None or (ours.shape == theirs.shape and error(ours, theirs) < tolerance)


def with_dropout(self, x):
    gate = F.gelu(self.w1(x), approximate="tanh")
    up = self.w3(x)
    x = gate * up
    x = self.drop(x)
    return self.w2(x)


def chunked(self, x):
    up = self.both(x)
    gate, up = up.chunk(2, dim=-1)
    up = up * self.act(gate)
    return self.w2(up)


def up_first(self, x):
    up, gate = torch.split(self.both(x), [self.hidden, self.hidden], -1)
    return up * F.gelu(gate)


def sliced(self, x):
    h = self.both(x)
    half = h.shape[-1] // 2
    return F.relu(h[..., :half]) * h[..., half:]


def clamped(self, x):
    h = self.both(x)
    gate, up = h[..., ::2].clamp(min=None, max=self.limit), h[..., 1::2].clamp(min=-self.limit, max=self.limit)
    return self.w2((up + 1) * (gate * torch.sigmoid(gate * SCALE)))


def in_place(self, x):
    h = F.relu(self.w1(x), inplace=False).clone()
    g = self.stack[0](x)
    g.relu_()
    return self.w2(h) + g


def augmented(self, x):
    h = F.silu(self.w1(x))
    h *= self.w3(x)
    return h + h


def by_mode(self, x):
    h = self.w1(x)
    if not self.training:
        h = self.act(h)
    return h


def looped(self, x):
    for layer in self.stack:
        x = layer(x)
        x = F.relu(x)
    return x


def overlapping(self, x):
    x = self.stack[0](x)
    x = self.stack[1](torch.relu(x))
    x = x * x.sigmoid()
    return x


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords) + 1

    return wrapper


def without_source(text):
    exec(f"def forward(self, x):\n {text}", scope := {"F": F})
    return scope["forward"]


FUSED = {
    "llama": (SwiGLU.forward, [WHOLE.format("silu")]),
    "up first": (lambda self, x: self.w3(x) * F.silu(self.w1(x)), ["a gated block with silu (w3, w1)"]),
    "bilinear": (lambda self, x: torch.mul(self.w1(x), self.w3(x)), [GATED.format("no activation")]),
    "residual": (lambda self, x: x + self.w2(self.w1(x).relu() * self.w3(x)), [WHOLE.format("relu")]),
    "dropout": (with_dropout, [GATED.format("gelu_tanh")]),
    "chunk": (chunked, ["a gated block with silu (both, w2)"]),
    "split": (up_first, ["a gated block with gelu (both)"]),
    "slices": (sliced, ["a gated block with relu (both)"]),
    "clamped": (clamped, ["a gated block with silu (both, w2)"]),
    "augmented": (augmented, [GATED.format("silu")]),
    "in place": (in_place, ["a layer with relu (w1)", "a layer with relu (stack.0)"]),
    "loop": (looped, ["a layer with relu (stack.0)"]),
    "overlapping": (overlapping, ["a layer with relu (stack.0)", "a layer with silu (stack.1)"]),
    "nested": (
        lambda self, x: F.gelu(self.w2(self.act(self.w1(x + 1)))),
        ["a layer with silu (w1)", "a layer with gelu (w2)"],
    ),
    "module in place": (lambda self, x: self.act_(self.w1(x)) * self.w3(x), [GATED.format("silu")]),
    "decorated": (passing_on(SwiGLU.forward), [WHOLE.format("silu")]),
    "no source": (
        without_source("g, u = self.both(x).chunk(2, dim=-1); return self.w2(F.silu(g) * u)"),
        ["a gated block with silu (both, w2)"],
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_block_is_fused_however_it_is_written(name):
    forward, expected = FUSED[name]
    reference, x = block_of(forward), torch.randn(2, 5, 32)
    model = convert(copy.deepcopy(reference))
    assert fusions(model) == expected
    check_like(model, reference, x)
    assert runs_fused(model.eval(), x)
    check_like(model, reference.eval(), x)


def gate_is_returned(self, x):
    g = self.w1(x)
    h = F.silu(g) * self.w3(x)
    return h + g


def input_changes(self, x):
    g = self.w1(x)
    x = x + 1
    return g * self.w3(x)


def input_is_overwritten(self, x):
    y = x * 1
    g = self.w1(y.clone())
    return y.add_(1).sum() + F.silu(g) * self.w3(y) + g


def read_in_next_pass(self, x):
    h = y = x
    for _ in range(2):
        h = self.stack[0](h)
        y = F.relu(h)
    return y


def read_by_closure(self, x):
    def again():
        return h

    h = self.w1(x)
    y = F.relu(h)
    return y + again()


def split_by_rows(self, x):
    g, u = self.both(x).chunk(2)
    return F.silu(g) * u


def same_half_twice(self, x):
    g, _ = self.both(x).chunk(2, -1)
    return F.silu(g) * g


def read_after_branch(self, x):
    h = x
    if x.dim():
        h = self.stack[0](x)
        x = F.relu(h)
    return x + h


@pytest.mark.parametrize(
    "forward",
    [
        gate_is_returned,
        input_changes,
        input_is_overwritten,
        read_in_next_pass,
        read_by_closure,
        split_by_rows,
        same_half_twice,
        read_after_branch,
        lambda self, x: self.act(self.drop(self.w1(x))),
        lambda self, x: self.act(self.w1(x) * 2),
        lambda self, x: F.mish(self.w1(x)) * self.w3(x),
        lambda self, x: self.w1(x) * torch.sigmoid(self.w3(x)),
        lambda self, x: self.one(x) * self.w3(x),
        lambda self, x: F.relu6(self.w1(x) * 1),
    ],
)
def test_what_only_resembles_a_block_is_left(forward):
    reference = block_of(forward)
    model = convert(copy.deepcopy(reference))
    assert not [each for each in fusions(model) if "gated" in each or "layer with" in each]
    check_like(model, reference, torch.randn(2, 5, 32))


@pytest.mark.parametrize("name", [name for name in ACT2FN if name != "xielu"])
def test_an_activation_is_known_by_what_it_computes(name):
    tanh = dict.fromkeys(
        ("gelu_fast", "gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"), "gelu_tanh"
    )
    known = tanh | {"gelu": "gelu", "gelu_python": "gelu", "relu": "relu", "silu": "silu", "swish": "silu"}
    reference, x = nn.Sequential(Conv1D(16, 32), ACT2FN[name]), 100 * torch.randn(5, 32)
    model = convert(copy.deepcopy(reference))
    assert fusions(model) == ([f"a layer with {known[name]} (0)"] if name in known else [])
    assert name not in known or runs_fused(model, x)
    check_like(model, reference, x)


SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SHARED = "layers that share their input ({})"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", [SHARED.format("q_proj, k_proj, v_proj"), "a gated block with silu (gate_proj, up_proj, down_proj)"]),
        ("qwen3", [SHARED.format("q_proj, k_proj, v_proj")]),
        ("gemma2", ["a gated block with gelu_tanh (gate_proj, up_proj, down_proj)"]),
        ("phi3", ["a gated block with silu (gate_up_proj, down_proj)"]),
        ("bert", [SHARED.format("query, key, value"), "a layer with gelu (dense)"]),
        ("gpt2", ["a layer with gelu_tanh (c_fc)"]),
        ("t5", ["a gated block with gelu_tanh (wi_0, wi_1)", SHARED.format("k, v")]),
    ],
)
@torch.no_grad()
def test_models_of_transformers(name, expected):
    more = {"feed_forward_proj": "gated-gelu", "d_ff": 64, "num_decoder_layers": 1} if name == "t5" else {}
    reference = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **SIZES, **more)).eval()
    model, inputs = convert(copy.deepcopy(reference)), {"decoder_input_ids": TOKENS} if more else {}
    assert set(expected) <= set(fusions(model))
    assert list(model.state_dict()) == list(reference.state_dict()) and repr(model) == repr(reference)
    ours, theirs = (each(TOKENS, **inputs, output_hidden_states=True) for each in (model, reference))
    assert_close(ours[0], theirs[0], rtol=1e-4, atol=1e-4)
    assert ours.keys() == theirs.keys()


@on_each_device
@in_each_mode
@pytest.mark.parametrize("name", ["llama", "chunk", "split", "nested"])
def test_every_kind_of_weight(name, quantize, where):
    original, x = block_of(FUSED[name][0]).to(where), torch.randn(2, 5, 32, device=where)
    model = convert(copy.deepcopy(original), quantize=quantize)
    assert runs_fused(model, x)
    tolerance = ERRORS[quantize] * 2 if quantize in ("int8", "fp8") else 1e-4
    check_like(model, dequantized(original, quantize), x, tolerance)


def hooking(register, name):
    def change(model, calls):
        return getattr(model.get_submodule(name), register)(lambda *_: calls.append(1))

    return change


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        *(hooking("register_forward_hook", name) for name in ("w1", "w3", "w2", "act")),
        hooking("register_forward_pre_hook", "w3"),
        hooking("register_full_backward_hook", "act"),
        hooking("register_full_backward_pre_hook", "w1"),
        lambda model, calls: nn.modules.module.register_module_forward_hook(
            lambda module, *_: calls.append(1) if module is model.act else None
        ),
    ],
)
def test_hooks_run_for_as_long_as_they_are_there(change, is_before):
    model, x, calls = SwiGLU(), torch.randn(5, 32, requires_grad=True), []
    with change(model if is_before else convert(model), calls):
        (convert(model) if is_before else model)(x).sum().backward()
        assert calls == [1] and "hooks" in str(report(model)).partition("Not fused")[2]
    assert runs_fused(model, x)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "act", nn.Tanh()),
        lambda model: setattr(model.act, "forward", torch.tanh),
        lambda model: setattr(model.w3, "forward", lambda x: x.repeat(1, 2)),
        lambda model: setattr(model, "w1", nn.Sequential(model.w1, nn.Tanh())),
        lambda model: setattr(model.w3, "weight", nn.Parameter(model.w3.weight[:1])) or setattr(model.w3, "bias", None),
        lambda model: setattr(model.w3, "bias", None),
        lambda model: prune.l1_unstructured(model.w1, "weight", 0.5),
        lambda model: parametrizations.weight_norm(model.w2).parametrizations.weight.original0.data.mul_(2),
    ],
)
def test_a_later_change_counts(change):
    model = convert(copy.deepcopy(reference := SwiGLU()))
    change(model), change(reference)
    check_like(model, reference, torch.randn(5, 32))


def test_later_changes_to_settings_functions_and_classes_count(monkeypatch):
    x = torch.randn(5, 32)
    references = [block_of(clamped), block_of(by_mode).eval(), nn.Sequential(nn.Linear(32, 8), nn.GELU()), SwiGLU()]
    models = [convert(copy.deepcopy(each)) for each in references]
    changes = [
        lambda each: setattr(each[0], "limit", 0.25),
        lambda each: each[1].train(),
        lambda each: setattr(each[2][1], "approximate", "tanh"),
        lambda each: setattr(each[2][1], "approximate", "none") or each[2].append(nn.Tanh()),
        lambda each: setattr(each[0], "limit", 0.5) or monkeypatch.setitem(globals(), "SCALE", 2.0),
        lambda _: monkeypatch.setattr(F, "silu", lambda x, inplace: x.tanh()),
        lambda _: monkeypatch.setattr(SwiGLU, "forward", with_dropout),
    ]
    assert all(map(fusions, models))
    for change in changes:
        change(models), change(references)
        for model, reference in zip(models, references, strict=True):
            check_like(model, reference, x)
    check_like(models[2][:1], references[2][:1], x)


def test_blocks_of_one_class_are_each_fused_for_what_they_have():
    first = block_of(clamped)
    blocks = [first, copy.deepcopy(first), *(SwiGLU() for _ in range(6))]
    blocks[1].limit, blocks[3].act, blocks[4].act, blocks[5].act = 0.25, nn.GELU(), nn.GELU("tanh"), nn.Tanh()
    blocks[6].w3 = nn.Linear(32, 1)
    models, x = convert(nn.ModuleList(copy.deepcopy(blocks)), skip="7.act"), torch.randn(5, 32)
    assert [fusions(each) for each in models[:7]] == [fusions(convert(copy.deepcopy(each))) for each in blocks[:7]]
    assert [runs_fused(each, x) for each in models] == [True] * 5 + [False] * 3
    for model, reference in zip(models, blocks, strict=True):
        check_like(model, reference, x)


def test_a_method_that_replaces_a_decorated_one_does_not_get_its_decorator():
    model, x = convert(copy.deepcopy(reference := block_of(FUSED["decorated"][0]))), torch.randn(5, 32)
    type(reference).forward = chunked
    check_like(model, reference, x)


def test_a_model_on_the_meta_device_is_fused_and_gives_shapes():
    with torch.device("meta"):
        model = convert(SwiGLU())
        assert fusions(model) and model(torch.empty(5, 32)).shape == (5, 32)


def with_graph_break(self, x):
    h = self.w1(x)
    h = F.relu(h)
    torch._dynamo.graph_break()
    return self.w2(h) + self.w2(self.act(self.w1(x)) * self.w3(x))


def test_a_compiled_method_resumes_after_a_break_and_takes_dynamic_sizes():
    model = convert(copy.deepcopy(reference := block_of(with_graph_break)))
    compiled = torch.compile(model, backend="eager", dynamic=True)
    for rows in (3, 5):
        assert_close(compiled(x := torch.randn(rows, 32)), reference(x))


def test_offloading_runs_the_original_code():
    accelerate = pytest.importorskip("accelerate")
    model, x = convert(SwiGLU()), torch.randn(5, 32)
    expected = model(x)
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert_close(model(x), expected)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_close(model(x), expected)


def test_adapters_run_whether_they_come_before_or_after():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["up_proj", "k_proj"], init_lora_weights=False)
        )

    original = llama()
    expected = adapted(copy.deepcopy(original))(TOKENS).logits
    for model in (adapted(convert(copy.deepcopy(original))), convert(adapted(original))):
        assert_close(model(TOKENS).logits, expected)
        assert_close(model.merge_and_unload()(TOKENS).logits, expected)


@pytest.mark.parametrize(("skip", "expected"), [("act", []), ("w1", []), ("w2", [GATED.format("silu")]), ("", [])])
def test_skip_is_honoured_by_copies_too(skip, expected):
    model = convert(SwiGLU(), skip=skip)
    for each in (model, copy.deepcopy(model)):
        assert [x for x in fusions(each) if "share" not in x] == expected


def test_converting_runs_none_of_the_models_code():
    events = []

    class Noisy(nn.Module):
        def forward(self, x):
            events.append("activation")
            return F.silu(x) + 0 * torch.rand(())

    class Watched(Layers):
        def __init_subclass__(cls):
            events.append("subclass")

        @property
        def other(self):
            events.append("property")
            return F.relu

        def forward(self, x):
            events.append("forward")
            return self.w2(self.act(self.w1(x)) * self.w3(x)) + self.other(self.stack[0](x)) + self.noisy(self.one(-x))

    model = Watched()
    model.noisy, state = Noisy(), torch.get_rng_state()
    assert fusions(convert(model)) == [WHOLE.format("silu")]
    assert not events and torch.equal(state, torch.get_rng_state())
    model(torch.randn(5, 32))
    assert events == ["forward", "property", "activation"]


def test_a_source_that_has_changed_since_it_was_imported_is_not_believed(tmp_path):
    text = "def forward(self, x):\n    return self.w1(x).{}() if x.dim() else x\n"
    (path := tmp_path / "edited.py").write_text(text.format("relu"))
    exec(compile(text.format("tanh"), path, "exec"), scope := {})
    model = convert(block_of(scope["forward"]))
    assert not fusions(model) and "no source that matches" in str(report(model))
    assert model(torch.randn(5, 32)).min() < 0


class Subclass(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse)")
@pytest.mark.parametrize(
    "kind",
    [
        torch.Tensor.to_sparse,
        lambda x: x.as_subclass(Subclass),
        lambda x: torch.nested.nested_tensor([x, x[:2]]),
        lambda x: x[0],
        lambda x: x[:0],
        lambda x: x.view(2, 2, 32).transpose(0, 1),
    ],
)
@torch.no_grad()
def test_any_input_that_the_original_took(kind):
    x = kind(torch.randn(4, 32))
    for reference in (SwiGLU(), nn.Sequential(nn.Linear(32, 8), nn.GELU())):
        ours, theirs = convert(copy.deepcopy(reference))(x), reference(x)
        assert type(ours) is type(theirs)
        assert_close(*(each.unbind() if each.is_nested else each for each in (ours, theirs)))


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", ["llama", "clamped", "split"])
def test_higher_derivatives_and_transforms_still_work(name, is_frozen):
    reference, x = block_of(FUSED[name][0]).requires_grad_(not is_frozen), torch.randn(5, 32, requires_grad=True)
    found = []
    for each in (convert(copy.deepcopy(reference)), reference):
        (slope,) = torch.autograd.grad(each(x).square().sum(), x, create_graph=True)
        inputs = [x, *(p for p in each.parameters() if p.requires_grad)]
        curvatures = torch.autograd.grad(slope.square().sum(), inputs, materialize_grads=True)
        jacobian = torch.autograd.functional.jacobian(each, x, vectorize=True)
        found.append([slope, curvatures, jacobian, torch.func.jvp(each, (x,), (x,)), torch.vmap(each)(x)])
    assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("quantize", [None, "int8", "int4", "nvfp4"])
def test_a_joined_weight_is_read_as_it_is_now_and_is_not_kept_alive(quantize):
    def forward(self, x):
        g, u = self.both(x).chunk(2, -1)
        return self.act(g) * u

    model, x = convert(block_of(forward), quantize=quantize), torch.randn(3, 32)
    with torch.no_grad():
        for _ in range(3):
            assert_close(model(x), forward(model, x), rtol=1e-4, atol=1e-4)
            model.both.bias.mul_(2)
            assert_close(model(x), forward(model, x), rtol=1e-4, atol=1e-4)
            storage = weakref.ref(model.both.bias.untyped_storage())
            model.both.weight, model.both.bias = nn.Parameter(torch.randn(128, 32)), nn.Parameter(torch.randn(128))
            assert storage() is None


def test_a_child_that_has_become_a_plain_attribute_is_called():
    reference, x = SwiGLU(), torch.randn(3, 32)
    model = convert(copy.deepcopy(reference))
    for each in (model, reference):
        vars(each)["act"] = torch.tanh
    assert_close(model(x), reference(x))


def test_the_input_of_a_frozen_block_and_its_result_may_be_changed_in_place():
    reference, x = SwiGLU().requires_grad_(False), torch.randn(5, 32, requires_grad=True)
    found = []
    for each in (convert(copy.deepcopy(reference)), reference):
        h = x * 1
        h += each(h).mul_(2)
        found.append(torch.autograd.grad(h.square().sum(), x))
    assert_close(*found)


@in_each_mode
def test_autocast_gives_the_unfused_dtype(quantize):
    model, x = convert(SwiGLU(), quantize=quantize), torch.randn(5, 32)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = model(x), SwiGLU.forward(model, x)
    assert ours.dtype is theirs.dtype and error(ours, theirs) < 0.03


def test_training_computes_no_product_twice():
    model, x = convert(nn.Sequential(nn.Linear(32, 8), nn.GELU())), torch.randn(5, 32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x).sum().backward()
    assert [event.name for event in profile.events()].count("matmill::matmul") == 2


def every_kind():
    activations = [ACT2FN[name] for name in ("gelu_new", "gelu_pytorch_tanh", "gelu_python")]
    return nn.Sequential(SwiGLU(), block_of(clamped), *(x for each in activations for x in (nn.Linear(32, 32), each)))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_graphs_have_the_fusions(quantize):
    model, x, graphs = convert(every_kind(), quantize=quantize), torch.randn(5, 32), []
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        assert_same(compiled(x), model(x))
        assert graphs[0].code.count("matmill.gated_block") == 2 and "nn.functional" not in graphs[0].code
        assert_same(torch.export.export(model, (x,)).module()(x), model(x))
        assert error(torch.fx.symbolic_trace(model)(x), model(x)) < 0.02
        model[0].act = nn.Tanh()
        assert_same(compiled(x), model(x))
    check_like(torch.compile(model, backend="aot_eager", fullgraph=True), model, x, 1e-4)


def test_an_8_bit_graph_that_was_exported_without_gradients_still_has_them():
    model, x = convert(nn.Sequential(nn.Linear(32, 8), nn.GELU()), quantize="int8"), torch.randn(5, 32)
    with torch.no_grad():
        graph = torch.export.export(model, (x,)).module()
    check_like(graph, model, x, 1e-4)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: through_torch(x, False)]
)
@torch.no_grad()
def test_copies_are_fused(clone):
    model, x = convert(SwiGLU(), quantize="int4"), torch.randn(5, 32)
    twin = clone(model)
    assert type(twin) is type(model) and isinstance(twin, SwiGLU) and runs_fused(twin, x)
    assert_same(twin(x), model(x))


def test_reverting_gives_the_classes_back():
    model = llama()
    before = [(type(each), set(vars(each))) for each in model.modules()]
    assert fusions(convert(convert(model), quantize="int8"))
    assert [(type(each), set(vars(each))) for each in revert(model).modules()] == before
    torch.save(model, stored := io.BytesIO())
    assert b"matmill" not in stored.getvalue()


@torch.no_grad()
def test_neither_a_block_nor_its_intermediate_results_are_kept():
    model, seen = convert(nn.Sequential(*(x for _ in range(3) for x in (nn.Linear(8, 8), nn.ReLU(), nn.Tanh())))), []
    model[2].register_forward_pre_hook(lambda _, inputs: seen.append(weakref.ref(inputs[0])))
    model[5].register_forward_pre_hook(lambda *_: seen.append(seen[0]()))
    gc.disable()
    try:
        model(torch.randn(8))
        alive, model = weakref.ref(model), None
        assert seen[1] is None and alive() is None
    finally:
        gc.enable()
