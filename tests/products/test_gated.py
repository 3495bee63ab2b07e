"""`gated_linear` on every back end, against float64."""

import numpy as np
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
    gated_case,
    in_float64,
    not_interpreted,
    packed,
    random,
    results_of,
    torch_gated,
    weight,
)
from support.packed_cases import GROUP_SIZES
from support.tensors import ACTIVATIONS, FLOATS, HALF, HALVES, whole_numbers

import matmill
from matmill import gated_linear

F32, F64 = torch.float32, torch.float64


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_type(dtype, device):
    check(gated_linear, gated_case((2, 9), dtype=dtype, device=device))


@not_interpreted
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_in_the_full_gate(activation, device):
    check(gated_linear, gated_case(device=device), activation=activation, **CLAMPED)


@not_interpreted
@pytest.mark.parametrize("gating", [{"limit": 1}, {"alpha": -2}, {"up_offset": 0.5}, {"limit": 0.0}], ids=str)
def test_each_setting_by_itself(gating, device):
    check(gated_linear, gated_case(device=device), **gating)


@not_interpreted
@pytest.mark.parametrize("layout", "NT")
@pytest.mark.parametrize("pair", PAIRS)
def test_gate_and_up_are_just_strides(pair, layout, device):
    case = gated_case((33,), 48, 72, HALF, device, pair, layout, biases=False)
    found = check(gated_linear, case)
    assert found["gate"].stride(-1 if layout == "N" else -2) in (1, 2)
    shares = found["gate"].untyped_storage().data_ptr() == found["up"].untyped_storage().data_ptr()
    assert shares == (pair != "separate")  # one product has given both
    check(gated_linear, case | {"gate": case["up"], "up": case["gate"]}, ["x", "up"])


@not_interpreted
def test_whole_numbers_are_exact_in_any_layout(device):
    for layouts in (("Nu", "N", "T"), ("Ts", "Nu", "Nu"), ("N", "Ns", "Ns")):
        shapes = (7, 19), (13, 19), (13, 19)
        x, gate, up = (whole_numbers(shape, F32, device, each) for shape, each in zip(shapes, layouts, strict=True))
        expected = torch_gated(x.double(), gate.double(), up.double(), activation="relu")
        assert torch.equal(gated_linear(x, gate, up, activation="relu"), expected.float())


@not_interpreted
def test_inputs_of_any_shape_and_stride(device):
    case = gated_case((3, 4), device=device)
    x, gate = case["x"], case["gate"]
    for other in (
        x[0, 0],
        x.transpose(0, 1),
        x[:, ::2],
        x[:1].expand(2, -1, -1),
        x[None, :, :, None],
        torch._neg_view(x),
    ):
        check(gated_linear, case | {"x": other})
    check(gated_linear, case | {"up": gate})
    check(gated_linear, case | {"gate": gate[:1].expand_as(gate), "up": torch._neg_view(gate)})


@pytest.mark.parametrize(("rows", "h", "i"), [((0,), 8, 8), ((2, 0), 8, 8), ((2, 3), 0, 8), ((3,), 8, 0), ((1,), 1, 1)])
@pytest.mark.parametrize("pair", PAIRS)
def test_sizes_of_zero_and_one(rows, h, i, pair, device):
    check(gated_linear, gated_case(rows, h, i, device=device, pair=pair))


@not_interpreted
def test_biases_may_be_missing_or_differ(device):
    case = gated_case(dtype=HALF, device=device)
    for name in ("gate_bias", "up_bias"):
        check(gated_linear, {other: x for other, x in case.items() if other != name})
        check(gated_linear, case | {name: random((40,), F32, device, "Ns")})


@not_interpreted
def test_a_wider_result(device):
    case = gated_case(dtype=HALF, device=device)
    found = check(gated_linear, case, out_dtype=F32)
    assert_near({"y": found["y"]}, results_of(torch_gated, in_float64(case), []), F32, slack=4)


@not_interpreted
@pytest.mark.parametrize("name", gated_case())
def test_a_gradient_for_one_argument_alone(name, device):
    check(gated_linear, gated_case(device=device, pair="halves"), [name])


@not_interpreted
@pytest.mark.parametrize("format", GROUP_SIZES)
def test_packed_weights(format, device):
    case, both = gated_case((3,), 160, 24, HALF, device), packed((48, 160), format, device)
    case["x"] *= 0.1
    check(gated_linear, case | {"gate": both[:24], "up": both[24:]})
    if format == "int4":
        check(gated_linear, case | {"gate": both[0::2], "up": both[1::2]}, ["x"])


@not_interpreted
def test_packed_weights_whose_tensors_differ(device):
    case = gated_case((3,), 160, 24, HALF, device)
    gate, up = packed((24, 160), "int4", device), packed((24, 160), "int4", device, 1, zeros=False, scale_dtype=F32)
    check(gated_linear, case | {"gate": gate, "up": up}, ["x"])
    gate = packed((24, 160), "nvfp4", device)
    codes, scales, *_ = packed((24, 160), "nvfp4", device, 1).to_codes()
    for global_scale in (None, torch.tensor(32.0, device=device)):
        up = matmill.PackedWeight.from_codes(codes, scales, format="nvfp4", group_size=16, global_scale=global_scale)
        check(gated_linear, case | {"gate": gate, "up": up}, ["x"])


def test_nan_stays_in_its_row_or_column(device):
    case = gated_case(device=device)
    case["x"][1, 3] = case["gate"][2, 5] = case["up"][7, 0] = torch.nan
    expected = torch.zeros(5, 40, dtype=torch.bool, device=device)
    expected[1] = expected[:, 2] = expected[:, 7] = True
    assert torch.equal(gated_linear(**case).isnan(), expected)
    assert torch.equal(gated_linear(**case, activation="relu", **CLAMPED).isnan(), expected)


def test_float16_may_overflow_before_the_gate(device):
    x, gate = (torch.full((1, 4), value, dtype=torch.float16, device=device) for value in (200, -200))
    found = results_of(gated_linear, {"x": x, "gate": gate, "up": -gate})
    assert all((each == 0).all() for each in found.values()), found


@not_interpreted
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_it_is_at_least_as_accurate_as_pytorch(dtype, device):
    case = gated_case((24,), 32, 640, dtype, device)
    expected = results_of(torch_gated, in_float64(case))
    ours, theirs = (errors_of(results_of(function, case), expected) for function in (gated_linear, torch_gated))
    assert all(ours[name] <= theirs[name] for name in ours), (ours, theirs)


@not_interpreted
def test_the_same_bits_in_every_run_and_batch(device):
    case = gated_case((70,), 64, 48, HALF, device)
    assert_same_bits(results_of(gated_linear, case), results_of(gated_linear, case))
    with matmill.options(batch_invariant=True, sm_limit=3):
        whole = gated_linear(**case)
        for rows in (slice(0, 1), slice(3, 20)):
            assert torch.equal(gated_linear(**case | {"x": case["x"][rows]}), whole[rows])


@pytest.mark.gpu
def test_a_cuda_graph_from_the_first_call(own_cache):
    case, graph = gated_case((20,), 64, 48, HALF, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = results_of(gated_linear, case)
    case["x"].normal_()
    graph.replay()
    assert_same_bits(found, results_of(gated_linear, case))


@settings(max_examples=40)
@given(st.data())
def test_random_calls(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    sizes = data.draw(st.tuples(st.integers(8, 70), st.integers(8, 140), st.integers(8, 70)))
    case = gated_case(sizes[:1], *sizes[1:], pick(*FLOATS), "cpu", pick(*PAIRS), pick("N", "T", "Nu", "Ts"), pick(0, 1))
    wanted = data.draw(st.lists(st.sampled_from(list(case)), unique=True))
    check(gated_linear, case, wanted, activation=pick(*ACTIVATIONS), **pick({}, CLAMPED))


def int4(shape=(40, 24), **keywords):
    return packed(shape, "int4", "cpu", **keywords)


MISTAKES = [
    ({"x": np.ones((5, 24), np.float32)}, TypeError, "x is a ndarray"),
    ({"x": torch.ones(5, 24, dtype=torch.int8)}, TypeError, "x has dtype torch.int8"),
    ({"x": torch.ones(())}, ValueError, r"x has shape \(\)"),
    ({"x": torch.ones(5, 23)}, ValueError, r"x has shape \(5, 23\) and gate has shape \(40, 24\)"),
    ({"x": torch.ones(5, 24).to_sparse()}, TypeError, "x has no strided data"),
    ({"x": int4()}, TypeError, "x is a packed weight"),
    ({"gate": None}, TypeError, "gate is a NoneType"),
    ({"up": None}, TypeError, "up is a NoneType"),
    ({"gate": torch.ones(2, 40, 24)}, ValueError, r"gate has shape \(2, 40, 24\)"),
    ({"up": torch.ones(41, 24)}, ValueError, r"up has shape \(41, 24\)"),
    ({"up": torch.ones(40, 24, dtype=F64)}, TypeError, "up has dtype torch.float64"),
    ({"up": torch.ones(40, 24, device="meta")}, ValueError, "up is on meta"),
    ({"up": int4()}, TypeError, "gate is a tensor and up is packed"),
    ({"gate": int4(), "up": packed((40, 24), "nf4", "cpu")}, ValueError, "up is packed as 'nf4'"),
    ({"gate": int4(), "up": int4((40, 23))}, ValueError, r"up has shape \(40, 23\)"),
    ({"gate": int4((24, 40)).mT, "up": int4()}, ValueError, "gate is a packed weight that is transposed"),
    ({"x": torch.ones(5, 24, dtype=F64), "gate": int4(), "up": int4()}, TypeError, "gate is packed"),
    ({"gate_bias": torch.ones(41)}, ValueError, r"gate_bias has shape \(41,\)"),
    ({"gate_bias": torch.ones(1), "up_bias": torch.ones(1)}, ValueError, r"gate_bias has shape \(1,\)"),
    ({name: x.char() for name, x in gated_case(biases=False).items()}, TypeError, "x has dtype torch.int8, but must"),
    ({name: x.numpy() for name, x in gated_case().items()}, TypeError, "x is a ndarray, but"),
    ({"up_bias": torch.ones(40, dtype=torch.float16)}, TypeError, "up_bias has dtype torch.float16"),
    ({"up_bias": 1.0}, TypeError, "up_bias is a float"),
    ({"activation": "swish"}, ValueError, "activation is 'swish'"),
    ({"activation": torch.relu}, TypeError, "activation is"),
    ({"limit": -1}, ValueError, "limit is -1"),
    ({"limit": float("nan")}, ValueError, "limit is nan"),
    ({"limit": "7"}, TypeError, "limit is a str"),
    ({"alpha": 0}, ValueError, "alpha is 0"),
    ({"alpha": 1e-300}, ValueError, "alpha is 1e-300"),
    ({"up_offset": 1e300}, ValueError, "up_offset is 1e.300"),
    ({"limit": 10**400}, ValueError, "limit is too large"),
    ({"up_offset": None}, TypeError, "up_offset is a NoneType"),
    ({"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8"),
]


@pytest.mark.parametrize(("changed", "error", "text"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_an_error_names_the_argument(changed, error, text):
    case = gated_case()
    for needs_gradient in (False, True):
        case["gate_bias"].requires_grad_(needs_gradient)
        with pytest.raises(error, match=text):
            gated_linear(**case | changed)


def test_a_back_end_that_cannot_take_it_is_refused():
    with matmill.options(backend="hopper"), pytest.raises(ValueError, match="x is on cpu"):
        gated_linear(torch.ones(2, 8), weight((4, 8), F32, "cpu"), weight((4, 8), F32, "cpu"))
