"""Tells `report` what is fused, and why some things are not."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import nn

from matmill.nn._fusion.blocks import Block, Summary, module_at, reasons
from matmill.nn._fusion.conditions import has_hooks, has_no_global_hooks
from matmill.nn._fusion.reading import is_layer


def _hindrance(block: nn.Module, fusion: Summary) -> str | None:
    """What makes the original code run at present."""
    for name, cls in fusion.modules:
        module = module_at(block, name)
        if type(module) is not cls or (name in fusion.layers and not is_layer(module)):
            return f"{name} has been replaced, wrapped or parametrized"
        if has_hooks(module) or "forward" in vars(module):
            return f"{name} has hooks" if has_hooks(module) else f"the forward of {name} has been replaced"
    return None if has_no_global_hooks() else "there are hooks on all modules"


def _findings(module: nn.Module) -> Iterator[tuple[bool, str]]:
    """Whether each is of something that is fused, and its text."""
    for fusion in module._fusions if isinstance(module, Block) else ():
        text, hindrance = f"{fusion.description} ({', '.join(fusion.layers)})", _hindrance(module, fusion)
        yield (False, f"{text}, while {hindrance}") if hindrance else (True, text)
    yield from ((False, reason) for reason in reasons(module))


def fusion_lines(names: Mapping[nn.Module, list[str]]) -> Iterator[str]:
    """Names that differ only in their numbers share a pattern."""
    found: dict[bool, dict[str, dict[str, set[str]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))
    for module, (name, *_) in names.items():
        for is_fused, text in _findings(module):
            found[is_fused][text][re.sub(r"\b\d+\b", "*", name)].add(name or "the model itself")
    for is_fused in sorted(found, reverse=True):
        yield "Fused:" if is_fused else "Not fused:"
        for text, patterns in found[is_fused].items():
            yield f"  {text}"
            yield from (
                f"    {key} ({len(x)} of them)" if len(x) > 1 else f"    {min(x)}" for key, x in patterns.items()
            )
