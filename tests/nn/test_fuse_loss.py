"""convert(fuse_loss=True) against the model that it was given."""

import copy
import inspect
import pickle
from pathlib import Path

import pytest
import torch
from support.nn_cases import error, llama, on_each_device, through_torch, transformers
from torch import nn
from torch.testing import assert_close

from matmill.nn import convert, report, revert

TOKENS = torch.tensor([[3, 9, 4, 17, 30, 5], [8, 8, 21, 6, 11, 12]])
LABELS = TOKENS.masked_fill(TOKENS == 8, -100)
FUSED = "is fused with its head"
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
MODELS = {
    "gemma2": {"final_logit_softcapping": 1.5, "head_dim": 16},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.3},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5, "experts_implementation": "eager"},
    "gpt2": {},
    "phi": {},  # its head has a bias
    "bert": {"is_decoder": True},  # and this one lies deeper
}


def built(kind, **settings):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **settings))


def trained(model, **keywords):
    torch.manual_seed(1)  # for dropout
    model.zero_grad()
    device = next(model.parameters()).device
    output = model.train()(**{"input_ids": TOKENS.to(device), "labels": LABELS.to(device)} | keywords)
    output[0].backward()
    return output, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def check(model, plain, is_fused=True, **keywords):
    (found, gradients), (expected, plain_gradients) = trained(model, **keywords), trained(plain, **keywords)
    assert_close(found.loss, expected.loss)
    assert_close(list(gradients.values()), list(plain_gradients.values()), rtol=1e-4, atol=1e-5)
    assert_close(found.logits, None if is_fused else expected.logits)
    assert set(found) == set(expected) - ({"logits"} if is_fused else set())


def pair(plain=None, **keywords):
    plain = plain or llama()
    return convert(copy.deepcopy(plain), fuse_loss=True, **keywords), plain


@pytest.mark.parametrize("kind", MODELS)
def test_models_keep_their_loss_and_gradients(kind):
    model, plain = pair(built(kind, **MODELS[kind]))
    check(model, plain)
    assert FUSED in str(report(model))


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(7), "shift_labels": LABELS.flip(1)},
        {"logits_to_keep": 3, "labels": LABELS[:, 3:]},
        {"ignore_index": 8, "labels": TOKENS},
    ],
)
def test_keywords_of_the_loss(keywords):
    check(*pair(skip="lm_head"), **keywords)


def test_logits_stay_without_labels_and_in_eval_mode():
    model, plain = pair()
    assert_close(model.train()(TOKENS).logits, plain(TOKENS).logits)
    assert_close(model.eval()(TOKENS, labels=LABELS)[:2], plain(TOKENS, labels=LABELS)[:2])
    assert model.generate(TOKENS, max_new_tokens=2).tolist() == plain.generate(TOKENS, max_new_tokens=2).tolist()


def test_tuples_and_labels_by_position():
    model, plain = pair()
    found, expected = (each.train()(TOKENS, *[None] * 4, LABELS, return_dict=False) for each in (model, plain))
    assert len(found) == len(expected) and found[1] is None
    assert_close(found[0], expected[0])


def test_the_class_looks_the_same_and_revert_restores_it(tmp_path):
    model, plain = pair()
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    model.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == ["LlamaForCausalLM"]
    check(convert(convert(model), fuse_loss=True), plain)
    assert type(revert(model)) is type(plain) and "loss" not in str(report(model))
    check(model, plain, is_fused=False)


def test_copies_and_pickles():
    model, plain = pair()
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), through_torch(model, weights_only=False)):
        check(each, plain)
        assert model.lm_head.weight.grad is None


class Tiny(nn.Module):
    """`formats/data/fused-loss-v1.pickle` is one of these, with a weight of ones and its loss fused."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 4, bias=False)

    def forward(self, x, labels=None):
        return nn.functional.cross_entropy(logits := self.head(x), labels), logits


def test_a_stored_pickle_opens():
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return Tiny if name == "Tiny" else super().find_class(module, name)

    with (Path(__file__).parents[1] / "formats/data/fused-loss-v1.pickle").open("rb") as file:
        model = Unpickler(file).load()
    assert_close(model(torch.ones(3, 2), TOKENS[0, :3] % 4), (torch.tensor(4.0).log(), None))


@pytest.mark.parametrize(
    "register", ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"]
)
def test_a_head_with_a_hook_is_called(register):
    (model, plain), calls = pair(), []
    with getattr(model.lm_head, register)(lambda *_: calls.append(1)):
        check(model, plain, is_fused=False)
        assert calls == [1] and "not fused: its head has hooks" in str(report(model))
    check(model, plain)


def test_a_new_head_is_followed():
    model, plain = pair()
    for each in (model, plain):
        torch.manual_seed(2)
        each.resize_token_embeddings(40, mean_resizing=False)
    check(model, plain)


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
@pytest.mark.filterwarnings("ignore:matmill.nn.convert")
def test_peft_before_and_after(targets):
    peft, is_fused = pytest.importorskip("peft"), "lm_head" not in targets

    def adapted(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    first, plain = map(adapted, pair())
    for model in (first, pair(plain)[0]):
        check(model, plain, is_fused)
        assert (FUSED in str(report(model))) == is_fused
        assert trained(model.merge_and_unload().requires_grad_())[0].logits is None


class Changing(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        changed = self.change(logits)
        loss = nn.CrossEntropyLoss(label_smoothing=0.1)(changed[..., :-1, :].flatten(0, 1), labels[:, 1:].flatten())
        return transformers.modeling_outputs.CausalLMOutput(loss + self.penalty(logits), changed)


def changing(change=lambda z: z, penalty=lambda z: 0):
    model = Changing(llama().config)
    model.change, model.penalty = change, penalty
    return model


def masking(z):
    view = z.view(-1, 32)
    view[:, 1] = -9
    return z


def test_a_loss_that_is_written_out_is_followed():
    check(*pair(changing(lambda z: 2 * nn.functional.tanh(z.float() * 30).contiguous() / 0.5)))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"change": lambda z: z + torch.arange(32)}, "add"),
        ({"change": lambda z: torch.arange(32) * z}, "mul"),
        ({"change": lambda z: z * -1}, "multiplication"),
        ({"change": lambda z: z.tanh().tanh()}, "a second tanh"),
        ({"change": lambda z: z[..., :31]}, "indexing"),
        ({"change": lambda z: z.clamp(max=0.01)}, "clamp"),
        ({"change": masking}, "setitem"),
        ({"penalty": lambda z: z.logsumexp(-1).square().mean()}, "logsumexp"),
    ],
)
def test_what_cannot_be_followed_is_computed_as_before(keywords, cause):
    plain, later = changing(**keywords), convert(changing(), fuse_loss=True)
    with pytest.warns(UserWarning, match="the loss is not fused"):
        model, _ = pair(plain)
    later.load_state_dict(plain.state_dict())
    later.change, later.penalty = plain.change, plain.penalty
    for each in (model, later):
        check(each, plain, is_fused=False)
        assert f"not fused: it does more to its logits than a fused loss can follow: {cause}" in str(report(each))


def test_other_models_and_wrong_arguments():
    with pytest.warns(UserWarning, match="no causal language model"):
        assert "no causal language model" in str(report(convert(nn.Linear(2, 2), fuse_loss=True)))
    with pytest.raises(TypeError, match="fuse_loss is 'yes'"):
        convert(llama(), fuse_loss="yes")


@on_each_device
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_quantized_heads_and_autocast(where, quantize):
    model, plain = pair(llama().to(where), quantize=quantize)
    with torch.autocast(where, torch.bfloat16):
        (found, gradients), (expected, others) = trained(model), trained(convert(plain, quantize=quantize))
    assert found.logits is None and found.loss.dtype == torch.float32 and error(found.loss, expected.loss) < 1e-3
    assert list(gradients) == list(others) and max(map(error, gradients.values(), others.values())) < 0.03


def test_one_compiled_graph():
    torch.compiler.reset()
    model, plain = pair(built("gemma2", **MODELS["gemma2"]))
    check(torch.compile(model, fullgraph=True, backend="aot_eager"), plain, num_items_in_batch=torch.tensor(9))


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_graph_may_break_between_the_head_and_the_loss(is_fused):
    def change(z):
        torch._dynamo.graph_break()
        return z / 2 if is_fused else masking(z / 2) + 1

    torch.compiler.reset()
    model, plain = pair(changing())
    model.change = plain.change = change
    model.model.forward = torch.compiler.disable(model.model.forward)  # which only saves time
    check(torch.compile(model, backend="eager"), plain, is_fused)


class Activating(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.dense = nn.Linear(32, 32)

    def forward(self, input_ids, labels=None):
        logits = self.lm_head(nn.functional.gelu(self.dense(self.model(input_ids)[0])))
        return transformers.modeling_outputs.CausalLMOutput(self.loss_function(logits, labels, 32), logits)


def test_a_model_that_is_also_a_fused_block():
    model, plain = pair(Activating(llama().config))
    copied = pickle.loads(pickle.dumps(convert(model)))
    check(copied, plain)
    assert str(report(copied)) == str(report(model)) and type(revert(copied)) is Activating


def test_the_trainer(tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": tokens, "labels": labels} for tokens, labels in zip(TOKENS, LABELS, strict=True)]
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 2, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, **settings, save_strategy="no", report_to=[], optim="sgd")
    trainers = [transformers.Trainer(each, arguments, train_dataset=data) for each in pair()]
    assert_close(*(each.train().training_loss for each in trainers), rtol=1e-5, atol=0)
    assert_close(*(each.predict(data).predictions for each in trainers))
