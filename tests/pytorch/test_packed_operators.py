"""Packed weights with gradients, autocast, transforms, compilation and export."""

import functools
import io

import pytest
import torch
from support import STORED_FILES
from support.operator_cases import DEVICES, leaves, torch_matmul, with_gradients
from support.packed_cases import RMS_BOUNDS, random_codes, relative_rms
from support.packed_edges import FORMATS, weight_of
from support.ragged_cases import ragged_reference
from torch import func
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import matmill
from matmill._call import decoding, packed_gradient

F16, BF16, F32, I32 = torch.float16, torch.bfloat16, torch.float32, torch.int32
OPERATORS = torch.ops.matmill
N, K = 12, 161
on_each_device = pytest.mark.parametrize("where", DEVICES)
assert_equal = functools.partial(assert_close, rtol=0, atol=0)


def weight_and_values(shape=(N, K), format="int4", **keywords):
    codes = random_codes(shape, format, **keywords)
    return weight_of(codes), codes.values()


def compare(ours, theirs, tensors, bound=2**-19):
    """The result and the gradients, with those in float64."""
    expected = with_gradients(theirs, *(x.detach().double().requires_grad_() for x in tensors))
    found = with_gradients(ours, *tensors)
    assert [(x.shape, x.dtype) for x in found[1:]] == [(x.shape, x.dtype) for x in tensors]
    for result, wanted in zip(found, expected, strict=True):
        assert relative_rms(result.detach(), wanted.detach()) <= bound


@on_each_device
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_the_gradient_of_the_input(format, dtype, where):
    weight, values = weight_and_values((40, K), format, device=where)
    tensors = leaves((2, 3, K), dtype=dtype, device=where)
    compare(lambda x: matmill.linear(x, weight), lambda x: x @ values.mT, tensors, RMS_BOUNDS[dtype])


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize(
    ("batch", "experts"), [((), ()), ((), (2,)), ((5,), ()), ((5,), (2,)), ((2, 5), (2,)), ((3, 1, 5), (2,))], ids=str
)
def test_gradients_of_batches_and_epilogues(batch, experts, activation):
    weight, values = weight_and_values((*experts, N, K))

    def product(function, b):
        return lambda x, c, bias: function(x, b, c=c, bias=bias, alpha=0.25, beta=-2, activation=activation)

    tensors = leaves((*batch, K), (*batch[-1:], N), (N,), dtype=F32)
    compare(product(matmill.matmul, weight.mT), product(torch_matmul, values.mT), tensors)


@on_each_device
@pytest.mark.parametrize("activation", [None, "silu"])
def test_gradients_of_a_ragged_product(activation, where):
    weight, values = weight_and_values((4, N, K), "nvfp4", device=where)
    ends = torch.tensor([0, 5, 5, 8], device=where)

    def product(function, b):
        return lambda x, bias: function(x, b, ends, bias=bias, activation=activation)

    tensors = leaves((10, K), (4, N), dtype=F32, device=where)
    compare(product(matmill.ragged_matmul, weight.mT), product(ragged_reference, values.mT), tensors)


@on_each_device
@pytest.mark.parametrize("size", [2.0**-24, 2.0**20])
@pytest.mark.parametrize("format", ["int8", "mxfp4", "nvfp4"])
def test_a_float16_gradient_through_a_weight_that_float16_cannot_hold(format, size, where):
    codes = random_codes((40, K), format, scale_dtype=F32, device=where)
    if format == "nvfp4":
        codes.global_scale /= size
    else:
        codes.scales = codes.scales * size if format == "int8" else (codes.scales.float() + (size > 1) * 44 - 24).byte()
    (x,), change = leaves((6, K), dtype=F16, device=where), (torch.randn(6, 40, device=where) * size**-0.5).to(F16)
    (found,) = torch.autograd.grad(matmill.linear(x, weight_of(codes)), x, change)
    assert relative_rms(found.clamp(-6e4, 6e4), (change.double() @ codes.values()).clamp(-6e4, 6e4)) <= RMS_BOUNDS[F16]


@on_each_device
@pytest.mark.parametrize(("format", "dtype"), [("int4", F32), ("int8", F32), ("nvfp4", F16)], ids=str)
def test_the_backward_pass_dequantizes_a_bounded_piece_at_a_time(format, dtype, where, monkeypatch):
    def counted(weight, dtype):
        sizes.append((wide := dequantize(weight, dtype)).numel())
        return wide

    sizes, dequantize = [], decoding.dequantize
    monkeypatch.setattr(packed_gradient, "_PIECE", 2 * N * 130)
    monkeypatch.setattr(decoding, "dequantize", counted)
    weight, values = weight_and_values((2, N, 389), format, device=where)
    ends, tensors = torch.tensor([2, 5], device=where), leaves((6, 389), dtype=dtype, device=where)
    ours, theirs = lambda x: matmill.ragged_matmul(x, weight.mT, ends), lambda x: ragged_reference(x, values.mT, ends)
    compare(ours, theirs, tensors, RMS_BOUNDS[dtype])
    compare(lambda x: matmill.linear(x, weight[0]), lambda x: x @ values[0].mT, tensors, RMS_BOUNDS[dtype])
    assert sizes == [2 * N * 128] * 3 + [2 * N * 5, N * 256, N * 133]


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_gradients_of_empty_products(dtype):
    for rows, shape in [(0, (N, K)), (3, (0, K)), (3, (N, 0)), (3, (0, N, K))]:
        (x,) = leaves((rows, shape[-1]), dtype=dtype)
        gradient = with_gradients(lambda x, shape=shape: matmill.linear(x, matmill.pack(torch.ones(shape))), x)[1]
        assert gradient.shape == x.shape and not gradient.any()


@pytest.fixture
def compile():
    torch.compiler.reset()
    return functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("compiled", [False, True])
def test_no_wide_weight_is_saved_for_the_backward_pass(compiled, compile):
    def model(x):
        return matmill.linear(x, weight, activation="gelu")

    def note(x):
        saved.append(x.nbytes)
        return x

    weight, saved, (x,) = matmill.pack(torch.randn(256, 256)), [], leaves((1, 256), dtype=F32)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        result = (compile(model) if compiled else model)(x)
    assert 0 < sum(saved) <= weight.nbytes + x.nbytes
    assert_equal(with_gradients(lambda x: result, x), with_gradients(model, x))


def test_a_scale_or_a_call_with_out_has_no_gradient():
    (weight, _), (x,) = weight_and_values(), leaves((3, K), dtype=F32)
    with pytest.raises(NotImplementedError, match="x needs a gradient, which a call with out does not give"):
        matmill.linear(x, weight, out=torch.empty(3, N))
    weight._tensors[1].requires_grad_()
    with pytest.raises(NotImplementedError, match="scales needs a gradient"):
        matmill.linear(x.detach(), weight)


def test_autocast_casts_the_input_alone_and_checkpoints_work():
    (weight, _), (x, bias) = weight_and_values(scale_dtype=F32), leaves((3, K), (N,), dtype=F32)

    def model(x, bias):
        with torch.autocast("cpu", BF16):
            return matmill.linear(x, weight, bias)

    expected = with_gradients(lambda x, bias: matmill.linear(x.to(BF16), weight, bias), x, bias)
    assert_equal(with_gradients(model, x, bias), expected)
    assert_equal(with_gradients(functools.partial(checkpoint, model, use_reentrant=False), x, bias), expected)


def test_the_profiler_the_flop_counter_and_modes_see_both_products():
    class Logged(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function.namespace == "matmill":
                seen.append((function.name(), arguments[-1]))
            return function(*arguments, **keywords or {})

    (weight, _), (x,), seen = weight_and_values((2, N, K)), leaves((6, K), dtype=F32), []
    names = ["matmill::packed_matmul", "matmill::packed_gradient"]
    for model in (lambda x: matmill.linear(x, weight[0]), lambda x: matmill.ragged_matmul(x, weight.mT, ENDS)):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            with_gradients(model, x)
        assert {event.name for event in profile.events() if event.name.startswith("matmill")} == set(names)
        with FlopCounterMode(display=False) as counter:
            with_gradients(model, x)
        assert counter.get_total_flops() == 2 * 2 * 6 * N * K
    with Logged():
        with matmill.options(sm_limit=7):
            result = model(x)
        result.sum().backward()
    assert seen == [(name, 7) for name in names]


ENDS = torch.tensor([1, 4], dtype=I32)
TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f, 2)(torch.stack([x, -x, x + 1], 2)),
    "backward of vmap": lambda f, x: func.grad(lambda x: torch.vmap(f)(torch.stack([x, -x])).sum())(x),
    "per-sample gradients": lambda f, x: torch.vmap(func.grad(lambda x: f(x).sum()))(torch.stack([x, -x])),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).sum())(x),
    "jacrev of jacrev": lambda f, x: func.jacrev(func.jacrev(lambda x: f(x).sum()))(x),
    "double backward": lambda f, x: torch.autograd.functional.hvp(lambda x: f(x).sum(), x, x.cos()),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "vectorised jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", ["dense", "batched", "ragged"])
def test_torch_func(kind, transform):
    def model(b, x):
        if kind == "ragged":
            return matmill.ragged_matmul(x, b, ENDS, bias=x[:2, :3], activation="silu")
        return matmill.matmul(x, b[0] if kind == "dense" else b, bias=x[0, :3], alpha=0.5, activation="silu")

    (weight, values), x = weight_and_values((2, 3, 5), "nvfp4"), torch.randn(4, 5)
    expected = TRANSFORMS[transform](functools.partial(model, values.float().mT), x)
    assert_close(TRANSFORMS[transform](functools.partial(model, weight.mT), x), expected)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_vmap_over_the_experts(format):
    weight, values = weight_and_values((2, N, K), format)
    tensors = leaves((2, 4, 3, K), dtype=F32)
    compare(lambda x: torch.vmap(matmill.linear)(x, weight), lambda x: x @ values.mT[:, None], tensors)
    gradients = torch.vmap(func.grad(lambda x, weight: matmill.linear(x, weight).sum()), (None, 0))
    assert_close(gradients(tensors[0][0, 0, 0], weight), values.sum(1).float())


class Everything(torch.nn.Module):
    """`data/packed-operators-v1.pt2` is this module, as torch 2.11 exported it with `exported`."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.experts = weight_of(random_codes((2, N, K), "nvfp4")).to(device)

    def forward(self, x, bias, ends, weight):
        with matmill.options(batch_invariant=True):
            dense = matmill.linear(x, weight, bias, activation="gelu")
        half = matmill.matmul(x, self.experts[1, ::2].mT, c=dense[:, ::2], alpha=0.5, beta=2)
        ragged = matmill.ragged_matmul(x, self.experts.mT, ends, bias=bias.expand(2, -1))
        return torch.cat([dense, half, ragged], 1)


def inputs(rows=6, device="cpu", dtype=F32):
    return *leaves((rows, K), (N,), dtype=dtype, device=device), ENDS.to(device), weight_and_values()[0].to(device)


def run(model, x, bias, *others):
    return with_gradients(lambda x, bias: model(x, bias, *others), x, bias)


def exported(strict=False):
    shapes, arguments = torch.export.ShapesCollection(), inputs()
    shapes[arguments[0]] = {0: Dim("rows", min=4)}
    return torch.export.export(Everything(), arguments, dynamic_shapes=shapes, strict=strict)


@pytest.mark.parametrize("source", ["stored", "new", "strict", "decomposed"])
def test_an_exported_graph_loads_and_trains(source):
    file = STORED_FILES / "packed-operators-v1.pt2"
    if source != "stored":
        program = exported(source == "strict")
        torch.export.save(program.run_decompositions() if source == "decomposed" else program, file := io.BytesIO())
        file.seek(0)
    program, arguments = torch.export.load(file), inputs(9)
    assert_equal(run(program.module(), *arguments), run(Everything(), *arguments))
    assert sum(node.target is OPERATORS.packed_matmul.default for node in program.graph.nodes) == 3


@pytest.mark.parametrize("name", ["packed_matmul", "packed_gradient"])
@pytest.mark.parametrize("ends", [None, ENDS], ids=["dense", "ragged"])
def test_opcheck(name, ends):
    (weight, _), (a,) = weight_and_values((2, N, K)), leaves((5, K if name == "packed_matmul" else N), dtype=F32)
    a = a.detach().expand(2, -1, -1).clone().requires_grad_() if ends is None else a
    arguments = (a, *weight._tensors, "int4", 128, K, ends)
    assert set(torch.library.opcheck(getattr(OPERATORS, name).default, arguments).values()) == {"SUCCESS"}


def test_meta_and_fake_tensors():
    def described(tensors):
        return [(x.shape, x.stride(), x.dtype) for x in tensors]

    expected = described(run(Everything(), *inputs()))
    assert described(run(Everything("meta"), *inputs(device="meta"))) == expected
    model, real = Everything(), inputs()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert described(run(model, *map(mode.from_tensor, real[:3]), real[3])) == expected
        assert real[3].dequantize().shape == (N, K)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
def test_tracers_record_the_products(tracer):
    def model(*tensors):
        return everything(*tensors, weight)

    everything, (*tensors, weight) = Everything(), inputs()
    traced = torch.jit.trace(model, tensors) if tracer == "jit" else make_fx(model)(*tensors)
    tensors = inputs()[:3]
    assert_equal(run(traced, *tensors), run(model, *tensors))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_weight_as_a_closure_an_attribute_and_an_argument(dynamic, compile):
    def model(x, *others):
        return everything(x, *others).sum(1, keepdim=True) + matmill.linear(x, enclosed) * enclosed.shape[0]

    everything, enclosed = Everything(), matmill.pack(torch.randn(5, K), "int8")
    compiled = compile(model, dynamic=dynamic)
    for index in range(2):
        arguments = (*inputs(7 + index * dynamic)[:3], weight_and_values(seed=index)[0])
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_equal(run(compiled, *arguments), run(model, *arguments))


def test_one_compiled_function_serves_weights_of_any_size_and_format(compile):
    compiled = compile(matmill.linear, dynamic=True)
    for k, format, known in [(300, "int8", False), (500, "int8", True), (300, "fp8", False), (301, "nf4", False)]:
        weight, x = matmill.pack(torch.randn(k // 30, k), format), torch.randn(3, k)
        with torch.compiler.set_stance("fail_on_recompile" if known else "default"):
            assert_equal(compiled(x, weight), matmill.linear(x, weight))


@pytest.mark.parametrize("format", ["int4", "fp8", "mxfp4"])
def test_out_autocast_and_dequantize_in_a_compiled_function(format, compile):
    def model(x, out):
        with torch.autocast("cpu", BF16):
            return matmill.linear(x, weight), matmill.matmul(x, weight.mT, c=out, out=out), weight.mT.dequantize(BF16)

    weight, x, outs = weight_and_values(format=format)[0], torch.randn(3, K), torch.ones(2, 3, N)
    assert_equal(compile(model)(x, outs[0]), model(x, outs[1]))


def test_a_size_that_depends_on_data(compile):
    def model(x):
        return matmill.linear(x[x[:, 0] > 0], weight, activation="gelu").sum(0)

    (weight, _), (x,) = weight_and_values(), leaves((9, K), dtype=F32)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(with_gradients(compile(model), x), with_gradients(model, x))


def test_compiled_autograd_runs_the_backward_pass_of_an_eager_call(compile):
    x, *others = inputs()
    result = Everything()(x, *others).sum()
    expected = torch.autograd.grad(result, x, retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(functools.partial(compile, fullgraph=False)):
        result.backward()
    assert_close((x.grad,), expected)


def test_inductor(compile):
    def model(x):
        return matmill.linear(x, weight)

    x, _, _, weight = inputs()
    assert_equal(with_gradients(compile(model, backend="inductor"), x), with_gradients(model, x))


@pytest.mark.gpu
def test_inductor_with_cuda_graphs(compile):
    model = Everything("cuda")
    compiled = compile(model, backend="inductor", mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):  # the second call records, and the later ones replay
        torch.compiler.cudagraph_mark_step_begin()
        arguments = inputs(8, "cuda", F16)
        results = [x.detach().clone() for x in run(compiled, *arguments)]
        for ours, expected in zip(results, run(model, *arguments), strict=True):
            assert relative_rms(ours, expected.detach().double()) < 0.01
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
