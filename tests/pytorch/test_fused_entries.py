"""What converted models use of the fused layers: joined weights, whole blocks, 8-bit weights and unfused experts."""

import pytest
import torch
import torch.nn.functional as F
from support.fused_cases import (
    CLAMPED,
    KINDS,
    assert_near,
    assert_same_bits,
    case_of,
    entry_of,
    experts_case,
    gate_of,
    in_float64,
    not_interpreted,
    packed,
    reference_of,
    results_of,
    torch_routed,
)
from support.tensors import HALF, dequantized

import matmill
from matmill._fused import entries
from matmill._fused.layer import Gating, Weight, weight_of

F32 = torch.float32


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def compare(function, reference, case, wide_case, wanted=None, slack=1):
    found = results_of(function, case, wanted)
    expected = results_of(reference, wide_case, list(found)[1:])
    assert_near(found, expected, case["x"].dtype, slack)
    assert_near(results_of(function, case, []), expected, case["x"].dtype, slack)
    return found


@not_interpreted
@pytest.mark.parametrize("layout", "NT")
@pytest.mark.parametrize("joined", ["halves", "interleaved"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_joined_weight_gets_one_gradient_in_its_layout(kind, joined, layout, device):
    case, gating = case_of(kind, HALF, device, joined, layout), Gating(joined=joined)
    found = compare(entry_of(kind, gating), reference_of(kind, gating), case, in_float64(case))
    assert (found["gate"] if layout == "N" else found["gate"].mT).is_contiguous()
    y = entry_of(kind, gating)(**case | {"gate": case["gate"].requires_grad_()})
    assert [type(node).__name__ for node, _ in y.grad_fn.next_functions if node] == ["AccumulateGrad"]


@pytest.mark.parametrize("joined", [None, "halves", "interleaved"])
@pytest.mark.parametrize("kind", KINDS)
def test_compiled_they_give_the_same_bits(kind, joined):
    case, function = case_of(kind, F32, "cpu", joined, "T"), entry_of(kind, Gating("gelu", joined=joined, **CLAMPED))
    assert_same_bits(results_of(compiled(function), case), results_of(function, case))


@not_interpreted
@pytest.mark.parametrize("wanted", [None, ["x"], ["down"], ["down_bias"], ["up", "gate_bias"]], ids=str)
def test_a_block_is_one_node(wanted, device):
    case, gating = case_of("gated_block", HALF, device), Gating()
    compare(entry_of("gated_block", gating), reference_of("gated_block", gating), case, in_float64(case), wanted)


@not_interpreted
@pytest.mark.parametrize("format", ["int4", "nvfp4"])
@pytest.mark.parametrize("joined", ["halves", "interleaved"])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_joined_packed_weights(kind, joined, format, device):
    case, gating = case_of(kind, HALF, device, joined, h=64, i=32), Gating(joined=joined)
    case |= {name: packed(case[name].shape, format, device) for name in ("gate", "down")}
    case["x"] *= 0.1
    compare(entry_of(kind, gating), reference_of(kind, gating), case, in_float64(case))


def in_eight_bits(case, dtype, block):
    """The case, its scales, and the case in float64."""
    quantized = {name: matmill.quantize(case[name], dtype, block) for name in ("gate", "up", "down") if name in case}
    wide = in_float64(case) | {name: dequantized(*pair).cpu() for name, pair in quantized.items()}
    return case | {name: q for name, (q, _) in quantized.items()}, {name: s for name, (_, s) in quantized.items()}, wide


def differentiable(case):
    return [name for name in case if name == "x" or name.endswith(("_bias", "_weights"))]


@not_interpreted
@pytest.mark.parametrize(
    ("kind", "dtype", "block", "joined", "tokens"),
    [
        ("gated_linear", torch.int8, (1, None), "interleaved", 0),
        ("gated_block", torch.int8, (1, None), None, 0),
        ("gated_block", torch.float8_e4m3fn, (1, None), "halves", 0),
        ("experts", torch.int8, (1, None), "halves", 40),
        ("experts", torch.int8, (1, None), None, 3),
        ("experts", torch.float8_e4m3fn, (128, 128), "halves", 40),
        ("experts", torch.float8_e4m3fn, (128, 128), "interleaved", 3),
    ],
    ids=str,
)
def test_eight_bit_weights(kind, dtype, block, joined, tokens, device):
    sizes = {"h": 160, "i": 144} if block[1] else {"h": 48, "i": 32}
    case, scales, wide = in_eight_bits(case_of(kind, HALF, device, joined, tokens=tokens, **sizes), dtype, block)
    gating, slack = Gating(joined=joined), 2 if dtype == torch.int8 else 7
    compare(entry_of(kind, gating, scales), reference_of(kind, gating), case, wide, differentiable(case), slack)


def test_an_eight_bit_block_quantizes_as_its_layers_do():
    case, scales, _ = in_eight_bits(case_of("gated_block", F32, "cpu"), torch.int8, (1, None))

    def layer(x, name):
        q, scale = matmill.quantize(x, torch.int8)
        bias = case[f"{name}_bias"]
        return matmill.linear(q, case[name], bias, x_scale=scale, weight_scale=scales[name], out_dtype=F32)

    function = entry_of("gated_block", Gating(), scales)
    torch.testing.assert_close(
        function(**case), layer(gate_of(layer(case["x"], "gate"), layer(case["x"], "up")), "down")
    )
    wanted = differentiable(case)
    assert_same_bits(results_of(compiled(function), case, wanted), results_of(function, case, wanted))
    scales["down"].requires_grad_()
    with pytest.raises(NotImplementedError, match="down_scales needs a gradient"):
        function(**case)


def between(rows):
    """It turns the zeros of a skipped assignment into NaN."""
    return F.relu(rows).square() / rows.abs().mean(1, keepdim=True)


def after(rows):
    return F.rms_norm(rows, rows.shape[1:], eps=0.1)


def unfused_pair(scales=None):
    def function(x, expert_ids, expert_weights, up, down, up_bias, down_bias):
        first = Weight(up, up_bias, scales["up"]) if scales else weight_of("up", up, up_bias)
        last = Weight(down, down_bias, scales["down"]) if scales else weight_of("down", down, down_bias)
        return entries.unfused_experts(x, expert_ids, expert_weights, first, last, between, after)

    def reference(x, expert_ids, expert_weights, up, down, up_bias, down_bias):
        def expert(e, rows):
            return after(F.linear(between(F.linear(rows, up[e], up_bias[e])), down[e], down_bias[e]))

        return torch_routed(x, expert_ids, expert_weights, len(up), expert)

    return function, reference


def unfused_case(form, device):
    case = experts_case(h=32, i=32, device=device, layout="T" if form == "transposed" else "N")
    case = {name: x for name, x in case.items() if not name.startswith("gate")}
    if form == "int8":
        return in_eight_bits(case, torch.int8, (1, None))
    if form == "int4":
        case |= {name: packed(case[name].shape, form, device) for name in ("up", "down")}
    return case, None, in_float64(case)


@not_interpreted
@pytest.mark.parametrize("form", ["wide", "transposed", "int4", "int8"])
def test_experts_with_any_function(form, device):
    case, scales, wide = unfused_case(form, device)
    compare(*unfused_pair(scales), case, wide, *((differentiable(case), 2**14) if scales else ()))


@pytest.mark.parametrize("form", ["wide", "int8"])
def test_experts_with_any_function_compile(form):
    case, scales, _ = unfused_case(form, "cpu")
    function, wanted = unfused_pair(scales)[0], differentiable(case) if scales else None
    torch.testing.assert_close(results_of(compiled(function), case, wanted), results_of(function, case, wanted))


def test_experts_with_any_function_under_autocast_and_with_a_wrong_one():
    case, _, wide = unfused_case("wide", "cpu")
    function, reference = unfused_pair()
    with torch.autocast("cpu"):
        found = results_of(function, case)
    assert found["y"].dtype == torch.bfloat16
    assert_near(found, results_of(reference, wide), torch.bfloat16, slack=2)
    with pytest.raises(ValueError, match=r"the result of the gate has shape \(18, 1\), but must be \(18, 32\)"):
        routed = case["x"], case["expert_ids"], case["expert_weights"]
        entries.unfused_experts(*routed, Weight(case["up"]), Weight(case["down"]), lambda rows: rows[:, :1])
