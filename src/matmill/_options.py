"""Options, for one thread or task, or for the whole process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from matmill import _native

BACKENDS = _native.BACKENDS[1:]
MOST_MULTIPROCESSORS = 65535

Passed = tuple[Any, ...]  # the options as an operator takes them
BACKEND, ALLOW_TF32, BATCH_INVARIANT, SM_LIMIT = range(4)  # their places in it
UNSET: Passed = (None, None, False, None)


_innermost: ContextVar["_Block"] = ContextVar("matmill.options")


class _Block:
    """The options of a `with` block and of those around it."""

    # torch.compile cannot trace a ContextVar, but it reads and guards a property whose getter is written in C. The
    # getter is given `self`, which `get` takes as its default.
    innermost: Any = property(_innermost.get)

    def __init__(self, values: dict[str, Any], outer: "_Block | None" = None) -> None:
        self.values, self.outer = values, outer

    def encloses(self, block: "_Block | None") -> bool:
        return block is not None and (block is self or self.encloses(block.outer))


@contextmanager
def _entered(values: dict[str, Any]) -> Iterator[None]:
    """A block that is in a generator may end after the one around it, or in another task."""
    outer = _outside.innermost
    token = _innermost.set(block := _Block(outer.values | values, outer))
    try:
        yield
    finally:
        current = _outside.innermost
        try:
            _innermost.reset(token)
        except ValueError:  # the task that entered it still has it
            block.values = outer.values
        else:
            if not block.encloses(current):
                _innermost.set(current)


class _Traced(threading.local):
    """The options of the blocks within a function that torch.compile is tracing. When a graph runs, there are none."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}


_outside, _traced = _Block({}), _Traced()
_defaults: dict[str, Any] = {}


def chosen() -> dict[str, Any]:
    """The options that somebody has set for this thread or task."""
    return _defaults | _outside.innermost.values | _traced.values  # type: ignore[no-any-return]


def current(name: str) -> Any:
    """The option's value here, or None if nobody has set it."""
    return chosen().get(name)


def passed() -> Passed:
    """The options here, for a product that may run later or on another thread."""
    if not _defaults and not _outside.innermost.values and not _traced.values:
        return UNSET
    values = chosen()
    return values.get("backend"), values.get("allow_tf32"), values.get("batch_invariant", False), values.get("sm_limit")


def _device(device: Any) -> torch.device:
    try:
        if isinstance(device, str | torch.device):
            return torch.device(device)
    except RuntimeError:
        pass
    error = ValueError if isinstance(device, str) else TypeError
    raise error(f"device is {device!r}, but must be None or a device such as 'cpu', 'cuda' or 'cuda:1'")


def _checked(backend: Any, device: Any, allow_tf32: Any, batch_invariant: Any, sm_limit: Any) -> dict[str, Any]:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but must be None or one of {', '.join(map(repr, BACKENDS))}")
    switches = {"allow_tf32": allow_tf32, "batch_invariant": batch_invariant}
    for name, value in switches.items():
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, but must be True, False or None")
    if sm_limit is not None and (type(sm_limit) is not int or not 0 < sm_limit <= MOST_MULTIPROCESSORS):
        error = ValueError if type(sm_limit) is int else TypeError
        raise error(f"sm_limit is {sm_limit!r}, but must be None or a whole number from 1 to {MOST_MULTIPROCESSORS}")
    values = {"backend": backend, "device": None if device is None else _device(device), "sm_limit": sm_limit}
    return {name: value for name, value in (values | switches).items() if value is not None}


@contextmanager
def options(
    *,
    backend: str | None = None,
    device: str | torch.device | None = None,
    allow_tf32: bool | None = None,
    batch_invariant: bool | None = None,
    sm_limit: int | None = None,
) -> Iterator[None]:
    """Sets options in a `with` block, for this thread or task. None inherits from outer blocks, then `set_options`.

    Args:
        backend: "hopper", "triton" or "cpu". A product that this back end cannot take is refused.
        device: where NumPy arrays are multiplied, such as "cuda": they are copied there and back. Tensors stay put.
        allow_tf32: whether float32 operands may be cut to TF32 on a GPU. Unset, it follows torch's setting.
        batch_invariant: whether a row's bits must not depend on how many rows come with it, or on where it lies.
        sm_limit: the most multiprocessors of a GPU that a product may take.
    """
    values = _checked(backend, device, allow_tf32, batch_invariant, sm_limit)
    if not is_dynamo_compiling():
        with _entered(values):
            yield
        return
    outer = _traced.values
    _traced.values = outer | values
    try:
        yield
    finally:
        _traced.values = outer


def set_options(
    *,
    backend: str | None = None,
    device: str | torch.device | None = None,
    allow_tf32: bool | None = None,
    batch_invariant: bool | None = None,
    sm_limit: int | None = None,
) -> None:
    """Replaces the defaults of the whole process, with the keywords of `options`. `set_options()` clears them."""
    global _defaults
    _defaults = _checked(backend, device, allow_tf32, batch_invariant, sm_limit)
