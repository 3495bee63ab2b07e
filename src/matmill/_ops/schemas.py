"""The operators, and the one record that holds the arguments of any product."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from matmill._call import arguments

LIBRARY = torch.library.Library("matmill", "DEF")


def _define(name: str, arguments: str, result: str) -> Any:
    options = "str? backend=None, bool? allow_tf32=None, bool batch_invariant=False, int? sm_limit=None"
    # With other strides a compiled graph would get other plans, and so other bits, than the eager call.
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    LIBRARY.define(f"{name}({arguments}, {options}) -> {result}", tags=tags)
    return getattr(torch.ops.matmill, name).default


# Exported graphs store these: a schema may only gain arguments at its end, with defaults.
MATMUL = _define(
    "matmul",
    "Tensor a, Tensor b, Tensor? c=None, Tensor? bias=None, Tensor? a_scale=None, Tensor? b_scale=None, "
    "float alpha=1.0, float beta=1.0, str? activation=None, ScalarType? out_dtype=None, bool linear=False",
    "Tensor",
)
RAGGED = _define(
    "ragged_matmul",
    "Tensor a, Tensor b, Tensor offsets, Tensor? bias=None, Tensor? a_scale=None, Tensor? b_scale=None, "
    "str? activation=None, ScalarType? out_dtype=None",
    "Tensor",
)
GROUPED = _define(  # an empty list stands for None
    "grouped_matmul",
    "Tensor[] a, Tensor[] b, Tensor[] c, Tensor[] bias, Tensor[] a_scale, Tensor[] b_scale, "
    "float alpha=1.0, float beta=1.0, str? activation=None, ScalarType? out_dtype=None",
    "Tensor[]",
)
QUANTIZE = _define(
    "quantize", "Tensor x, ScalarType dtype, int? block_rows=1, int? block_columns=None", "(Tensor, Tensor)"
)
PRODUCTS = (MATMUL, RAGGED, GROUPED)


class Product(NamedTuple):
    """A dense product; a ragged one if it has offsets; or a grouped one if its tensors come in lists."""

    a: Any
    b: Any
    c: Any = None
    bias: Any = None
    a_scale: Any = None
    b_scale: Any = None
    offsets: Any = None
    alpha: Any = 1.0
    beta: Any = 1.0
    activation: Any = None
    out_dtype: Any = None
    linear: Any = False  # whether b is a weight, stored as (N, K)
    backend: Any = None
    allow_tf32: Any = None
    batch_invariant: Any = False
    sm_limit: Any = None


TENSORS, OPTIONS = Product._fields.index("alpha"), Product._fields.index("backend")  # where those end, and these start
_NAMES = {operator: tuple(each.name for each in operator._schema.arguments) for operator in PRODUCTS}
_MATMUL_NAMES, _RAGGED_NAMES, _GROUPED_NAMES = _NAMES.values()
_TENSOR_NAMES = {linear: tuple(name for name in arguments.names(linear) if name != "out") for linear in (False, True)}


def names(p: Product) -> tuple[str, ...]:
    """What the caller calls each tensor."""
    return _TENSOR_NAMES[bool(p.linear)]  # a dict, as PyTorch 2.11 cannot trace a list's index that is a bool


def is_grouped(p: Product) -> bool:
    return isinstance(p.a, (list, tuple))


def tensors(p: Product) -> list[Any]:
    given = [x for x in p[:TENSORS] if x is not None]
    return [x for items in given for x in items] if is_grouped(p) else given


def problems(p: Product) -> Iterator[Product]:
    """The dense products of a grouped one."""
    for index in range(len(p.a)):
        yield Product(*[None if items is None else items[index] for items in p[:TENSORS]], *p[TENSORS:])


def grouped(items: Sequence[Product]) -> Product:
    columns = zip(*(each[:TENSORS] for each in items), strict=True)
    return Product._make([*(None if x[0] is None else list(x) for x in columns), *items[0][TENSORS:]])


def from_arguments(operator: Any, arguments: Sequence[Any]) -> Product:
    """torch leaves out the last arguments where they have their defaults."""
    pairs = zip(_NAMES[operator], arguments, strict=False)
    return Product(**{name: x for name, x in pairs if not isinstance(x, (list, tuple)) or x or name in ("a", "b")})


def dispatch(p: Product) -> Any:
    """Calls the product's operator."""
    if is_grouped(p):
        lists = [list(items or ()) for items in p[: TENSORS - 1]]
        return GROUPED(*lists, *[getattr(p, name) for name in _GROUPED_NAMES[TENSORS - 1 :]])
    if p.offsets is not None:
        return RAGGED(*[getattr(p, name) for name in _RAGGED_NAMES])
    return MATMUL(*[getattr(p, name) for name in _MATMUL_NAMES])
