"""Walks over the suites of a method: the lists of statements that run one after another."""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from matmill.nn._fusion.reading import FAILURES, Findings, Found, Reading, Scope, is_layer
from matmill.nn._fusion.syntax import names_read, names_written

SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)


class Suite(NamedTuple):
    statements: list[ast.stmt]
    scope: Scope
    is_read_afterwards: Callable[[str], bool]

    def is_read_from(self, start: int, name: str) -> bool:
        """Whether the value that the variable has before that statement may be needed."""
        for each in self.statements[start:]:
            if name in names_read(each) or any(isinstance(x, ast.Break | ast.Continue) for x in ast.walk(each)):
                return True
            if isinstance(each, ast.Return) or (isinstance(each, ast.Assign) and _binds(each.targets, name)):
                return False
        return self.is_read_afterwards(name)


def _binds(targets: Sequence[ast.AST], name: str) -> bool:
    return any(_binds(x.elts, name) if isinstance(x, ast.Tuple) else getattr(x, "id", None) == name for x in targets)


def _loop_scope(loop: ast.For, scope: Scope) -> Scope:
    """The variable of a loop over modules is taken for the first layer among them. Each pass checks that it is such."""
    match loop:
        case ast.For(ast.Name(name), items) | ast.For(ast.Tuple([_, ast.Name(name)]), ast.Call(_, [items])):
            with contextlib.suppress(*FAILURES):
                found = Reading(Findings(())).value(items, scope).value
                layers = (
                    [each for each in found._modules.values() if is_layer(each)] if isinstance(found, nn.Module) else []
                )
                if not any(name in names_written(each) for each in loop.body):
                    return Scope(scope.function, scope.names | {name: Found(layers[0], name)})
    return scope


def _is_read_after_pass(loop: ast.For | ast.While, scope: Scope, after: Callable[[str], bool], name: str) -> bool:
    header = [loop.test, *loop.orelse] if isinstance(loop, ast.While) else loop.orelse
    next_pass = Suite(loop.body, scope, lambda _: False)
    return any(name in names_read(each) for each in header) or next_pass.is_read_from(0, name) or after(name)


def suites_in(suite: Suite) -> Iterator[Suite]:
    """Itself and those within, but for any under a `try`, whose handlers could read what a fusion never computes."""
    yield suite
    for place, each in enumerate(suite.statements):
        after = functools.partial(suite.is_read_from, place + 1)
        if isinstance(each, ast.For | ast.While):
            scope = _loop_scope(each, suite.scope) if isinstance(each, ast.For) else suite.scope
            yield from suites_in(Suite(each.body, scope, functools.partial(_is_read_after_pass, each, scope, after)))
        elif isinstance(each, ast.If | ast.With):
            for statements in (each.body, getattr(each, "orelse", [])):
                yield from suites_in(Suite(statements, suite.scope, after))
