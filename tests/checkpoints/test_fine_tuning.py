"""PEFT on a quantized base: training, saving and loading the adapter, and merging it."""

import copy

import pytest
import torch
from support.checkpoint_checks import QUANTIZE, TOKENS, assert_same_bits, distance, edited_tensors, logits, weights
from support.checkpoint_models import tiny, transformers
from support.checkpoint_writers import read_tensors, write_awq, write_fine_fp8, write_gptq
from support.nn_cases import on_each_device
from torch.testing import assert_close

from matmill.nn import convert, from_pretrained, revert

peft = pytest.importorskip("peft")
ATTENTION = ["q_proj", "v_proj"]


def adapted(model, targets="all-linear", **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **{"init_lora_weights": False} | settings)
    return peft.get_peft_model(model, config)


@on_each_device
@pytest.mark.parametrize(
    ("kind", "quantize", "converts_first"),
    [("llama", "nf4", True), ("llama", "int8", False), ("mixtral", "int4", True)],
)
def test_the_trainer_with_gradient_checkpointing(tmp_path, kind, quantize, converts_first, where):
    def base():
        return convert(tiny(kind), quantize=quantize).to(where)

    settings = {"targets": "all-linear" if kind == "llama" else ATTENTION, "init_lora_weights": True}
    model = adapted(base(), **settings) if converts_first else adapted(tiny(kind), **settings)
    model = model if converts_first else convert(model, quantize=quantize).to(where)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=8,
        save_steps=4,
        logging_steps=1,
        learning_rate=5e-3,
        gradient_checkpointing=True,
        use_cpu=where == "cpu",
        report_to=[],
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in TOKENS])
    trainer.train()
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    assert losses[-1] < 0.95 * losses[0]
    stored = read_tensors(folder := tmp_path / "checkpoint-8")
    assert all("lora_" in key and x.dtype.itemsize >= 2 for key, x in stored.items())
    assert distance(peft.PeftModel.from_pretrained(base(), folder), model.eval()) < 0.01 < distance(base(), model)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert trainer.state.global_step == 8


@on_each_device
@pytest.mark.parametrize("writer", [write_gptq, write_fine_fp8])
def test_gradients_pass_through_a_checkpoint_s_experts(tmp_path, writer, where):
    reference = writer(tiny("qwen3_moe", num_experts=2), tmp_path)  # every token takes both
    both = adapted(from_pretrained(tmp_path, dtype=torch.float32), ATTENTION).to(where), adapted(reference, ATTENTION)
    gradients = []
    for each in both:
        each(TOKENS.to(each.device), labels=TOKENS.to(each.device)).loss.backward()
        gradients.append(torch.cat([x.grad.flatten().cpu() for x in each.parameters() if x.requires_grad]))
    assert (gradients[0] - gradients[1]).norm() < (1e-3 if writer is write_gptq else 0.2) * gradients[1].norm()


@pytest.mark.parametrize("quantize", QUANTIZE)
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["lora", "dora"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_quantizes_again(quantize, settings, safe_merge):
    base = convert(tiny("llama", num_hidden_layers=1), quantize=quantize)
    wide = adapted(revert(copy.deepcopy(base)), **settings).merge_and_unload(safe_merge=safe_merge)
    expected = convert(wide, quantize=quantize, skip="lm_head")
    merged = adapted(base, **settings).merge_and_unload(safe_merge=safe_merge)
    assert_close(merged.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)


@on_each_device
def test_a_merged_checkpoint_keeps_its_format_and_saves(tmp_path, where):
    write_awq(tiny("llama"), tmp_path, group_size=64)
    model = adapted(base := from_pretrained(tmp_path, device_map=where), lora_alpha=2)
    before, expected = {key: x.shape for key, x in from_pretrained(tmp_path).state_dict().items()}, logits(model)
    with pytest.raises(ValueError, match=r"has an adapter.*merge_and_unload"):
        base.save_pretrained(tmp_path / "unmerged")
    merged = model.merge_and_unload()
    assert {key: x.shape for key, x in merged.state_dict().items()} == before
    assert (logits(merged) - expected).norm() < 0.3 * expected.norm()
    merged.save_pretrained(tmp_path / "merged")
    assert_same_bits(from_pretrained(tmp_path / "merged", device_map=where), merged)


def test_merging_into_conv1d_layers_and_unmerging():
    base = convert(tiny("gpt2", torch.float32), quantize="int8-weights", skip="lm_head")
    original, model = weights(base), adapted(copy.deepcopy(base), ["c_attn", "c_fc"], fan_in_fan_out=True)
    unmerged = copy.deepcopy(model)
    model.merge_adapter()
    assert distance(model, unmerged) < 0.03 < distance(base, unmerged)
    model.unmerge_adapter()
    assert_close(weights(model.unload()), original, rtol=0, atol=3e-3)


def test_transformers_own_way_with_adapters(tmp_path):
    model = convert(tiny("llama"), quantize="int4")
    model.add_adapter(peft.LoraConfig(target_modules=ATTENTION, init_lora_weights=False))
    model.save_pretrained(tmp_path)
    (other := convert(tiny("llama"), quantize="int4")).load_adapter(str(tmp_path))
    assert torch.equal(logits(other), logits(model))


def test_preparing_for_training_as_with_bitsandbytes():
    model = peft.prepare_model_for_kbit_training(convert(tiny("llama"), quantize="nf4"))
    adapted(model).train()(TOKENS, labels=TOKENS).loss.backward()
    assert all(x.grad.any() for x in model.parameters() if x.requires_grad)


@pytest.mark.parametrize(
    "settings", [{"targets": [], "target_parameters": ["mlp.experts.down_proj"]}, {"targets": "all-linear"}]
)
def test_quantized_experts_cannot_be_adapted(settings):
    with pytest.raises(TypeError, match=r"target_parameters has .*experts\.\w+_proj, which is quantized"):
        adapted(convert(tiny("mixtral"), quantize="int4"), **settings)


@pytest.mark.parametrize("quantize", ["int8", "nvfp4"])
def test_modules_to_save_are_wide_and_train(tmp_path, quantize):
    def base():
        return convert(tiny("mixtral", num_hidden_layers=1), quantize=quantize)

    model = adapted(base(), ATTENTION, modules_to_save=["lm_head", "experts"], init_lora_weights=True)
    assert distance(model, base()) < 0.05
    model(TOKENS, labels=TOKENS).loss.backward()
    copies = [x for name, x in model.named_parameters() if "modules_to_save" in name]
    assert [x.dim() for x in copies] == [3, 3, 2] and all(x.grad.any() for x in copies)
    torch.optim.SGD(copies, lr=1).step()
    model.save_pretrained(tmp_path)
    assert distance(peft.PeftModel.from_pretrained(base(), tmp_path), model) < 0.01 < distance(base(), model)


@pytest.mark.parametrize("lies_beside_its_base", [False, True])
def test_an_adapter_s_folder_loads_with_its_base(tmp_path, lies_beside_its_base):
    write_gptq(tiny("llama"), base := tmp_path / "base")
    model = adapted(from_pretrained(base), ATTENTION)
    model.save_pretrained(folder := base if lies_beside_its_base else tmp_path / "adapter")
    assert distance(from_pretrained(folder), model) < 0.02
    with edited_tensors(base) as tensors:
        del tensors["model.norm.weight"]
    with pytest.raises(ValueError, match=r"lacks the tensor model\.norm"):
        from_pretrained(folder)


def test_an_initialization_that_changes_the_base_is_refused():
    with pytest.raises(RuntimeError, match="init_lora_weights"):
        adapted(convert(tiny("llama"), quantize="int4"), ATTENTION, init_lora_weights="olora")
