"""`convert` takes transformers' experts, and they compute what they did."""

import copy
import pickle

import pytest
import torch
from support import experts_cases as cases
from support.experts_cases import experts, routed, with_gradients
from support.nn_cases import TOKENS, assert_same, error, on_each_device
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from matmill.nn import convert, report, revert

moe = pytest.importorskip("transformers.integrations.moe")
pytestmark = pytest.mark.filterwarnings("error:matmill.nn.convert")

GPT_OSS, NEMOTRON = "gpt_oss.GptOssExperts", "nemotron_h.NemotronHExperts"
# One of each distinct kind in transformers, and whether it is fused.
KINDS = {
    "mixtral.MixtralExperts": True,
    GPT_OSS: True,  # transposed, interleaved, biased and clamped
    "openai_privacy_filter.OpenAIPrivacyFilterExperts": True,  # the same in halves
    "minimax_m3_vl.MiniMaxM3VLExperts": True,  # gpt-oss's gate in the usual layout
    "deepseek_v4.DeepseekV4Experts": True,  # clamped, with an activation module
    "hy_v4.HYV4Experts": True,  # clamped, with a function
    "lfm2_moe.Lfm2MoeExperts": True,  # act_fn is a function
    "aria.AriaExperts": True,  # transposed
    "beam.BeamExperts": True,  # the gate computes in float32
    "step3p7.Step3p7Experts": False,  # clamped after the activation
    "inkling2.Inkling2Experts": False,  # capped softly
    NEMOTRON: False,  # no gate
    "muse_spark.MuseSparkExperts": False,  # a norm
    "ergo.ErgoExperts": False,  # no gate, transposed, and a norm for each expert
}
fused_and_not = pytest.mark.parametrize("kind", ["mixtral.MixtralExperts", GPT_OSS, NEMOTRON])


def is_fused(module):
    return "experts, fused" in str(report(module))


def operators(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events()}


def assert_alike(module, original, arguments=None, tolerance=1e-5):
    arguments = arguments or routed()
    found, expected = with_gradients(module, *arguments), with_gradients(original, *arguments)
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    assert max(map(error, found, expected)) < tolerance


@pytest.mark.parametrize(("kind", "fused"), KINDS.items())
def test_every_kind_computes_what_it_did(kind, fused):
    original = experts(kind)
    if not hasattr(original, "has_gate"):
        pytest.skip("these experts do not follow the interface yet")
    module = copy.deepcopy(original)
    parameters = dict(module.named_parameters())
    assert convert(module) is module and isinstance(module, type(original))
    assert all(x is y for x, y in zip(module.parameters(), parameters.values(), strict=True))
    assert list(module.state_dict()) == list(original.state_dict())
    assert is_fused(module) == fused and report(module).coverage > 0.98
    for tokens in (1, 40):
        assert_alike(module, original, routed(tokens))
    names = operators(lambda: with_gradients(module, *routed()))
    assert ("matmill::experts" in names) == fused and not {"aten::mm", "aten::bmm", "aten::addmm"} & names


@fused_and_not
@pytest.mark.parametrize("is_frozen", [False, True])
def test_higher_batched_and_forward_derivatives_still_work(kind, is_frozen):
    original, (x, ids, weights) = experts(kind).requires_grad_(not is_frozen), routed()
    changes, found = torch.randn(2, *x.shape), []
    for each in (convert(copy.deepcopy(original)), original):
        sources = [x, weights, *(p for p in each.parameters() if p.requires_grad)]
        (slope,) = torch.autograd.grad(each(x, ids, weights).square().sum(), x, create_graph=True)
        curvatures = torch.autograd.grad(slope.square().sum(), sources)
        batched = torch.autograd.grad(each(x, ids, weights), sources, changes, is_grads_batched=True)
        _, tangent = torch.func.jvp(lambda x, w, each=each: each(x, ids, w), (x, weights), (changes[0], weights))
        _, partial = torch.func.jvp(lambda w, each=each: each(x, ids, w), (weights,), (weights,))
        found.append([slope, *curvatures, *batched, tangent, partial])
    assert max(map(error, *found)) < 1e-4


def with_gate(gate, **attributes):
    @moe.use_experts_implementation
    class Custom(nn.Module):
        _apply_gate = gate

        def __init__(self, config):
            super().__init__()
            self.num_experts = cases.EXPERTS
            self.gate_up_proj = nn.Parameter(torch.empty(cases.EXPERTS, 2 * cases.INNER, cases.HIDDEN))
            self.down_proj = nn.Parameter(torch.empty(cases.EXPERTS, cases.HIDDEN, cases.INNER))
            for name, value in attributes.items():
                setattr(self, name, value)

        def forward(self, x, ids, weights):
            return moe.batched_mm_experts_forward(self, x, ids, weights)

    return cases.filled(Custom(cases.config()))


def of_halves(function, **attributes):
    return with_gate(lambda self, both: function(self, *both.chunk(2, -1)), **attributes)


@pytest.mark.parametrize(
    ("gate", "fused"),
    [
        (lambda _, g, u: u * g / (1 + (-g).clamp(max=80).exp()), True),
        (lambda _, g, u: functional.gelu(g) * u, True),
        (lambda _, g, u: functional.gelu(g, approximate="tanh") * (u - 0.5), True),
        (lambda _, g, u: g.clamp(0, 0.75) * u.clamp(-0.75, 0.75), True),
        (lambda _, g, u: g * (1.702 * g).sigmoid() * u, True),
        (lambda _, g, u: g * u, True),
        (lambda _, g, u: functional.silu(u) * g, False),
        (lambda _, g, u: functional.silu(g) * u * 1.001, False),
        (lambda _, g, u: functional.silu(g.clamp(max=2)) * u.clamp(-3, 3), False),
        (lambda _, g, u: functional.silu(g.clamp(-2, 2)) * u.clamp(-2, 2), False),
        (lambda _, g, u: (functional.silu(g) * u).clamp(-60000, 60000), False),
        (lambda _, g, u: functional.silu(g).detach() * u, False),
        (lambda _, g, u: functional.silu(g) * u.roll(1, -1), False),
        (lambda _, g, u: functional.normalize(functional.silu(g) * u, dim=-1), False),
        (lambda self, g, u: functional.silu(g) * u * (1 + self.training), False),
    ],
)
def test_a_gate_is_known_by_what_it_computes(gate, fused):
    original = of_halves(gate)
    module = convert(copy.deepcopy(original))
    assert is_fused(module) == fused
    assert_alike(module, original)


def test_interleaving_is_known_by_what_the_gate_reads():
    original = with_gate(lambda _, both: functional.silu(both[:, ::2]) * both[:, 1::2])
    module = convert(copy.deepcopy(original))
    assert is_fused(module)
    assert_alike(module, original)


@pytest.mark.parametrize("activation", [nn.PReLU(init=0.0), nn.Sequential(nn.SiLU(), nn.Dropout(0.0)), nn.Mish()])
def test_an_activation_with_a_state_or_parts_runs_itself(activation):
    original = of_halves(lambda self, g, u: self.act(g) * u, act=activation)
    module = convert(copy.deepcopy(original))
    assert not is_fused(module)
    assert_alike(module, original)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("mixtral.MixtralExperts", "act_fn", nn.Tanh()),
        ("lfm2_moe.Lfm2MoeExperts", "act_fn", functional.gelu),
        (GPT_OSS, "limit", 0.5),
        (GPT_OSS, "_apply_gate", lambda both: both[:, ::2].tanh()),
    ],
)
def test_a_later_change_to_the_gate_is_followed(kind, name, value):
    original = experts(kind)
    module = convert(copy.deepcopy(original))
    for each in (original, module):
        setattr(each, name, value)
    assert_alike(module, original)


@pytest.mark.parametrize("hook", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
@pytest.mark.parametrize("is_early", [False, True])
def test_hooks_of_the_activation_run(hook, is_early):
    original, calls = experts(), []
    module = copy.deepcopy(original) if is_early else convert(copy.deepcopy(original))
    handle = getattr(module.act_fn, f"register_{hook}")(lambda *_: calls.append(1))
    random_state = torch.get_rng_state()
    assert not is_fused(convert(module) if is_early else module)
    assert not calls and torch.equal(torch.get_rng_state(), random_state)
    assert_alike(module, original)
    assert calls == [1]
    handle.remove()
    assert is_fused(module)


@pytest.mark.parametrize("kind", ["mixtral.MixtralExperts", NEMOTRON, "ergo.ErgoExperts"])
def test_ids_of_other_ranks_are_skipped(kind):
    original, (x, ids, weights) = experts(kind), routed()
    is_other = ids == 1
    found = with_gradients(convert(copy.deepcopy(original)), x, ids.masked_fill(is_other, cases.EXPERTS), weights)
    original.register_forward_pre_hook(lambda _, given: (*given[:2], given[2].masked_fill(is_other, 0)))
    assert_close(found, with_gradients(original, x, ids, weights), rtol=1e-4, atol=1e-4)


@fused_and_not
@torch.no_grad()
def test_it_takes_what_the_original_took(kind):
    class Subclass(torch.Tensor):
        pass

    original, (x, ids, weights) = experts(kind), routed()
    module, expected = convert(copy.deepcopy(original)), original(x, ids, weights)
    names = ("router_indices", "routing_weights") if kind == GPT_OSS else ("top_k_index", "top_k_weights")
    assert error(module(hidden_states=x, **dict(zip(names, (ids, weights), strict=True))), expected) < 1e-5
    assert error(result := module(x.as_subclass(Subclass), ids, weights), expected) < 1e-5 and type(result) is Subclass
    assert error(module(x, ids, weights.half()), expected) < 1e-3
    assert module(x[:0], ids[:0], weights[:0]).shape == (0, cases.HIDDEN)
    assert error(result := module.bfloat16()(x, ids, weights), expected) < 0.03 and result.dtype is torch.float32
    assert module.double()(x.double(), ids, weights.double()).dtype is torch.float64


@fused_and_not
@on_each_device
def test_autocast(kind, where):
    original, arguments = experts(kind).to(where), routed(device=where)
    module, expected = convert(copy.deepcopy(original)), with_gradients(original, *arguments)
    module.forward = torch.autocast(where, torch.bfloat16)(module.forward)
    found = with_gradients(module, *arguments)
    assert all(x.dtype is torch.float32 for x in found) and 1e-4 < max(map(error, found, expected)) < 0.1


@pytest.mark.parametrize("kind", [*list(KINDS)[:2], "lfm2_moe.Lfm2MoeExperts", "ergo.ErgoExperts"])
def test_compile(kind):
    torch.compiler.reset()
    module = convert(experts(kind))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for tokens in (9, 20):
        assert_alike(compiled, module, routed(tokens))


@fused_and_not
@pytest.mark.parametrize("strict", [False, True])
def test_export(kind, strict):
    module, tokens = convert(experts(kind)), torch.export.Dim("tokens", min=2)
    example = tuple(each.detach() for each in routed())
    program = torch.export.export(module, example, dynamic_shapes=[{0: tokens}] * 3, strict=strict)
    assert "matmill" in str(program.graph)
    assert_alike(program.module(), module, routed(20))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "quantize"), [(GPT_OSS, None), (NEMOTRON, None), (GPT_OSS, "mxfp4"), (GPT_OSS, "int8")]
)
@torch.no_grad()
def test_a_cuda_graph_follows_new_routes(kind, quantize):
    module = convert(experts(kind).to("cuda", torch.bfloat16), quantize=quantize)
    arguments, others = (routed(device="cuda", dtype=torch.bfloat16) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = module(*arguments)
    for each, other in zip(arguments, others, strict=True):
        each.copy_(other)
    graph.replay()
    assert_same(result, module(*others))


@fused_and_not
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_and_pickles(kind, clone):
    module = convert(experts(kind))
    twin = clone(module)
    assert type(twin) is type(module) and is_fused(twin) == is_fused(module)
    assert_alike(twin, module, tolerance=1e-30)


def test_experts_that_cannot_be_taken_are_named():
    class Doubled(type(experts())):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    class IgnoredGate(type(experts())):
        def _apply_gate(self, both):
            return both.chunk(2, -1)[0]

    model = nn.ModuleDict({name: experts() for name in ("replaced", "parametrized", "registered", "integers")})
    model.update({"doubled": Doubled(cases.config()), "ignored": IgnoredGate(cases.config())})
    model["llama4"] = experts("llama4.Llama4TextExperts")
    model.replaced.forward = lambda *arguments: None
    nn.utils.parametrize.register_parametrization(model.parametrized, "down_proj", nn.Tanh())
    model.registered.config._experts_implementation = "mine"
    model.integers.down_proj = nn.Parameter(model.integers.down_proj.to(torch.int8), False)
    reasons = {
        "replaced": "forward is replaced",
        "parametrized": "not a parameter",
        "registered": "'mine', is not one of transformers'",
        "integers": "dtype torch.int8",
        "doubled": "its own forward",
        "ignored": "eager forward does not compute",
        "llama4": "do not follow transformers' experts interface",
    }
    classes = list(map(type, model.values()))
    moe.ALL_EXPERTS_FUNCTIONS["mine"] = lambda *arguments: None
    try:
        with pytest.warns(UserWarning) as warnings:
            convert(model, quantize="int8")
        found = report(model)
    finally:
        del moe.ALL_EXPERTS_FUNCTIONS["mine"]
    lines = {line.rpartition(": ")[2]: line for line in str(warnings[0].message).splitlines()[1:]}
    assert len(warnings) == 1 and lines.keys() == reasons.keys()
    assert all(reason in lines[name] and reason in str(found) for name, reason in reasons.items())
    assert list(map(type, model.values())) == classes and found.coverage == 0
    convert(model, skip=list(reasons))


# Whole models


def trained(model):
    loss = model.train()(TOKENS, labels=TOKENS).loss
    return [loss, *torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])]


@pytest.mark.parametrize("name", cases.MODELS)
def test_a_model_trains_generates_and_reverts(name):
    original = cases.model(name)
    model = convert(copy.deepcopy(original))
    assert report(model).coverage > 0.99 and is_fused(model)
    model.gradient_checkpointing_enable()
    assert_close(trained(model), trained(original), rtol=1e-3, atol=1e-4)
    expected = original.eval().generate(TOKENS, max_new_tokens=3, do_sample=False)
    model.set_experts_implementation("batched_mm")
    results = []
    names = operators(lambda: results.append(model.eval().generate(TOKENS, max_new_tokens=3, do_sample=False)))
    assert "matmill::experts" in names and torch.equal(results[0], expected)
    module, its_original = (each.model.layers[0].mlp.experts for each in (revert(model), original))
    assert type(module) is type(its_original) and vars(module).keys() == vars(its_original).keys()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss"])
@torch.no_grad()
def test_generate_on_a_gpu_stays_on_matmill(name):
    original, tokens = cases.model(name).cuda().eval(), TOKENS.cuda()
    model, results = convert(copy.deepcopy(original)), []
    names = operators(lambda: results.append(model.generate(tokens, max_new_tokens=3, do_sample=False)))
    original.set_experts_implementation("eager")
    assert "matmill::experts" in names and "aten::histc" not in names
    assert torch.equal(results[0], original.generate(tokens, max_new_tokens=3, do_sample=False))


def test_a_whole_model_compiles():
    torch.compiler.reset()
    model = convert(cases.model("Qwen3Moe")).eval()
    with torch.no_grad():
        expected = model(TOKENS).logits
        assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(TOKENS).logits, expected)


def test_skipped_experts_stay_as_they_are():
    model = cases.model()
    cls = type(model.model.layers[0].mlp.experts)
    convert(model, quantize="int8", skip="*.experts")
    assert type(model.model.layers[0].mlp.experts) is cls
    assert report(model).coverage < 0.5 and "not converted, or skipped" in str(report(model))


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss"])
@pytest.mark.parametrize("is_converted_first", [False, True])
def test_lora_on_the_experts_parameters(name, is_converted_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    original = cases.model(name)
    twin = copy.deepcopy(original)
    model, original = adapted(convert(twin)) if is_converted_first else convert(adapted(twin)), adapted(original)
    assert_close(trained(model), trained(original), rtol=1e-3, atol=1e-4)
    assert "matmill::experts" in operators(lambda: model(TOKENS))
    assert_close(model.merge_and_unload()(TOKENS).logits, original(TOKENS).logits, rtol=1e-3, atol=1e-3)
