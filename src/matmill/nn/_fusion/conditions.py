"""The tests by which a rewritten method checks what was assumed. torch.compile traces them."""

import functools
from types import MethodType
from typing import Any

from torch import Tensor

from matmill._torch_internals import has_autocast, has_global_hooks


def has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_plain(module: Any, cls: Any, forward: Any) -> bool:
    """Whether to call the module is only to call this function."""
    if type(module) is not cls or cls.forward is not forward:
        return False
    own = module.__dict__
    return not ("forward" in own or "_compiled_call_impl" in own or has_hooks(module))


def has_no_global_hooks() -> bool:
    return not has_global_hooks()


def is_same(x: Any, constant: Any) -> bool:
    return type(x) is type(constant) and x == constant


def is_method(x: Any, function: Any) -> bool:
    return isinstance(x, MethodType) and x.__func__ is function


def is_partial(x: Any, keywords: int) -> bool:
    return isinstance(x, functools.partial) and not x.args and len(x.keywords) == keywords


def has_rank(x: Any, rank: int) -> bool:
    return isinstance(x, Tensor) and x.dim() == rank


def is_autocasting() -> bool:
    return has_autocast()  # type: ignore[no-any-return]
