"""`ragged_matmul`, on every back end."""

import math

import numpy as np
import pytest
import torch
from support.plans import every_plan
from support.ragged_cases import RAGGED_EDGES, Ragged, ragged_reference
from support.tensors import ACTIVATIONS, HALF, INTERPRETED, assert_right, surroundings_intact, whole_numbers

import matmill

F32, I8, I32 = torch.float32, torch.int8, torch.int32
FORMS = ["rows", "sum", "columns"]


def check_every_plan(a, b, **keywords):
    expected = ragged_reference(a, b, **keywords)
    for name, result in every_plan(a, b, **keywords):
        assert_right(result, expected, keywords.get("activation"), name)
        assert surroundings_intact(result), f"{name} wrote outside out"


def natural(form, x=72, y=40, **fields):
    """In the layouts that a layer and its gradients have."""
    return Ragged(form, x, y, "T N N" if form == "sum" else "N T N", **fields)


@pytest.mark.parametrize("edge", RAGGED_EDGES, ids=str)
def test_every_plan_is_exact_and_stays_inside_its_tensors(edge, device):
    a, b, keywords = edge.arguments(device)
    check_every_plan(a, b, **keywords)


@pytest.mark.parametrize(
    ("groups", "tail"), [((0, 0, 0), 5), ((0, 0), 0), ((), 7), ((), 0), ((1,), 0), ((3, 0, 70), 0)], ids=str
)
@pytest.mark.parametrize("form", FORMS)
def test_empty_groups_no_groups_and_one(form, groups, tail, device):
    a, b, keywords = natural(form, groups=groups, tail=tail, bias=form == "rows").arguments(device)
    check_every_plan(a, b, **keywords)
    result = matmill.ragged_matmul(a, b, **keywords | {"out": None})
    assert result.is_contiguous()
    assert torch.equal(result, keywords["out"])


@pytest.mark.parametrize(("x", "y"), [(0, 8), (8, 0), (1, 1)])
@pytest.mark.parametrize("form", FORMS)
def test_other_sizes_of_0_and_1(form, x, y, device):
    a, b, keywords = natural(form, x, y, groups=(2, 0, 3), bias=form == "rows").arguments(device)
    check_every_plan(a, b, **keywords)


@pytest.mark.parametrize("form", FORMS)
def test_nan_stays_in_its_group_and_what_no_group_has_is_not_used(form, device):
    a, b, keywords = natural(form, groups=(5, 3, 0, 70), bias=form == "rows", activation="relu").arguments(device)
    for x in {"rows": [a], "sum": [a.mT, b], "columns": [b.mT]}[form]:
        x[5:8], x[78:] = math.nan, math.inf
    if form != "sum":
        (b if form == "rows" else a)[2] = math.nan
    assert ragged_reference(a, b, **keywords).isnan().float().mean() <= 0.25
    check_every_plan(a, b, **keywords)


@pytest.mark.parametrize("wrong", [(9, 4, 30), (-5, 4, 30), (4, 31, 2**31 - 1), (-(2**31), 0, 7)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_bad_offsets_are_refused_on_the_cpu_and_clamped_on_a_gpu(form, wrong, backend, device):
    a, b, keywords = natural(form, groups=(10, 10, 10), tail=0).arguments(device)
    keywords["offsets"] = offsets = torch.tensor(wrong, dtype=I32, device=device)
    if backend == "cpu":
        with pytest.raises(ValueError, match=r"offsets\[\d\] is -?\d+, but must be from \d+ to 30"):
            matmill.ragged_matmul(a, b, **keywords)
        assert keywords["out"].isnan().all()
        return
    expected = ragged_reference(a, b, offsets.clamp(0, 30).cummax(0).values)
    for name, result in every_plan(a, b, **keywords):
        assert_right(result, expected, label=name)
        assert surroundings_intact(result)


def test_strided_offsets_shared_weights_and_an_out_that_is_an_input(device):
    a, b = whole_numbers((4, 8), HALF, device), whole_numbers((8, 8), HALF, device).expand(4, 8, 8)
    offsets, bias = torch.tensor([0, -1, 3, -1, 3, -1, 4, -1], dtype=I32, device=device)[::2], a.clone()
    for out in (bias, a):
        expected = ragged_reference(a, b, offsets, bias)
        assert matmill.ragged_matmul(a, b, offsets, bias=bias, out=out) is out
        assert_right(out, expected)


def test_a_ragged_sum_takes_a_scale_for_each_group(device):
    a, b, keywords = natural("sum", groups=(3, 0, 9), dtype=I8, out_dtype=F32).arguments(device)
    a_scale = torch.tensor([0.5, math.inf, 4.0], device=device).view(3, 1, 1)  # as if worked out from no rows
    for name, result in every_plan(a, b, a_scale=a_scale, **keywords):
        assert_right(result, (ragged_reference(a, b, **keywords) * a_scale).nan_to_num(0), label=name)


def test_numpy_arrays():
    a, b, keywords = natural("rows", dtype=F32, bias=True).arguments("cpu")
    result = matmill.ragged_matmul(a.numpy(), b.numpy(), keywords["offsets"].numpy(), bias=keywords["bias"].numpy())
    assert np.array_equal(result, ragged_reference(a, b, **keywords))


# Each changes a good call of (6, 4) by (2, 4, 5), given a function that makes tensors.
REFUSALS = [
    (TypeError, "offsets has dtype torch.bool, but must be a Tensor of integers", lambda t: {"offsets": t(2).bool()}),
    (TypeError, "offsets is a list", lambda t: {"offsets": [3, 6]}),
    (TypeError, "offsets is a NoneType", lambda t: {"offsets": None}),
    (ValueError, r"offsets has shape \(1, 2\)", lambda t: {"offsets": t(1, 2).int()}),
    (ValueError, r"b has shape \(3, 4, 5\) and offsets has shape \(2,\)", lambda t: {"b": t(3, 4, 5)}),
    (ValueError, r"they must be \(T, K\) and \(G, K, N\)", lambda t: {"a": t(2, 6, 4)}),
    (ValueError, r"a has shape \(6, 3\) and b has shape \(2, 4, 5\)", lambda t: {"a": t(6, 3)}),
    (ValueError, r"bias has shape \(5,\), but needs a row for each group: \(2, 5\)", lambda t: {"bias": t(5)}),
    (ValueError, "only .* takes a bias", lambda t: {"b": t(4, 5), "bias": t(2, 5)}),
    (ValueError, r"out has shape \(6, 5\), but must have .* \(2, 6, 5\)", lambda t: {"b": t(4, 5)}),
    (TypeError, "a has dtype float32 and b has dtype float64", lambda t: {"b": t(2, 4, 5).double()}),
    (
        ValueError,
        r"b_scale has shape \(3, 1, 5\), whose batch dimensions do not broadcast to \(2,\)",
        lambda t: {"a": t(6, 4).to(I8), "b": t(2, 4, 5).to(I8), "b_scale": t(3, 1, 5)},
    ),
    (
        ValueError,
        "the groups would cut its blocks",
        lambda t: {"a": t(6, 256).to(I8), "b": t(256, 5).to(I8), "a_scale": t(6, 2)},
    ),
    (NotImplementedError, "a needs a gradient, which a call with out", lambda t: {"a": t(6, 4).requires_grad_()}),
]


@pytest.mark.parametrize(("error", "message", "change"), REFUSALS, ids=range(len(REFUSALS)))
def test_refusals(error, message, change, device):
    def tensor(*shape):
        return torch.ones(shape, device=device)

    arguments = {"a": tensor(6, 4), "b": tensor(2, 4, 5), "offsets": tensor(2).int(), "out": tensor(6, 5)}
    with pytest.raises(error, match=message):
        matmill.ragged_matmul(**arguments | change(tensor))
    assert (arguments["out"] == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "triton"], indirect=True)
@pytest.mark.parametrize("form", FORMS)
def test_a_graph_replays_with_new_offsets(form, backend):
    a, b, keywords = natural(form, 264, 136, groups=(100, 200, 300)).arguments("cuda")
    offsets, graph = keywords["offsets"], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which also shows that nothing synchronises
        for _ in range(3):
            result = matmill.ragged_matmul(a, b, offsets)
    for ends in ([1, 2, 609], [0, 0, 0], [400, 400, 517]):
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        assert_right(result, ragged_reference(a, b, offsets))


def leaves(form, dtype, device, groups=(3, 0, 4), x=5, y=6):
    a, b, keywords = natural(form, x, y, groups=groups, tail=2, dtype=dtype, bias=form == "rows").arguments(device)
    tensors = [each.clone().requires_grad_() for each in (a, b, keywords.get("bias")) if each is not None]
    return tensors, keywords["offsets"]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("form", FORMS)
def test_first_and_second_derivatives(form, activation):
    tensors, offsets = leaves(form, torch.float64, "cpu")
    tensors = [torch.randn_like(x).requires_grad_() for x in tensors]

    def function(a, b, bias=None):
        return matmill.ragged_matmul(a, b, offsets, bias=bias, activation=activation)

    assert torch.autograd.gradcheck(function, tensors)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize("form", FORMS)
def test_gradients_are_exact_and_laid_out_like_their_operands(form, device):
    tensors, offsets = leaves(form, HALF, device, *([] if INTERPRETED else [(70, 0, 131), 136, 72]))
    wide = [x.detach().double().requires_grad_() for x in tensors]
    result = matmill.ragged_matmul(*tensors[:2], offsets, bias=(*tensors, None)[2], activation="relu")
    gradient = whole_numbers(result.shape, HALF, device)
    expected = torch.autograd.grad(
        ragged_reference(*wide[:2], offsets, (*wide, None)[2], "relu"), wide, gradient.double()
    )
    for x, ours, theirs in zip(tensors, torch.autograd.grad(result, tensors, gradient), expected, strict=True):
        assert_right(ours, theirs)
        assert ours.stride() == x.stride()


def test_autocast_keeps_float32_parameters(device):
    (a, b, bias), offsets = leaves("rows", F32, device)
    with torch.autocast(device.type, HALF):
        result = matmill.ragged_matmul(a, b, offsets, bias=bias)
        result.sum().backward()
    assert (result.dtype, b.grad.dtype) == (HALF, F32)
    assert bias.grad[:, 0].tolist() == [3, 0, 4]


def test_a_quantized_operand_has_no_gradient_but_its_bias_has():
    a, b, keywords = natural("rows", groups=(3, 4), dtype=I8, out_dtype=F32, scales="row row", bias=True).arguments(
        "cpu"
    )
    keywords["out"], bias = None, keywords["bias"].clone().requires_grad_()
    matmill.ragged_matmul(a, b, **keywords | {"bias": bias}, out_dtype=F32).sum().backward()
    assert bias.grad[:, 0].tolist() == [3, 4]
    with pytest.raises(NotImplementedError, match="a_scale needs a gradient"):
        matmill.ragged_matmul(
            a, b, **keywords | {"a_scale": keywords["a_scale"].clone().requires_grad_()}, out_dtype=F32
        )


@pytest.mark.parametrize("form", FORMS)
def test_the_operator_passes_opcheck(form):
    tensors, offsets = leaves(form, F32, "cpu")
    results = torch.library.opcheck(
        torch.ops.matmill.ragged_matmul.default, (*tensors[:2], offsets, (*tensors, None)[2], None, None, "silu")
    )
    assert set(results.values()) == {"SUCCESS"}


def test_compile_export_and_meta_tensors():
    class Layer(torch.nn.Module):
        def forward(self, a, b, offsets, bias):
            return matmill.ragged_matmul(a, b, offsets, bias=bias, activation="gelu") * 2

    compiled = torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")
    for groups in ((3, 0, 4), (9, 1, 1)):
        (a, b, bias), offsets = leaves("rows", F32, "cpu", groups)
        arguments = (a, b, offsets, bias)
        torch.testing.assert_close(
            *(torch.autograd.grad(f(*arguments).sum(), (a, b, bias)) for f in (compiled, Layer()))
        )
    assert torch.equal(torch.export.export(Layer(), arguments).module()(*arguments), Layer()(*arguments))
    assert Layer()(*(x.to("meta") for x in arguments)).shape == (13, 5)


def test_what_the_operator_cannot_take_is_refused():
    (a, b, bias), offsets = leaves("rows", F32, "cpu")
    with pytest.raises(ValueError, match="bias is on meta"):
        matmill.ragged_matmul(a, b, offsets, bias=bias.to("meta"))
    with pytest.raises(ValueError, match="one matrix and one offset"):
        matmill.ragged_matmul(*(x.to("meta") for x in (a, b, offsets[1:])))


def test_compile_takes_arrays_and_out():
    a, b, keywords = natural("rows", dtype=F32).arguments("cpu")
    offsets, expected = keywords["offsets"], ragged_reference(a, b, **keywords)
    on_arrays = torch.compile(lambda *arrays: matmill.ragged_matmul(*arrays), backend="eager")
    assert np.array_equal(on_arrays(a.numpy(), b.numpy(), offsets.numpy()), expected)
    assert_right(torch.compile(lambda a: matmill.ragged_matmul(a, b, **keywords) + 1, backend="eager")(a), expected + 1)


@pytest.mark.parametrize("dtype", ["int64", "int16", "uint8", "uint32", "uint64"])
def test_offsets_of_any_integer_type(dtype, device):
    a, b, keywords = natural("rows", groups=(2, 0, 70)).arguments(device)
    ends = keywords["offsets"]
    expected = matmill.ragged_matmul(a, b, ends)
    assert torch.equal(matmill.ragged_matmul(a, b, ends.to(getattr(torch, dtype))), expected)
    arrays = (a.float().cpu().numpy(), b.float().cpu().numpy(), ends.cpu().numpy().astype(dtype))
    with matmill.options(backend="cpu"):
        assert torch.equal(torch.from_numpy(matmill.ragged_matmul(*arrays)).to(expected), expected)


def test_an_offset_past_int32_does_not_wrap_around():
    for kind in (torch.as_tensor, torch.Tensor.numpy):
        arrays = map(kind, (torch.ones(4, 2), torch.ones(2, 2, 2), torch.tensor([1, 2**32 + 3])))
        with pytest.raises(ValueError, match="offsets"):
            matmill.ragged_matmul(*arrays)
    with pytest.raises(ValueError, match="an operand has a longer axis"):
        matmill.ragged_matmul(torch.ones(1, 1).expand(2**31, 1), torch.ones(1, 1, 1), torch.tensor([2**31]))


def test_the_offsets_of_cumsum_compile_and_train():
    def function(a, b, counts):
        return matmill.ragged_matmul(a, b, counts.cumsum(0))

    a, b = torch.ones(4, 2, requires_grad=True), torch.arange(2.0).view(2, 1, 1).expand(2, 2, 3)
    torch.compile(function, fullgraph=True, backend="aot_eager")(a, b, torch.tensor([1, 3])).sum().backward()
    assert a.grad[:, 0].tolist() == [0, 3, 3, 3]
