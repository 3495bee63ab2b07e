"""The fused layers in torch's own operators, and their arguments by name."""

import pytest
import torch
import torch.nn.functional as F

import matmill
from matmill._fused import entries
from matmill._fused.layer import ABSENT, Gating, Weight, weight_of
from support.packed_cases import random_codes, relative_rms
from support.tensors import ACTIVATIONS, INTERPRETED, laid_out

CLAMPED = {"limit": 0.75, "alpha": 1.702, "up_offset": 1.0}
BOUNDS = {torch.bfloat16: 2**-6.5, torch.float16: 2**-9.5, torch.float32: 2**-19, torch.float64: 2**-45}
KINDS, SILU = ["gated_linear", "gated_block", "experts"], Gating()
PAIRS = ["separate", "halves", "interleaved"]

not_interpreted = pytest.mark.skipif(INTERPRETED, reason="too long for the interpreter")


def gate_of(g, u, activation="silu", limit=None, alpha=1.0, up_offset=0.0):
    if limit is not None:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    active = ACTIVATIONS[activation](g) if alpha == 1 else ACTIVATIONS[activation](alpha * g) / alpha
    return active * (u + up_offset if up_offset else u)


def torch_gated(x, gate, up, gate_bias=None, up_bias=None, out_dtype=None, **gating):
    return gate_of(F.linear(x, gate, gate_bias), F.linear(x, up, up_bias), **gating)


def torch_routed(x, expert_ids, expert_weights, count, expert):
    """`expert(e, rows)` computes one expert."""
    y = torch.zeros_like(x) + x[:, :0].sum() + expert_weights[:0].sum().to(x.dtype)
    for e in range(count):
        token, choice = torch.where(expert_ids == e)
        y = y.index_add(0, token, (expert(e, x[token]) * expert_weights[token, choice, None]).to(x.dtype))
    return y


def torch_experts(
    x, expert_ids, expert_weights, gate, up, down, gate_bias=None, up_bias=None, down_bias=None, **gating
):
    def expert(e, rows):
        first, second, last = (None if bias is None else bias[e] for bias in (gate_bias, up_bias, down_bias))
        return F.linear(torch_gated(rows, gate[e], up[e], first, second, **gating), down[e], last)

    return torch_routed(x, expert_ids, expert_weights, len(gate), expert)


def random(shape, dtype, device, layout="N", scale=1.0):
    """With NaN all around it."""
    return laid_out(shape, layout, dtype, device, torch.nan).copy_(torch.randn(shape) * scale)


def weight(shape, dtype, device, layout="N"):
    return random(shape, dtype, device, layout, max(shape[-1], 1) ** -0.5)


def cut(joined, pair, axis=-2):
    """A gate's and an up's part."""
    x = joined.movedim(axis, 0)
    parts = (x[0::2], x[1::2]) if pair == "interleaved" else (x[: len(x) // 2], x[len(x) // 2 :])
    return tuple(each.movedim(0, axis) for each in parts)


def gate_and_up(shape, dtype, device, pair, layout):
    if pair == "separate":
        return weight(shape, dtype, device, layout), weight(shape, dtype, device, layout)
    return cut(weight((*shape[:-2], 2 * shape[-2], shape[-1]), dtype, device, layout), pair)


def gated_case(rows=(5,), h=24, i=40, dtype=torch.float32, device="cpu", pair="separate", layout="N", biases=True):
    gate, up = gate_and_up((i, h), dtype, device, pair, layout)
    case = {"x": random((*rows, h), dtype, device), "gate": gate, "up": up}
    return case | {name: random((i,), dtype, device) for name in ("gate_bias", "up_bias") if biases}


def experts_case(
    t=9, k=2, e=3, h=24, i=16, dtype=torch.float32, device="cpu", pair="separate", layout="N", biases=True
):
    """Some ids repeat, and some are skipped."""
    gate, up = gate_and_up((e, i, h), dtype, device, pair, layout)
    ids = torch.randint(0, max(e, 1), (t, k))
    ids.view(-1)[3::7], ids.view(-1)[5::11] = e, -1
    case = {"x": random((t, h), dtype, device), "expert_ids": ids.to(device)}
    case |= {"expert_weights": random((t, k), dtype, device), "gate": gate, "up": up}
    case["down"] = weight((e, h, i), dtype, device, layout)
    sizes = {"gate_bias": i, "up_bias": i, "down_bias": h}
    return case | {name: random((e, size), dtype, device) for name, size in sizes.items() if biases}


def case_of(kind, dtype=torch.float32, device="cpu", joined=None, layout="N", h=24, i=16, tokens=9):
    if kind == "experts":
        case = experts_case(tokens, h=h, i=i, dtype=dtype, device=device, layout=layout)
    else:
        case = gated_case((2, 5), h, i, dtype, device, layout=layout)
    if kind == "gated_block":
        case |= {"down": weight((20, i), dtype, device, layout), "down_bias": random((20,), dtype, device)}
    if joined:
        rows = (*case.pop("up_bias").shape[:-1], 2 * i)
        case |= {"gate": weight((*rows, h), dtype, device, layout), "gate_bias": random(rows, dtype, device)}
        del case["up"]
    return case


def entry_of(kind, gating=SILU, scales=None):
    """With `scales`, by the weights' names, those have 8 bits."""

    def layer(x, expert_ids=None, expert_weights=None, **given):
        def named(name):
            bias = given.get(f"{name}_bias")
            return Weight(given[name], bias, scales[name]) if scales else weight_of(name, given[name], bias)

        gate, up, down = (named(name) if name in given else ABSENT for name in ("gate", "up", "down"))
        if kind == "experts":
            return entries.experts(x, expert_ids, expert_weights, gate, up, down, gating)
        if kind == "gated_block":
            return entries.gated_block(x, gate, up, down, gating)
        return entries.gated_linear(x, gate, up, gating)

    return layer


def reference_of(kind, gating=SILU):
    def layer(**case):
        settings = gating._asdict()
        if joined := settings.pop("joined"):
            case["gate"], case["up"] = cut(case["gate"], joined)
            case["gate_bias"], case["up_bias"] = cut(case["gate_bias"], joined, -1)
        if kind != "gated_block":
            return (torch_experts if kind == "experts" else torch_gated)(**case, **settings)
        down, bias = case.pop("down"), case.pop("down_bias")
        return F.linear(torch_gated(**case, **settings), down, bias)

    return layer


def public_or_block(kind):
    return entry_of(kind) if kind == "gated_block" else getattr(matmill, kind)


def packed(shape, format, device, seed=0, **keywords):
    codes = random_codes(shape, format, seed=seed, **keywords).to(device)
    return matmill.PackedWeight.from_codes(**vars(codes))


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def in_float64(case):
    def wide(x):
        if isinstance(x, matmill.PackedWeight):
            return x.to("cpu").dequantize(torch.float64)
        return x.detach().cpu().double() if is_float(x) else x.cpu()

    return {name: wide(x) for name, x in case.items()}


def results_of(function, case, wanted=None, **settings):
    """The result as "y", and by name the gradients of a sum that weighs its elements differently."""
    wanted = [name for name, x in case.items() if is_float(x)] if wanted is None else wanted
    case = case | {name: case[name].detach().requires_grad_() for name in wanted}
    y = function(**case, **settings)
    if not wanted:
        return {"y": y}
    change = (torch.arange(y.numel(), device=y.device).view(y.shape) * 7 % 11 - 5).to(y.dtype) / 4
    inputs = [case[name] for name in wanted]
    gradients = torch.autograd.grad(y, inputs, change, materialize_grads=function in (torch_gated, torch_experts))
    return {"y": y.detach()} | dict(zip(wanted, gradients, strict=True))


def errors_of(found, expected):
    assert {name: x.shape for name, x in found.items()} == {name: expected[name].shape for name in found}
    return {name: relative_rms(x.cpu(), expected[name]) for name, x in found.items()}


def assert_near(found, expected, dtype, slack=1):
    errors = errors_of(found, expected)
    assert all(error <= BOUNDS[dtype] * slack for error in errors.values()), errors


def check(function, case, wanted=None, slack=1, **settings):
    """Compares with float64, with gradients and without."""
    wanted = [name for name, x in case.items() if is_float(x)] if wanted is None else wanted
    reference = torch_experts if "expert_ids" in case else torch_gated
    expected, dtype = results_of(reference, in_float64(case), wanted, **settings), case["x"].dtype
    found = results_of(function, case, wanted, **settings)
    assert all(found[name].dtype == case[name].dtype for name in wanted)
    assert found["y"].dtype == settings.get("out_dtype", dtype) and found["y"].is_contiguous()
    coarsest = max(dtype, found["y"].dtype, *(found[name].dtype for name in wanted), key=BOUNDS.get)
    assert_near(found, expected, coarsest, slack)
    assert_near(results_of(function, case, [], **settings), expected, coarsest, slack)
    return found


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
