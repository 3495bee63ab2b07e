"""accelerate wraps the forward of each module that it places or offloads, and keeps the method that it found."""

import contextlib
from collections.abc import Iterable, Iterator
from types import MethodType

from torch import nn

OFFLOADED = "accelerate has offloaded it; call matmill.nn.from_pretrained with quantize and device_map"


def is_hooked(module: nn.Module) -> bool:
    """Whether accelerate's wrapper is all that stands before the forward of the module's class."""
    wrapper, found = getattr(vars(module).get("forward"), "func", None), vars(module).get("_old_forward")
    is_own = isinstance(found, MethodType) and found.__self__ is module and found.__func__ is type(module).forward
    return is_own and getattr(wrapper, "__module__", None) == "accelerate.hooks"


def has_other_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) and not is_hooked(module)


def offloaded(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Those with tensors that accelerate brings in only for a call."""
    within = {inner for each in modules if "_hf_hook" in vars(each) for inner in each.modules()}
    return {each for each in within if any(x.is_meta for x in (*each.parameters(False), *each.buffers(False)))}


@contextlib.contextmanager
def following_classes(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Afterwards each wrapper calls the forward of whatever class its module has by then."""
    hooked = [each for each in modules if is_hooked(each)]
    try:
        yield
    finally:
        for each in hooked:
            vars(each)["_old_forward"] = MethodType(type(each).forward, each)
