"""transformers' experts, converted, under DDP, FSDP2, and its own tensor and expert parallelism."""

import copy
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from support import experts_cases as cases
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from matmill.nn import convert, report, revert

TOKENS = torch.arange(24).view(4, 6)


def _experts(model):
    return model.model.layers[0].mlp.experts


def _gradients(model, tokens, runner=None, read=DTensor.full_tensor):
    model.zero_grad()
    (runner or model)(tokens, labels=tokens).loss.backward()
    found = {name: each.grad for name, each in model.named_parameters() if ".mlp." in name and each.grad is not None}
    return {name: read(each) if isinstance(each, DTensor) else each for name, each in found.items()}


def _runs_on_matmill(model):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(TOKENS)
    return "matmill::experts" in {event.name for event in profile.events()}


def _fully_sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (_experts(model), model.model.layers[0], model):
        fully_shard(module, mesh=mesh)
    return model


def check_data_parallelism():
    original, share = cases.model("GptOss"), TOKENS.chunk(dist.get_world_size())[dist.get_rank()]
    expected = _gradients(copy.deepcopy(original), TOKENS)
    for wrap in (DistributedDataParallel, _fully_sharded):
        for is_converted_first in (True, False):
            model = copy.deepcopy(original)
            wrapped = wrap(convert(model)) if is_converted_first else convert(wrap(model))
            assert_close(_gradients(model, share, wrapped), expected, rtol=1e-3, atol=1e-4)
            with pytest.raises(ValueError, match="already manages the weights"):
                convert(wrapped, quantize="int4", skip=["*_proj", "*lm_head"])
            with torch.no_grad():
                assert _runs_on_matmill(wrapped)


def check_data_parallelism_of_quantized_experts():
    share = TOKENS.chunk(dist.get_world_size())[dist.get_rank()]
    for quantize, wrap in (("int4", DistributedDataParallel), ("int8", _fully_sharded)):
        model = cases.model("GptOss")
        convert(_experts(model), quantize=quantize)
        expected = _gradients(copy.deepcopy(model), TOKENS)
        assert_close(_gradients(model, share, wrap(model)), expected, rtol=1e-3, atol=1e-3)


def _loaded(original, **settings):
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        original.save_pretrained(folder[0])
        dist.barrier()
        config = transformers.distributed.DistributedConfig(tp_size=dist.get_world_size(), **settings)
        model = type(original).from_pretrained(folder[0], distributed_config=config)
        dist.barrier()
    assert isinstance(_experts(model).down_proj, DTensor)
    return model.train()


def _converts_after_loading(name, **settings):
    original = cases.model(name)
    model = _loaded(original, **settings)
    expected, config = _gradients(model, TOKENS, read=DTensor.to_local), _experts(model).config
    with warnings.catch_warnings(record=True, action="always") as caught:
        convert(model, quantize="int4", skip=["*_proj", "lm_head"])
    assert [str(each.message).count("not quantized (they are sharded)") for each in caught] == [1]
    assert _runs_on_matmill(model) and "experts, fused" in str(report(model))
    assert_close(_gradients(model, TOKENS, read=DTensor.to_local), expected, rtol=1e-3, atol=1e-4)
    with torch.inference_mode():
        assert_close(model(TOKENS).logits, original(TOKENS).logits, rtol=1e-3, atol=1e-3)
    assert not _runs_on_matmill(revert(model)) and _experts(model).config is config


def check_expert_parallelism():
    has_size = hasattr(transformers.distributed.DistributedConfig, "ep_size")
    settings = {"ep_size": dist.get_world_size()} if has_size else {"enable_expert_parallel": True}
    for name in ("Qwen3Moe", "GptOss"):
        _converts_after_loading(name, **settings)


def check_tensor_parallelism():
    styles = {".gate_up_proj": "packed_colwise", ".down_proj": "rowwise", "": "moe_tp_experts"}
    _converts_after_loading("Qwen3Moe", tp_plan={f"model.layers.*.mlp.experts{key}": x for key, x in styles.items()})
