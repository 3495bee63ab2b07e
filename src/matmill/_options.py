"""Options, for one thread or for the whole process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from matmill import _native

BACKENDS = _native.BACKENDS[1:]


class _Local(threading.local):
    # Not a ContextVar, which torch.compile cannot trace.
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}


_local = _Local()
_defaults: dict[str, Any] = {}


def current(name: str) -> Any:
    """The option's value on this thread, or None if nobody has set it."""
    values = _local.values
    return values[name] if name in values else _defaults.get(name)


def _device(device: Any) -> torch.device:
    try:
        if isinstance(device, str | torch.device):
            return torch.device(device)
    except RuntimeError:
        pass
    error = ValueError if isinstance(device, str) else TypeError
    raise error(f"device is {device!r}, but must be None or a device such as 'cpu', 'cuda' or 'cuda:1'")


def _checked(backend: str | None, device: Any, allow_tf32: bool | None) -> dict[str, Any]:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but must be None or one of {', '.join(map(repr, BACKENDS))}")
    if allow_tf32 is not None and not isinstance(allow_tf32, bool):
        raise TypeError(f"allow_tf32 is {allow_tf32!r}, but must be True, False or None")
    values = {"backend": backend, "device": None if device is None else _device(device), "allow_tf32": allow_tf32}
    return {name: value for name, value in values.items() if value is not None}


@contextmanager
def options(
    *, backend: str | None = None, device: str | torch.device | None = None, allow_tf32: bool | None = None
) -> Iterator[None]:
    """Sets options for this thread, inside a `with` block. None inherits from an outer block, then `set_options`.

    Args:
        backend: "hopper", "triton" or "cpu". A product that this back end cannot take is refused.
        device: where NumPy arrays are multiplied, such as "cuda": they are copied there and back. Tensors stay put.
        allow_tf32: whether float32 operands may be cut to TF32 on a GPU. Unset, it follows torch's setting.
    """
    outer = _local.values
    _local.values = outer | _checked(backend, device, allow_tf32)
    try:
        yield
    finally:
        _local.values = outer


def set_options(
    *, backend: str | None = None, device: str | torch.device | None = None, allow_tf32: bool | None = None
) -> None:
    """Replaces the defaults of the whole process, with the keywords of `options`. `set_options()` clears them."""
    global _defaults
    _defaults = _checked(backend, device, allow_tf32)
