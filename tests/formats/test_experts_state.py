"""The stored state of quantized experts."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from support import experts_cases as cases
from support.experts_cases import SCHEMES, experts, routed
from support.nn_cases import TOKENS, assert_same, error
from torch import nn

from matmill.nn import convert, report

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("error:matmill.nn.convert")
FOLDER = Path(__file__).parent / "data" / "experts-v1"
GPT_OSS = "gpt_oss.GptOssExperts"


@pytest.mark.parametrize("quantize", SCHEMES)
@pytest.mark.parametrize("target", ["real", "meta, assigned", "meta, emptied"])
def test_the_state_saves_and_loads(quantize, target):
    module, arguments = convert(experts(GPT_OSS), quantize=quantize), routed()
    with torch.device("cpu" if target == "real" else "meta"):
        fresh = convert(experts(GPT_OSS).half(), quantize=quantize).float()
    if target == "meta, emptied":
        fresh.to_empty(device="cpu")
    fresh.load_state_dict(safetensors.load(safetensors.save(module.state_dict())), assign=target == "meta, assigned")
    assert_same(fresh.state_dict(), module.state_dict())
    assert_same(fresh(*arguments), module(*arguments))


@pytest.mark.parametrize(
    ("keywords", "change", "message"),
    [
        ({}, {}, "1.gate_up_proj is not quantized"),
        ({"quantize": "nf4"}, {}, "state has quantize='nf4'.* experts have quantize='int4'"),
        ({"quantize": "int4", "group_size": 32}, {}, "state has .*group_size=32.* experts have .*group_size=64"),
        ({"quantize": "int4"}, {"1.down_version": torch.tensor([2, 0, 32, 32])}, "reads only version 1"),
        ({"quantize": "int4"}, {"1.down_codes": torch.ones(4, 64, 16)}, "1.down_codes has dtype torch.float32"),
        ({"quantize": "int4"}, {"1.down_scales": torch.ones(3, 64, 1)}, "size mismatch for 1.down_scales"),
        ({"quantize": "int4"}, {"1.down_zeros": torch.ones(4, 64, 1)}, "have no zeros"),
    ],
)
def test_a_wrong_state_is_refused_before_any_of_it_is_loaded(keywords, change, message):
    def build(**keywords):
        return convert(nn.ModuleList([nn.Embedding(3, 8), experts()]), **keywords)

    model = build(quantize="int4")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(build(**keywords).state_dict() | change, strict=False)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("assign", [False, True])
def test_eight_bit_experts_take_the_form_that_the_state_holds(assign):
    """The first release left experts wide, as `skip` does."""
    wide, narrow = (convert(cases.model("GptOss"), quantize="fp8", skip=skip) for skip in ("*.experts", ()))
    with torch.device("meta" if assign else "cpu"):
        model = convert(cases.model("GptOss"), quantize="fp8")
    model.model.rotary_emb = wide.model.rotary_emb
    for source in (wide, narrow, wide):
        model.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
        model = copy.deepcopy(model)
        assert_same(model.state_dict(), source.state_dict())
        assert error(model(TOKENS).logits, source(TOKENS).logits) < 1e-4 and report(model).coverage > 0.99
    module = model.model.layers[0].mlp.experts
    with pytest.raises(RuntimeError, match="state has quantize='int8'"):
        module.load_state_dict(convert(experts(GPT_OSS), quantize="int8").state_dict())
    assert module.down_proj.requires_grad


# experts-v1/ was made from `one_in_each_form()`, and is never to be written again. It has the model's state, its bare
# pickle, and each module's output for one input.


def one_in_each_form():
    sizes = {"hidden_size": 6, "intermediate_size": 4, "swiglu_limit": 7.0}
    model = nn.ModuleDict({name: convert(experts(GPT_OSS, **sizes), quantize=name) for name in SCHEMES})
    model["wide"] = convert(experts(GPT_OSS, **sizes))
    return model


@pytest.mark.parametrize("form", ["state", "pickle"])
@torch.no_grad()
def test_experts_of_version_1_still_load(form):
    if form == "state":
        model = one_in_each_form()
        model.load_state_dict(safetensors.load_file(FOLDER / "state.safetensors"))
    else:
        model = pickle.loads((FOLDER / "model.pickle").read_bytes())
    stored = safetensors.load_file(FOLDER / "outputs.safetensors")
    for name, module in model.items():
        assert error(module(stored["x"], stored["ids"], stored["weights"]), stored[name]) < 0.01, name
