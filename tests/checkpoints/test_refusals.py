"""A checkpoint that cannot be run exactly is refused by name, and never loaded with random or wrong layers."""

import functools
import math
import os
import pickle
import re

import pytest
import torch
from support.checkpoint_checks import edited_config, edited_tensors
from support.checkpoint_models import tiny
from support.checkpoint_writers import (
    read_tensors,
    shard,
    write_awq,
    write_bitsandbytes,
    write_compressed,
    write_fine_fp8,
    write_gpt_oss,
    write_gptq,
)

from matmill.nn import from_pretrained

write_int4 = functools.partial(write_compressed, scheme="W4A16_ASYM")
WRITERS = {
    "int4": write_int4,
    "int8": functools.partial(write_compressed, scheme="W8A8"),
    "nvfp4": functools.partial(write_compressed, scheme="NVFP4A16"),
    "nf4": functools.partial(write_bitsandbytes, double=True),
    "fine fp8": write_fine_fp8,
    "gptq": functools.partial(write_gptq, sym=False),
    "awq": write_awq,
}


def small(kind="llama", **config):
    return tiny(kind, num_hidden_layers=1, **config)


def refused(folder, message, **keywords):
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder, **keywords)


@pytest.mark.parametrize(
    ("writer", "message"),
    [
        (functools.partial(write_gptq, bits=3), "bits=3"),
        (functools.partial(write_gptq, bits=2), "bits=2"),
        (functools.partial(write_gptq, desc_act=True), "act-order"),
        (functools.partial(write_gptq, group_size=16), "groups of 16"),
        (functools.partial(write_compressed, scheme="W3A16"), "num_bits=3"),
        (functools.partial(write_compressed, scheme="MXFP8"), "mxfp8"),
        (functools.partial(write_bitsandbytes, quant_type="fp4"), "bnb_4bit_quant_type='fp4'"),
        (functools.partial(write_bitsandbytes, blocksize=256), "blocks of 256 that cross its rows of 384"),
        (functools.partial(write_fine_fp8, block=(64, 64)), "groups of 64"),
    ],
)
def test_a_scheme_that_has_no_kernel(tmp_path, writer, message):
    writer(small(), tmp_path)
    refused(tmp_path, message)


def weights_of(settings):
    return settings["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("awq", lambda x: x.update(quant_method="hqq"), "quant_method='hqq'"),
        ("awq", lambda x: x.update(version="gemv"), "version='gemv'"),
        ("awq", lambda x: x.update(group_size=64), r"scales has shape \(3, 256\)"),
        ("awq", lambda x: x.update(quant_method="gptq"), "qweight has shape"),
        ("awq", lambda x: x.update(quant_method="fp8"), "no part of fine-grained float8"),
        ("gptq", lambda x: x.update(bits=8), "qweight has shape"),
        ("gptq", lambda x: x.update(bits="4"), "bits='4'"),
        ("gptq", lambda x: x.update(sym=True), "contradict its sym"),
        ("gptq", lambda x: x.update(checkpoint_format="marlin"), "checkpoint_format='marlin'"),
        ("gptq", lambda x: x.update(dynamic={"(": {}}), r"pattern '\('"),
        ("gptq", lambda x: x.update(dynamic={".*": {}, "-:.*q_proj": {}}), "q_proj is quantized, but.* excludes"),
        ("nf4", lambda x: x.update(load_in_8bit=True), "load_in_8bit=True"),
        ("fine fp8", lambda x: x.update(weight_block_size=[1, 128]), "weight_scale_inv has shape"),
        ("int4", lambda x: x.update(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "rotations"),
        ("int4", lambda x: x.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        ("int4", lambda x: x.update(ignore=[]), "lm_head is wide, but its config targets it"),
        ("int4", lambda x: x["ignore"].append("re:.*o_proj"), "o_proj is quantized, but its config ignores it"),
        ("int4", lambda x: weights_of(x).update(symmetric=True), "has zero points"),
        ("int4", lambda x: weights_of(x).update(actorder="group"), "act-order"),
        ("int4", lambda x: weights_of(x).update(num_bits=8), "weight_packed has shape"),
        ("int8", lambda x: weights_of(x).update(type="float"), "has dtype torch.int8"),
        ("int8", lambda x: weights_of(x).update(num_bits=4), "do not fit the 4 bits"),
    ],
)
def test_settings_that_are_unknown_or_contradict_the_tensors(tmp_path, name, edit, message):
    WRITERS[name](small(), tmp_path)
    with edited_config(tmp_path) as config:
        edit(config["quantization_config"])
    refused(tmp_path, message)


def test_act_order_that_the_config_does_not_admit(tmp_path):
    write_gptq(small(), tmp_path, desc_act=True)
    with edited_config(tmp_path) as config:
        config["quantization_config"]["desc_act"] = False
    refused(tmp_path, "g_idx that does not follow groups of 128, as with act-order")


@pytest.mark.parametrize("name", WRITERS)
def test_quantized_tensors_without_settings(tmp_path, name):
    WRITERS[name](small(), tmp_path)
    with edited_config(tmp_path) as config:
        del config["quantization_config"]
    refused(tmp_path, "_proj")


def test_settings_without_quantized_tensors(tmp_path):
    small().save_pretrained(tmp_path)
    with edited_config(tmp_path) as config:
        config["quantization_config"] = {"quant_method": "awq", "bits": 4}
    refused(tmp_path, "says AWQ, but none of its tensors")


@pytest.mark.parametrize("change", [{"intermediate_size": 256}, {"num_local_experts": 3}, {"num_hidden_layers": 2}])
@pytest.mark.parametrize("name", ["awq", "int4"])
def test_other_sizes_in_the_config(tmp_path, name, change):
    WRITERS[name](small("mixtral"), tmp_path)
    with edited_config(tmp_path) as config:
        config |= change
    refused(tmp_path, r"model\.layers\.")


def _misshapen(x):
    return x[:-1] if x.dim() and len(x) > 1 else x.repeat(2, 3)


@pytest.mark.parametrize("name", [*WRITERS, "gpt-oss"])
def test_each_tensor_is_needed_whole(tmp_path, name):
    """Of a layer, of an expert and of a norm. GPTQ's g_idx tells nothing, and so may be absent."""
    WRITERS.get(name, write_gpt_oss)(small("mixtral" if name in WRITERS else "gpt_oss"), tmp_path)
    whole = read_tensors(tmp_path)
    keys = [key for key in whole if re.search(r"k_proj|experts\.(2\.w3|down)|model\.norm", key)]
    assert len(keys) > 4
    for key in keys:
        for damaged in [{key: _misshapen(whole[key])}] + [{}] * (not key.endswith("g_idx")):
            with edited_tensors(tmp_path) as tensors:
                tensors.clear()
                tensors |= {each: x for each, x in whole.items() if each != key} | damaged
            refused(tmp_path, r"k_proj|experts|model\.norm")


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("key", ["self_attn.k_proj", "block_sparse_moe.experts.3.w2", "block_sparse_moe.experts.3.w1"])
@pytest.mark.parametrize("is_missing", [False, True])
def test_a_wide_checkpoint_is_checked_too(tmp_path, key, quantize, is_missing):
    small("mixtral").save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        weight = tensors.pop(key := f"model.layers.0.{key}.weight")
        tensors |= {} if is_missing else {key: weight[:-1]}
    refused(tmp_path, "k_proj|experts", quantize=quantize)


@pytest.mark.parametrize(
    ("writer", "part", "value"),
    [
        (write_awq, "scales", math.nan),
        (write_int4, "weight_scale", -math.inf),
        (write_fine_fp8, "weight_scale_inv", math.inf),
        (WRITERS["nf4"], "weight.nested_absmax", math.nan),
        (WRITERS["nvfp4"], "weight_scale", math.nan),
        (WRITERS["nvfp4"], "weight_scale", -math.nan),
        (WRITERS["nvfp4"], "weight_global_scale", 0),
        (WRITERS["nvfp4"], "weight_global_scale", math.inf),
        (functools.partial(write_compressed, scheme="MXFP4A16"), "weight_scale", 255),
    ],
)
def test_a_scale_that_is_not_finite(tmp_path, writer, part, value):
    writer(small(), tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors[f"model.layers.0.mlp.up_proj.{part}"].view(-1)[-1] = value
    refused(tmp_path, "layers.0.mlp.up_proj has a scale that is NaN or infinite")


def test_a_whole_expert_is_missing(tmp_path):
    write_awq(small("mixtral"), tmp_path)
    with edited_tensors(tmp_path) as tensors:
        for key in [key for key in tensors if ".experts.1." in key]:
            del tensors[key]
    refused(tmp_path, r"lacks .*experts\.1\.")


@pytest.mark.parametrize("kept", [0, 4, 200, -1])
def test_a_cut_file(tmp_path, kept):
    write_awq(small(), tmp_path)
    shard(tmp_path)
    (file,) = tmp_path.glob("model-00002-*")
    file.write_bytes(file.read_bytes()[:kept])
    refused(tmp_path, "model-00002.* is cut short or damaged")


def test_a_missing_file(tmp_path):
    write_awq(small(), tmp_path)
    shard(tmp_path)
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(OSError, match="model-00002"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("architectures", [None, ["pipeline"], ["NoSuchModel"]])
def test_a_class_that_is_no_model(tmp_path, architectures):
    write_awq(small(), tmp_path)
    with edited_config(tmp_path) as config:
        config["architectures"] = architectures
    refused(tmp_path, "architectures|no model of transformers")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_in_a_checkpoint_is_run(tmp_path):
    write_awq(small(), tmp_path)
    (tmp_path / "own.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    with edited_config(tmp_path) as config:
        config["auto_map"] = {"AutoModelForCausalLM": "own.LlamaForCausalLM"}
    from_pretrained(tmp_path)
    torch.save(read_tensors(tmp_path) | {"x": MakesFolder(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(pickle.UnpicklingError):
        from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()
