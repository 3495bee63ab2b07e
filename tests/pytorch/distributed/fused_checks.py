"""The fused layers with DTensors, and under DDP and FSDP2. Every process runs every `check_*` function."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.fused_cases import case_of, entry_of, is_float, packed, public_or_block, reference_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import matmill
from matmill._fused.layer import Gating

F64 = torch.float64
TOKENS = {"x": 0, "expert_ids": 0, "expert_weights": 0}
ROWS = {"gate": 0, "up": 0, "gate_bias": 0, "up_bias": 0}
HIDDEN = {"gate": 1, "up": 1, "gate_bias": 1, "up_bias": 1, "down": 2}
EXPERTS = ROWS | {"down": 0, "down_bias": 0}


def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def _distributed(case, mesh, *shards):
    """`shards` has, for each dimension of the mesh, the sharded dimension of some tensors."""
    return {
        name: distribute_tensor(
            x.contiguous(), mesh, [Shard(own[name]) if name in own else Replicate() for own in shards]
        )
        for name, x in case.items()
    }


def _gradients(function, case):
    case = {name: x.detach().requires_grad_(is_float(x)) for name, x in case.items()}
    y = function(**case)
    whole = y.full_tensor() if isinstance(y, DTensor) else y
    found = torch.autograd.grad(whole.sin().sum(), [x for x in case.values() if x.requires_grad])
    return y, [whole, *(x.full_tensor() if isinstance(x, DTensor) else x for x in found)]


def _compare(kind, shards, placement, function=None, mesh=None, **sizes):
    """Uneven shards, unless `sizes` says otherwise."""
    case = case_of(kind, F64, **{"i": 15} | sizes)
    y, found = _gradients(function or public_or_block(kind), _distributed(case, mesh or _mesh(), *shards))
    assert_close(found, _gradients(reference_of(kind, Gating(joined=sizes.get("joined"))), case)[1])
    assert y.placements == placement, y.placements


def check_tensor_parallelism_and_sharded_tokens():
    for kind, shards, placement in (
        ("gated_linear", ROWS, Shard(2)),
        ("gated_linear", {"x": 1}, Shard(1)),
        ("gated_block", ROWS | {"down": 1}, Replicate()),  # the bias follows the sum
        ("gated_block", TOKENS, Shard(0)),
        ("experts", HIDDEN, Partial()),
        ("experts", TOKENS, Shard(0)),
        ("experts", EXPERTS, Partial()),
    ):
        _compare(kind, [shards], (placement,))
        case = _distributed(case_of(kind), _mesh(), shards)
        with CommDebugMode() as mode, torch.no_grad():
            public_or_block(kind)(**case)
        assert mode.get_total_counts() == (placement == Replicate())


def check_anything_else_is_redistributed():
    _compare("gated_linear", [{}], (Replicate(),))
    _compare("gated_linear", [{"x": 2, "gate": 1, "up": 1}], (Replicate(),))
    _compare("gated_linear", [{"x": 0, "gate": 0, "up": 1}], (Shard(2),))
    _compare("experts", [{"x": 1, "expert_ids": 1, "down": 1}], (Replicate(),))
    _compare("gated_linear", [ROWS], (Replicate(),), entry_of("gated_linear", Gating(joined="halves")), joined="halves")


def check_a_rank_without_experts_or_tokens():
    case = case_of("experts", F64, tokens=1)
    case |= {name: case[name][:1] for name in EXPERTS}
    for shards in (EXPERTS, TOKENS):
        assert_close(
            _gradients(matmill.experts, _distributed(case, _mesh(), shards))[1], _gradients(matmill.experts, case)[1]
        )


def check_a_mesh_of_two_dimensions():
    for shape in ((2, 1), (1, 2)):
        mesh = init_device_mesh("cpu", shape)
        _compare("experts", [TOKENS, EXPERTS], (Shard(0), Partial()), mesh=mesh)


def check_compiled_and_in_inference_mode():
    for kind, shards, placement in (
        ("gated_linear", ROWS, Shard(2)),
        ("experts", HIDDEN, Partial()),
        ("gated_block", ROWS | {"down": 1}, Replicate()),
    ):
        torch.compiler.reset()
        layer = public_or_block(kind)
        compiled = torch.compile(lambda layer=layer, **case: layer(**case), fullgraph=True, backend="aot_eager")
        _compare(kind, [shards], (placement,), compiled, i=16)
        case = case_of(kind)
        shared = _distributed(case, _mesh(), shards)
        with torch.inference_mode():
            assert_close(layer(**shared).full_tensor(), layer(**case))


def check_an_eight_bit_block():
    case, scales, mesh = case_of("gated_block"), {}, _mesh()
    for name in ("gate", "up", "down"):
        case[name], scales[name] = matmill.quantize(case[name], torch.int8)
    layer = entry_of("gated_block", scales=_distributed(scales, mesh, ROWS))
    found = _gradients(layer, _distributed(case, mesh, ROWS | {"down": 1}))[1]
    assert_close(found, _gradients(entry_of("gated_block", scales=scales), case)[1], rtol=1e-4, atol=1e-4)


def check_refusals():
    case = case_of("gated_linear")
    shared = _distributed(case, _mesh(), ROWS)
    with pytest.raises(TypeError, match="x is a DTensor and up is not"):
        matmill.gated_linear(**shared | {"up": case["up"]})
    with pytest.raises(NotImplementedError, match="a packed weight takes no DTensors"):
        matmill.gated_linear(shared["x"], *[packed((16, 24), "int4", "cpu")] * 2)


class _Model(nn.Module):
    """The last expert gets no token."""

    def __init__(self):
        super().__init__()
        case = {name: x.contiguous() for name, x in case_of("experts", F64).items() if name not in TOKENS}
        self.weights, self.dense = nn.ParameterDict(case), nn.Parameter(torch.randn(2, 24, 24, dtype=F64) / 5)

    def forward(self, x):
        weights, ids = x[:, :2].softmax(1).sort(1)
        return matmill.gated_linear(matmill.experts(x, ids, weights, **self.weights), *self.dense)


def _trains_like_one_process(wrap):
    reference, x = _Model(), torch.randn(8, 24, dtype=F64)
    model = wrap(copy.deepcopy(reference))
    for each, batch in ((reference, x), (model, x.chunk(dist.get_world_size())[dist.get_rank()])):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            each(batch).square().mean().backward()
            optimizer.step()
    assert_close(
        [x.full_tensor() if isinstance(x, DTensor) else x for x in model.parameters()], list(reference.parameters())
    )


def check_training_under_ddp():
    _trains_like_one_process(DistributedDataParallel)


def check_training_under_fsdp():
    _trains_like_one_process(lambda model: fully_shard(model, mesh=_mesh(), reshard_after_forward=True))
