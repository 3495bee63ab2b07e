"""`from_pretrained` gives a quantized checkpoint's very weights, and runs them on matmill."""

import copy
import functools
import pickle

import pytest
import torch
from support.checkpoint_checks import (
    TOKENS,
    assert_has_weights_of,
    assert_same_bits,
    distance,
    edited_config,
    edited_tensors,
    logits,
    weights,
)
from support.checkpoint_models import CONFIGS, tiny, transformers
from support.checkpoint_writers import (
    SCHEMES,
    shard,
    write_awq,
    write_bitsandbytes,
    write_compressed,
    write_fine_fp8,
    write_gpt_oss,
    write_gptq,
)
from support.nn_cases import on_each_device
from torch.testing import assert_close

from matmill.nn import from_pretrained, report


def compressed(scheme, **keywords):
    return functools.partial(write_compressed, scheme=scheme, **keywords)


WRITERS = {scheme: compressed(scheme) for scheme in SCHEMES} | {
    "own global scales": compressed("NVFP4A16", shared_global_scales=False),
    "nf4": write_bitsandbytes,
    "nf4 doubly": functools.partial(write_bitsandbytes, double=True),
    "nf4 stored as floats": functools.partial(write_bitsandbytes, storage=torch.bfloat16, blocksize=128),
    "fine fp8": write_fine_fp8,
    "fine fp8 by exponents": functools.partial(write_fine_fp8, scale_fmt="ue8m0", listed=False),
    "gptq": write_gptq,
    "gptq with zeros": functools.partial(write_gptq, sym=False, group_size=32, zero_biases=True),
    "gptq v2": functools.partial(write_gptq, sym=False, version=2, group_size=64),
    "gptq in 8 bits": functools.partial(write_gptq, bits=8, sym=False),
    "gptq by row": functools.partial(write_gptq, group_size=-1, desc_act=True),
    "gptq static": functools.partial(write_gptq, desc_act=True, static_groups=True),
    "gptq dynamic": functools.partial(write_gptq, dynamic={r".*_attn\..*": {"bits": 8}, r"-:.*\.o_proj": {}}),
    "awq": write_awq,
}
MAIN = ("W8A8", "FP8_BLOCK", "W4A16_ASYM", "MXFP4", "NVFP4", "nf4 doubly", "fine fp8", "gptq", "awq")
CASES = [
    *(("mixtral", name) for name in WRITERS),
    *(("qwen2", name) for name in MAIN),
    *(("deepseek_v3", name) for name in ("fine fp8", "MIXED", "awq")),
    *(("gpt2", name) for name in ("nf4", "gptq", "awq")),
    ("qwen3_moe", "fine fp8"),
]


def check(model, reference):
    assert type(model) is type(reference) and not model.training
    assert_has_weights_of(model, reference)
    text = str(report(model))
    assert distance(model, reference) < (0.12 if "dynamic scales" in text else 0.03)
    assert report(model).coverage > 0.99


@on_each_device
@pytest.mark.parametrize(("kind", "name"), CASES)
def test_each_format(tmp_path, kind, name, where):
    reference = WRITERS[name](tiny(kind), tmp_path)
    model = from_pretrained(tmp_path, device_map=None if where == "cpu" else where)
    check(model, reference)
    assert {x.device.type for x in (*model.parameters(), *model.buffers())} == {where}
    stored = (tmp_path / "model.safetensors").stat().st_size
    assert sum(x.nbytes for x in model.state_dict().values()) < 1.15 * stored


@on_each_device
def test_gpt_oss_from_shards(tmp_path, where):
    reference = write_gpt_oss(tiny("gpt_oss", hidden_size=288, intermediate_size=160), tmp_path)
    shard(tmp_path)
    check(from_pretrained(tmp_path, device_map=where), reference)


@on_each_device
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_blocks_that_do_not_divide_the_sizes(tmp_path, kind, where):
    reference = write_fine_fp8(tiny(kind, hidden_size=320, intermediate_size=208), tmp_path)
    check(from_pretrained(tmp_path, device_map=where), reference)


@on_each_device
@pytest.mark.parametrize("name", ["fine fp8", "awq"])
def test_it_is_an_ordinary_model(tmp_path, name, where):
    WRITERS[name](tiny("qwen3_moe"), tmp_path)
    model = from_pretrained(str(tmp_path)).to(where)
    assert not hasattr(model.config, "quantization_config") and not hasattr(model, "hf_quantizer")
    assert model.generate(TOKENS.to(where), max_new_tokens=3, min_new_tokens=3).shape == (2, 23)
    assert_same_bits(copy.deepcopy(model), model)
    assert_same_bits(pickle.loads(pickle.dumps(model)), model)
    other = from_pretrained(tmp_path, device_map=where)
    other.load_state_dict(model.state_dict())
    assert_same_bits(other, model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if where == "cpu" else "inductor")
    assert distance(compiled, model) < 0.1


@pytest.mark.parametrize("name", ["W8A8", "nf4", "gptq"])
def test_the_model_outlives_its_files(tmp_path, name):
    WRITERS[name](tiny("llama"), tmp_path)
    model = from_pretrained(tmp_path)
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(model), expected)
    assert_same_bits(from_pretrained(tmp_path), model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, "auto"], ids=str)
def test_a_dtype_changes_no_quantized_weight(tmp_path, dtype):
    reference = write_gptq(tiny("llama"), tmp_path, sym=False)
    model = from_pretrained(tmp_path, dtype=dtype)
    assert model.dtype is (torch.bfloat16 if dtype == "auto" else dtype)
    key = "model.layers.1.mlp.down_proj.weight"
    assert torch.equal(weights(model)[key], reference.state_dict()[key])


def test_awq_whose_last_group_and_word_are_short(tmp_path):
    reference = write_awq(tiny("llama", intermediate_size=203), tmp_path, skip=["gate_proj", "up_proj"])
    check(from_pretrained(tmp_path), reference)


def test_a_tied_head_stays_tied(tmp_path):
    reference = write_awq(tiny("llama", tie_word_embeddings=True), tmp_path)
    check(model := from_pretrained(tmp_path), reference)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_quantized_head_and_router(tmp_path):
    reference = write_compressed(tiny("mixtral"), tmp_path, "W8A16", also=["lm_head", r"\.gate$"])
    with pytest.warns(UserWarning, match="dequantized.*layers.0.mlp.gate"):
        model = from_pretrained(tmp_path)
    assert model.lm_head.codes.dtype is torch.uint8 and "dequantized" in str(report(model))
    assert_close(weights(model), reference.state_dict(), rtol=2**-8, atol=0)


def test_skipped_layers_are_dequantized(tmp_path):
    reference = write_gptq(tiny("mixtral", torch.float32), tmp_path)
    model = from_pretrained(tmp_path, skip=iter(["*.o_proj", "*.0.mlp"]))
    assert type(model.model.layers[1].self_attn.o_proj) is torch.nn.Linear
    assert type(model.model.layers[0].mlp.experts.down_proj) is torch.nn.Parameter
    assert_has_weights_of(model, reference)


@pytest.mark.parametrize(
    ("writer", "notes"),
    [
        (compressed("FP8", kv_cache=True), ["by row", "scales of inputs are passed over", "KV cache are passed over"]),
        (compressed("NVFP4"), ["Activations stay wide in nvfp4 layers", "scales of inputs are passed over"]),
        (write_fine_fp8, ["dynamic scales, by 128"]),
    ],
)
def test_the_report_says_what_becomes_of_activations(tmp_path, writer, notes):
    writer(tiny("llama"), tmp_path)
    text = str(report(from_pretrained(tmp_path)))
    assert all(note in text for note in notes), text


def test_a_stored_fifteen_of_gptq_is_a_zero_point_of_zero(tmp_path):
    write_gptq(tiny("llama"), tmp_path, sym=False)
    with edited_tensors(tmp_path) as tensors:
        tensors["model.layers.0.mlp.up_proj.qzeros"].fill_(-1)
    assert not from_pretrained(tmp_path).model.layers[0].mlp.up_proj.zeros.any()


def test_the_class_is_the_one_that_the_config_names(tmp_path):
    model = transformers.LlamaForSequenceClassification(tiny("llama").config).bfloat16()
    reference = write_gptq(model, tmp_path, skip=["score"])
    assert_has_weights_of(loaded := from_pretrained(tmp_path), reference)
    assert type(loaded) is transformers.LlamaForSequenceClassification


def test_other_keywords_reach_transformers(tmp_path):
    write_gptq(tiny("llama"), tmp_path / "inner")
    keywords = {"subfolder": "inner", "attn_implementation": "eager", "num_hidden_layers": 1, "local_files_only": True}
    model, info = from_pretrained(tmp_path, output_loading_info=True, **keywords)
    assert len(model.model.layers) == 1 and model.config._attn_implementation == "eager" and not info["missing_keys"]


def test_a_checkpoint_of_pickled_tensors(tmp_path):
    reference = write_gptq(tiny("llama"), tmp_path)
    with edited_tensors(tmp_path) as tensors:
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_has_weights_of(from_pretrained(tmp_path), reference)


def test_early_settings_of_bitsandbytes_name_no_method(tmp_path):
    reference = write_bitsandbytes(tiny("llama"), tmp_path)
    with edited_config(tmp_path) as config:
        del config["quantization_config"]["quant_method"]
    assert_has_weights_of(from_pretrained(tmp_path), reference)


def test_an_early_config_of_compressed_tensors(tmp_path):
    reference = write_compressed(tiny("llama"), tmp_path, "W8A8")
    with edited_config(tmp_path) as config:
        config["compression_config"] = config.pop("quantization_config")
    assert_has_weights_of(from_pretrained(tmp_path), reference)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_float8_experts_that_are_stored_as_stacks(tmp_path, is_transposed):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    text = CONFIGS["qwen3_moe"] | {"num_hidden_layers": 1, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"out_hidden_size": 256})
    wide = transformers.Qwen3VLMoeForConditionalGeneration(config)
    write_fine_fp8(wide, tmp_path, skip=["visual"])
    key = "model.language_model.layers.0.mlp.experts.down_proj"
    expected = {}
    with edited_tensors(tmp_path) as tensors:
        for name in (key, key.replace("down", "gate_up")):
            experts, n, k = wide.get_parameter(name).shape
            codes, scales = torch.randn(experts, n, k).to(torch.float8_e4m3fn), torch.rand(experts, n // 128, k // 128)
            expected[name] = codes.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
            tensors[name], tensors[f"{name}_scale_inv"] = (x.mT if is_transposed else x for x in (codes, scales))
    found = weights(from_pretrained(tmp_path))
    assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)


def test_fp4_experts_beside_fine_grained_float8(tmp_path):
    """They have the bytes of MXFP4, under other names and types."""
    pytest.importorskip("compressed_tensors")
    reference = write_compressed(tiny("mixtral"), tmp_path / "fp4", "MXFP4A16")
    write_fine_fp8(tiny("mixtral"), tmp_path / "both", "ue8m0")
    with edited_tensors(tmp_path / "fp4") as fp4, edited_tensors(tmp_path / "both") as tensors:
        for key in (each for each in fp4 if ".experts." in each and each.endswith("_packed")):
            tensors[key.removesuffix("_packed")] = fp4[key].view(torch.int8)
            tensors[key.replace("packed", "scale_inv")] = fp4[key.replace("packed", "scale")].view(torch.float8_e8m0fnu)
    found, key = weights(model := from_pretrained(tmp_path / "both")), "model.layers.1.mlp.experts.gate_up_proj"
    assert torch.equal(found[key], reference.state_dict()[key]) and "4-bit experts stay wide" in str(report(model))
