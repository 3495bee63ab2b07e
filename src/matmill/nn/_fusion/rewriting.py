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
from matmill.nn._fusion.syntax import function_like, names_read, parsed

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


def _replace(statements: list[ast.stmt], old: Any, template: str, **holes: ast.AST) -> None:
    substitution = _Substitution(old, _filled(template, old.lineno, _OLD=old, **holes).value)
    for each in statements:
        substitution.visit(each)


class _Editor:
    def __init__(self) -> None:
        self.variables: dict[str, list[ast.stmt]] = {}  # the new ones, with the suite that each lives in

    def _variable(self, role: str, suite: list[ast.stmt]) -> str:
        self.variables[name := f"_matmill_{role}_{len(self.variables)}"] = suite
        return name

    def add_chain(self, chain: Chain) -> None:
        suite, line, argument = chain.suite, chain.first.lineno, chain.first.args[0]
        *skipped, last = chain.statements
        is_inline = not skipped and not isinstance(chain.result, str)
        # The chains within one statement share their variables, so that none keeps a tensor alive for long.
        names = vars(last).get("variables") if is_inline else None
        x, result = names or (self._variable("input", suite), self._variable("result", suite))
        code, chain.first.args[0] = chain.code.replace(INPUT, x), _filled(x, line).value
        if is_inline:
            vars(last)["variables"] = x, result
            attempt = f"({x} := _X) is not None and ({result} := {code}) is not None"
            _replace([last], chain.result, f"{result} if {attempt} else _OLD", _X=argument)
            return
        otherwise = _filled(f"if {result} is None: pass", line)
        if isinstance(chain.result, str):
            otherwise.body, otherwise.orelse = chain.statements, parsed(f"{chain.result} = {result}", line)
        else:
            otherwise.body = skipped
            _replace([last], chain.result, f"{result} if {result} is not None else _OLD")
        start = suite.index(chain.statements[0])
        attempt_first = [_filled(f"{x} = _X", line, _X=argument), *parsed(f"{result} = {code}", line), otherwise]
        suite[start : start + len(otherwise.body)] = attempt_first

    def add_siblings(self, siblings: Siblings) -> None:
        parts = self._variable("parts", siblings.suite)
        for view in siblings.views:
            view.args.insert(0, view.func.value)  # type: ignore[attr-defined]
            view.func = _filled("_matmill_view", view.lineno).value
        for place, call in enumerate(siblings.calls):
            found = parts if place else f"({parts} := {siblings.code})"
            _replace(
                siblings.suite,
                call,
                f"{parts}[{place}] if {found} is not None and {parts}[{place}] is not None else _OLD",
            )

    def release_variables(self) -> None:
        """Each after the last statement of its suite that reads it."""
        for suite in {id(each): each for each in self.variables.values()}.values():
            held = {name for name, home in self.variables.items() if home is suite}
            for place, statement in reversed(list(enumerate(suite))):
                names = sorted(held.intersection(names_read(statement)))
                held.difference_update(names)
                if names and not isinstance(statement, ast.Return):
                    suite.insert(place + 1, parsed(f"{' = '.join(names)} = None", statement.lineno)[0])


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
    editor = _Editor()
    for fusion in fusions:
        if isinstance(fusion, Siblings):
            editor.add_siblings(fusion)
    for fusion in fusions:
        if isinstance(fusion, Chain):
            editor.add_chain(fusion)
    editor.release_variables()
    tree.body[:0] = parsed(f"if not ({holds}): return {method}({_passing_on(tree.args)})", tree.lineno)
    return function_like(function, tree, values | {"_matmill_view": sharing.view})
