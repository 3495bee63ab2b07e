"""The native runtime's tables of operands, types and activations (native/runtime/operands.h, array.h and call.h)."""

from typing import NamedTuple

from matmill import _native


class Operand(NamedTuple):
    name: str
    name_in_linear: str
    rows: str  # "m", "n" or "k"; or "" for an index
    columns: str
    partner: str  # whose place it takes in the transposed product
    role: str  # "factor", "addend", "result", "scale" or "index"

    @property
    def has_shape_of_result(self) -> bool:
        return (self.rows, self.columns) == ("m", "n")

    @property
    def is_elementwise(self) -> bool:
        """Whether the epilogue reads one element of it for each element of the result, to which it broadcasts."""
        return self.has_shape_of_result and self.role != "result"


class DType(NamedTuple):
    bits: int
    is_integer: bool
    largest: float


# Each is in the order of its codes.
OPERANDS = {row[0]: Operand(*row) for row in _native.OPERANDS}
DTYPES = {name: DType(*row) for name, row in _native.DTYPES.items()}
ACTIVATION_EFFORTS = _native.ACTIVATIONS  # "piecewise_linear", "light" or "heavy"
SCALE_BLOCK = _native.SCALE_BLOCK


def with_role(*roles: str) -> tuple[str, ...]:
    return tuple(name for name, operand in OPERANDS.items() if operand.role in roles)


def bytes_of(dtype: str, count: int = 1) -> int:
    return count * DTYPES[dtype].bits // 8
