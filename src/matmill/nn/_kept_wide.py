"""Finds the layers that `quantize` passes over, as they are small and suffer the most from it."""

from collections.abc import Iterable, Iterator

from torch import nn


def _routers(module: nn.Module) -> Iterator[nn.Module]:
    """A gate beside no experts belongs to a gated block. A router may be the layer itself, or hold it."""
    has_experts = any("expert" in name for name in (*module._modules, *module._parameters))
    for name, child in module.named_children():
        if name == "router" or (has_experts and name.split("_")[-1] in ("router", "gate", "gating")):
            yield from (child, *child.children())


def _adapters(module: nn.Module) -> Iterator[nn.Module]:
    """PEFT's layers list the children that it trains, and its model may have an encoder of prompts."""
    names = (*getattr(type(module), "adapter_layer_names", ()), *(["prompt_encoder"] if _is_of_peft(module) else ()))
    for name, child in module.named_children():
        if name in names:
            yield from child.modules()


def _is_of_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def kept_wide(modules: Iterable[nn.Module]) -> set[nn.Module]:
    return {found for module in modules for found in (*_routers(module), *_adapters(module))}
