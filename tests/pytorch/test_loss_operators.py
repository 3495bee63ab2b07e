"""linear_cross_entropy under autograd, autocast, compilation, export and transforms."""

import functools
import io
from pathlib import Path

import pytest
import torch
from support.loss_cases import inputs, results, unfused
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import matmill
from matmill import linear_cross_entropy as fused

STORED = Path(__file__).parents[1] / "formats/data"
assert_same = functools.partial(assert_close, rtol=0, atol=0)
each_way = pytest.mark.parametrize("reduction", ["mean", "none"])


@each_way
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kept_graph_gives_its_gradients_again(device, reduction, dtype):
    *leaves, target = inputs(dtype=dtype, device=device)
    loss = fused(*leaves[:2], target, bias=leaves[2], reduction=reduction).sum()
    first = torch.autograd.grad(loss * 4, leaves, retain_graph=True)
    assert_same([each * 4 for each in torch.autograd.grad(loss, leaves)], list(first))


@each_way
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reduction, reentrant):
    x, weight, _, target = inputs()
    function = functools.partial(fused, reduction=reduction)
    (checkpoint(function, x, weight, target, use_reentrant=reentrant).sum() * 3).backward()
    assert_same((x.grad, weight.grad), torch.autograd.grad(function(x, weight, target).sum() * 3, (x, weight)))


@each_way
def test_other_derivatives_are_refused(reduction):
    x, weight, _, target = inputs()
    (gradient,) = torch.autograd.grad(fused(x, weight, target, reduction=reduction).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        (gradient.square().sum() + x.sum()).backward()
    with pytest.raises(NotImplementedError, match="forward-mode"), torch.autograd.forward_ad.dual_level():
        fused(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()), weight.detach(), target, reduction=reduction)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_may_be_changed_in_place(device, reduction):
    x, weight, _, target = inputs(device=device)
    loss = fused(x, weight, target, reduction=reduction)
    expected = torch.autograd.grad(loss / 4, (x, weight), retain_graph=True)
    loss /= 4
    assert_same(torch.autograd.grad(loss, (x, weight)), expected)


def test_autocast(device):
    x, weight, bias, target = inputs(dtype=torch.float32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        found = results(fused, x, weight, bias, target)
    narrow = (each.detach().bfloat16().requires_grad_() for each in (x, weight))
    assert_same(found, [each.float() for each in results(fused, *narrow, bias, target)])


def test_the_backward_pass_keeps_the_options():
    x, weight, _, target = inputs()
    with matmill.options(backend="hopper"), pytest.raises(ValueError, match="backend='hopper'"):
        fused(x, weight, target)
    loss = fused(x, weight, target, reduction="none").sum()
    with matmill.options(backend="hopper"):
        loss.backward()
    assert x.grad.any()


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("sum", 3), ("none", 4)])
def test_only_a_loss_for_each_token_takes_a_fourth_product(reduction, products):
    x, weight, _, target = inputs()
    with FlopCounterMode(display=False) as counter:
        fused(x, weight, target, reduction=reduction).sum().backward()
    with FlopCounterMode(display=False) as alone, torch.no_grad():
        fused(x, weight, target, reduction=reduction)
    assert counter.get_total_flops() == products * alone.get_total_flops() == products * 2 * 21 * 24 * 101


@pytest.mark.parametrize(
    ("reduction", "packed", "compiler"),
    [("mean", False, "inductor"), ("sum", True, "aot_eager"), ("none", False, "aot_eager")],
)
def test_one_compiled_graph_serves_every_length(reduction, packed, compiler):
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend=compiler)
    keywords = {"reduction": reduction, "softcap": 5.0, "label_smoothing": 0.1}
    for stance, tokens in (("default", (3, 7)), ("fail_on_recompile", (5, 9))):
        x, weight, bias, target = inputs(tokens, dtype=torch.bfloat16)
        arguments = x, matmill.pack(weight.detach()) if packed else weight, bias, target
        with torch.compiler.set_stance(stance):
            found = results(compiled, *arguments, **keywords)
        assert_same(found, results(fused, *arguments, **keywords))


def test_compiled_under_autocast_and_without_gradients():
    torch.compiler.reset()
    compiled, arguments = torch.compile(fused, fullgraph=True, backend="aot_eager"), inputs()
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(results(compiled, *arguments), results(fused, *arguments))
        with torch.inference_mode():
            assert_same(compiled(*arguments[:2], arguments[3]), fused(*arguments[:2], arguments[3]))


class Losses(torch.nn.Module):
    """`data/loss-operators-v1.pt2` is this module, as torch 2.11 exported it with `exported`."""

    def forward(self, x, weight, bias, target):
        each = fused(x, weight, target, reduction="none", softcap=2.0)
        return each + fused(x, weight, target, bias=bias, label_smoothing=0.25)


def exported(strict=False):
    tokens = {0: torch.export.Dim("tokens")}
    return torch.export.export(Losses(), inputs(), dynamic_shapes=(tokens, None, None, tokens), strict=strict)


@pytest.mark.parametrize("source", ["stored", "strict", "decomposed"])
def test_an_exported_graph_loads_and_trains(source):
    file = STORED / "loss-operators-v1.pt2"
    if source != "stored":
        program = exported(source == "strict")
        torch.export.save(program if source == "strict" else program.run_decompositions(), file := io.BytesIO())
        file.seek(0)
    program, arguments = torch.export.load(file), inputs((4, 7))
    found, expected = (each(*arguments) for each in (program.module(), Losses()))
    assert_same(found, expected)
    assert_same(*(torch.autograd.grad(each.sum(), arguments[:3]) for each in (found, expected)))
    assert sum(node.target is torch.ops.matmill.linear_cross_entropy.default for node in program.graph.nodes) == 2


def test_the_stored_schemas_only_grow():
    for stored in (STORED / "loss-operators-v1.txt").read_text().splitlines():
        arguments, result = stored.split(") -> ")
        now = str(getattr(torch.ops.matmill, stored.split("(")[0].removeprefix("matmill::")).default._schema)
        assert now.startswith(arguments) and now.endswith(result)


@each_way
def test_meta_tensors(reduction):
    found, expected = (results(fused, *inputs(device=each), reduction=reduction) for each in ("meta", "cpu"))
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_gradients_for_each_sample():
    x, weight, _, target = (each.detach() for each in inputs())
    found, expected = (torch.vmap(torch.func.grad(f, 1), (0, None, 0))(x, weight, target) for f in (fused, unfused))
    assert_close(found, expected)


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_over_weights():
    x, weight, _, target = (each.detach() for each in inputs())
    weights = torch.stack([weight, weight / 2], 1)
    found = torch.vmap(torch.func.grad(fused, (0, 1)), (None, 1, None))(x, weights, target)
    for index in range(2):
        assert_close([each[index] for each in found], torch.func.grad(unfused, (0, 1))(x, weights[:, index], target))


@each_way
def test_a_batch_of_gradients(reduction):
    x, weight, _, target = inputs()
    losses = [function(x, weight, target, reduction=reduction) for function in (fused, unfused)]
    batch = torch.randn(2, *losses[0].shape)
    assert_close(*(torch.autograd.grad(loss, (x, weight), batch, is_grads_batched=True) for loss in losses))


def test_gradients_that_a_hook_holds_are_left_alone():
    (x, weight, _, target), held = inputs(), []

    def pack(saved):
        held.append((saved.detach(), saved.detach().clone()))
        return held[-1][0]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        loss = fused(x, weight, target)
    (loss * 3).backward()
    assert held
    assert_same(*zip(*held, strict=True))


def test_the_last_backward_pass_scales_its_gradients_in_place():
    x, weight, _, target = inputs()
    loss = fused(x, weight, target, reduction="sum")
    addresses = [saved.data_ptr() for saved in loss.grad_fn.saved_tensors[:2]]
    assert [each.data_ptr() for each in torch.autograd.grad(loss, (x, weight))] == addresses


def test_a_lazy_gradient(device):
    x, weight, _, target = inputs(dtype=torch.bfloat16, device=device)
    loss, one = fused(x, weight, target, reduction="sum"), torch.ones((), device=device)
    for lazy, plain in ((torch._neg_view(one), -one), (torch._efficientzerotensor((), device=device), 0 * one)):
        assert_same(*(torch.autograd.grad(loss, x, each, retain_graph=True) for each in (lazy, plain)))


@pytest.mark.parametrize(
    ("name", "target", "gradient"),
    [
        ("target", torch.zeros(4, dtype=torch.int32), torch.ones(3, 4)),
        ("target", torch.zeros(2, dtype=torch.int64), torch.ones(3, 4)),
        ("the gradient", torch.zeros(4, dtype=torch.int64), torch.ones(3, 4, dtype=torch.float64)),
        ("the gradient", torch.zeros(4, dtype=torch.int64), torch.ones(3, 2)),
    ],
)
def test_an_inner_operator_refuses_what_its_kernel_would_misread(name, target, gradient):
    tensors = torch.ones(4, 8), torch.ones(5, 8), None, target, None, None, None, None
    with pytest.raises(ValueError, match=f"^{name} .*, but must be"):
        torch.ops.matmill.loss_backward(*tensors, None, 0, 0, -100, 0.0, None, 1.0, 0, 5, [True, True, False], gradient)
