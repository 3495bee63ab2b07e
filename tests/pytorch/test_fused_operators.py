"""The fused layers' operators: compilation, export and its stored form, tensors without data, and profiling."""

import io
import itertools

import pytest
import torch
from support import STORED_FILES
from support.fused_cases import (
    CLAMPED,
    KINDS,
    assert_same_bits,
    case_of,
    entry_of,
    experts_case,
    gated_case,
    packed,
    public_or_block,
    results_of,
)
from support.operator_cases import DEVICES, with_gradients
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import matmill
from matmill._fused import entries
from matmill._fused.layer import ABSENT, Gating, Weight

BF16, F32 = torch.bfloat16, torch.float32
for_each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def no_old_graphs():
    torch.compiler.reset()


def dense(case):
    """Without the gaps, which a compiler's guards would tie to the sizes."""
    return {name: x.contiguous() if isinstance(x, torch.Tensor) else x for name, x in case.items()}


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_gives_the_eager_bits(device):
    def layers(x, expert_ids, expert_weights, gate, up, down):
        hidden = matmill.gated_linear(x, gate[0], up[0], activation="gelu_tanh")
        block = entries.gated_block(x, Weight(gate[1]), Weight(up[1]), Weight(down[1]), Gating())
        return torch.cat([hidden, block, matmill.experts(x, expert_ids, expert_weights, gate, up, down, **CLAMPED)], 1)

    case = dense(experts_case(device=device, biases=False))
    found, expected = results_of(torch.compile(layers, fullgraph=True), case), results_of(layers, case)
    assert torch.equal(found["y"], expected["y"])
    torch.testing.assert_close(found, expected)  # it adds the three layers' gradients in its own order


@pytest.mark.parametrize(
    ("function", "wanted"), [(matmill.gated_linear, None), (matmill.experts, None), (matmill.experts, [])]
)
def test_one_graph_serves_every_number_of_tokens(function, wanted):
    compiled = torch.compile(lambda **case: function(**case), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7, 50):
        case = dense(experts_case(tokens) if function is matmill.experts else gated_case((tokens,)))
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            found = results_of(compiled, case, wanted, **CLAMPED)
        assert_same_bits(found, results_of(function, case, wanted, **CLAMPED))


@pytest.mark.parametrize("joined", [None, "interleaved"])
@pytest.mark.parametrize("name", ["x", "expert_weights", "gate", "gate_bias", "down", "down_bias"])
def test_the_operators_of_experts_give_any_one_gradient(name, joined, device):
    case, function = case_of("experts", device=device, joined=joined), entry_of("experts", Gating(joined=joined))
    with Recorder():
        found = results_of(function, case, [name])
    assert_same_bits(found, results_of(function, case, [name]))


@pytest.mark.parametrize("joined", [None, "halves"])
def test_compiled_experts_need_no_more_memory(joined):
    def peak(function):
        results_of(function, case)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            results_of(function, case)
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))

    case, layer = dense(experts_case(128, 8, 32, 64, 48, biases=False)), entry_of("experts", Gating(joined=joined))
    if joined:
        case["gate"] = torch.cat([case["gate"], case.pop("up")], 1)
    assert 0 < peak(torch.compile(layer, fullgraph=True, backend="aot_eager")) <= 1.02 * peak(layer)


def test_the_number_of_tokens_may_depend_on_data():
    def some(x, expert_ids, expert_weights, **weights):
        chosen = (expert_ids[:, 0] > 0).nonzero()[:, 0]
        y = matmill.experts(x[chosen], expert_ids[chosen], expert_weights[chosen], **weights)
        return matmill.gated_linear(y, weights["gate"][0], weights["up"][0])

    case = dense(experts_case())
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = results_of(torch.compile(some, fullgraph=True, backend="aot_eager"), case)
    torch.testing.assert_close(found, results_of(some, case))


@for_each_kind
def test_packed_weights_and_options_compile_under_autocast(kind):
    case = case_of(kind)
    case |= {name: packed(case[name].shape, "int4", "cpu") for name in ("gate", "up", "down") if name in case}
    compiled = torch.compile(lambda **case: public_or_block(kind)(**case), fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"), matmill.options(batch_invariant=True):
        assert_same_bits(results_of(compiled, case), results_of(public_or_block(kind), case))


def test_a_compiled_call_has_the_eager_errors():
    compiled, case = torch.compile(matmill.experts, backend="aot_eager"), experts_case()
    with pytest.raises(ValueError, match=r"down_bias has shape \(3, 5\)"):
        compiled(**case | {"down_bias": torch.ones(3, 5)})
    with pytest.raises(TypeError, match=r"expert_ids has dtype torch\.float32"):
        compiled(**case | {"expert_ids": case["expert_weights"]})


class Everything(torch.nn.Module):
    """`data/fused-operators-v1.pt2` is this module, as torch 2.11 exported it with `exported`."""

    def forward(self, x, weights, gate, down, bias, ids, codes):
        with matmill.options(batch_invariant=True):
            hidden = matmill.gated_linear(x, codes[:16], codes[16:], up_bias=bias[0, :16], activation="gelu")
        joined, gating = Weight(gate[0], bias[0]), Gating(joined="interleaved", **CLAMPED)
        block = entries.gated_block(x, joined, ABSENT, Weight(down[0]), gating)
        fused = matmill.experts(x, ids, weights, gate[:, :16], gate[:, 16:], down, gate_bias=bias[:, :16])
        unfused = entries.unfused_experts(x, ids, weights, Weight(gate), Weight(down), lambda rows: rows[:, :16].tanh())
        return torch.cat([hidden, block, fused, unfused], 1)


def inputs(rows=6):
    floats = [
        torch.randn(shape, requires_grad=True) for shape in ((rows, 24), (rows, 2), (3, 32, 24), (3, 24, 16), (3, 32))
    ]
    return *floats, torch.randint(0, 4, (rows, 2)), packed((32, 24), "int4", "cpu")


def exported(strict=False):
    shapes, arguments, rows = torch.export.ShapesCollection(), inputs(), Dim("rows", min=2)
    for x in (*arguments[:2], arguments[5]):
        shapes[x] = {0: rows}
    return torch.export.export(Everything(), arguments, dynamic_shapes=shapes, strict=strict)


def trained(model, arguments):
    return with_gradients(lambda *floats: model(*floats, *arguments[5:]), *arguments[:5])


@pytest.mark.parametrize("source", ["stored", "strict", "decomposed"])
def test_an_exported_graph_loads_and_trains(source):
    file = STORED_FILES / "fused-operators-v1.pt2"
    if source != "stored":
        torch.export.save(
            exported(True) if source == "strict" else exported().run_decompositions(), file := io.BytesIO()
        )
        file.seek(0)
    program, arguments = torch.export.load(file), inputs(50)
    torch.testing.assert_close(
        trained(program.module(), arguments), trained(Everything(), arguments), rtol=1e-5, atol=1e-3
    )
    names = {node.target.name() for node in program.graph.nodes if hasattr(node.target, "name")}
    assert names >= {f"matmill::{name}" for name in (*KINDS, "route", "gather_rows", "combine_rows")}


@for_each_kind
def test_a_recorded_graph_follows_autocast(kind):
    case = dense(case_of(kind))
    graph = make_fx(lambda case: public_or_block(kind)(**case))(case)
    with torch.autocast("cpu"):
        assert_same_bits(graph(case), public_or_block(kind)(**case))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "matmill":
            self.calls[operator] = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
        return operator(*arguments, **keywords or {})


@for_each_kind
def test_every_operator_matches_its_schema_and_its_fake_kernel(kind):
    with Recorder() as recorder:
        results_of(entry_of(kind, Gating(joined="interleaved")), case_of(kind, joined="interleaved", layout="T"))
    assert len(recorder.calls) == {"gated_linear": 2, "gated_block": 4, "experts": 6}[kind]
    for operator, arguments in recorder.calls.items():
        checks = "test_schema", "test_faketensor"
        assert set(torch.library.opcheck(operator, arguments, test_utils=checks).values()) == {"SUCCESS"}


@for_each_kind
def test_meta_and_fake_tensors_get_the_real_results_and_errors(kind):
    def described(case):
        return {name: (x.shape, x.stride(), x.dtype) for name, x in results_of(public_or_block(kind), case).items()}

    case = dense(case_of(kind, BF16))
    case["gate"] = case["gate"].mT.contiguous().mT
    meta, mode = {name: x.to("meta") for name, x in case.items()}, FakeTensorMode()
    fakes, expected = {name: mode.from_tensor(x) for name, x in case.items()}, described(case)
    assert described(meta) == expected
    with mode:
        assert described(fakes) == expected
    with pytest.raises(ValueError, match="up has shape"):
        public_or_block(kind)(**meta | {"up": meta["up"][..., :5]})


@for_each_kind
@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_profiler_sees_each_pass_once(kind, way):
    case, function = dense(case_of(kind)), public_or_block(kind)
    if way == "compiled":
        function = torch.compile(lambda **case: public_or_block(kind)(**case), fullgraph=True, backend="aot_eager")
    results_of(function, case)
    with torch.profiler.profile(record_shapes=True) as profile:
        results_of(function, case)
    events = [event for event in profile.events() if event.name.startswith("matmill::")]
    backward = (
        ["matmul", "product_times_slopes", "gated_linear_backward"] if kind == "gated_block" else [f"{kind}_backward"]
    )
    if (kind, way) == ("experts", "compiled"):
        backward += ["gated_linear_backward", "gather_rows", "gated_linear_backward", "ragged_matmul"]
    assert [event.name.removeprefix("matmill::") for event in events] == [kind, *backward]
    assert events[0].input_shapes[0] == list(case["x"].shape)


@for_each_kind
def test_flop_counts(kind):
    forward = {"gated_linear": 10 * 2 * 16 * 24, "gated_block": 10 * 16 * (2 * 24 + 20), "experts": 18 * 3 * 16 * 24}[
        kind
    ]
    case = case_of(kind)
    frozen = case | {name: packed(case[name].shape, "int4", "cpu") for name in ("gate", "up", "down") if name in case}
    for each, wanted, passes in ((case, [], 1), (frozen, ["x"], 2), (case, None, 3)):
        with FlopCounterMode(display=False) as counter:
            results_of(public_or_block(kind), each, wanted)
        assert counter.get_total_flops() == 2 * forward * passes
