"""The records that hold the arguments of a call, from the public function to the native runtime."""

from collections import namedtuple
from typing import TYPE_CHECKING, Any, NamedTuple

from matmill._options import UNSET
from matmill._plan.operands import OPERANDS

ARRAYS = len(OPERANDS)  # the fields of a Call before this are its arrays
_DEFAULTS = dict.fromkeys(OPERANDS) | {
    "out_dtype": None,
    "alpha": 1.0,
    "beta": 1.0,
    "activation": None,
    "linear": False,  # whether b is a weight, stored as (N, K)
    "format": None,  # if b is the codes of a packed weight; those are (..., N, bytes), whatever `linear` is
    "group_size": 0,  # of that weight
    "in_features": 0,  # its K, which the count of its bytes does not tell
    "gate": None,  # a Gate
    "indexed": False,  # whether `offsets` has the ids of experts: see native/runtime/indexed.h
    "options": UNSET,
}

if TYPE_CHECKING:  # a type checker cannot follow fields that come from a table

    class Call(tuple[Any, ...]):
        _fields: tuple[str, ...]

        def __new__(cls, *fields: Any, **named: Any) -> "Call": ...
        def __getattr__(self, name: str) -> Any: ...
        def _replace(self, **changed: Any) -> "Call": ...
else:
    # Any product, with its arguments as the caller gave them. It is ragged if it has offsets, and grouped if its arrays
    # come in lists. native/python/reader.cpp builds and reads it, and counts on the order of the fields.
    Call = namedtuple("Call", _DEFAULTS, defaults=_DEFAULTS.values())

_NAMES = {False: tuple(OPERANDS), True: tuple(operand.name_in_linear for operand in OPERANDS.values())}


def names(call: Call) -> tuple[str, ...]:
    """What the caller calls each array."""
    return _NAMES[bool(call.linear)]  # a dict, as PyTorch 2.11 cannot trace a list's index that is a bool


def is_of_packed_weight(call: Call, name: str) -> bool:
    """Whether the operand is one of the tensors that hold a packed weight."""
    return call.format is not None and (name == "b" or OPERANDS[name].role == "decoding")


def with_arrays(call: Call, arrays: Any) -> Call:
    return Call(*arrays, *call[ARRAYS:])


class Gate(NamedTuple):
    """What makes a Call a gated product, or a gate's gradient. native/runtime/gate.h defines both."""

    up: Call  # only the second of each array that there are two of: the weight's and the bias, or else c and out
    limit: float | None = None
    alpha: float = 1.0
    offset: float = 0.0
    slopes: Any = None  # a new (M, 2, N) tensor of the result's type, if they are to be written


class Description(NamedTuple):
    """Stands for an array that the runtime cannot read through DLPack, or that has no memory."""

    address: int
    dtype: int  # its code
    device: int  # a GPU's index, or _native.CPU
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


class QuantizeCall(NamedTuple):
    """Each array is a Description, or a tensor that `view` has vetted."""

    x: Any
    q: Any
    scale: Any
    block: tuple[int | None, ...]  # the rows and the columns that share a scale, or None for all
    backend: str | None
