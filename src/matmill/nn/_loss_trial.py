"""Finds out what a model does with its logits, by running its own forward on two tokens and none of its weights.

No result depends on this, since deferred logits are computed whenever they are needed. It tells `convert` and `report`.
"""

from typing import Any

import torch
from torch import nn

from matmill._options import options
from matmill.nn._deferred import Deferred
from matmill.nn._fused_loss import Path, Through
from matmill.nn._layers import loaded_class


def is_transformer(module: nn.Module) -> bool:
    return isinstance(module, loaded_class("transformers.modeling_utils", "PreTrainedModel"))


class _Hidden:
    """What the body of a model gives."""

    def __init__(self) -> None:
        self.last_hidden_state = torch.zeros(1, 2, 1, dtype=torch.float32)

    def __getitem__(self, key: Any) -> Any:
        return (self.last_hidden_state,)[key]

    def __getattr__(self, name: str) -> None:
        return None


class _Absent(nn.Module):
    """Stands for a module with weights."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        vars(self)["_real"] = module

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self)["_real"], name)
        return _Absent(found) if isinstance(found, nn.Module) else found

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if any(isinstance(each, nn.Embedding) or is_transformer(each) for each in self._real.modules()):
            return _Hidden()
        x = arguments[0]
        return x.compute(type(self._real).__name__) if isinstance(x, Deferred) else x


class _Watched(nn.Module):
    """Stands for the model's child that has the head, and keeps its results."""

    def __init__(self, child: nn.Module, path: Path) -> None:
        super().__init__()
        self._modules["child"] = child
        vars(self).update(_through=Through(child, path), _results=[])

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_through"], name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._results.append(result := self._through(*arguments, **keywords))
        return result


def _shell(module: Any, path: Path | None) -> Any:
    """A copy without hooks or weights. The head, at `path`, has one input."""
    if path == ():
        head = nn.Linear(1, module.out_features, False, "meta")
        head.weight = nn.Parameter(torch.zeros(module.out_features, 1, dtype=torch.float32))
        return head
    if path is None and any(True for _ in module.parameters()):
        return _Absent(module)
    shell = object.__new__(type(module))
    nn.Module.__init__(shell)
    vars(shell).update({name: x for name, x in vars(module).items() if name not in vars(shell) and name != "forward"})
    shell._parameters, shell._buffers = dict(module._parameters), dict(module._buffers)
    for name, child in module._modules.items():
        shell._modules[name] = None if child is None else _shell(child, path[1:] if path and name == path[0] else None)
    return shell


def trial(model: nn.Module, path: Path) -> str | None:
    """Why the loss cannot be fused. A model that calls its head itself and cannot run like this is given a chance."""
    error = None
    with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng([]), options(backend="cpu"):
        shell, tokens = _shell(model, path), torch.zeros(1, 2, dtype=torch.int64)
        shell._modules[path[0]] = watched = _Watched(shell._modules[path[0]], path[1:])
        shell._fuses_loss = False
        try:
            shell.forward(input_ids=tokens, labels=tokens.clone())
        except Exception as raised:  # of any kind, as stand-ins have taken the place of its modules
            error = raised
    if not all(isinstance(each, Deferred) for each in watched._results):
        return "a module around its head needs the logits"
    heads = [each.head for each in watched._results]
    if needs := [head.needed_by for head in heads if head.needed_by]:
        return f"it does more to its logits than a fused loss can follow: {needs[0].strip('_')}"
    if any(head.has_given_loss for head in heads) or (error and len(path) == 1):
        return None
    return "its forward could not be followed to a cross-entropy of its head's result"
