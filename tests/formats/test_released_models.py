"""The pickles and the quantized states that commit 35252b9 wrote still load, and give the outputs that they gave then.

That commit made the data, with PyTorch 2.13, transformers 5.27 and PEFT 0.22. Never write it again with a later one.

    pickles-v1/                 whole modules, each beside an input and its output, and a dict of public functions
    states-v1/                  the state_dict of each model below, and in logits.safetensors its logits for TOKENS
    pretrained-int8-v1/         save_pretrained of `llama()` in int8, whose logits are in that file too

pickles-v2/ has the later forms, made with PyTorch 2.11 and never to be written again either: layers whose state's
version is a parameter, a bare pickle of float8 weights, and an exported graph with `matmill::quantized_linear`.
Nor is pretrained-v2/, which has a folder in each public format that `save_pretrained` writes, and their logits.
"""

import functools
import io
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close

import matmill

transformers = pytest.importorskip("transformers", minversion="5")
safetensors = pytest.importorskip("safetensors.torch")

DATA = Path(__file__).parent / "data"
TOKENS = torch.tensor([[3, 14, 15, 9, 2, 6], [5, 0, 23, 8, 19, 7]])

# Weights this large make every layer matter to the logits.
COMMON = {"vocab_size": 24, "initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2}
SIZES = COMMON | {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=False))


def experts():
    """The release leaves its 3-D parameters wide."""
    config = transformers.MixtralConfig(**SIZES, num_local_experts=3, num_experts_per_tok=2)
    return transformers.MixtralForCausalLM(config)


def linear_router():
    """The release quantizes its router, which is an nn.Linear."""
    mixture = {"num_dense_layers": 0, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return transformers.AfmoeForCausalLM(transformers.AfmoeConfig(**SIZES, **mixture, head_dim=8))


def tied_head():
    """The release leaves its head wide. Its other layers are Conv1D."""
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**COMMON, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    )


def lora():
    """The release quantizes its adapters."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def unpickled(name):
    return torch.load(DATA / "pickles-v1" / f"{name}.pt", weights_only=False)


def pickled_again(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", ["model", "graph"])
@pytest.mark.parametrize("form", ["wide", "int8", "fp8"])
def test_a_pickled_module_gives_the_released_output(kind, form):
    """The model is Sequential(Linear, ReLU, Conv1D), converted. The graph is its trace by torch.fx."""
    stored = unpickled(f"{kind}-{form}")
    for module in (stored["module"], pickled_again(stored["module"])):
        assert_close(module(stored["input"]), stored["output"])


@pytest.mark.parametrize("form", ["wide", "int8", "fp8"])
def test_pickled_layers_are_still_converted_ones(form):
    linear, _, conv1d = unpickled(f"model-{form}")["module"]
    assert isinstance(linear, matmill.nn.Linear) and isinstance(linear, torch.nn.Linear)
    assert isinstance(conv1d, matmill.nn.Linear) and isinstance(conv1d, transformers.pytorch_utils.Conv1D)
    assert (linear.weight.shape, conv1d.weight.shape) == ((24, 16), (24, 8))
    assert linear.weight.dtype == conv1d.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("model-int8.pt", functools.partial(torch.load, weights_only=False)),
        ("model-fp8.pickle", lambda path: pickle.loads(path.read_bytes())),
        ("graph-int8.pt2", lambda path: torch.export.load(path).module()),
    ],
)
def test_a_quantized_model_of_version_2_gives_its_output_and_a_gradient(name, load):
    model, stored = load(DATA / "pickles-v2" / name), torch.load(DATA / "pickles-v2" / "outputs.pt")
    result = model(stored["input"].requires_grad_())
    assert_close(result, stored[Path(name).stem.split("-")[1]])
    assert torch.autograd.grad(result.sum(), stored["input"])[0].norm() > 0


def test_the_operator_of_released_backward_graphs_still_refuses():
    with pytest.raises(NotImplementedError, match="record it again"):
        torch.ops.matmill.refuse_gradient(torch.ones(2))


def test_pickled_functions_are_the_public_ones():
    for name, function in unpickled("functions").items():
        assert function is functools.reduce(getattr, name.split("."), matmill), name


@torch.no_grad()
def check_state(model, file, name):
    """Any change in the last bit of an activation can move it to the next 8-bit value, so the logits get a margin."""
    state = safetensors.load_file(file)
    model.eval().load_state_dict(state, strict=True)
    assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    released = safetensors.load_file(DATA / "states-v1" / "logits.safetensors")[name]
    assert (model(TOKENS).logits - released).norm() < 0.01 * released.norm()


@pytest.mark.filterwarnings("ignore:matmill.nn.convert")
@pytest.mark.parametrize("build", [experts, linear_router, tied_head, lora])
@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_a_released_state_loads_into_a_model_converted_the_same_way(build, quantize):
    name = f"{build.__name__}-{quantize}"
    check_state(matmill.nn.convert(build(), quantize=quantize), DATA / "states-v1" / f"{name}.safetensors", name)


@pytest.mark.filterwarnings("ignore:matmill.nn.convert", "ignore:torch.distributed is")
@pytest.mark.parametrize("build", [linear_router, lora])
def test_a_released_distributed_checkpoint_loads_as_a_whole_state(build, tmp_path):
    """`checkpoint.load` would ask for the keys that experts, routers and adapters have today, which it lacks."""
    name = f"{build.__name__}-int8"
    checkpoint.save(safetensors.load_file(DATA / "states-v1" / f"{name}.safetensors"), checkpoint_id=tmp_path / "old")
    dcp_to_torch_save(tmp_path / "old", tmp_path / "state.pt")
    safetensors.save_file(torch.load(tmp_path / "state.pt"), file := tmp_path / "state.safetensors")
    check_state(matmill.nn.convert(build(), quantize="int8"), file, name)


def test_the_state_in_a_released_pretrained_folder_loads():
    folder = DATA / "pretrained-int8-v1"
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    check_state(matmill.nn.convert(model, quantize="int8"), folder / "model.safetensors", "pretrained-int8")


@torch.no_grad()
def check_folder(folder, name):
    model = matmill.nn.from_pretrained(folder)
    released = safetensors.load_file(DATA / "states-v1" / "logits.safetensors")[name]
    assert (model(TOKENS).logits - released).norm() < 0.01 * released.norm()
    return model


def test_a_released_pretrained_folder_loads():
    model = check_folder(folder := DATA / "pretrained-int8-v1", "pretrained-int8")
    assert_close(dict(model.state_dict()), safetensors.load_file(folder / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_released_folder_loads_whatever_its_scales_are(value, tmp_path):
    """A row that held NaN or infinity got that as its scale."""
    folder = shutil.copytree(DATA / "pretrained-int8-v1", tmp_path / "model")
    state = {key: x.clone() for key, x in safetensors.load_file(folder / "model.safetensors").items()}
    state[min(key for key in state if key.endswith("weight_scale"))][0] = value
    safetensors.save_file(state, folder / "model.safetensors", {"format": "pt"})
    assert_close(dict(matmill.nn.from_pretrained(folder).state_dict()), state, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:matmill.nn.convert")
@pytest.mark.parametrize("build", [experts, linear_router, tied_head])
@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_a_released_state_loads_from_a_pretrained_folder(build, quantize, tmp_path):
    """That release left `save_pretrained` as transformers has it."""
    name = f"{build.__name__}-{quantize}"
    model = matmill.nn.convert(build(), quantize=quantize)
    model.load_state_dict(safetensors.load_file(DATA / "states-v1" / f"{name}.safetensors"))
    transformers.PreTrainedModel.save_pretrained.__wrapped__(model, tmp_path)
    assert_close(dict(check_folder(tmp_path, name).state_dict()), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_file_of_save_pretrained_still_loads_as_a_state(quantize, dtype, tmp_path):
    """The first release had no other way to load it."""
    model, fresh = (matmill.nn.convert(llama().to(dtype), quantize=quantize) for _ in range(2))
    model.save_pretrained(tmp_path)
    safetensors.load_model(fresh, tmp_path / "model.safetensors")
    assert_close(dict(fresh.state_dict()), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"weight_zero_point": torch.ones(4, 1, dtype=torch.int8)},
        {"weight_scale": torch.ones(4, 1, dtype=torch.bfloat16)},
        {"weight": torch.ones(4, 8).to(torch.float8_e4m3fn)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_checkpoints_do_not_load_as_a_state(change):
    layer = matmill.nn.convert(torch.nn.Linear(8, 4), quantize="int8")
    state = {"weight": torch.ones(4, 8, dtype=torch.int8), "weight_scale": torch.ones(4, 1)}
    assert layer.load_state_dict(state, strict=False) == (["bias"], [])
    with pytest.raises(RuntimeError, match="is of a quantized checkpoint"):
        layer.load_state_dict(state | change, strict=False)


@pytest.mark.parametrize("name", ["mixed", "experts", "nf4", "gpt_oss"])
@torch.no_grad()
def test_a_folder_in_a_public_format_gives_its_stored_logits(name):
    """The first two are of compressed-tensors, and "mixed" has a layer in each of its seven schemes."""
    model = matmill.nn.from_pretrained(DATA / "pretrained-v2" / name)
    stored = safetensors.load_file(DATA / "pretrained-v2" / "logits.safetensors")[name].float()
    assert (model(TOKENS).logits - stored).norm() < 0.03 * stored.norm()
