"""The fused layers under autograd: what they keep and overwrite, checkpointing, autocast, and what they refuse."""

import functools

import pytest
import torch
from support.fused_cases import (
    KINDS,
    assert_near,
    assert_same_bits,
    case_of,
    in_float64,
    is_float,
    packed,
    public_or_block,
    reference_of,
    results_of,
)
from support.operator_cases import DEVICES
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import matmill
from matmill._call import runtime

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
pytestmark = pytest.mark.parametrize("kind", KINDS)


def trainable(case):
    return {name: x.detach().requires_grad_(is_float(x)) for name, x in case.items()}


def leaves_of(case):
    return [x for x in case.values() if x.requires_grad]


def test_gradcheck(kind):
    case = trainable(case_of(kind, F64, h=3, i=2, tokens=4))
    names = [name for name, x in case.items() if x.requires_grad]

    def layer(*values):
        return public_or_block(kind)(**case | dict(zip(names, values, strict=True)))

    assert torch.autograd.gradcheck(layer, leaves_of(case), fast_mode=True)


def test_a_retained_graph_gives_the_same_gradients_again(kind):
    case = trainable(case_of(kind))
    y = public_or_block(kind)(**case).mul_(2).sum()  # the result is no view, and nothing keeps it
    first, second, last = (torch.autograd.grad(y, leaves_of(case), retain_graph=keeps) for keeps in (True, True, False))
    assert_same_bits((second, last), (first, first))
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(y, leaves_of(case))


@pytest.mark.parametrize("form", ["kept", "in NumPy", "transposed"])
def test_slopes_that_a_hook_holds_are_left_alone(kind, form):
    case, held = case_of(kind), []

    def pack(x):
        if x.shape[1:] == (2, 16):
            x = x.detach().mT.contiguous().mT if form == "transposed" else x.detach()
            held.extend([x.clone(), x.numpy().copy() if form == "in NumPy" else x])
            return held[1]
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, torch.as_tensor):
        found = results_of(public_or_block(kind), case)
    assert_same_bits(found, results_of(public_or_block(kind), case))
    assert torch.equal(held[0].view(torch.int32), torch.as_tensor(held[1]).view(torch.int32))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_last_backward_pass_allocates_no_second_slopes(kind, checkpointed):
    case, layer = trainable(case_of(kind, h=8, i=50, tokens=5)), public_or_block(kind)

    def allocations(**keywords):
        y = (checkpoint(layer, **case, use_reentrant=False) if checkpointed else layer(**case)).sum()
        with torch.profiler.profile(profile_memory=True) as profile:
            y.backward(**keywords)
        sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return sizes.count(10 * 2 * 50 * 4)

    assert allocations(retain_graph=True) == allocations() + 1


def test_it_keeps_no_more_than_it_needs(kind):
    def saved_shapes(case):
        shapes, given = [], {x.data_ptr() for name, x in case.items() if name != "x" and isinstance(x, torch.Tensor)}

        def pack(x):
            if x.is_floating_point() and x.data_ptr() not in given:
                shapes.append(tuple(x.shape))
            return x.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            public_or_block(kind)(**case)
        return shapes

    x, hidden, slopes = {
        "gated_linear": ((2, 5, 24), [], (10, 2, 16)),
        "gated_block": ((2, 5, 24), [(2, 5, 16)], (10, 2, 16)),
        "experts": ((9, 24), [(18, 16)], (18, 2, 16)),
    }[kind]
    case = case_of(kind)
    assert saved_shapes(trainable(case)) == [x, *hidden, slopes]
    assert saved_shapes(case | {"x": case["x"].requires_grad_()}) == [*(hidden if kind == "experts" else []), slopes]


def test_a_view_has_its_own_gradient(kind):
    case = case_of(kind)
    joined = torch.cat([case["gate"], case["up"]], -2).requires_grad_()
    gate, up = joined.chunk(2, -2)
    of_up, of_joined = torch.autograd.grad(public_or_block(kind)(**case | {"gate": gate, "up": up}).sum(), (up, joined))
    assert torch.equal(of_up, of_joined[..., 16:, :])


@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "selective"])
def test_checkpointing(kind, way):
    def policy(ctx, operator, *arguments, **keywords):
        return (
            CheckpointPolicy.MUST_SAVE if operator.name() == f"matmill::{kind}" else CheckpointPolicy.PREFER_RECOMPUTE
        )

    keywords = {"use_reentrant": way == "reentrant"}
    if way == "selective":
        keywords["context_fn"] = functools.partial(create_selective_checkpoint_contexts, policy)
    plain, layer = trainable(case_of(kind)), public_or_block(kind)
    case = trainable(plain)
    layer(**plain).sin().sum().backward()
    y = checkpoint(lambda *values: layer(**dict(zip(case, values, strict=True))).sin(), *case.values(), **keywords)
    y.sum().backward()
    assert_same_bits([x.grad for x in leaves_of(case)], [x.grad for x in leaves_of(plain)])


@pytest.mark.parametrize("device", DEVICES)
def test_autocast(kind, device):
    case = case_of(kind, F32, device)
    case["gate_bias"] = case["gate_bias"].half()
    with torch.autocast(device, BF16):
        found, without = results_of(public_or_block(kind), case), public_or_block(kind)(**case)
    assert found["y"].dtype == without.dtype == BF16
    assert all(x.dtype == case[name].dtype for name, x in found.items() if name != "y")
    assert_near(found, results_of(reference_of(kind), in_float64(case)), BF16)
    with torch.autocast(device, BF16):
        assert public_or_block(kind)(**case_of(kind, F64, device)).dtype == F64


def test_autocast_leaves_a_packed_weight_alone(kind):
    case = case_of(kind)
    case |= {name: packed(case[name].shape, "nf4", "cpu", scale_dtype=F32) for name in ("gate", "up")}
    with torch.autocast("cpu", BF16):
        found = results_of(public_or_block(kind), case)
    assert_near(found, results_of(reference_of(kind), in_float64(case)), BF16)


def test_the_options_of_the_call_hold_in_its_backward_pass(kind, monkeypatch):
    case, seen, multiply = trainable(case_of(kind)), set(), runtime.multiply
    monkeypatch.setattr(runtime, "multiply", lambda call: seen.add(call.options) or multiply(call))
    with matmill.options(backend="cpu", batch_invariant=True, sm_limit=7):
        y = public_or_block(kind)(**case)
    y.sum().backward()
    assert seen == {("cpu", None, True, 7)}


def test_a_second_derivative_is_refused(kind):
    whole = case_of(kind)
    for name in (name for name, x in whole.items() if is_float(x) and name != "down_bias"):
        case = whole | {name: whole[name].detach().requires_grad_()}
        (gradient,) = torch.autograd.grad(public_or_block(kind)(**case).sum(), case[name], create_graph=True)
        with pytest.raises(NotImplementedError, match="only first derivatives"):
            torch.autograd.grad(gradient.sum() + case[name].sum(), case[name])


def test_a_tangent_is_refused(kind):
    case, layer = case_of(kind), public_or_block(kind)
    with forward_ad.dual_level():
        assert_same_bits(layer(**case), layer(**case))
        for name in (name for name, x in case.items() if is_float(x)):
            with pytest.raises(NotImplementedError, match="no forward-mode derivatives"), torch.no_grad():
                layer(**case | {name: forward_ad.make_dual(case[name].contiguous(), torch.ones_like(case[name]))})
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        func.jvp(lambda x: layer(**case | {"x": x}), (case["x"].clone(),), (case["x"].clone(),))


def test_grad_vmap_and_jacrev(kind):
    case = case_of(kind, F64, h=3, i=2, tokens=2)

    def transformed(layer):
        def of_x_and_gate(x, gate):
            return layer(**case | {"x": x, "gate": gate})

        each = func.vmap(func.grad(lambda x, gate: of_x_and_gate(x, gate).sin().sum(), (0, 1)), (0, None))
        jacobians = func.jacrev(of_x_and_gate, (0, 1))(case["x"], case["gate"])
        return each(torch.stack([case["x"], -case["x"]]), case["gate"]), jacobians

    torch.testing.assert_close(transformed(public_or_block(kind)), transformed(reference_of(kind)))
    none = func.vmap(lambda x: public_or_block(kind)(**case | {"x": x}))(case["x"][None][:0])
    assert none.shape == (0, *reference_of(kind)(**case).shape)


def test_a_vectorized_jacobian(kind):
    case = case_of(kind, F64, h=3, i=2, tokens=2)
    names = [name for name, x in case.items() if is_float(x)]

    def jacobian(layer, vectorize):
        def of_floats(*floats):
            return layer(**case | dict(zip(names, floats, strict=True)))

        return torch.autograd.functional.jacobian(of_floats, tuple(map(case.get, names)), vectorize=vectorize)

    torch.testing.assert_close(jacobian(public_or_block(kind), True), jacobian(reference_of(kind), False))


@pytest.mark.parametrize("name", ["gate", "up_bias"])
def test_one_of_a_pair_may_be_lazily_negated(kind, name):
    case = case_of(kind)
    negated = torch._neg_view(case[name])
    found, expected = (results_of(public_or_block(kind), case | {name: x}) for x in (negated, negated.resolve_neg()))
    torch.testing.assert_close(found, expected)
