"""Counts for `torch.utils.flop_counter`. That imports Triton, so they are given to it only once somebody loads it."""

import importlib.util
import math
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from matmill._ops.schemas import GROUPED, MATMUL, PACKED, PACKED_GRADIENT, QUANTIZED_LINEAR, RAGGED

_MODULE = "torch.utils.flop_counter"


def _dense(a: Any, *_: Any, out_shape: Any, **__: Any) -> Any:
    return 2 * math.prod(out_shape) * a[-1]


def _ragged(a: Any, b: Any, *_: Any, **__: Any) -> Any:
    """As if the groups reached the end."""
    return 2 * a[-2] * a[-1] * b[-1]


def _grouped(a: Any, b: Any, *_: Any, **__: Any) -> Any:
    return sum(map(_ragged, a, b))


_waiting: dict[Any, Any] = dict.fromkeys((MATMUL, PACKED, PACKED_GRADIENT, QUANTIZED_LINEAR), _dense)
_waiting |= {RAGGED: _ragged, GROUPED: _grouped}


def _add_formulas(module: ModuleType) -> None:
    while _waiting:
        operator, formula = _waiting.popitem()
        module.register_flop_formula(operator.overloadpacket)(formula)


def add(operator: Any, formula: Any) -> None:
    """`formula` gets the operator's arguments, with shapes for its tensors."""
    _waiting[operator] = formula
    if _MODULE in sys.modules:
        _add_formulas(sys.modules[_MODULE])


class _Finder:
    """Lets the usual finders find the module, and adds the formulas after it has run."""

    searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _MODULE or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        execute = spec.loader.exec_module

        def execute_and_add(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _MODULE:
                _add_formulas(module)

        spec.loader.exec_module = execute_and_add
        return spec  # type: ignore[no-any-return]


def register() -> None:
    if _MODULE in sys.modules:
        _add_formulas(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())
