"""The fused loss on DTensors and in wrapped models, against the same on whole tensors."""

import copy
import itertools

import pytest
import torch
from operator_checks import S0, S1, S2, R, mesh_of, spread
from support.loss_cases import inputs, unfused
from support.nn_cases import llama
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import matmill
from matmill import linear_cross_entropy as fused


def compare(tensors, placements, mesh=None, function=fused, **keywords):
    """The target stays a plain tensor unless it has placements."""
    x, weight, bias, target = (
        each if placed is None else spread(each, *placed, mesh=mesh)
        for each, placed in zip(tensors, placements, strict=True)
    )
    found = function(x, weight, target, bias=bias, **keywords).full_tensor()
    expected = unfused(*tensors[:2], tensors[3], bias=tensors[2], **keywords)
    assert_close(found, expected)
    factors = torch.randn_like(expected)
    gradients = torch.autograd.grad(found, (x, weight, bias), factors)
    assert_close([each.full_tensor() for each in gradients], list(torch.autograd.grad(expected, tensors[:3], factors)))


def check_every_pair_of_uneven_shards():
    tensors, others = inputs(dtype=torch.float64), itertools.cycle([([R], None), ([S0], [S1])])
    for x, weight, reduction in itertools.product([R, S0, S1, S2], [R, S0, S1], ["mean", "sum", "none"]):
        compare(tensors, ([x], [weight], *next(others)), reduction=reduction, label_smoothing=0.1, softcap=4.0)


def check_meshes_of_two_dimensions_and_masked_shards():
    tensors = inputs(dtype=torch.float64)
    tensors[2].data[51:], tensors[3][tensors[3] > 50] = -torch.inf, 0
    for shape in [(1, 2), (2, 1)]:
        compare(tensors, ([S0, R], [R, S0], [R, S0], [S0, R]), mesh_of(*shape))
        compare(tensors, ([R, R], [S0, S0], [R, R], None), mesh_of(*shape))


def check_a_sharded_vocabulary_is_never_gathered():
    x, weight, _, target = inputs()
    x, weight = spread(x, R), spread(weight, S0)
    with CommDebugMode() as communication:
        fused(x, weight, target).backward()
    assert all("all_reduce" in str(name) for name in communication.get_comm_counts())
    assert weight.grad.placements == (S0,)
    with pytest.raises(IndexError, match="target has 101"):
        fused(x, weight, torch.full_like(target, 101))
    with pytest.raises(TypeError, match="weight is a DTensor and x is not"):
        fused(x.to_local(), weight, target)


def check_compiled():
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    compare(inputs(), ([R], [S0], [S0], None), function=compiled)


def check_fuse_loss_under_ddp_and_fsdp2():
    plain, tokens, rank = llama().train(), torch.randint(32, (2, 6)), torch.distributed.get_rank()
    plain(tokens, labels=tokens).loss.backward()
    for wrap in (torch.nn.parallel.DistributedDataParallel, fully_shard):
        model = matmill.nn.convert(copy.deepcopy(plain), fuse_loss=True)
        wrapped = wrap(model)
        output = wrapped(tokens[rank, None], labels=tokens[rank, None])
        output.loss.backward()
        assert output.logits is None
        for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
            assert_close(found.grad.full_tensor() if wrap is fully_shard else found.grad, expected.grad)
    assert matmill.nn.revert(model)(tokens, labels=tokens).logits.shape == (2, 6, 32)
