"""The operators, and the way between their arguments and a Call."""

import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from matmill import _native
from matmill._call.call import ARRAYS, Call, with_arrays
from matmill._plan.operands import OPERANDS

LIBRARY = torch.library.Library("matmill", "DEF")
OPTIONS = "str? backend=None, bool? allow_tf32=None, bool batch_invariant=False, int? sm_limit=None"
ARGUMENTS: dict[Any, list[str]] = {}  # the names of each operator's


def define(schema: str) -> Any:
    # With other strides a compiled graph would get other plans, and so other bits, than the eager call.
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    operator = getattr(torch.ops.matmill, name).default
    ARGUMENTS[operator] = list(map(sys.intern, re.findall(r" (\w+)(?:=[^,)]+)?[,)]", schema.partition(" -> ")[0])))
    return operator


# Exported graphs store these: a schema may only gain arguments at its end, after the options, with defaults. An
# argument of a product has the name of its field in a Call.
MATMUL = define(
    "matmul(Tensor a, Tensor b, Tensor? c=None, Tensor? bias=None, Tensor? a_scale=None, Tensor? b_scale=None, "
    "float alpha=1.0, float beta=1.0, str? activation=None, ScalarType? out_dtype=None, bool linear=False, "
    f"{OPTIONS}) -> Tensor"
)
RAGGED = define(
    "ragged_matmul(Tensor a, Tensor b, Tensor offsets, Tensor? bias=None, Tensor? a_scale=None, Tensor? b_scale=None, "
    f"str? activation=None, ScalarType? out_dtype=None, {OPTIONS}) -> Tensor"
)
GROUPED = define(  # an empty list stands for None
    "grouped_matmul(Tensor[] a, Tensor[] b, Tensor[] c, Tensor[] bias, Tensor[] a_scale, Tensor[] b_scale, "
    f"float alpha=1.0, float beta=1.0, str? activation=None, ScalarType? out_dtype=None, {OPTIONS}) -> Tensor[]"
)
QUANTIZE = define(
    f"quantize(Tensor x, ScalarType dtype, int? block_rows=1, int? block_columns=None, {OPTIONS}) -> (Tensor, Tensor)"
)
QUANTIZED_LINEAR = define(
    f"quantized_linear(Tensor x, Tensor qweight, Tensor weight_scale, Tensor? bias=None, {OPTIONS}, "
    "Tensor? offsets=None, str? activation=None) -> Tensor"
)
_PACKED_WEIGHT = (  # b is its codes
    "Tensor b, Tensor scales, Tensor? zeros, Tensor? global_scale, str format, SymInt group_size, SymInt in_features"
)
PACKED = define(  # dense, or ragged if it has offsets
    f"packed_matmul(Tensor a, {_PACKED_WEIGHT}, Tensor? offsets=None, Tensor? c=None, Tensor? bias=None, "
    "float alpha=1.0, float beta=1.0, str? activation=None, ScalarType? out_dtype=None, bool linear=False, "
    f"{OPTIONS}) -> Tensor"
)
PACKED_GRADIENT = define(  # a is the gradient of that product's result, and the sum runs along N
    f"packed_gradient(Tensor a, {_PACKED_WEIGHT}, Tensor? offsets=None, float alpha=1.0, ScalarType? out_dtype=None, "
    f"{OPTIONS}) -> Tensor"
)
PRODUCTS = (MATMUL, RAGGED, GROUPED, PACKED)

FACTORS = tuple(code for code, operand in enumerate(OPERANDS.values()) if operand.role == "factor")

# An operator takes the options one by one. So its arguments are found in a Call whose last field is spread out.
_SPREAD_FIELDS = (*Call._fields[:-1], "backend", "allow_tf32", "batch_invariant", "sm_limit")
PLACES = {
    operator: {name: _SPREAD_FIELDS.index(name) for name in ARGUMENTS[operator]}
    for operator in (*PRODUCTS, PACKED_GRADIENT)
}
_MATMUL_PLACES, _RAGGED_PLACES, _GROUPED_PLACES, _PACKED_PLACES, _GRADIENT_PLACES = (
    tuple(places.values()) for places in PLACES.values()
)


def is_grouped(call: Call) -> bool:
    return isinstance(call.a, (list, tuple))


def tensors(call: Call) -> list[Any]:
    given = [x for x in call[:ARRAYS] if x is not None]
    return [x for items in given for x in items] if is_grouped(call) else given


def problems(call: Call) -> Iterator[Call]:
    """The dense products of a grouped one."""
    for index in range(len(call.a)):
        yield with_arrays(call, [None if items is None else items[index] for items in call[:ARRAYS]])


def grouped(calls: Sequence[Call]) -> Call:
    columns = zip(*(call[:ARRAYS] for call in calls), strict=True)
    return with_arrays(calls[0], [None if items[0] is None else list(items) for items in columns])


def from_arguments(operator: Any, arguments: tuple[Any, ...], **keywords: Any) -> Call:
    """torch leaves out the last arguments where they have their defaults."""
    call: Call = _native.call_of_operator(PLACES[operator], arguments, keywords)
    if operator is not GROUPED:
        return call
    return with_arrays(call, [items if items or code in FACTORS else None for code, items in enumerate(call[:ARRAYS])])


def operator_of(call: Call) -> Any:
    if call.format is not None:
        return PACKED
    return GROUPED if is_grouped(call) else MATMUL if call.offsets is None else RAGGED


def dispatch(call: Call) -> Any:
    """Calls the product's operator."""
    fields = (*call[:-1], *call.options)
    if is_grouped(call):
        return GROUPED(*[list(fields[place] or ()) if place < ARRAYS else fields[place] for place in _GROUPED_PLACES])
    if call.format is not None:
        return PACKED(*[fields[place] for place in _PACKED_PLACES])
    if call.offsets is not None:
        return RAGGED(*[fields[place] for place in _RAGGED_PLACES])
    return MATMUL(*[fields[place] for place in _MATMUL_PLACES])


def dispatch_gradient(call: Call) -> Any:
    """Calls the operator that sums a packed weight along N."""
    fields = (*call[:-1], *call.options)
    return PACKED_GRADIENT(*[fields[place] for place in _GRADIENT_PLACES])
