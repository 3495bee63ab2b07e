"""Gradients of `matmul`, `linear` and `grouped_matmul`, and autocast."""

import functools
import weakref

import pytest
import torch
from support.operator_cases import ACTIVATIONS, DEVICES, leaves, torch_linear, torch_matmul, with_gradients
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import matmill

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
SHAPES = [  # of a, b, c and bias
    ((3, 4), (4, 5), (3, 5), (5,)),
    ((2, 3, 4), (4, 5), (3, 1), (2, 1, 5)),
    ((3, 4), (2, 4, 5), (), (1,)),
    ((2, 3, 4), (2, 4, 5), (2, 3, 5), (5,)),
    ((2, 1, 3, 4), (3, 4, 2), (3, 1, 2), (2,)),
    ((1, 2, 3, 2), (3, 1, 2, 2), (1,), (3, 2)),
    ((4,), (4, 5), (5,), ()),
    ((3, 4), (4,), (3,), (1,)),
    ((4,), (2, 4, 5), (2, 1), (5,)),
    ((2, 3, 4), (4,), (2, 3), (3,)),
    ((4,), (4,), (), ()),
    ((1, 1), (1, 1), (1, 1), (1,)),
    ((3, 0), (0, 5), (3, 5), (5,)),
    ((0, 3, 4), (4, 5), (3, 5), (5,)),
    ((0, 3, 4), (1, 4, 5), (1, 1, 5), (5,)),
]


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


def full(function, activation):
    return lambda a, b, c, bias: function(a, b, c=c, bias=bias, alpha=0.5, beta=-2, activation=activation)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_gradients_of_every_shape_and_of_each_tensor_alone(shapes):
    tensors = leaves(*shapes)
    for needed in (range(4), [0], [1], [2], [3]):
        given = [x if index in needed else x.detach() for index, x in enumerate(tensors)]
        for activation in (None, "gelu"):
            assert_close(*(with_gradients(full(f, activation), *given) for f in (matmill.matmul, torch_matmul)))
        given[1] = given[1].mT if given[1].dim() > 1 else given[1]
        if needed != [2]:
            assert_close(*(with_gradients(f, *given[:2], given[3]) for f in (matmill.linear, torch_linear)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shapes", [SHAPES[1], SHAPES[4], SHAPES[8]], ids=str)
def test_first_and_second_derivatives_in_both_modes(shapes, activation):
    tensors, function = leaves(*shapes), full(matmill.matmul, activation)
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(function, tensors, check_forward_ad=True, check_batched_forward_grad=True, **checks)
    assert gradgradcheck(function, tensors, check_fwd_over_rev=True, **checks)
    x, weight, _, bias = tensors
    linear = functools.partial(matmill.linear, activation=activation)
    assert gradgradcheck(linear, (x, weight.mT, bias), fast_mode=True)


def whole(*shape, dtype, device):
    return torch.randint(-2, 3, shape, device=device).to(dtype).requires_grad_()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "out_dtype", "where"),
    [(F16, None, "cpu"), (BF16, None, "cpu"), (BF16, F32, "cpu"), (F32, F16, "cpu")]
    + [pytest.param(BF16, out_dtype, "cuda", marks=pytest.mark.gpu) for out_dtype in (None, F32)],
    ids=str,
)
def test_gradients_are_rounded_once_and_laid_out_like_their_operands(dtype, out_dtype, transposed, where):
    a, b = (
        whole(*batch, y, x, dtype=dtype, device=where).mT
        if transposed
        else whole(*batch, x, y, dtype=dtype, device=where)
        for *batch, x, y in ((3, 136, 72), (72, 200))
    )
    c, bias = whole(136, 200, dtype=out_dtype or dtype, device=where), whole(200, dtype=F32, device=where)
    ours = with_gradients(full(functools.partial(matmill.matmul, out_dtype=out_dtype), "relu"), a, b, c, bias)
    exact = with_gradients(full(torch_matmul, "relu"), *(x.detach().double().requires_grad_() for x in (a, b, c, bias)))
    for x, gradient, expected in zip((a, b, c, bias), ours[1:], exact[1:], strict=True):
        assert_close(gradient, expected.to(x.dtype), rtol=0, atol=0)
        assert gradient.stride() == x.stride()


def test_a_weights_gradient_is_one_folded_product_and_none_is_torchs():
    x, weight = leaves((2, 3, 7, 4), (5, 4))
    gradient = torch.ones(2, 3, 7, 5, dtype=F64)
    result = matmill.linear(x, weight)
    with Log() as log:
        result.backward(gradient)
    work = [(operator, arguments) for operator, arguments in log.calls if not operator.is_view]
    assert [operator for operator, _ in work] == [torch.ops.matmill.matmul.default] * 2
    assert [tuple(each.shape) for each in work[1][1][:2]] == [(5, 42), (42, 4)]


def test_only_what_the_gradients_read_is_kept():
    x, weight, bias = leaves((3, 4), (5, 4), (5,))
    hidden = x * 2
    result, alive = matmill.linear(hidden, weight.detach(), bias), weakref.ref(hidden)
    del hidden
    assert alive() is None
    result.add_(1).sum().backward()
    assert_close(x.grad, 2 * weight.sum(0).expand(3, 4))


def test_a_changed_operand_is_noticed():
    x, weight = leaves((3, 4), (4, 4))
    result = matmill.linear(x, weight)
    with torch.no_grad():
        matmill.matmul(x, weight, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_c_that_is_not_read_has_a_gradient_of_zero():
    a, b, c = leaves((3, 4), (4, 5), (3, 5))
    matmill.matmul(a, b, c=c, beta=0).backward(torch.full_like(c, torch.inf))
    assert not c.grad.any()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_grouped_derivatives(activation):
    tensors = leaves((3, 4), (2, 0), (1, 2), (5, 4), (0, 3), (2, 6), (3, 5), (3,), (), (5,), (2, 1), (6,))

    def function(*x):
        b = [x[3].mT, *x[4:6]]
        return matmill.grouped_matmul(x[:3], b, c=x[6:9], bias=x[9:], alpha=0.5, beta=-2, activation=activation)

    assert gradcheck(lambda *x: tuple(function(*x)), tensors, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(lambda *x: tuple(function(*x)), tensors, fast_mode=True)


@pytest.mark.parametrize("where", DEVICES)
def test_grouped_gradients_of_a_shared_weight_with_results_left_unused(where):
    first, second, unused = (whole(m, 72, dtype=F16, device=where) for m in (8, 136, 16))
    weight = whole(40, 72, dtype=F16, device=where)
    a = [first.detach(), second, unused]  # the first tensor does not show that a gradient is needed
    results = matmill.grouped_matmul(a, [weight.detach().mT, weight.mT, weight.mT])
    with Log() as log:
        (results[0].sum() + results[1].sum()).backward()
    assert [operator for operator, _ in log.calls].count(torch.ops.matmill.grouped_matmul.default) == 2
    assert torch.equal(weight.grad, second.sum(0).expand(40, 72))
    assert torch.equal(second.grad, weight.sum(0).expand(136, 72))
    assert unused.grad is None


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_autocast(dtype, where):
    x, weight, bias = (whole(*shape, dtype=F32, device=where) for shape in ((2, 8, 16), (24, 16), (24,)))
    other = BF16 if dtype == F16 else F16
    with torch.autocast(where, dtype):
        assert_close(*(with_gradients(f, x, weight, bias) for f in (matmill.linear, torch.nn.functional.linear)))
        expected = torch.nn.functional.linear(x, weight, bias)
        with torch.no_grad():
            assert_close(matmill.linear(x.to(other), weight, bias.to(other)), expected)
            assert_close(matmill.grouped_matmul([x[0]], [weight.mT], bias=[bias])[0], expected[0])
            assert_close(torch.ops.matmill.matmul(x, weight.mT, None, bias), expected)
            assert matmill.linear(x.double(), weight.double()).dtype == F64
            assert matmill.linear(x.to(torch.int8), weight.to(torch.int8)).dtype == torch.int32
            third = torch.full((1, 1), 1 / 3, device=where)  # as in torch, `out` keeps autocast away
            assert matmill.matmul(third, torch.ones_like(third), out=torch.empty_like(third)) == third


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "selective"])
def test_checkpointing(how):
    def block(x, first, second):
        return matmill.linear(matmill.linear(x, first, activation="silu"), second, activation="relu")

    keywords = {"use_reentrant": how == "reentrant"}
    if how == "selective":
        keywords["context_fn"] = lambda: create_selective_checkpoint_contexts([torch.ops.matmill.matmul.default])
    tensors = leaves((2, 3, 4), (6, 4), (5, 6))
    checkpoint(block, *tensors, **keywords).sum().backward()
    assert_close([x.grad for x in tensors], list(torch.autograd.grad(block(*tensors).sum(), tensors)))


def test_a_quantized_product_has_gradients_only_for_its_addends():
    (q, scale), bias = matmill.quantize(torch.randn(4, 8), torch.float8_e4m3fn), torch.ones(4, requires_grad=True)
    result = matmill.linear(q, q, bias, x_scale=scale, weight_scale=scale, activation="gelu", out_dtype=F32)
    wide = q.float() * scale
    assert_close(
        *(torch.autograd.grad(y.sum(), bias) for y in (result, torch_linear(wide, wide, bias, activation="gelu")))
    )
    with pytest.raises(NotImplementedError, match="weight needs a gradient, which a quantized product does not"):
        matmill.linear(q, q.clone().requires_grad_())
    with pytest.raises(NotImplementedError, match="b_scale needs a gradient"):
        matmill.grouped_matmul([q], [q.mT], b_scale=[scale.mT.clone().requires_grad_()])
    for integers in (q.to(torch.int8), q.to(torch.int32)):
        with pytest.raises(NotImplementedError, match="bias needs a gradient, which an integer result cannot give"):
            matmill.linear(integers, integers, bias, out_dtype=torch.int8)
    with forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="x_scale has a tangent"):
            matmill.linear(q, q, x_scale=forward_ad.make_dual(scale, scale))
        with pytest.raises(NotImplementedError, match="x has a tangent"):
            matmill.quantize(forward_ad.make_dual(wide, wide), torch.int8)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_sparse_and_nested_tensors_are_refused(needs_gradient):
    weight, rows = torch.ones(4, 4, requires_grad=needs_gradient), [torch.ones(2, 4), torch.ones(3, 4)]
    nested = [torch.nested.nested_tensor(rows, layout=layout) for layout in (torch.strided, torch.jagged)]
    for x in (torch.eye(4).to_sparse(), *nested):
        with pytest.raises(TypeError, match="x has no strided data to read; pass a dense tensor"):
            matmill.linear(x, weight)


@pytest.mark.parametrize("rows", [slice(None), slice(1, None)])
def test_the_zeros_of_autograd_which_have_no_memory_are_zeros(rows):
    a, b = (torch.randn(4, 4, requires_grad=True) for _ in "ab")
    matmill.matmul(a, b).sgn()[rows].sum().backward()
    (zeros,) = torch.autograd.grad(a.sgn().sum(), a)
    assert zeros._is_zerotensor()
    results = [matmill.matmul(zeros[rows], b.detach()), *matmill.grouped_matmul([zeros[rows]], [b.detach()])]
    assert all(torch.equal(x, torch.zeros(x.shape)) for x in (a.grad, b.grad, *results))


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("function", ["dense", "grouped", "ragged"])
def test_a_sum_that_overflows_float16_before_its_activation_has_a_slope(function, activation):
    """The sum is -160,000 in the first column and 160,000 in the second."""
    ends = torch.tensor([1], dtype=torch.int32)
    multiply = {
        "dense": lambda a, b: matmill.matmul(a, b, activation=activation),
        "grouped": lambda a, b: matmill.grouped_matmul([a], [b], activation=activation)[0],
        "ragged": lambda a, b: matmill.ragged_matmul(a, b[None], ends, activation=activation),
    }[function]
    a, b = torch.full((1, 4), -200.0).half(), torch.tensor([[200.0, -200.0]] * 4).half()
    result, pull_back = torch.func.vjp(multiply, a, b)
    of_a, of_b = pull_back(torch.ones_like(result))
    assert of_a.tolist() == [[-200] * 4] and of_b.tolist() == [[0, -200]] * 4
    assert torch.func.jvp(multiply, (a, b), (a, 0 * b))[1].tolist() == [[0, torch.inf]]
    (of_a,) = torch.autograd.grad(multiply(a.requires_grad_(), b)[0, 0], a, create_graph=True)
    assert not of_a.any() and not torch.autograd.grad(of_a.sum(), a, materialize_grads=True)[0].any()
