"""Gives a causal language model a subclass of its class, whose head defers its logits while a loss is computed."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, float64, nn

from matmill._torch_internals import has_global_hooks
from matmill.nn._deferred import Deferred, defer
from matmill.nn._fusion.conditions import has_hooks
from matmill.nn._inputs import can_multiply
from matmill.nn._layers import has_own_forward
from matmill.nn._quantized import Quantized

PICKLE_VERSION = 1
Path = tuple[str, ...]  # the names of the modules from a model down to its head


class _Running(threading.local):
    def __init__(self) -> None:
        self.model: nn.Module | None = None  # whose forward is computing a loss


_running = _Running()


def obstacle_of(module: Any, path: Path) -> str | None:
    """Why the head, which lies at `path` within the module, must now be called as it is."""
    what = "a module around its head" if path else "its head"
    if not isinstance(module, nn.Module):
        return "its head is gone"
    if has_hooks(module) or has_global_hooks():
        return f"{what} has hooks"
    if "forward" in module.__dict__:
        return f"{what} has its forward replaced on the instance"
    if path:
        return obstacle_of(module._modules.get(path[0]), path[1:])
    if not isinstance(module, nn.Linear) or has_own_forward(type(module)):
        return f"its head is a {type(module).__module__}.{type(module).__name__}, which has its own forward"
    if not isinstance(module, Quantized) and not can_multiply(module.weight, module.bias):
        return "its head has a weight that matmill cannot multiply"
    return None


class Through:
    """Stands for the head, or for a module on the way to it. Its names are unlike any that a module would have."""

    def __init__(self, module: nn.Module, path: Path) -> None:
        self._matmill_module, self._matmill_path = module, path

    def __getattr__(self, name: str) -> Any:
        found, path = getattr(self._matmill_module, name), self._matmill_path
        return Through(found, path[1:]) if path and name == path[0] else found

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self._matmill_module
        if self._matmill_path:
            return type(module).forward(self, *arguments, **keywords)
        x = arguments[0] if len(arguments) == 1 and not keywords else None
        fits = isinstance(x, Tensor) and can_multiply(x) and not (x.dtype is float64 and isinstance(module, Quantized))
        return defer(module, x) if fits else module(*arguments, **keywords)  # type: ignore[arg-type]


def _finished(x: Any) -> Any:
    """Logits that went only into a loss become None. They keep their place in a tuple."""
    if isinstance(x, Deferred):
        return None if x.head.has_given_loss and x.head.needed_by is None else x.compute("the caller")
    if isinstance(x, dict):
        if any(isinstance(each, Deferred) for each in x.values()):
            return type(x)(**{name: _finished(each) for name, each in x.items()})
    elif isinstance(x, (tuple, list)) and any(isinstance(each, Deferred) for each in x):
        items = [_finished(each) for each in x]
        return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
    return x


class FusedLoss(nn.Module):
    """It goes before the model's own class among the bases."""

    _class_without_loss: ClassVar[Any]
    _head_path: ClassVar[Path]
    _fuses_loss = True  # unless it has been reverted, and could not get its class back

    def __init_subclass__(cls, **keywords: Any) -> None:
        """The model's class does not hear of ours, which keeps all its settings."""
        if "_head_path" not in vars(cls):
            super().__init_subclass__(**keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "_head_path" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        plain = object.__new__(self._class_without_loss)
        plain.__dict__ = self.__dict__
        make, arguments, *rest = plain.__reduce_ex__(max(protocol, 2))
        return _unpickle_model, (PICKLE_VERSION, self._head_path, make, arguments), *rest

    def __setstate__(self, state: Any) -> None:
        """The model's own class may change itself here."""
        if "_head_path" not in vars(type(self)):
            return super().__setstate__(state)  # type: ignore[no-untyped-call, no-any-return]
        path, self.__class__ = self._head_path, self._class_without_loss
        self.__setstate__(state)
        return fuse_loss(self, path)


def _unpickle_model(version: int, path: Path, make: Callable[..., nn.Module], arguments: Any) -> nn.Module:
    """Pickles call this function, so it keeps its arguments, and the name that they store."""
    if version != PICKLE_VERSION:
        raise RuntimeError(
            f"a model with a fused loss has version {version}, but this matmill reads only version {PICKLE_VERSION}; "
            "upgrade matmill"
        )
    fuse_loss(model := make(*arguments), path)
    return model


_unpickle_model.__module__ = "matmill._layers"


def _place_of_labels(forward: Any) -> int | None:
    names = [name for name, each in inspect.signature(forward).parameters.items() if each.kind < each.VAR_POSITIONAL]
    return names.index("labels") - 1 if "labels" in names else None


@functools.cache
def _fused_class(original: Any, path: Path) -> Any:
    """It has the name and the signature of the original, which transformers and PEFT go by."""
    place, first, rest = _place_of_labels(original.forward), path[0], path[1:]

    @functools.wraps(original.forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        labels = arguments[place] if place is not None and place < len(arguments) else keywords.get("labels")
        if labels is None or not self.training or not self._fuses_loss or obstacle_of(self._modules.get(first), rest):
            return original.forward(self, *arguments, **keywords)
        outer, _running.model = _running.model, self
        try:
            return _finished(original.forward(self, *arguments, **keywords))
        finally:
            _running.model = outer

    def child(self: Any) -> Any:
        if first not in self._modules:
            raise AttributeError(first)
        module = self._modules[first]
        return Through(module, rest) if _running.model is self else module

    members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"_class_without_loss": original, "_head_path": path}
    members |= {"forward": forward, first: property(child)}
    return type(original)(original.__name__, (FusedLoss, original), members)


def fuse_loss(model: Any, path: Path) -> None:
    model.__class__ = _fused_class(model.__class__, path)
