"""Makes a method that tries each fusion, and has the original code to fall back on. For Llama's block, it is in effect:

    def forward(self, x):
        result = gated(x, self.gate_proj, self.up_proj, self.down_proj) if is_plain(self.gate_proj) and ... else None
        return result if result is not None else self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

All that a fusion computes ahead is in local variables, so an exception or another thread finds nothing left over.
"""

import ast
import copy
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from matmill.nn._fusion import sharing
from matmill.nn._fusion.chains import INPUT, Chain
from matmill.nn._fusion.siblings import Siblings
from matmill.nn._fusion.syntax import function_like, parsed

Fusion = Chain | Siblings


class _Substitution(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self.old, self.new = old, new

    def visit(self, node: ast.AST) -> Any:
        return self.new if node is self.old else self.generic_visit(node)


def _filled(template: str, line: int, **holes: ast.AST) -> Any:
    (statement,) = parsed(template, line)
    for node in list(ast.walk(statement)):
        if isinstance(node, ast.Name) and node.id in holes:
            _Substitution(node, holes[node.id]).visit(statement)
    return statement


class _Editor:
    def __init__(self, tree: ast.FunctionDef) -> None:
        self.tree = tree
        self.variables: dict[str, list[ast.stmt]] = {}  # the new ones, with the suite that each lives in

    def _suite_of(self, statement: ast.stmt) -> list[ast.stmt]:
        suites = (getattr(node, name, None) for node in ast.walk(self.tree) for name in ("body", "orelse"))
        return next(each for each in suites if isinstance(each, list) and statement in each)

    def _variable(self, role: str, suite: list[ast.stmt]) -> str:
        self.variables[name := f"_matmill_{role}_{len(self.variables)}"] = suite
        return name

    def _replace(self, old: Any, template: str, **holes: ast.AST) -> None:
        _Substitution(old, _filled(template, old.lineno, _OLD=old, **holes).value).visit(self.tree)

    def add_chain(self, chain: Chain) -> None:
        suite, line, argument = self._suite_of(chain.statements[0]), chain.first.lineno, chain.first.args[0]
        *skipped, last = chain.statements
        is_inline = not skipped and not isinstance(chain.result, str)
        # The chains within one statement share their variables, so that none keeps a tensor alive for long.
        names = vars(last).get("variables") if is_inline else None
        x, result = names or (self._variable("input", suite), self._variable("result", suite))
        code, chain.first.args[0] = chain.code.replace(INPUT, x), _filled(x, line).value
        if is_inline:
            vars(last)["variables"] = x, result
            attempt = f"({x} := _X) is not None and ({result} := {code}) is not None"
            self._replace(chain.result, f"{result} if {attempt} else _OLD", _X=argument)
            return
        otherwise = _filled(f"if {result} is None: pass", line)
        if isinstance(chain.result, str):
            otherwise.body, otherwise.orelse = chain.statements, parsed(f"{chain.result} = {result}", line)
        else:
            otherwise.body = skipped
            self._replace(chain.result, f"{result} if {result} is not None else _OLD")
        start = suite.index(chain.statements[0])
        attempt_first = [_filled(f"{x} = _X", line, _X=argument), *parsed(f"{result} = {code}", line), otherwise]
        suite[start : start + len(otherwise.body)] = attempt_first

    def add_siblings(self, siblings: Siblings) -> None:
        parts = self._variable("parts", self._suite_of(siblings.statements[0]))
        for view in siblings.views:
            view.args.insert(0, view.func.value)  # type: ignore[attr-defined]
            view.func = _filled("_matmill_view", view.lineno).value
        for place, call in enumerate(siblings.calls):
            found = parts if place else f"({parts} := {siblings.code})"
            self._replace(call, f"{parts}[{place}] if {found} is not None and {parts}[{place}] is not None else _OLD")

    def release_variables(self) -> None:
        for name, suite in self.variables.items():
            last = [each for each in suite if any(getattr(x, "id", None) == name for x in ast.walk(each))][-1]
            if not isinstance(last, ast.Return):
                suite.insert(suite.index(last) + 1, parsed(f"{name} = None", last.lineno)[0])


def _passing_on(arguments: ast.arguments) -> str:
    positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    rest = [f"{stars}{each.arg}" for stars, each in (("*", arguments.vararg), ("**", arguments.kwarg)) if each]
    return ", ".join([*positional, *rest, *(f"{each.arg}={each.arg}" for each in arguments.kwonlyargs)])


def rewritten(
    function: FunctionType,
    tree: ast.FunctionDef,
    fusions: Sequence[Fusion],
    values: dict[str, Any],
    method: str,
    holds: str,
) -> FunctionType:
    """Unless `holds`, the new function calls `method` instead. These expressions and the fusions' may name `values`."""
    kept = {id(module): module for each in fusions for module in each.modules}
    tree, fusions = copy.deepcopy((tree, fusions), kept)
    editor = _Editor(tree)
    for fusion in fusions:
        if isinstance(fusion, Siblings):
            editor.add_siblings(fusion)
    for fusion in fusions:
        if isinstance(fusion, Chain):
            editor.add_chain(fusion)
    editor.release_variables()
    tree.body[:0] = parsed(f"if not ({holds}): return {method}({_passing_on(tree.args)})", tree.lineno)
    return function_like(function, tree, values | {"_matmill_view": sharing.view})
