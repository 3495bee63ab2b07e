"""The operators: opcheck, tensors without data, transforms, tracing, subclasses, and the formats that graphs store."""

import functools
import io
import itertools
import subprocess
import sys

import pytest
import torch
from support import STORED_FILES
from support.operator_cases import leaves, torch_linear, torch_matmul, with_gradients
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import matmill

F32, I8, I32, FP8 = torch.float32, torch.int8, torch.int32, torch.float8_e4m3fn
OPERATORS = torch.ops.matmill


class Everything(torch.nn.Module):
    """Calls each operator. `data/operators-v1.pt2` is this module, as torch 2.11 exported it."""

    def forward(self, x, weight, bias, ends):
        with matmill.options(batch_invariant=True, sm_limit=100):
            hidden = matmill.linear(x, weight, bias, activation="gelu")
        dense = matmill.matmul(hidden, weight, c=x, alpha=0.5, beta=2)
        (listed,) = matmill.grouped_matmul([x], [weight.mT], bias=[bias], activation="relu")
        ragged = matmill.ragged_matmul(x, weight.mT.expand(2, -1, -1), ends, bias=bias.expand(2, -1))
        q, scale = matmill.quantize(x.detach(), I8)
        scaled = matmill.linear(q, q[:1], x_scale=scale, out_dtype=F32)
        return torch.cat([dense, listed, ragged, scaled], 1)


def inputs(rows=6, device="cpu", dtype=F32):
    ends = torch.tensor([1, 3], dtype=I32, device=device)
    return (*leaves((rows, 16), (24, 16), (24,), dtype=dtype, device=device), ends)


def exported():
    return torch.export.export(Everything(), inputs(), dynamic_shapes=({0: Dim("rows", min=3)}, None, None, None))


@pytest.mark.parametrize("file", ["operators-v1.txt", "packed-operators-v1.txt", "fused-operators-v1.txt"])
def test_the_schemas_that_exported_graphs_store_only_grow(file):
    for stored in (STORED_FILES / file).read_text().splitlines():
        arguments, result = stored.split(") -> ")
        now = str(getattr(OPERATORS, stored.split("(")[0].removeprefix("matmill::")).default._schema)
        assert now.startswith(arguments) and now.endswith(result)
        assert all("=" in added for added in now.split(") -> ")[0].removeprefix(arguments).split(",")[1:])


@pytest.mark.parametrize("source", ["stored", "new", "decomposed"])
def test_an_exported_graph_loads_and_trains(source):
    file = STORED_FILES / "operators-v1.pt2"
    if source != "stored":
        torch.export.save(exported() if source == "new" else exported().run_decompositions(), file := io.BytesIO())
        file.seek(0)
    program, arguments = torch.export.load(file), inputs(9)
    if source == "decomposed":  # which drops detach()
        arguments = (arguments[0].detach(), *arguments[1:])
    assert_close(with_gradients(program.module(), *arguments), with_gradients(Everything(), *arguments), rtol=0, atol=0)
    calls = [node for node in program.graph.nodes if node.target is OPERATORS.matmul.default]
    assert [node.args[-2:] == (True, 100) for node in calls] == [True, False, False]


@pytest.mark.parametrize("case", ["dense", "vector", "scaled", "grouped", "quantize"])
def test_opcheck(case):
    a, b, c, bias = leaves((2, 3, 4), (5, 4), (3, 1), (5,), dtype=F32)
    q, scale = matmill.quantize(b.detach(), I8)
    operator, arguments = {
        "dense": (OPERATORS.matmul, (a, b, c, bias, None, None, 0.5, 2.0, "gelu", None, True, "cpu", False, True, 3)),
        "vector": (OPERATORS.matmul, (bias, b)),
        "scaled": (OPERATORS.matmul, (q, q.mT, None, bias, scale, scale.mT)),
        "grouped": (OPERATORS.grouped_matmul, ([b, c], [b.detach().mT, c.detach().mT], [], [bias, c], [], [])),
        "quantize": (OPERATORS.quantize, (a.detach(), I8, 128, 128)),
    }[case]
    assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_meta_and_fake_tensors_get_the_real_results_and_errors():
    def described(tensors):
        return [(x.shape, x.stride(), x.dtype) for x in tensors]

    real, mode = inputs(), FakeTensorMode()
    expected = described(with_gradients(Everything(), *real))
    meta = [x.detach().to("meta").requires_grad_(x.requires_grad) for x in real]
    assert described(with_gradients(Everything(), *meta)) == expected
    with mode:
        assert described(with_gradients(Everything(), *map(mode.from_tensor, real))) == expected
    x, weight = (each.detach() for each in meta[:2])
    assert [matmill.linear(x.to(t), weight.to(t)).dtype for t in (I8, FP8)] == [I32, torch.bfloat16]
    for error, message, call in [
        (ValueError, r"x has shape \(6, 16\) and weight has shape \(16, 24\)", lambda: matmill.linear(x, weight.mT)),
        (ValueError, "x is on meta and weight is on cpu", lambda: matmill.linear(x, real[1])),
        (ValueError, r"out has shape \(6, 16\) on meta, but must", lambda: matmill.linear(x, weight, out=x)),
        (ValueError, "activation is 'tanh'", lambda: matmill.linear(x, weight, activation="tanh")),
        (ValueError, r"problem 1: a has shape \(16,\)", lambda: matmill.grouped_matmul([x, x[0]], [weight.mT] * 2)),
        (TypeError, "a has dtype torch.int64", lambda: matmill.matmul(x.long(), weight.mT.long())),
        (TypeError, "bias is a float", lambda: matmill.linear(x, weight, 1.0)),
        (TypeError, "b is a NoneType", lambda: matmill.matmul(x, None)),
        (TypeError, "dtype is torch.float32", lambda: matmill.quantize(x, F32)),
    ]:
        with pytest.raises(error, match=message):
            call()


def looped(function, dims, tensors):
    samples = [[x if dim is None else x.select(dim, i) for x, dim in zip(tensors, dims, strict=True)] for i in range(2)]
    return torch.stack([function(*sample) for sample in samples])


@pytest.mark.parametrize(
    "shapes",
    [((3, 4), (4, 5), (5,)), ((4,), (3, 4, 5), (3, 1)), ((3, 1, 5, 4), (4,), ()), ((4,), (4,), ())],
    ids=str,
)
def test_vmap_over_any_of_the_tensors(shapes):
    def dense(a, b, bias):
        return matmill.matmul(a, b, c=bias, bias=bias, beta=3, activation="silu")

    def linear(x, b, bias):
        return matmill.linear(x, b.mT if b.dim() > 1 else b, bias)

    for dims in list(itertools.product((None, -1), (None, 0), (None, 0)))[1:]:
        tensors = leaves(*({None: s, 0: (2, *s), -1: (*s, 2)}[dim] for s, dim in zip(shapes, dims, strict=True)))
        for function in (dense, linear):
            expected = with_gradients(lambda *x, f=function, dims=dims: looped(f, dims, x), *tensors)
            assert_close(with_gradients(torch.vmap(function, dims), *tensors), expected)


def test_vmap_of_grouped_and_quantized_products():
    x, weight, bias, ends = inputs()
    for dims, tensors in [
        ((0, None, None, None), (torch.stack([x, x + 1]), weight, bias, ends)),
        ((None, 2, None, 0), (x, torch.stack([weight, weight + 1], 2), bias, torch.stack([ends, ends + 2]))),
    ]:
        assert_close(torch.vmap(Everything(), dims)(*tensors), looped(Everything(), dims, tensors))
    assert torch.vmap(Everything(), (0, None, None, None))(x.expand(0, -1, -1), weight, bias, ends).shape == (0, 6, 65)

    def vectors(row, column):
        (a, a_scale), (b, b_scale) = matmill.quantize(row, I8, (1, 128)), matmill.quantize(column, I8, (1, 128))
        return matmill.matmul(a, b, a_scale=a_scale, b_scale=b_scale, out_dtype=F32)

    tensors = torch.randn(2, 300), torch.randn(300, 2)
    assert_close(torch.vmap(vectors, (0, 1))(*tensors), looped(vectors, (0, 1), tensors))


TRANSFORMS = {
    "grad": lambda f, x: func.grad(lambda x: f(x).sum())(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](f(x)),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "per-sample gradients": lambda f, x: torch.vmap(func.grad(lambda x: f(x).sum()))(torch.stack([x, -x])),
    "hessian": lambda f, x: func.hessian(f)(x),
    "jacfwd of jacfwd": lambda f, x: func.jacfwd(func.jacfwd(f))(x),
    "jacrev of jacfwd": lambda f, x: func.jacrev(func.jacfwd(f))(x),
    "jacrev of jacrev": lambda f, x: func.jacrev(func.jacrev(f))(x),
    "jvp without reverse mode": lambda f, x: torch.no_grad()(func.hessian(f))(x),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "vectorised jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", ["dense", "grouped", "ragged"])
def test_torch_func(kind, transform):
    keywords, ends = {"activation": "silu"}, torch.tensor([2], dtype=I32)
    ours = {
        "dense": lambda x: matmill.matmul(x, x, bias=x[0], **keywords),
        "grouped": lambda x: matmill.grouped_matmul([x, x], [x.detach(), x], bias=[x[1], x[0]], **keywords)[1],
        "ragged": lambda x: matmill.ragged_matmul(x, x[None], ends, bias=x[:1], **keywords),
    }[kind]
    x = torch.randn(2, 2, dtype=torch.float64)
    expected = TRANSFORMS[transform](lambda x: torch_matmul(x, x, bias=x[0], **keywords), x)
    assert_close(TRANSFORMS[transform](ours, x), expected)


def test_forward_mode_alone_and_into_out():
    a, b, out = torch.randn(3, 4), torch.randn(4, 5), torch.empty(3, 5)
    with torch.no_grad(), forward_ad.dual_level():
        matmill.matmul(forward_ad.make_dual(a, a.cos()), b, out=out)
        assert_close(tuple(forward_ad.unpack_dual(out)), (a @ b, a.cos() @ b))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["jit", "make_fx", "make_fx before dispatch"])
def test_tracers_record_the_products(tracer):
    if tracer == "jit":
        torch.jit.save(torch.jit.trace(Everything(), inputs()), file := io.BytesIO())
        traced = torch.jit.load(io.BytesIO(file.getvalue()))
    else:
        # Without a table of decompositions, PyTorch 2.14 drops each detach().
        traced = make_fx(Everything(), decomposition_table={}, pre_dispatch=tracer != "make_fx")(*inputs())
    arguments = inputs()
    assert_close(with_gradients(traced, *arguments), with_gradients(Everything(), *arguments))


def test_subclasses_see_the_operator_and_keep_their_type():
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            seen.append(function)
            return super().__torch_function__(function, types, arguments, keywords)

    seen, (x, weight) = [], leaves((3, 4), (5, 4))
    result = matmill.linear(x.as_subclass(Logged), weight)
    assert type(result) is Logged and OPERATORS.matmul.default in seen
    assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (result, torch_linear(x, weight))))
    pair = matmill.linear(TwoTensor(x.detach(), -x.detach()), weight)
    assert_close((pair.a, pair.b), (x @ weight.mT, -x @ weight.mT))


def test_the_flop_counter_counts_as_for_torch():
    def count(function, *tensors):
        with FlopCounterMode(display=False) as counter:
            with_gradients(function, *tensors)
        return counter.get_total_flops()

    x, weight = leaves((6, 4), (5, 4))
    for function in (
        matmill.linear,
        lambda x, weight: matmill.grouped_matmul([x], [weight.mT])[0],
        lambda x, weight: matmill.ragged_matmul(x, weight.mT[None], torch.tensor([6], dtype=I32)),
    ):
        assert count(function, x, weight) == count(torch_linear, x, weight) == 3 * 2 * 6 * 5 * 4


def test_importing_and_training_load_nothing_heavy():
    script = """
import sys, torch, matmill
x = torch.ones(2, 2, requires_grad=True)
matmill.linear(x, x, activation="gelu").sum().backward()
assert not sys.modules.keys() & {"torch._dynamo", "torch.distributed.tensor", "triton", "sympy"}
from torch.utils.flop_counter import flop_registry
assert torch.ops.matmill.matmul in flop_registry
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.fixture
def compile():
    torch.compiler.reset()
    return functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def test_one_compiled_graph_serves_every_size(compile):
    def model(x, *others):
        return Everything()(x.flatten(0, 1), *others).sum() + matmill.matmul(x, x.mT, alpha=x.shape[-1] ** -0.5)

    compiled = compile(model, dynamic=True)
    for index, shape in enumerate([(3, 5, 16), (4, 7, 16)]):
        arguments = (*leaves(shape, dtype=F32), *inputs()[1:])
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(with_gradients(compiled, *arguments), with_gradients(model, *arguments))


def test_a_size_that_depends_on_data(compile):
    def model(x, weight):
        return matmill.linear(x[x[:, 0] > 0], weight, weight[:, 0], activation="gelu").sum(0)

    tensors = leaves((9, 4), (5, 4))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(with_gradients(compile(model), *tensors), with_gradients(model, *tensors))


def test_out_and_autocast_in_a_compiled_function(compile):
    def accumulate(a, c, wide):
        with torch.autocast("cpu", torch.bfloat16):
            matmill.matmul(a, a, c=c, out=c)
            return matmill.grouped_matmul([a], [c], out=[wide])[0], matmill.linear(a, c, a[0])

    ours = torch.randn(4, 4), torch.randn(4, 4), torch.empty(4, 4, dtype=torch.float64)
    theirs = tuple(x.clone() for x in ours)
    assert_close((compile(accumulate)(*ours), ours), (accumulate(*theirs), theirs), rtol=0, atol=0)


def test_transforms_in_a_compiled_function(compile):
    def derivatives(product, x):
        def function(x):
            return product(x, x, activation="gelu").sum()

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent
        return tangent, torch.vmap(func.grad(function))(x), func.jvp(function, (x,), (x.sin(),))

    x = torch.randn(2, 3, 3)
    assert_close(compile(derivatives)(matmill.matmul, x), derivatives(torch_matmul, x))


def test_compiled_autograd_runs_the_backward_pass_of_an_eager_call(compile):
    x, weight = leaves((3, 4), (5, 4))
    result = matmill.linear(x, weight, activation="gelu").sum() + matmill.grouped_matmul([x], [weight.mT])[0].sum()
    expected = torch.autograd.grad(result, (x, weight), retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(functools.partial(compile, fullgraph=False)):
        result.backward()
    assert_close((x.grad, weight.grad), expected)


def test_inductor(compile):
    arguments = inputs()[:2]
    compiled = compile(matmill.linear, backend="inductor")
    assert_close(with_gradients(compiled, *arguments), with_gradients(matmill.linear, *arguments), rtol=0, atol=0)


@pytest.mark.gpu
def test_inductor_with_cuda_graphs(compile):
    compiled = compile(Everything(), backend="inductor", mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):  # the second call records, and the later ones replay
        torch.compiler.cudagraph_mark_step_begin()
        arguments = inputs(8, "cuda", torch.float16)
        results = [x.detach().clone() for x in with_gradients(compiled, *arguments)]
        for ours, expected in zip(results, with_gradients(Everything(), *arguments), strict=True):
            assert_close(ours, expected, rtol=0.01, atol=0.5)  # fused float16 gradients are rounded less often
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
