"""Finds the methods of a module that have something to fuse."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from matmill.nn._fusion.chains import chains_in
from matmill.nn._fusion.reading import Findings, Found, Reading, Scope, is_layer
from matmill.nn._fusion.rewriting import Fusion, rewritten
from matmill.nn._fusion.siblings import siblings_in
from matmill.nn._fusion.suites import Suite, suites_in
from matmill.nn._fusion.syntax import cells_of, function_like, names_written, parsed, tree_of


def _wrapping(function: FunctionType) -> list[FunctionType]:
    """From a method down to the function that its decorators wrap."""
    inner = vars(function).get("__wrapped__")
    return [function, *_wrapping(inner)] if type(inner) is FunctionType and _cell_of(function) else [function]


def _cell_of(wrapper: FunctionType) -> str | None:
    with contextlib.suppress(ValueError):  # a cell is empty
        return next(
            (name for name, x in cells_of(wrapper).items() if x.cell_contents is vars(wrapper)["__wrapped__"]), None
        )
    return None


def _methods(cls: type) -> dict[str, FunctionType]:
    """`forward`, and those that it may call."""
    methods, names = {}, ["forward"]
    for name in names:
        method = inspect.getattr_static(cls, name, None)
        if type(method) is FunctionType and (name == "forward" or not hasattr(nn.Module, name)):
            methods[name] = method
            names += [each for each in _wrapping(method)[-1].__code__.co_names if each not in names]
    return methods


@functools.lru_cache(maxsize=16)
def _sequential_tree(keys: tuple[str, ...]) -> ast.FunctionDef:
    steps = "".join(f"input = self._modules[{key!r}](input); " for key in keys)
    return parsed(f"def forward(self, input): {steps}return input", nn.Sequential.forward.__code__.co_firstlineno)[0]  # type: ignore[no-any-return]


def _has_keys(sequential: nn.Module, keys: tuple[str, ...]) -> bool:
    return tuple(sequential._modules) == keys


class Method(NamedTuple):
    owner: type
    name: str
    wrapping: list[FunctionType]
    tree: ast.FunctionDef
    fusions: list[Fusion]
    inherited: str  # an expression for the method that the module's own class has
    holds: str  # and one for whether that is still what was read

    def built(self, values: dict[str, Any]) -> Any:
        (*wrappers, inner), owner, name = self.wrapping, self.owner, self.name
        made = rewritten(inner, self.tree, self.fusions, values, self.inherited, "True" if wrappers else self.holds)
        for wrapper in reversed(wrappers):
            made = function_like(wrapper, None, {str(_cell_of(wrapper)): made})
        if not wrappers:
            return made

        @functools.wraps(outermost := wrappers[0])
        def method(*arguments: Any, **keywords: Any) -> Any:
            """A method that has taken this one's place must not get its decorators too."""
            inherited = getattr(owner, name)
            return (made if inherited is outermost else inherited)(*arguments, **keywords)

        return method


def methods_to_fuse(module: nn.Module, cls: type, findings: Findings) -> Iterator[Method]:
    children = {name for name, child in module._modules.items() if child is not None and _has_layers(child)}
    for name, method in _methods(cls).items() if children else ():
        wrapping, named = _wrapping(method), Reading(findings).named
        inherited, code = f"{named(cls)}.{name}", wrapping[-1].__code__
        holds = f"{inherited} is {named(method)}"
        if method is nn.Sequential.forward and getattr(cls, "__iter__", None) is nn.Sequential.__iter__:
            tree: ast.FunctionDef | None = _sequential_tree(keys := tuple(module._modules))
            holds += f" and {named(_has_keys)}(self, {keys})"
        elif children.isdisjoint(code.co_names) or not code.co_argcount:
            continue
        elif not (tree := tree_of(wrapping[-1])) and any(is_layer(module._modules.get(x)) for x in code.co_names):
            findings.notes[f"its {name} cannot be read, as when it has branches and no source that matches it"] = None
        if tree is None or (owner := code.co_varnames[0]) in names_written(tree):
            continue
        suites = list(suites_in(Suite(tree.body, Scope(wrapping[-1], {owner: Found(module, owner)}), lambda _: False)))
        fusions: list[Fusion] = [chain for each in suites for chain in chains_in(each, findings)]
        fusions += [siblings for each in suites for siblings in siblings_in(each, findings, tree)]
        if fusions:
            yield Method(cls, name, wrapping, tree, fusions, inherited, holds)


def _has_layers(child: nn.Module) -> bool:
    return is_layer(child) or any(map(is_layer, child._modules.values()))
