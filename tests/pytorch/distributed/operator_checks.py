"""The operators on DTensors, against the same call on whole tensors. Every rank draws the same random numbers."""

import functools
import itertools

import pytest
import torch
from support.operator_cases import leaves, torch_matmul
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import matmill

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)
I8, FP8 = torch.int8, torch.float8_e4m3fn


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape or (2,))


def spread(x, *placements, mesh=None):
    mesh = mesh or mesh_of()
    if placements == (Partial(),):
        made = DTensor.from_local(x.detach() * (0.25, 0.75)[mesh.get_rank()], mesh, placements)
    else:
        made = distribute_tensor(x.detach(), mesh, placements, src_data_rank=None)
    return made.requires_grad_(x.requires_grad)


def full(function, **keywords):
    return lambda a, b, c=None, bias=None: function(a, b, c=c, bias=bias, **{"alpha": 0.5, "beta": -2} | keywords)


def compare(ours, theirs, tensors, placements, mesh=None):
    """The result and the gradients. Returns the result's placements."""
    shards = [spread(x, *each, mesh=mesh) for x, each in zip(tensors, placements, strict=True)]
    result, expected = ours(*shards), theirs(*tensors)
    label = lambda text: f"{placements}: {text}"  # noqa: E731
    assert_close(result.full_tensor(), expected, msg=label)
    weights = torch.randn_like(expected)
    gradients = torch.autograd.grad((result.full_tensor() * weights).sum(), shards)
    assert_close([x.full_tensor() for x in gradients], list(torch.autograd.grad(expected, tensors, weights)), msg=label)
    return result.placements


def check_every_pair_of_uneven_shards():
    tensors = leaves((3, 5, 7), (3, 7, 9), (5, 9), (9,))
    addends = itertools.cycle([([R], [R]), ([S0], [S0]), ([S1], [Partial()])])
    for a, b in itertools.product([R, S0, S1, S2, Partial()], repeat=2):
        compare(full(matmill.matmul), full(torch_matmul), tensors[:2], ([a], [b]))
        functions = (full(f, activation="gelu") for f in (matmill.matmul, torch_matmul))
        compare(*functions, tensors, ([a], [b], *next(addends)))


def check_vectors_broadcasts_and_lengths_of_one():
    for shapes in [((7,), (7, 3), (3,)), ((3, 7), (7,), ()), ((5,), (5,), ()), ((1, 3, 1), (3, 1, 5), (3, 1, 1))]:
        tensors = leaves(*shapes)
        for a, b in itertools.product(*([R, *map(Shard, range(x.dim()))] for x in tensors[:2])):
            compare(full(matmill.matmul), full(torch_matmul), tensors, ([a], [b], [R]))


def check_meshes_of_two_dimensions():
    tensors = leaves((3, 5, 7), (7, 9), (5, 1), (9,))
    layouts = [
        ([S0, R], [R, S1], (S0, S2)),
        ([S0, S2], [R, S0], (S0, R)),
        ([S2, S1], [S0, R], (R, S1)),
        ([S2, S2], [S0, S0], (R, R)),
        ([S1, S1], [S0, S1], (S1, S1)),
    ]
    for shape, (a, b, expected) in itertools.product([(2, 1), (1, 2)], layouts):
        functions = (full(f, activation="silu") for f in (matmill.matmul, torch_matmul))
        assert compare(*functions, tensors, (a, b, [R, R], [S0, R]), mesh_of(*shape)) == expected


def check_only_an_epilogue_after_a_split_sum_communicates():
    x, weight, bias = (each.detach() for each in leaves((4, 6), (8, 6), (8,)))
    for placements, activation, expected, collectives in [
        ((S0, R, R), "relu", S0, 0),
        ((R, S0, S0), "relu", S1, 0),
        ((S1, S1), None, Partial(), 0),
        ((S1, S1, R), "relu", R, 1),
    ]:
        shards = list(map(spread, (x, weight, bias), placements))
        with CommDebugMode() as log:
            result = matmill.linear(*shards, activation=activation)
        assert (result.placements, log.get_total_counts()) == ((expected,), collectives)


def check_a_partial_gradient_and_second_derivatives():
    def chain(function):
        def second_derivative(a, b, last):
            (gradient,) = torch.autograd.grad(function(function(a, b), last).square().sum(), a, create_graph=True)
            return gradient

        return second_derivative

    tensors = leaves((3, 5), (5, 7), (7, 3))
    functions = [functools.partial(f, activation="gelu") for f in (matmill.matmul, torch_matmul)]
    for ours, theirs in ((matmill.matmul, torch_matmul), functions):
        compare(chain(ours), chain(theirs), tensors, ([S1], [S0], [S1]))
    a, b = spread(tensors[0], S1), spread(tensors[1], S0)
    gradient = torch.randn(3, 7, dtype=a.dtype)
    matmill.matmul(a, b).backward(spread(gradient, Partial()))
    assert_close(a.grad.full_tensor(), gradient @ tensors[1].mT)


def check_a_split_sum_is_rounded_once():
    a = torch.randint(-100, 100, (5, 33))
    for dtype, keywords in [
        (torch.bfloat16, {"activation": "relu"}),
        (I8, {"alpha": 3, "beta": -2}),
        (I8, {"alpha": 2**-9, "beta": 0.5, "out_dtype": I8}),
        (torch.float32, {"beta": 0}),
    ]:
        x = a.to(dtype)
        c = matmill.matmul(x, x.mT, **keywords) if keywords.get("beta") != 0 else torch.full((5, 5), torch.nan)
        result = matmill.matmul(spread(x, S1), spread(x.mT, S0), c=spread(c, R), **keywords)
        assert_close(result.full_tensor(), matmill.matmul(x, x.mT, c=c, **keywords), rtol=0, atol=0)


def check_quantize_gives_what_one_device_does():
    blocks = [(1, None), (None, 1), (1, 128), (128, 128), (None, None)]
    for shape, block, placement in itertools.product([(256, 300), (3, 512)], blocks, [R, S0, S1]):
        x = torch.randn(shape)
        q, scale = matmill.quantize(spread(x, placement), I8, block)
        assert q.placements == (placement,)
        assert_close((q.full_tensor(), scale.full_tensor()), matmill.quantize(x, I8, block), rtol=0, atol=0)
    with pytest.raises(NotImplementedError, match="x needs a gradient"):
        matmill.quantize(spread(x.requires_grad_(), R), I8)


def check_scales():
    recipes = [(I8, (1, None), (1, None)), (I8, (1, 128), (128, 128)), (FP8, (None, None), (1, None))]
    for (dtype, x_block, weight_block), (n, k) in itertools.product(recipes, [(256, 256), (300, 384)]):
        x, weight, bias = torch.randn(5, k), torch.randn(n, k), torch.randn(n)

        def layer(x, weight, bias, dtype=dtype, blocks=(x_block, weight_block)):
            (q, x_scale), (w, weight_scale) = map(matmill.quantize, (x, weight), (dtype, dtype), blocks)
            return matmill.linear(q, w, bias, x_scale=x_scale, weight_scale=weight_scale, out_dtype=torch.float32)

        for placements in [(S0, R, R), (R, S0, S0), (S1, S1, R)]:
            with torch.inference_mode():
                result = layer(*map(spread, (x, weight, bias), placements)).full_tensor()
            assert_close(result, layer(x, weight, bias), rtol=1e-5, atol=1e-4)


class Layer(torch.nn.Linear):
    def forward(self, x):
        return matmill.linear(x, self.weight, self.bias, activation="gelu")


def check_tensor_parallelism_eager_and_compiled():
    whole, split = (torch.nn.Sequential(Layer(6, 10), Layer(10, 6)) for _ in range(2))
    split.load_state_dict(whole.state_dict())
    parallelize_module(split, mesh_of(), {"0": ColwiseParallel(), "1": RowwiseParallel()})
    (x,) = leaves((2, 3, 6), dtype=torch.float32)
    constant = x.detach()
    expected = torch.autograd.grad(whole(x).square().sum(), [x, *whole.parameters()])
    for model in (split, torch.compile(split, fullgraph=True, backend="aot_eager")):
        of_x, *others = torch.autograd.grad(model(x).square().sum(), [x, *split.parameters()])
        assert_close((of_x, *(each.full_tensor() for each in others)), expected)
        assert [each.placements for each in others] == [each.placements for each in split.parameters()]
        with torch.inference_mode():
            assert_close(model(constant), whole(constant))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(split(x), whole(x))


def check_lists_out_and_refusals():
    a, b = torch.randn(3, 5), torch.randn(5, 7)
    rows, whole, out = spread(a, S0), spread(b, R), spread(torch.empty(3, 7), S1)
    assert_close(matmill.grouped_matmul([rows], [whole])[0].full_tensor(), a @ b)
    assert_close(matmill.matmul(rows, whole, out=out).full_tensor(), a @ b)
    with pytest.raises(TypeError, match="a is a DTensor and b is not"):
        matmill.matmul(rows, b)
    with pytest.raises(ValueError, match="use one mesh"):
        matmill.matmul(rows, spread(b, R, R, mesh=mesh_of(2, 1)))
    with pytest.raises(ValueError, match=r"a has shape \(3, 5\) and b has shape \(3, 5\)"):
        matmill.matmul(rows, rows)
    with pytest.raises(NotImplementedError, match="a packed weight takes no DTensors"):
        matmill.linear(rows, matmill.pack(b.mT))
    with pytest.raises(TypeError, match="weight is a DTensor"):
        matmill.pack(rows)
    with pytest.raises(NotImplementedError, match="ragged_matmul takes no DTensors"):
        matmill.ragged_matmul(rows, whole, torch.ones(1, dtype=torch.int32))
