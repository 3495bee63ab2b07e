"""Layers that share an input. The CPU gains nothing from sharing a launch, so these tests tell it to all the same."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.nn_cases import assert_same, llama, on_each_device, through_torch
from torch import nn
from torch.testing import assert_close

import matmill
from matmill.nn import convert, report
from matmill.nn._fusion import sharing, side_by_side

safetensors = pytest.importorskip("safetensors.torch")
in_each_kind = pytest.mark.parametrize("quantize", [None, "int8", "int4"])


@pytest.fixture(autouse=True)
def on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(side_by_side, "DEVICES", ("cuda", "cpu"))
    with torch.no_grad():
        yield


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.norm = nn.Linear(64, 64), nn.Linear(64, 32), nn.Linear(64, 32), nn.LayerNorm(64)


class Attention(Layers):
    def forward(self, x):
        q = self.norm(self.q(x))
        k, v = self.k(x), self.v(x)
        return q, k, v


class Cross(Layers):
    def forward(self, query, key, value):
        return self.q(query), self.k(key), self.v(value)


class Heads(Layers):
    def forward(self, x):
        q = self.q(x).view(x.shape[0], -1, 16).transpose(0, 1)
        k = self.k(x).view(-1, 16).transpose(0, 1)
        return q, k, self.v(x).view(-1, 16).transpose(0, 1)


def events(function, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*inputs)
    return [event.name for event in profile.events() if event.name.startswith("matmill::")]


def check(model, *inputs, launches):
    """Against the module's own forward, on the same layers."""
    assert len(events(model, *inputs)) == launches
    assert_close(model(*inputs), model._unfused_class.forward(model, *inputs), rtol=1e-4, atol=1e-4)


@on_each_device
@in_each_kind
@pytest.mark.parametrize(("kind", "for_several_rows"), [(Attention, 3), (Heads, 1)])
def test_three_layers_are_one_product_unless_copies_would_follow(kind, for_several_rows, quantize, where):
    model = convert(kind().to(where), quantize=quantize)
    check(model, torch.randn(1, 1, 64, device=where), launches=1)
    check(model, torch.randn(2, 3, 64, device=where), launches=for_several_rows)


def test_results_are_tensors_like_any_other():
    model, x = convert(Attention()), torch.randn(1, 64)
    for rows in (x, x.expand(4, 64)):
        _, k, v = model(rows)
        before = v.clone()
        with torch.enable_grad():
            k.view(-1).add_(torch.ones((), requires_grad=True))
        assert torch.equal(v, before) and v.is_contiguous() and v._version == 0


def test_only_layers_that_get_the_same_tensor_share():
    model, x, y = convert(Cross()), torch.randn(1, 64), torch.randn(1, 64)
    for inputs, launches in (((x, x, x), 1), ((x, y, y), 2), ((x, y, x), 3)):
        check(model, *inputs, launches=launches)


def changes_input(self, x):
    q = self.q(x)
    x.add_(q)
    return q, self.k(x)


def changes_alias(self, x):
    y = x[0]
    q = self.q(x)
    y += 1
    return q, self.k(x)


def hands_alias_on(self, x):
    y = x.view(-1, 64)
    q = torch.add(self.q(x), 1, out=y)
    return q, self.k(x)


def changes_weight(self, x):
    q = self.q(x)
    self.k.weight.mul_(q[0])
    return q, self.k(x)


def rebinds_input(self, x):
    x = self.q(x)
    return x, self.k(x)


def rebinds_with_annotation(self, x):
    x: torch.Tensor = self.q(x)
    return x, self.k(x)


def rebinds_in_expression(self, x):
    return (x := self.q(x)), self.k(x)


def aliases_with_annotation(self, x):
    y = self.q(x)
    y: torch.Tensor = x
    y += 1
    return self.k(x)


def changes_state(self, x):
    x = self.state = x + 1
    self.state.add_(self.q(x))
    return self.k(x)


def changes_state_by_alias(self, x):
    x = self.state = x + 1
    q = self.q(x)
    y = self.state
    y += q
    return self.k(x)


@pytest.mark.parametrize(
    "forward",
    [
        changes_input,
        changes_alias,
        hands_alias_on,
        changes_weight,
        changes_state,
        changes_state_by_alias,
        rebinds_input,
        rebinds_with_annotation,
        rebinds_in_expression,
        aliases_with_annotation,
    ],
)
def test_no_layer_is_computed_before_code_that_could_change_it(forward):
    reference, x = type("Block", (Layers,), {"forward": forward})(), torch.randn(3, 64)
    model = convert(copy.deepcopy(reference))
    assert "share" not in str(report(model))
    assert_close(model(x.clone()), reference(x.clone()))


def test_gradients_hooks_many_rows_and_batch_invariance_get_separate_products():
    model, x = convert(Heads()), torch.randn(3, 64)
    with torch.enable_grad():
        check(model, x, launches=3)
    with model.k.register_forward_hook(lambda _, inputs, y: -y):
        check(model, x, launches=3)
    with matmill.options(batch_invariant=True):
        check(model, x, launches=3)
    check(model, torch.randn(sharing.MOST_ROWS + 1, 64), launches=3)
    with torch.inference_mode():
        check(model, x, launches=1)


def test_many_rows_are_quantized_once():
    model, x = convert(Attention(), quantize="int8"), torch.randn(sharing.LEAST_TO_QUANTIZE_ONCE // 64, 64)
    assert events(model, x) == ["matmill::quantize", *["matmill::matmul"] * 3]
    assert_same(model(x), Attention.forward(model, x))


def test_an_exception_and_other_threads_leave_nothing_behind():
    model, inputs = convert(Attention()), torch.randn(16, 1, 64)
    with model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(torch.no_grad()(model), inputs)), [Attention.forward(model, x) for x in inputs])


@on_each_device
@in_each_kind
def test_the_layers_stay_together_when_they_are_moved_copied_or_loaded(quantize, where):
    model, x = convert(Attention(), quantize=quantize).to(where), torch.randn(1, 64, device=where)
    with torch.device("meta"):
        assigned, emptied = (convert(Attention(), quantize=quantize) for _ in range(2))
    assigned.load_state_dict(through_torch(model.state_dict()), assign=True)
    emptied.to_empty(device=where).load_state_dict(model.state_dict())
    torch.save(model, stored := io.BytesIO())
    place = None if where == "cuda" else lambda storage, _: storage.clone()  # as the file's own memory is never moved
    loaded = torch.load(io.BytesIO(stored.getvalue()), place, weights_only=False)
    for each in (model, copy.deepcopy(model), loaded, assigned, emptied):
        check(each, x, launches=1)
        assert_same(each(x), model(x))
    assert len(events(model.bfloat16(), x.bfloat16())) == 1


@pytest.mark.filterwarnings("ignore:Couldn.t retrieve source")
@on_each_device
def test_each_parameter_is_the_same_object_with_a_storage_of_its_own(tmp_path, where):
    model = llama().to(where)
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    attention = convert(model).model.layers[0].self_attn
    assert attention.k_proj.weight.data_ptr() == attention.q_proj.weight.data_ptr() + attention.q_proj.weight.nbytes
    assert all(
        x is y and x.untyped_storage().nbytes() == x.nbytes for x, y in zip(parameters, model.parameters(), strict=True)
    )
    safetensors.save_model(model, tmp_path / "whole.safetensors")
    model.save_pretrained(tmp_path)
    for name in ("whole", "model"):
        assert_same(safetensors.load_file(tmp_path / f"{name}.safetensors", where), dict(state))
    torch.save(model, stored := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert_same(torch.load(io.BytesIO(stored.getvalue()), weights_only=False).state_dict(), state)


def test_changed_and_replaced_weights_count():
    model, x = convert(Attention()), torch.randn(1, 64)
    with torch.enable_grad():
        sum(each.square().sum() for each in model(x)).backward()
    torch.optim.AdamW(model.parameters(), lr=0.1).step()
    check(model, x, launches=1)
    model.k.weight.data = torch.randn(32, 64)
    check(model, x, launches=3)
    check(convert(model), x, launches=1)
    model.k, model.v = model.v, model.k
    check(model, x, launches=3)


@pytest.mark.parametrize("name", ["q", "v"])
def test_sparse_weights_and_inputs_go_to_the_layers(name):
    model, x = convert(Attention()), torch.randn(1, 64)
    expected = model(x)
    assert_close(model(x.to_sparse()), expected)
    getattr(model, name).weight = nn.Parameter(getattr(model, name).weight.to_sparse_csr())
    assert_close(model(x), expected)


def test_memory_that_something_else_holds_is_not_moved():
    model = Attention()
    state = model.state_dict()
    check(convert(model), torch.randn(1, 64), launches=3)
    assert state["k.weight"].data_ptr() == model.k.weight.data_ptr()


@pytest.mark.gpu
@in_each_kind
def test_memory_is_neither_doubled_nor_kept(quantize):
    start = torch.cuda.memory_allocated()
    model = convert(Attention(), quantize=quantize).cuda()
    assert torch.cuda.memory_allocated() - start <= sum(x.nbytes + 512 for x in (*model.parameters(), *model.buffers()))
    model.cpu()
    assert torch.cuda.memory_allocated() <= start


@on_each_device
@in_each_kind
def test_a_compiled_graph_shares_wherever_the_weights_lie(quantize, where):
    model, x = convert(Heads().to(where), quantize=quantize), torch.randn(2, 3, 64, device=where)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same(compiled(x), expected := model(x))
    assert events(compiled, x).count("matmill::shared_linear") == 1
    for tensor in (*model.k.parameters(), *model.k.buffers()):
        tensor.data = tensor.data.clone()
    assert_close(compiled(x), expected, rtol=1e-4, atol=1e-4)


@in_each_kind
def test_one_graph_shares_for_any_number_of_rows(quantize):
    model = convert(Attention(), quantize=quantize)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(torch.randn(3, 64))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (torch.randn(5, 64), torch.randn(sharing.MOST_ROWS + 1, 64)):
            assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
            assert events(compiled, x).count("matmill::shared_linear") == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_has_separate_products(strict):
    assert "shared_linear" not in str(torch.export.export(convert(Attention()), (torch.randn(3, 64),), strict=strict))


def test_inductor_takes_the_operator():
    model, x = convert(Heads()), torch.randn(3, 64)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    assert_same(compiled(x), model(x))
    assert events(compiled, x).count("matmill::shared_linear") == 1
