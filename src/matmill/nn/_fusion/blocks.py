"""Gives a module that has something to fuse a subclass of its class, with the rewritten methods, and takes it back."""

import ast
import contextlib
import functools
import inspect
import weakref
from abc import ABCMeta
from collections.abc import Callable, Container, Hashable, Iterator
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from matmill.nn._fusion import side_by_side
from matmill.nn._fusion.chains import chains_in
from matmill.nn._fusion.reading import Findings, Found, Reading, Scope, is_layer
from matmill.nn._fusion.rewriting import Fusion, rewritten
from matmill.nn._fusion.siblings import Siblings, siblings_in
from matmill.nn._fusion.suites import Suite, suites_in
from matmill.nn._fusion.syntax import cells_of, function_like, names_written, parsed, tree_of

PICKLE_VERSION = 1
_classes: weakref.WeakValueDictionary[Hashable, type] = weakref.WeakValueDictionary()


class Summary(NamedTuple):
    """Of one fusion, with the names that the modules have within their block."""

    description: str
    layers: tuple[str, ...]
    modules: tuple[str, ...]
    is_shared: bool


class Block(nn.Module):
    """It goes before the module's own class among the bases."""

    _unfused_class: ClassVar[type[nn.Module]]
    _fusions: ClassVar[tuple[Summary, ...]] = ()
    _passed_over: ClassVar[tuple[str, ...]] = ()  # the modules within it that were skipped

    def __init_subclass__(cls, **keywords: Any) -> None:
        """The module's class does not hear of ours, as it may keep a register of its subclasses."""
        if "_unfused_class" not in vars(cls):
            super().__init_subclass__(**keywords)

    def _sibling_layers(self) -> Iterator[dict[str, Any]]:
        """By their names. A layer is in one group at most."""
        seen: set[str] = set()
        for fusion in sorted(self._fusions, key=lambda each: -len(each.layers)):
            if fusion.is_shared and seen.isdisjoint(fusion.layers):
                seen.update(fusion.layers)
                layers = {name: module_at(self, name) for name in fusion.layers}
                if all(map(is_layer, layers.values())):
                    yield layers

    def _lay_siblings(self, is_loaded: bool = False) -> None:
        for layers in self._sibling_layers():
            side_by_side.lay(list(layers.values()), is_loaded)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._lay_siblings()
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *rest: Any, **named: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest, **named)
        for layers in self._sibling_layers() if metadata.get("assign_to_params_buffers") else ():
            side_by_side.lay_in_state(state_dict, [f"{prefix}{name}." for name in layers])

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No code is stored. The block is fused again when it is loaded, as its class may have changed by then."""
        if not is_block(self):
            return super().__reduce_ex__(protocol)
        return _unpickle_block, (self._unfused_class, PICKLE_VERSION, self._passed_over), self.__getstate__()  # type: ignore[no-untyped-call]


class _Loading(Block):
    """A block that has no state yet."""

    _unfused_class = nn.Module

    def __setstate__(self, state: Any) -> None:
        passed_over = self._passed_over
        unfuse(self)
        self.__setstate__(state)
        if _is_complete(self):
            fuse(self, {module_at(self, name) for name in passed_over}, is_loaded=True)


def _is_complete(module: nn.Module | None) -> bool:
    """A module within it may be waiting for its state, if it refers back to the block."""
    return module is None or ("_modules" in vars(module) and all(map(_is_complete, module._modules.values())))


def _subclass(base: type, original: Any, members: dict[str, Any]) -> type:
    """transformers and PEFT know a module by its class's name."""
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(original)(original.__name__, (base, original), names | members | {"_unfused_class": original})  # type: ignore[no-any-return]


def _unpickle_block(original: type, version: int, passed_over: tuple[str, ...]) -> nn.Module:
    """Pickles call this function, so it keeps its arguments, and the name that they store."""
    if version != PICKLE_VERSION:
        raise RuntimeError(
            f"a fused block has version {version}, but this matmill reads only version 1; upgrade matmill"
        )
    key = (_Loading, original, passed_over)
    return object.__new__(
        _classes.get(key) or _classes.setdefault(key, _subclass(_Loading, original, {"_passed_over": passed_over}))
    )


_unpickle_block.__module__ = "matmill._layers"


def is_block(module: nn.Module) -> bool:
    return "_unfused_class" in vars(type(module))


def module_at(block: nn.Module, name: str) -> Any:
    return functools.reduce(lambda owner, step: getattr(owner, "_modules", {}).get(step), name.split("."), block)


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


class _Method(NamedTuple):
    name: str
    wrapping: list[FunctionType]
    tree: ast.FunctionDef
    fusions: list[Fusion]
    inherited: str  # an expression for the method that the module's own class has
    holds: str

    def built(self, values: dict[str, Any]) -> FunctionType:
        *wrappers, inner = self.wrapping
        made = rewritten(inner, self.tree, self.fusions, values, self.inherited, self.holds)
        for wrapper in reversed(wrappers):
            made = function_like(wrapper, None, {str(_cell_of(wrapper)): made})
        return made


def _analysed(module: nn.Module, cls: type, findings: Findings) -> Iterator[_Method]:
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
        elif not (tree := tree_of(wrapping[-1])):
            findings.notes[f"its {name} has no source that matches its code, and is not simple enough without"] = None
        if tree is None or (owner := code.co_varnames[0]) in names_written(tree):
            continue
        suites = list(suites_in(Suite(tree.body, Scope(wrapping[-1], {owner: Found(module, owner)}), lambda _: False)))
        fusions: list[Fusion] = [chain for each in suites for chain in chains_in(each, findings)]
        fusions += [siblings for each in suites for siblings in siblings_in(each, findings, tree)]
        if fusions:
            yield _Method(name, wrapping, tree, fusions, inherited, holds)


def _has_layers(child: nn.Module) -> bool:
    is_container = isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    return is_layer(child) or (is_container and any(map(is_layer, child._modules.values())))


def _obstacle(module: nn.Module) -> str | None:
    cls = type(module)
    if type(cls) not in (type, ABCMeta) or nn.utils.parametrize.is_parametrized(module):
        return "its class cannot be replaced"
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return "its class pickles in its own way"
    return None


def reasons(module: nn.Module) -> list[str]:
    """Why something in the module is not fused, where that can be told."""
    cls = module._unfused_class if isinstance(module, Block) else type(module)
    findings = Findings({module_at(module, name) for name in getattr(module, "_passed_over", ())})
    if list(_analysed(module, cls, findings)) and not isinstance(module, Block):
        findings.notes[_obstacle(module) or "it has not been converted as a whole, or is skipped"] = None
    return list(findings.notes)


def fuse(module: nn.Module, skipped: Container[nn.Module], is_loaded: bool = False) -> None:
    findings, cls = Findings(skipped), type(module)
    methods = [] if _obstacle(module) else list(_analysed(module, cls, findings))
    if not methods:
        return
    names = {each: name for name, each in module.named_modules()}
    fusions = [fusion for method in methods for fusion in method.fusions]
    summaries = tuple(
        Summary(
            x.description,
            *(tuple(names[m] for m in some if m in names) for some in (x.layers, x.modules)),
            type(x) is Siblings,
        )
        for x in fusions
    )
    members = {
        "_fusions": summaries,
        "_passed_over": tuple(sorted(names[x] for x in findings.passed_over if x in names)),
    }
    values = {f"_matmill_{place}": x for place, x in enumerate(findings.constants.values())}
    # Blocks that are alike share a class, and so their compiled code. It keeps the constants, and so their ids.
    key = (*members.values(), *findings.constants, *(x.holds for x in methods), *(x.code for x in fusions))
    if (made := _classes.get(key)) is None:
        members |= {"_constants": tuple(values.values())} | {each.name: each.built(values) for each in methods}
        made = _classes[key] = _subclass(Block, cls, members)
    module.__class__ = made
    module._lay_siblings(is_loaded)  # type: ignore[operator]


def unfuse(module: nn.Module) -> None:
    if is_block(module):
        module.__class__ = module._unfused_class  # type: ignore[assignment]
