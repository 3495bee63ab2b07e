"""Numbers that are known only at launch. A plan does arithmetic on them, and the native runtime works it out."""

from __future__ import annotations

from dataclasses import dataclass

from matmill import _native
from matmill._plan.problem import OPERANDS


@dataclass(frozen=True, eq=False, slots=True)
class Live:
    """An input of the launch (`operation` is "input", and `x` its slot), or an operation on two values."""

    operation: str
    x: Value
    y: Value = 0

    def __add__(self, other: Value) -> Live:
        return self if other == 0 else Live("add", self, other)

    def __rsub__(self, other: int) -> Live:
        return self * -1 + other

    def __mul__(self, other: Value) -> Live:
        return self if other == 1 else Live("multiply", self, other)

    def __floordiv__(self, other: Value) -> Live:
        return self if other == 1 else Live("divide", self, other)

    def __rfloordiv__(self, other: int) -> Live:
        return Live("divide", other, self)

    def __sub__(self, other: Value) -> Live:
        return self + other * -1

    __radd__ = __add__
    __rmul__ = __mul__


Value = Live | int


def minimum(x: Value, y: Value) -> Live:
    return Live("minimum", x, y)


def divisor(x: Value) -> tuple[Value, Value, Value]:
    """x, with the multiplier and the shift that divide by it, for a 32-bit argument."""
    reciprocal = Live("reciprocal", x)
    return x, reciprocal, reciprocal // 2**32


def count_of(total: Value, each: Value) -> Value:
    """How many parts of `each` cover `total`."""
    return (total + (each - 1)) // each


# The inputs, in the order of native/runtime/program.h.
_inputs = [Live("input", slot) for slot in range(_native.INPUT_SLOTS)]
MATRICES = {name: tuple(_inputs[5 * i : 5 * i + 5]) for i, name in enumerate(OPERANDS)}
OUTER, INNER, M, N, K, ALPHA, BETA, WORKSPACE = _inputs[5 * len(OPERANDS) :]
ENTRIES, TILES = INNER, M  # of a list


class Encoder:
    """Gives each value a slot, and lists the operations that fill them."""

    def __init__(self) -> None:
        self._slots: dict[tuple[int, int, int], int] = {}
        self._seen: dict[Value, int] = {}

    @property
    def operations(self) -> list[tuple[int, int, int]]:
        return list(self._slots)

    def slot(self, value: Value) -> int:
        if value not in self._seen:
            self._seen[value] = self._encode(value)
        return self._seen[value]

    def _encode(self, value: Value) -> int:
        if isinstance(value, int):
            operation = (_native.OPERATIONS.index("constant"), value, 0)
        elif value.operation == "input":
            return _inputs.index(value)
        else:
            operation = (_native.OPERATIONS.index(value.operation), self.slot(value.x), self.slot(value.y))
        return self._slots.setdefault(operation, _native.INPUT_SLOTS + len(self._slots))
