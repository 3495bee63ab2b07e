"""What `convert`, `report` and `revert` do about `fuse_loss`."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from matmill.nn._fused_loss import FusedLoss, Path, fuse_loss, obstacle_of
from matmill.nn._loss_trial import is_transformer, trial

_NOTE = "_why_loss_is_not_fused"  # a module keeps it for `report`
Choices = dict[nn.Module, Path | str]  # where each model's head is, or why its loss cannot be fused


def _language_models(module: Any) -> Iterator[Any]:
    """The outermost ones, as those compute the loss."""
    if is_transformer(module) and module.can_generate():
        yield module
    else:
        for child in module.children():
            yield from _language_models(child)


def _choice(model: Any) -> Path | str:
    if isinstance(model, FusedLoss):
        return model._head_path
    if model.config.is_encoder_decoder:
        return "it is no causal language model, as it has an encoder"
    if "forward" in vars(model):
        return "its forward is replaced on the instance; convert before wrapping it"
    head = model.get_output_embeddings()
    path = next((tuple(name.split(".")) for name, each in model.named_modules() if each is head and name), None)
    if path is None or not hasattr(head, "out_features"):
        return "its get_output_embeddings() gives no linear layer of its own"
    return trial(model, path) or path


def choose(model: nn.Module, wanted: Any) -> Choices:
    """It changes nothing."""
    if not isinstance(wanted, bool):
        raise TypeError(f"fuse_loss is {wanted!r}, but must be True or False")
    if not wanted:
        return {}
    found: Choices = {each: _choice(each) for each in _language_models(model)}
    return found or {model: "it has no causal language model of transformers"}


def _reason(model: Any, choice: Path | str) -> str | None:
    return choice if isinstance(choice, str) else obstacle_of(model._modules.get(choice[0]), choice[1:])


def notes(choices: Choices) -> dict[nn.Module, str]:
    reasons = {model: _reason(model, choice) for model, choice in choices.items()}
    return {model: f"the loss is not fused ({reason})" for model, reason in reasons.items() if reason}


def fuse(choices: Choices) -> None:
    """A head with hooks or adapters may lose them, so its model is prepared all the same."""
    for model, choice in choices.items():
        for name in (_NOTE, "_fuses_loss"):
            vars(model).pop(name, None)
        if isinstance(choice, str):
            vars(model)[_NOTE] = choice
        elif not isinstance(model, FusedLoss):
            fuse_loss(model, choice)


def unfuse(module: Any) -> None:
    vars(module).pop(_NOTE, None)
    if "_head_path" in vars(type(module)):
        module.__class__ = module._class_without_loss
    elif isinstance(module, FusedLoss):  # FSDP has derived a class from ours
        vars(module)["_fuses_loss"] = False


def lines(names: dict[nn.Module, list[str]]) -> Iterator[str]:
    """For `report`: how things stand now with each model whose loss was to be fused."""
    for model, (name, *_) in names.items():
        reason = vars(model).get(_NOTE)
        if isinstance(model, FusedLoss) and model._fuses_loss:
            reason = _reason(model, model._head_path) or trial(model, model._head_path)
        elif reason is None:
            continue
        subject = f"The loss of {name}" if name else "The loss"
        yield f"{subject} is not fused: {reason}." if reason else f"{subject} is fused with its head, in training mode."
