"""Tells `report` what is fused, and why some things are not."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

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


def name_lines(names: Iterable[str]) -> Iterator[str]:
    """Names that differ only in their numbers share a pattern."""
    by_pattern: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        by_pattern[re.sub(r"\b\d+\b", "*", name)].append(name or "the model itself")
    for pattern, alike in by_pattern.items():
        yield f"    {pattern} ({len(alike)} of them)" if len(alike) > 1 else f"    {alike[0]}"


def fusion_lines(names: Mapping[nn.Module, list[str]]) -> Iterator[str]:
    found: dict[bool, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for module, (name, *_) in names.items():
        for is_fused, text in _findings(module):
            found[is_fused][text].append(name)
    for is_fused in sorted(found, reverse=True):
        yield "Fused:" if is_fused else "Not fused:"
        for text, own in found[is_fused].items():
            yield f"  {text}"
            yield from name_lines(own)
