"""The checkpoints that the tests write by hand mean the same to other packages' readers."""

import json

import pytest
import torch
from support.checkpoint_models import tiny, transformers
from support.checkpoint_writers import read_tensors, shard, write_awq, write_fine_fp8, write_gpt_oss, write_gptq
from torch.testing import assert_close


def assert_loads_as(folder, reference, config):
    pytest.importorskip("accelerate")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32)
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0, check_dtype=False, check_device=False)


@pytest.mark.parametrize("kind", ["qwen2", "mixtral", "qwen3_moe"])
@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_transformers_reads_fine_fp8(tmp_path, kind, scale_fmt):
    reference = write_fine_fp8(tiny(kind), tmp_path, scale_fmt)
    assert_loads_as(tmp_path, reference, transformers.FineGrainedFP8Config(dequantize=True))


def test_transformers_reads_gpt_oss_from_shards(tmp_path):
    reference = write_gpt_oss(tiny("gpt_oss"), tmp_path)
    shard(tmp_path)
    assert_loads_as(tmp_path, reference, transformers.Mxfp4Config(dequantize=True))


@pytest.mark.parametrize("group_size", [32, 128])
def test_compressed_tensors_reads_awq(tmp_path, group_size):
    converters = pytest.importorskip("compressed_tensors.entrypoints.convert.converters.autoawq")
    from support.checkpoint_compressed import decompress

    reference = write_awq(tiny("llama", torch.float16), tmp_path, group_size)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    converter = converters.AutoAWQConverter.from_autoawq_config(config)
    (scheme,) = converter.update_config(None).config_groups.values()
    tensors = converter.process(read_tensors(tmp_path))
    layers = [key.removesuffix(".weight_packed") for key in tensors if key.endswith(".weight_packed")]
    assert len(layers) == 14
    for name in layers:
        own = {key.removeprefix(f"{name}."): tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")}
        assert torch.equal(decompress(own, scheme), reference.get_submodule(name).weight)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", [1, 2])
def test_compressed_tensors_reads_gptq_transposed(tmp_path, bits, version):
    """Its fields lie in their words as GPTQ's do, so its unpacking checks all but the offset of the zero points."""
    unpack = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers").unpack_from_int32
    name = "model.layers.1.mlp.down_proj"
    reference = write_gptq(tiny("llama", torch.float16), tmp_path, bits, 32, False, version, desc_act=True)
    weight, tensors = reference.get_submodule(name).weight, read_tensors(tmp_path)
    qweight, qzeros, scales, groups = (tensors[f"{name}.{key}"] for key in ("qweight", "qzeros", "scales", "g_idx"))
    codes = unpack(qweight.T.contiguous(), bits, weight.shape).T.int() + 2 ** (bits - 1)
    zeros = (unpack(qzeros, bits, scales.shape).int() + 2 ** (bits - 1) + (version == 1)) % 2**bits
    assert torch.equal((codes - zeros[groups]) * scales[groups].float(), weight.T)
