"""What matmill knows of transformers' experts interface: which modules follow it, and how their calls are routed."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from matmill.nn._accelerate import has_other_forward
from matmill.nn._experts.stand_in import on_trial, stand_in

_MODULE = "transformers.integrations.moe"
_IMPLEMENTATION = "matmill.nn.convert"


def is_dispatcher(forward: Any) -> bool:
    """Whether it is the forward of `use_experts_implementation`, which has taken the name of the one that it wraps."""
    return hasattr(forward, "__wrapped__") and getattr(forward, "__globals__", {}).get("__name__") == _MODULE


def follows_interface(module: nn.Module) -> bool:
    return "has_gate" in vars(module) and any(is_dispatcher(vars(cls).get("forward")) for cls in type(module).__mro__)


def projections(module: Any) -> tuple[str, str]:
    """The names of the two weights."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def bias_names(module: Any) -> tuple[str, ...]:
    return tuple(f"{name}_bias" for name in projections(module) if module.has_bias)


def is_parallelizer(forward: Any) -> bool:
    """Whether it is what transformers' tensor or expert parallelism puts on an instance, around its bound forward."""
    return str(getattr(forward, "__module__", "")).startswith("transformers.distributed.")


def implementation(module: Any, dispatcher: Any) -> Callable[..., Tensor]:
    """What the dispatcher would call, were the module not converted."""
    registry = inspect.getclosurevars(dispatcher).nonlocals["experts_interface"]
    config = module.config.original if isinstance(module.config, Rerouted) else module.config
    return registry.get(config._experts_implementation, dispatcher.__wrapped__)  # type: ignore[no-any-return]


def _agrees_with_interface(module: Any, forward: Callable[..., Tensor]) -> bool:
    """Compares it with transformers' simplest implementation, on tiny weights. If it cannot run so, it is believed."""
    first, down = projections(module)
    with on_trial(), torch.no_grad():
        torch.default_generator.manual_seed(0)
        tiny: dict[str, Any] = {}
        for name, n, k in ((first, 8 if module.has_gate else 4, 6), (down, 6, 4)):
            tiny[name] = 2 * torch.randn((3, k, n) if module.is_transposed else (3, n, k), dtype=torch.float32)
            tiny[f"{name}_bias"] = torch.randn(3, n, dtype=torch.float32)
        tiny |= {"num_experts": 3, "_apply_post_expert_norm": lambda rows, _: rows / (1 + rows.abs())}
        x, weights = torch.randn(8, 6, dtype=torch.float32), torch.rand(8, 2, dtype=torch.float32)
        arguments = stand_in(module, {}, **tiny), x, torch.arange(16).view(8, 2) % 3, weights
        try:
            found, expected = forward(*arguments), sys.modules[_MODULE].batched_mm_experts_forward(*arguments)
            return bool((found - expected).norm() <= 0.01 * expected.norm())
        except Exception:
            return True


def departure(module: Any) -> str | None:
    """How the module's forward departs from what the interface prescribes, if it does."""
    dispatcher = type(module).forward
    if not is_dispatcher(dispatcher):
        return "a subclass with its own forward"
    if has_other_forward(module) and not is_parallelizer(module.forward):
        return "forward is replaced on the instance"
    current = implementation(module, dispatcher)
    if current is dispatcher.__wrapped__:
        agrees = _agrees_with_interface(module, current)
        return None if agrees else "its eager forward does not compute what transformers' experts interface does"
    if not str(getattr(current, "__module__", "")).startswith("transformers."):
        return f"its experts_implementation, {module.config._experts_implementation!r}, is not one of transformers'"
    return None


class Rerouted:
    """Stands for one module's config. Its parallelizer holds the old forward, which asks the config what to call."""

    _experts_implementation = _IMPLEMENTATION

    def __init__(self, original: Any) -> None:
        self.original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("original"), name)


def _class_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def reroute(module: Any) -> None:
    """Makes the old forward of a parallelized module call that of its present class."""
    if has_other_forward(module) and not isinstance(module.config, Rerouted):
        sys.modules[_MODULE].ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _class_forward)
        module.config = Rerouted(module.config)


def stop_rerouting(module: Any) -> None:
    if isinstance(module.config, Rerouted):
        module.config = module.config.original
