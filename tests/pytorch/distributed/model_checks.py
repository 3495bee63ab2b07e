"""Converted models under PyTorch's tensor parallelism, DDP and FSDP2. Every process runs every `check_*` function."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from matmill.nn import Linear, convert
from matmill.nn._fusion import side_by_side

FORMATS = ("int8", "fp8")


def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def _model_and_batch():
    """The same on every process."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)), torch.randn(2 * dist.get_world_size(), 3, 16)


def _share(x):
    return x.chunk(dist.get_world_size())[dist.get_rank()]


def _tensor_parallel(model, mesh, **keywords):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}, **keywords)


def _fully_sharded(model, mesh, **keywords):
    fully_shard(model[0], mesh=mesh, **keywords)  # the other layer's parameters belong to the root
    return fully_shard(model, mesh=mesh, **keywords)


def _trains_like_one_process(wrap, split_batch):
    for convert_first in (True, False):
        reference, x = _model_and_batch()
        model = copy.deepcopy(reference)
        model = wrap(convert(model)) if convert_first else convert(wrap(model))
        assert sum(isinstance(module, Linear) for module in model.modules()) == 2
        for each, batch in ((reference, x), (model, _share(x) if split_batch else x)):
            optimizer = torch.optim.SGD(each.parameters(), lr=1.0)
            for _ in range(2):
                optimizer.zero_grad()
                each(batch).square().mean().backward()
                optimizer.step()
        trained = [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]
        assert_close(trained, list(reference.parameters()))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(x).sum().backward()
        assert not {event.name for event in profile.events()} & {"aten::linear", "aten::addmm", "aten::mm"}


def check_training_under_tensor_parallelism():
    mesh = _mesh()
    _trains_like_one_process(lambda model: _tensor_parallel(model, mesh), split_batch=False)


def check_training_under_ddp():
    _trains_like_one_process(DistributedDataParallel, split_batch=True)


def check_training_under_fsdp():
    mesh = _mesh()
    _trains_like_one_process(lambda model: _fully_sharded(model, mesh), split_batch=True)


def check_fsdp_with_mixed_precision():
    reference, x = _model_and_batch()
    model = _fully_sharded(convert(copy.deepcopy(reference)), _mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    reference(x).square().mean().backward()
    model(_share(x)).square().mean().backward()
    assert_close(model[0].weight.grad.full_tensor(), reference[0].weight.grad, rtol=0.02, atol=2e-4)


@torch.no_grad()
def check_quantized_under_tensor_parallelism():
    mesh = _mesh()
    for quantize, convert_first in itertools.product(FORMATS, (True, False)):
        model, x = _model_and_batch()
        expected = convert(copy.deepcopy(model), quantize=quantize)(x)
        if convert_first:
            source = 0 if quantize == "int8" else None  # gloo cannot send float8
            _tensor_parallel(convert(model, quantize=quantize), mesh, src_data_rank=source)
        else:
            convert(_tensor_parallel(model, mesh), quantize=quantize)
        for layer in (model[0], model[2]):
            assert layer.qweight.to_local().nbytes == layer.qweight.numel() // mesh.size()
        assert_close(model(x), expected, rtol=1e-4, atol=1e-4)


def check_gradients_pass_through_quantized_layers_under_tensor_parallelism():
    mesh = _mesh()
    for quantize in FORMATS:
        model, x = _model_and_batch()
        both = (
            convert(copy.deepcopy(model), quantize=quantize),
            convert(_tensor_parallel(model, mesh), quantize=quantize),
        )
        x.requires_grad_()
        expected, found = (
            torch.autograd.grad(each(x).square().sum(), (x, each[0].bias, each[2].bias)) for each in both
        )
        found = [each.full_tensor() if isinstance(each, DTensor) else each for each in found]
        assert_close(found, list(expected), rtol=1e-3, atol=1e-3)


def check_packed_layers_are_not_sharded():
    mesh, (model, x) = _mesh(), _model_and_batch()
    with pytest.warns(UserWarning, match="a DTensor cannot be packed"):
        assert_close(convert(_tensor_parallel(copy.deepcopy(model), mesh), quantize="int4")(x), model(x))
    with pytest.raises(TypeError, match="DTensor"):
        _tensor_parallel(convert(model, quantize="int4"), mesh)


def check_a_head_trains_on_a_quantized_body():
    mesh = _mesh()
    cases = [
        ("int8", DistributedDataParallel),
        ("int4", DistributedDataParallel),
        ("int4", lambda model: _fully_sharded(model, mesh)),
        ("fp8", lambda model: DistributedDataParallel(model, init_sync=False)),  # gloo cannot send float8
        ("fp8", lambda model: _fully_sharded(model, mesh)),
    ]
    if torch.__version__ >= "2.13":  # 2.11 cannot shard an integer parameter
        cases.append(("int8", lambda model: _fully_sharded(model, mesh)))
    for quantize, wrap in cases:
        reference, x = _model_and_batch()
        convert(reference, quantize=quantize, skip="2")[0].requires_grad_(False)
        model = copy.deepcopy(reference)
        reference(x).square().mean().backward()
        wrapped = wrap(model)
        wrapped(_share(x)).square().mean().backward()
        gradient = model[2].weight.grad
        assert_close(gradient.full_tensor() if isinstance(gradient, DTensor) else gradient, reference[2].weight.grad)


def check_quantizing_a_wrapped_model_is_refused():
    for model in (DistributedDataParallel(_model_and_batch()[0]), _fully_sharded(_model_and_batch()[0], _mesh())):
        with pytest.raises(ValueError, match="already manages the weights; convert before wrapping"):
            convert(model, quantize="int8")
        assert not any(isinstance(module, Linear) for module in model.modules())


@torch.no_grad()
def check_mixed_precision_must_spare_quantized_parameters():
    model, x = _model_and_batch()
    expected = convert(model.bfloat16(), quantize="fp8")(x.bfloat16())
    keywords = {"mesh": _mesh(), "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    with pytest.raises(TypeError, match="leave param_dtype unset, or put qweight and weight_scale in ignored_params"):
        fully_shard(copy.deepcopy(model), **keywords)(x)
    spared = {each for name, each in model.named_parameters() if name.endswith(("qweight", "weight_scale"))}
    assert_close(fully_shard(model, ignored_params=spared, **keywords)(x), expected, rtol=0, atol=0)


class _FusedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.gate, self.up = (nn.Linear(16, 16) for _ in range(4))
        self.down = nn.Linear(16, 8)

    def forward(self, x):
        x = self.q(x) - self.k(x)
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


@mock.patch.object(side_by_side, "DEVICES", ("cpu",))
def check_fused_blocks_train_and_infer_under_every_wrapper():
    mesh, plan = _mesh(), {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    cases = [  # with whether the batch is split, and whether the block stays fused
        (DistributedDataParallel, True, True),
        (lambda model: fully_shard(model, mesh=mesh), True, True),
        (lambda model: fully_shard(model.up, mesh=mesh) and fully_shard(model, mesh=mesh), True, False),
        (lambda model: parallelize_module(model, mesh, plan), False, False),
    ]
    for (wrap, split_batch, is_fused), convert_first in itertools.product(cases, (True, False)):
        x, reference = _model_and_batch()[1], _FusedBlock()
        model = copy.deepcopy(reference)
        model = wrap(convert(model)) if convert_first else convert(wrap(model))
        for each, batch in ((reference, x), (model, _share(x) if split_batch else x)):
            for _ in range(2):
                each(batch).square().mean().backward()
                with torch.no_grad():
                    for parameter in each.parameters():
                        parameter -= parameter.grad
                        parameter.grad = None
        with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            result = model(x)
        assert_close(result, reference(x))
        assert ("aten::silu" not in {event.name for event in profile.events()}) == is_fused
