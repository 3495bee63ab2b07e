"""`experts` on every back end, against float64. Each check runs few tokens by their own path too, without gradients."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fused_cases import (
    CLAMPED,
    PAIRS,
    assert_near,
    assert_same_bits,
    check,
    errors_of,
    experts_case,
    in_float64,
    not_interpreted,
    packed,
    random,
    results_of,
    torch_experts,
)
from support.packed_cases import GROUP_SIZES
from support.tensors import ACTIVATIONS, FLOATS, HALF, HALVES

import matmill
from matmill import experts

F32, F64 = torch.float32, torch.float64
FEW_AND_MANY = [5, 40]


@not_interpreted
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_type(dtype, device):
    check(experts, experts_case(dtype=dtype, device=device))


@not_interpreted
@pytest.mark.parametrize("layout", "NT")
@pytest.mark.parametrize("pair", PAIRS)
def test_gate_and_up_are_just_strides(pair, layout, device):
    found = check(experts, experts_case(40, dtype=HALF, device=device, pair=pair, layout=layout, biases=False))
    assert found["down"].stride(-1 if layout == "N" else -2) == 1


def test_the_experts_of_gpt_oss(device):
    check(experts, experts_case(dtype=HALF, device=device, pair="interleaved", layout="T"), **CLAMPED)


@not_interpreted
@pytest.mark.parametrize("tokens", FEW_AND_MANY)
def test_the_routing_has_any_type_and_strides(tokens, device):
    case = experts_case(tokens, dtype=HALF, device=device)
    case |= {"x": random((tokens, 24), HALF, device, "Tu"), "expert_weights": random((tokens, 2), F32, device, "Ts")}
    check(experts, case | {"expert_ids": case["expert_ids"].int().mT.contiguous().mT})
    case |= {name: torch._neg_view(case[name]) for name in ("x", "expert_weights")}
    check(experts, case | {"expert_ids": case["expert_ids"][:, :1].expand(-1, 2)})


@not_interpreted
@pytest.mark.parametrize(
    "sizes", [{"t": 0}, {"k": 0}, {"e": 0}, {"h": 0}, {"i": 0}, dict.fromkeys("tkehi", 1)], ids=str
)
@pytest.mark.parametrize("pair", PAIRS[:2])
def test_sizes_of_zero_and_one(sizes, pair, device):
    check(experts, experts_case(**sizes, device=device, pair=pair))


@not_interpreted
@pytest.mark.parametrize("name", [name for name in experts_case() if name != "expert_ids"])
def test_a_gradient_for_one_argument_alone(name, device):
    check(experts, experts_case(device=device, pair="halves"), [name])


@not_interpreted
def test_biases_may_be_missing_or_differ(device):
    case = experts_case(dtype=HALF, device=device)
    del case["gate_bias"]
    check(experts, case | {name: case[name].float() for name in ("up_bias", "down_bias")})


@not_interpreted
@pytest.mark.parametrize("tokens", FEW_AND_MANY)
def test_nan_in_what_is_skipped_or_unused_reaches_nothing(tokens, device):
    clean = experts_case(tokens, 3, 4, device=device)
    ids = clean["expert_ids"]
    ids[ids == 2], ids[1], ids[2] = 0, torch.tensor([-1, 4, 2**32 + 1]), torch.tensor([-(2**63), 2**63 - 1, 1])
    expected = results_of(torch_experts, in_float64(clean))
    case = {name: x.clone() for name, x in clean.items()}
    case["x"][1] = case["expert_weights"][(ids < 0) | (ids >= 4)] = torch.nan
    for name in ("gate", "up", "down", "gate_bias", "up_bias", "down_bias"):
        case[name][2] = torch.nan
    found = results_of(experts, case)
    assert_near(found, expected, F32)
    assert_near({"y": experts(**case)}, expected, F32)
    assert not found["y"][1].any() and not any(found[name][2].any() for name in ("gate", "up", "down", "down_bias"))


@not_interpreted
@pytest.mark.parametrize("tokens", FEW_AND_MANY)
def test_nan_stays_in_its_token(tokens, device):
    case = experts_case(tokens, device=device)
    case["x"][0, 3] = torch.nan
    assert experts(**case).isnan().any(1).tolist() == [True] + [False] * (tokens - 1)


@not_interpreted
@pytest.mark.parametrize("expert", [-1, 1])
def test_every_assignment_is_skipped_or_goes_to_one_expert(expert, device):
    case = experts_case(40, device=device)
    check(experts, case | {"expert_ids": torch.full_like(case["expert_ids"], expert)})


@not_interpreted
@pytest.mark.parametrize("format", GROUP_SIZES)
def test_packed_weights(format, device):
    case, both = experts_case(5, h=160, i=32, dtype=HALF, device=device), packed((3, 64, 160), format, device)
    case["x"] *= 0.1
    down = packed((3, 160, 32), format, device, 1)
    check(experts, case | {"gate": both[:, :32], "up": both[:, 32:], "down": down})
    if format == "int4":
        check(experts, case | {"gate": both[:, 0::2], "up": both[:, 1::2]})
        check(experts, case | {"down": down})


@not_interpreted
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("pair", PAIRS[:2])
def test_it_is_at_least_as_accurate_as_pytorch(dtype, pair, device):
    case = experts_case(48, 3, 4, 64, 48, dtype, device, pair)
    expected = results_of(torch_experts, in_float64(case))
    ours, theirs = (errors_of(results_of(function, case), expected) for function in (experts, torch_experts))
    assert all(ours[name] <= theirs[name] * (1.1 if name == "down_bias" else 1) for name in ours), (ours, theirs)


@not_interpreted
def test_the_same_bits_in_every_run_and_batch(device):
    case = experts_case(70, dtype=HALF, device=device)
    assert_same_bits(results_of(experts, case), results_of(experts, case))
    with matmill.options(batch_invariant=True, sm_limit=3):
        whole = experts(**case)
        for rows in (slice(0, 1), slice(3, 20)):
            part = {name: case[name][rows] for name in ("x", "expert_ids", "expert_weights")}
            assert torch.equal(experts(**case | part), whole[rows])


@not_interpreted
def test_the_parts_of_expert_parallelism_add_up(device):
    case = experts_case(12, 2, 4, device=device)
    routed = {name: case.pop(name) for name in ("x", "expert_ids", "expert_weights")}
    parts = [
        experts(**routed | {"expert_ids": routed["expert_ids"] - e}, **{name: x[e : e + 2] for name, x in case.items()})
        for e in (0, 2)
    ]
    torch.testing.assert_close(sum(parts), experts(**routed, **case))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", FEW_AND_MANY)
def test_a_cuda_graph_from_the_first_call_follows_new_ids(tokens, own_cache):
    case, graph = experts_case(tokens, dtype=HALF, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = experts(**case), results_of(experts, case)
    case["expert_ids"].random_(-1, 4)
    graph.replay()
    assert_same_bits(found, (experts(**case), results_of(experts, case)))


@settings(max_examples=40)
@given(st.data())
def test_random_calls(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    sizes = data.draw(st.tuples(*(st.integers(*each) for each in ((6, 50), (1, 5), (1, 9), (8, 70), (8, 40)))))
    case = experts_case(*sizes, pick(*FLOATS), "cpu", pick(*PAIRS), pick("N", "T", "Nu", "Ts"), pick(0, 1))
    wanted = data.draw(st.lists(st.sampled_from([name for name in case if name != "expert_ids"]), unique=True))
    check(experts, case, wanted, slack=2, activation=pick(*ACTIVATIONS), **pick({}, CLAMPED))


MISTAKES = [
    ({"x": torch.ones(1, 9, 24)}, ValueError, r"x has shape \(1, 9, 24\)"),
    ({"x": torch.ones(9, 25)}, ValueError, r"x has shape \(9, 25\) and gate"),
    ({"expert_ids": None}, TypeError, "expert_ids is a NoneType"),
    ({"expert_ids": torch.ones(9, 2)}, TypeError, "expert_ids has dtype torch.float32"),
    ({"expert_ids": torch.ones(8, 2).long()}, ValueError, r"expert_ids has shape \(8, 2\)"),
    ({"expert_ids": torch.ones(9).long()}, ValueError, r"expert_ids has shape \(9,\)"),
    ({"expert_ids": torch.ones(9, 2, device="meta").long()}, ValueError, "expert_ids is on meta"),
    ({"expert_weights": torch.ones(9, 3)}, ValueError, r"expert_weights has shape \(9, 3\)"),
    ({"expert_weights": torch.ones(9, 2).half()}, TypeError, "expert_weights has dtype torch.float16"),
    ({"gate": torch.ones(16, 24)}, ValueError, r"gate has shape \(16, 24\)"),
    ({"up": torch.ones(2, 16, 24), "up_bias": None}, ValueError, r"up has shape \(2, 16, 24\)"),
    ({"up": packed((3, 16, 24), "int4", "cpu")}, TypeError, "up is packed"),
    ({"down": None}, TypeError, "down is a NoneType"),
    ({"down": torch.ones(3, 16, 24)}, ValueError, r"down has shape \(3, 16, 24\), but must be \(3, 24, 16\)"),
    ({"down": torch.ones(3, 24, 16, dtype=F64)}, TypeError, "down has dtype torch.float64"),
    ({"gate_bias": torch.ones(16)}, ValueError, r"gate_bias has shape \(16,\)"),
    ({"down_bias": torch.ones(3, 16)}, ValueError, r"down_bias has shape \(3, 16\)"),
    ({"activation": "swish"}, ValueError, "activation is 'swish'"),
    (
        {name: x[:, :1].expand(-1, 2**27) for name, x in experts_case().items() if name.startswith("expert_")},
        ValueError,
        r"expert_ids has shape \(9, 134217728\), but may have at most 2\^30",
    ),
]


@pytest.mark.parametrize(("changed", "error", "text"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_an_error_names_the_argument(changed, error, text):
    case = experts_case()
    for needs_gradient in (False, True):
        case["gate_bias"].requires_grad_(needs_gradient)
        with pytest.raises(error, match=text):
            experts(**case | changed)
