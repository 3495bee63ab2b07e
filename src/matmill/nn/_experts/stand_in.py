"""Tries a module's methods on made-up numbers, without running its hooks or changing it."""

import contextlib
import copy
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn


def _without_hooks(module: nn.Module, training: bool) -> nn.Module:
    twin = copy.copy(module)
    vars(twin).update({name: {} for name in vars(twin) if "_hooks" in name}, training=training)
    twin._modules = {name: each and _without_hooks(each, training) for name, each in module._modules.items()}
    twin._buffers = {name: each if each is None else each.clone() for name, each in module._buffers.items()}
    return twin


def stand_in(module: nn.Module, read: dict[str, Any], **replaced: Any) -> Any:
    """What to give the module's methods as `self`. Every attribute of the module that they read is put in `read`."""
    training = replaced.get("training", False)

    class StandIn:
        def __getattribute__(self, name: str) -> Any:
            value = replaced[name] if name in replaced else getattr(module, name)
            if isinstance(value, MethodType) and value.__self__ is module:
                return MethodType(value.__func__, self)
            if name != "__class__":
                read[name] = value
            return _without_hooks(value, training) if isinstance(value, nn.Module) else value

    return StandIn()


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """Whatever modes the caller is in, tensors are ordinary ones on the CPU, and its random numbers are not used up."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        yield
