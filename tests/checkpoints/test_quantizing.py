"""`from_pretrained` of a wide checkpoint, with and without `quantize`, and where it puts the weights."""

import importlib.metadata
import sys

import pytest
import torch
from support.checkpoint_checks import QUANTIZE, assert_same_bits, distance, edited_tensors, logits
from support.checkpoint_models import tiny
from support.checkpoint_writers import write_awq, write_compressed, write_fine_fp8
from support.nn_cases import on_each_device
from support.processes import output_of, start_python

import matmill
from matmill.nn import convert, from_pretrained, report

pytest.importorskip("accelerate")
CASES = [
    *(("mixtral", quantize) for quantize in (None, *QUANTIZE)),
    *((kind, quantize) for kind in ("deepseek_v3", "gpt_oss", "gpt2") for quantize in ("int8", "int4")),
]


@on_each_device
@pytest.mark.filterwarnings("ignore:matmill.nn.convert could not")  # GPT-2's head is tied
@pytest.mark.parametrize(("kind", "quantize"), CASES)
def test_it_gives_what_convert_does(tmp_path, kind, quantize, where):
    (wide := tiny(kind)).save_pretrained(tmp_path, max_shard_size="1MB")
    model = from_pretrained(tmp_path, quantize=quantize, device_map=where)
    expected = convert(type(wide).from_pretrained(tmp_path).to(where), quantize=quantize)
    assert_same_bits(model, expected)
    assert str(report(model)) == str(report(expected))


def test_skip_and_group_size(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    arguments = {"quantize": "int4", "group_size": 32, "skip": ["lm_head", "*.1.mlp"]}
    expected = convert(type(tiny("mixtral")).from_pretrained(tmp_path), **arguments)
    assert_same_bits(from_pretrained(tmp_path, **arguments), expected)


def test_a_tied_head_stays_wide_with_a_warning(tmp_path):
    tiny("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="tied.*lm_head"):
        model = from_pretrained(tmp_path, quantize="int4")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_progress_bar_is_shown(tmp_path, capfd):
    tiny("llama").save_pretrained(tmp_path)
    capfd.readouterr()
    from_pretrained(tmp_path, quantize="int4")
    assert "100%" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"quantize": "int3"}, ValueError, "quantize is 'int3'"),
        ({"group_size": 64}, ValueError, "group_size is 64"),
        ({"quantize": "int4", "group_size": 48}, ValueError, "48"),
        ({"quantize": "int4", "skip": "q_proj"}, ValueError, "did you mean"),
        ({"quantization_config": {"quant_method": "gptq"}}, TypeError, "give matmill `quantize`"),
        ({"quantize": "int4", "tp_plan": "auto"}, ValueError, "tp_plan"),
    ],
)
def test_wrong_arguments(tmp_path, arguments, error, message):
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(error, match=message):
        from_pretrained(tmp_path, **arguments)


def test_a_weight_that_cannot_be_packed_is_named(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"layers.1.mlp.up_proj.weight cannot be quantized.*`skip`"):
        from_pretrained(tmp_path, quantize="int4")


def test_nothing_is_quantized_again(tmp_path):
    write_awq(tiny("llama"), tmp_path)
    with pytest.raises(ValueError, match="already quantized to 'int4'"):
        from_pretrained(tmp_path, quantize="int8")


def write_wide(model, folder):
    model.save_pretrained(folder)


@on_each_device
@pytest.mark.parametrize("away", ["cpu", "disk"])
@pytest.mark.parametrize(
    ("writer", "quantize"),
    [
        (write_wide, None),
        (write_wide, "int8"),
        (write_wide, "nvfp4"),
        (write_fine_fp8, None),
        (lambda model, folder: write_compressed(model, folder, "W4A16_ASYM"), None),
    ],
)
def test_a_device_map_that_offloads(tmp_path, writer, quantize, away, where):
    writer(tiny("mixtral"), folder := tmp_path / "model")
    here = 0 if where == "cuda" else "cpu"
    devices = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"], here)
    devices |= {"model.layers.1": away, "lm_head": away}
    model = from_pretrained(folder, quantize=quantize, device_map=devices, offload_folder=tmp_path / "offloaded")
    expected = from_pretrained(folder, quantize=quantize, device_map=where)
    assert distance(model, expected) < 0.04  # an offloaded block is not fused
    assert isinstance(model.lm_head, matmill.nn.Linear) and report(model).coverage > 0.99
    if away != here:
        assert all(x.is_meta for x in model.model.layers[1].state_dict().values() if x.numel() > 1)
    if quantize != "nvfp4":
        model.save_pretrained(tmp_path / "saved")
        assert distance(from_pretrained(tmp_path / "saved", device_map=where), expected) < 0.04


@on_each_device
def test_an_automatic_device_map_counts_the_quantized_sizes(tmp_path, where):
    (wide := tiny("mixtral")).save_pretrained(tmp_path)
    size = sum(x.nbytes for x in wide.parameters())
    limits = {"cpu": size * 0.6} if where == "cpu" else {0: size * 0.6, "cpu": size}
    model = from_pretrained(tmp_path, quantize="int4", device_map="auto", max_memory=limits)
    assert {x.device.type for x in model.state_dict().values()} == {where} and logits(model).isfinite().all()


PEAK = """
import sys, threading, torch, transformers, matmill

def anonymous():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("RssAnon")) * 1024

def watch():
    while not done.wait(0.001):
        samples.append(anonymous())

matmill.nn.from_pretrained(sys.argv[1], quantize="int4", num_hidden_layers=1)
samples, done = [anonymous()], threading.Event()
threading.Thread(target=watch).start()
placing = {"device_map": "auto", "max_memory": {"cpu": "8MB"}, "offload_folder": sys.argv[1]} if sys.argv[2:] else {}
model = matmill.nn.from_pretrained(sys.argv[1], quantize="int4", **placing)
done.set()
print(max(samples) - samples[0], sum(x.nbytes for x in model.state_dict().values() if not x.is_meta))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("arguments", [[], ["offload"]], ids=str)
def test_memory_holds_the_final_model_and_a_few_tensors(tmp_path, arguments, monkeypatch):
    """Each stack of experts is made in memory, from tensors that are mapped."""
    wide = tiny("mixtral", num_hidden_layers=24, num_local_experts=8)
    wide.save_pretrained(tmp_path)
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed memory does not count
    peak, final = map(int, output_of(start_python(PEAK, tmp_path, *arguments)).split()[-2:])
    assert peak < final + 6 * max(x.nbytes for x in wide.parameters())


def test_transformers_is_imported_only_when_it_is_needed():
    code = "import sys, matmill.nn; print('transformers' in sys.modules)"
    assert output_of(start_python(code)).split()[-1] == "False"


@pytest.mark.parametrize("version", ["5.16.3", None])
def test_too_old_a_transformers(monkeypatch, version):
    def version_of(name):
        if version is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(importlib.metadata, "version", version_of)
    with pytest.raises(ImportError, match=f"needs transformers 5.17 or later, but {version or 'none'} is"):
        from_pretrained("anything")
