"""convert(model, compute="fp8"). Most tests lower the least size of a layer, to be quick."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import matmill
from matmill._fused import float8_steps
from matmill.nn import _float8_choice, convert, report, revert

transformers = pytest.importorskip("transformers")
LEAST_RATIO = _float8_choice._LEAST_RATIO


@pytest.fixture(autouse=True)
def small_layers_gain(monkeypatch):
    monkeypatch.setattr(_float8_choice, "_LEAST_RATIO", 8)


@pytest.fixture
def products(monkeypatch):
    """Grows by one for each product in float8."""
    seen, product = [], float8_steps.product
    monkeypatch.setattr(float8_steps, "product", lambda *given: seen.append(given[0].dtype) or product(*given))
    return seen


class Block(nn.Module):
    def __init__(self, width=136, hidden=256, bias=False):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, bias), nn.Linear(width, hidden, bias)
        self.down = nn.Linear(hidden, width, bias)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class JoinedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(136, 144, False), nn.Linear(72, 136, False)

    def forward(self, x):
        g, u = self.both(x).chunk(2, dim=-1)
        return self.down(functional.silu(g) * u)


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(136, 72) for _ in range(3))

    def forward(self, x):
        q = self.q(x)
        k = self.k(x)
        v = self.v(x)
        return q * k + v


class Routed(nn.Module):
    """The last expert gets no token, and some assignments are skipped."""

    def __init__(self, count=4, width=136, hidden=72):
        super().__init__()
        config = transformers.Qwen3MoeConfig(hidden_size=width, moe_intermediate_size=hidden, num_experts=count)
        config._experts_implementation = "eager"
        self.experts = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config)
        for each in self.parameters():
            nn.init.normal_(each, std=0.1)
        self.weights = nn.Parameter(torch.rand(300, 2))
        self.register_buffer("ids", torch.randint(count - 1, (300, 2)))
        self.ids[5, 1] = count

    def forward(self, x):
        return self.experts(x.flatten(0, -2), self.ids, self.weights).view(x.shape)


MODELS = {  # with the number of products in a step
    "linear": (lambda: nn.Linear(136, 130), 3),
    "conv1d": (lambda: transformers.pytorch_utils.Conv1D(130, 136), 3),
    "activated": (lambda: nn.Sequential(nn.Linear(136, 72), nn.GELU(), nn.Linear(72, 40)), 6),
    "block": (Block, 6),
    "odd block": (lambda: Block(hidden=75), 6),
    "block with biases": (lambda: Block(bias=True), 9),
    "joined block": (JoinedBlock, 6),
    "siblings": (Siblings, 9),
    "experts": (Routed, 6),
}
MAIN = ["linear", "block", "experts"]


def step(model, x, scale=1.0, run=None):
    """The result, and every gradient."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = (model if run is None else run)(x)
    y.backward((torch.randn(y.shape, generator=torch.Generator().manual_seed(1)) * scale).to(y))
    return [y.detach(), x.grad, *(each.grad for each in model.parameters())]


def pair(name):
    model = MODELS[name][0]()
    reference = copy.deepcopy(model).double()
    if name == "experts":  # not every release of transformers skips an assignment
        convert(reference)
    return reference, convert(model, compute="fp8"), torch.randn(3, 100, 136)


def assert_near(found, expected, most=0.08):
    for own, right in zip(found, expected, strict=True):
        assert (own.cpu().double() - right).norm() <= most * right.double().norm()


def assert_same(found, expected):
    assert all(torch.equal(*each) for each in zip(found, expected, strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_all_three_products_run_in_float8(name, products):
    reference, model, x = pair(name)
    assert_near(step(model, x), step(reference, x.double()))
    assert products == [torch.float8_e4m3fn] * MODELS[name][1]
    assert model.state_dict().keys() == reference.state_dict().keys()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize("name", MAIN)
def test_a_gpu_computes_the_recipe_of_the_cpu(name, backend):
    _, model, x = pair(name)
    expected = step(model.bfloat16(), x.bfloat16())
    on_gpu = copy.deepcopy(model).cuda()
    with matmill.options(backend=backend):
        found = step(on_gpu, x.bfloat16().cuda())
        assert_same(step(on_gpu, x.bfloat16().cuda()), found)
    assert_near(found, expected, 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MAIN)
def test_a_gpu_keeps_tiny_gradients_and_faults_and_takes_a_graph(name):
    reference, model, x = pair(name)
    model, own = model.bfloat16().cuda(), x.bfloat16().cuda()
    assert_near(step(model, own, 1e-20), step(reference, x.double(), 1e-20))
    own[0, 0, 0] = torch.inf
    with torch.no_grad():
        expected = model(own)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = model(own)
    graph.replay()
    assert y.isfinite().all(-1).flatten().tolist() == [False] + [True] * 299
    assert torch.equal(y[1:], expected[1:])


@pytest.mark.parametrize("name", MAIN)
def test_tiny_gradients_and_rows_of_zeros_stay_right(name):
    reference, model, x = pair(name)
    x[0, 3] = x[1] = 0
    found, expected = step(model, x, 1e-20), step(reference, x.double(), 1e-20)
    assert_near(found, expected)
    assert torch.equal(found[0][0, 3].double(), expected[0][0, 3])


def test_the_neighbours_of_an_outlier_stay_right():
    reference, model, x = pair("linear")
    x[0, 0, 0] = 1e4
    with torch.no_grad():
        model.weight[:, 0] = reference.weight[:, 0] = 0
    (y, _, dw, _), (right_y, _, right_dw, _) = step(model, x), step(reference, x.double())
    assert_near([y[0, 0], y[0, 1:], dw[:, 1:]], [right_y[0, 0], right_y[0, 1:], right_dw[:, 1:]], 0.06)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", MAIN)
def test_what_is_not_finite_reaches_the_result_and_the_gradients(name, fault):
    _, model, x = pair(name)
    y = model(x.requires_grad_())
    change = torch.ones_like(y)
    change[0, 0, 0] = fault
    assert not any(each.isfinite().all() for each in torch.autograd.grad(y, [x, *model.parameters()], change))
    with torch.no_grad():
        x[0, 0, 0] = fault
        assert model(x).isfinite().all(-1).flatten().tolist() == [False] + [True] * 299


def test_an_expert_without_tokens_has_no_gradient():
    _, model, x = pair("experts")
    step(model, x)
    assert not any(each.grad[-1].any() for each in model.experts.parameters())
    assert model.weights.grad[5, 1] == 0


@pytest.mark.parametrize("name", MAIN)
def test_autocast_keeps_the_types_of_parameters(name, products):
    reference, model, x = pair(name)
    found = step(model, x, run=torch.autocast("cpu", torch.bfloat16)(model.forward))
    assert_near(found, step(reference, x.double()))
    assert found[0].dtype == (torch.float32 if name == "experts" else torch.bfloat16)
    assert len(products) == MODELS[name][1]


@pytest.mark.parametrize("name", MAIN)
def test_checkpointing_copies_and_accumulation_change_no_bit(name):
    _, model, x = pair(name)
    expected = [each.clone() for each in step(model, x)]
    for reentrant in (False, True):
        assert_same(step(model, x, run=lambda x, r=reentrant: checkpoint(model, x, use_reentrant=r)), expected)
    assert_same(step(pickle.loads(pickle.dumps(model)), x), expected)
    model.zero_grad = lambda: None
    assert_same(step(model, x)[2:], [2 * each for each in expected[2:]])


@pytest.mark.parametrize("name", [*MAIN, "siblings"])
def test_it_compiles_as_one_graph(name):
    _, model, x = pair(name)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=name == "block")
    assert_same(step(model, x, run=compiled), step(model, x))


@pytest.mark.parametrize("name", MAIN)
def test_only_the_wanted_gradients_are_computed(name):
    _, model, x = pair(name)
    leaves = [x, *model.parameters()]
    for leaf, expected in zip(leaves, step(model, x)[1:], strict=True):
        for each in leaves:
            each.requires_grad_(each is leaf)
        y = model(x).mul_(1)
        change = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
        assert_same(torch.autograd.grad(y, leaf, change), [expected])


def test_the_backward_pass_keeps_the_input_in_float8():
    _, model, x = pair("linear")
    y = model(x)  # an older torch frees the node's tensors with its result
    kept = [each for each in y.grad_fn.saved_tensors if each is not model.weight]
    assert sum(each.nbytes for each in kept) < 1.01 * x.numel()


def test_experts_keep_no_copy_of_their_input_for_each_assignment():
    _, model, x = pair("experts")
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        model(x)
    wide_as_x = [each for each in kept if each.dim() == 2 and x.shape[-1] in each.shape]
    assert [each.data_ptr() for each in wide_as_x] == [x.data_ptr()]


@pytest.mark.parametrize("name", ["block", "experts"])
def test_what_is_kept_is_freed_before_the_last_product_unless_the_graph_stays(name, monkeypatch):
    _, model, x = pair(name)
    made, alive, product = [], [], float8_steps.product

    def watched(*given):
        alive.append(bool(made) and made[0]() is not None)
        made.append(weakref.ref(result := product(*given)))
        return result

    monkeypatch.setattr(float8_steps, "product", watched)
    loss, weights = model(x).sum(), list(model.parameters())
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    assert alive[-1]
    assert_same(torch.autograd.grad(loss, weights), first)
    assert not alive[-1]


def test_layers_keep_their_shared_input_once():
    _, model, x = pair("siblings")
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        model(x.requires_grad_())
    assert len({each.data_ptr() for each in kept if each.dtype == torch.float8_e4m3fn}) == 1


def test_operations_are_counted():
    _, model, x = pair("linear")
    with FlopCounterMode(display=False) as counter:
        step(model, x)
    assert counter.get_total_flops() == 6 * 300 * 136 * 130


def test_few_tokens_stay_wide_unless_the_batch_must_not_matter(products):
    _, model, x = pair("block")
    model(x.flatten(0, 1)[:255])
    assert not products
    with matmill.options(batch_invariant=True):
        assert torch.equal(model(x[0, :1]), model(x)[0, :1])


def test_hooks_run_and_their_layers_stay_in_float8(products):
    _, model, x = pair("block")
    seen = []
    model.up.register_forward_hook(lambda *_: seen.append(1))
    step(model, x)
    assert (len(seen), len(products)) == (1, 9)


def test_what_float8_cannot_do_is_not_passed_over_in_silence():
    _, model, x = pair("linear")
    with pytest.warns(UserWarning, match="stays wide"):
        torch.func.grad(lambda x: model(x).sum())(x)
    (gradient,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
    with pytest.raises(ValueError, match="shape"):
        model(x[..., :100])


def test_report_names_what_stays_wide_and_revert_forgets(monkeypatch):
    monkeypatch.setattr(_float8_choice, "_LEAST_RATIO", LEAST_RATIO)
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, vocab_size=4096, num_experts=4, head_dim=64)
    with torch.device("meta"):
        model = convert(transformers.Qwen3MoeForCausalLM(config), compute="fp8", skip="*.o_proj")
    chosen, others = str(report(model)).split("In float8")[1].split("Not in float8")
    assert [line.split(".")[-1] for line in chosen.splitlines()[1:]] == ["q_proj", "experts"]
    assert "the head\n    lm_head" in others
    assert "too small to gain\n    model.layers.0.self_attn.k_proj" in others
    assert not any("float8" in name for each in revert(model).modules() for name in vars(each))


def test_wrong_arguments_change_nothing():
    model = nn.Linear(136, 130)
    for error, keywords in ((ValueError, {"compute": "int8"}), (TypeError, {"compute": True})):
        with pytest.raises(error, match="compute is"):
            convert(model, **keywords)
    with pytest.raises(ValueError, match="quantize is 'fp8'"):
        convert(model, compute="fp8", quantize="fp8")
    assert type(model) is nn.Linear
