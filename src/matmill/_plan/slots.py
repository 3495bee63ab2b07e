"""Numbers that are known only at launch. A plan does arithmetic on them, and the native runtime works it out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from matmill import _native
from matmill._plan.operands import OPERANDS


@dataclass(frozen=True, eq=False, slots=True)
class Live:
    """An input of the launch (`operation` is "input", and `x` its number), or an operation on two values."""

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


def divisor(x: Value) -> dict[str, Value]:
    """x, with the multiplier and the shift that divide by it, for a struct of 32-bit words."""
    reciprocal = Live("reciprocal", x)
    return {"value": x, "multiplier": reciprocal, "shift": reciprocal // 2**32}


def count_of(total: Value, each: Value) -> Value:
    """How many parts of `each` cover `total`."""
    return (total + (each - 1)) // each


class Address(NamedTuple):
    """Where a batch of matrices lies: a `Matrix` of prelude.cuh. Strides count elements."""

    data: Value = 0
    outer: Value = 0
    inner: Value = 0
    row: Value = 0
    column: Value = 0

    def transposed(self) -> Address:
        return self._replace(row=self.column, column=self.row)


def numbered(count: int) -> list[Live]:
    """The first inputs, for a kernel that gives them a meaning of its own."""
    return [Live("input", number) for number in range(count)]


# The inputs, in the order of native/runtime/program.h.
SCALARS = OUTER, INNER, M, N, K, ALPHA, BETA, WORKSPACE = tuple(numbered(8))
ADDRESSES = {
    name: Address(*(Live("input", len(SCALARS) + 5 * code + part) for part in range(5)))
    for code, name in enumerate(OPERANDS)
}
GATE_LIMIT, GATE_ALPHA, GATE_INVERSE_ALPHA, GATE_OFFSET, SLOPES, EXPERTS = (
    Live("input", len(SCALARS) + 5 * len(OPERANDS) + number) for number in range(6)
)
GATE = {"limit": GATE_LIMIT, "alpha": GATE_ALPHA, "inverse_alpha": GATE_INVERSE_ALPHA, "offset": GATE_OFFSET}
ENTRIES, TILES = INNER, M  # of a list
# Those of a quantization, as native/runtime/problem.h places them.
QUANTIZATION_ADDRESSES = {"x": ADDRESSES["a"], "q": ADDRESSES["out"], "scale": ADDRESSES["a_scale"]}


class Encoder:
    """Gives each value a slot, and lists the operations that fill them. The first slots hold any `given` inputs."""

    def __init__(self, given: Sequence[Value] = ()) -> None:
        self._given = len(given)
        self._slots: dict[tuple[int, int, int], int] = {}
        self._seen: dict[Value, int] = {value: slot for slot, value in enumerate(given)}

    @property
    def operations(self) -> list[tuple[int, int, int]]:
        return list(self._slots)

    def slot(self, value: Value) -> int:
        if value not in self._seen:
            self._seen[value] = self._encode(value)
        return self._seen[value]

    def _encode(self, value: Value) -> int:
        if isinstance(value, int):
            kind, x, y = "constant", value, 0
        elif value.operation == "input" and isinstance(value.x, int):
            kind, x, y = "input", value.x, 0
        else:
            kind, x, y = value.operation, self.slot(value.x), self.slot(value.y)
        return self._slots.setdefault((_native.OPERATIONS.index(kind), x, y), self._given + len(self._slots))
