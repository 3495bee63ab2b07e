"""Stands in for the results of layers, and tells which activation or gate some arithmetic on them amounts to."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from matmill._fused.layer import Gating

# A polynomial: the coefficient of each product of atoms. An atom is a layer's result, or a function of a polynomial.
Terms = dict[tuple[str, ...], float]
_MOST_TERMS = 16


class UnknownError(Exception):
    """The code does something that cannot be followed."""


def _text(terms: Terms) -> str:
    """Equal for equal polynomials. Constants need only agree as far as float32 can tell."""
    return " + ".join(sorted(" ".join((f"{factor:.7g}", *atoms)) for atoms, factor in terms.items()))


def _terms(x: Any) -> Terms:
    if isinstance(x, Formula) and x.terms is not None:
        return x.terms
    if type(x) not in (int, float):
        raise UnknownError
    return {(): x}


def _sum(pairs: Iterable[tuple[tuple[str, ...], float]]) -> "Formula":
    """A term that cancels stays, as it would not cancel for an infinite input."""
    terms: Terms = defaultdict(float)
    for atoms, factor in pairs:
        terms[atoms] += factor
    if len(terms) > _MOST_TERMS:
        raise UnknownError
    return Formula(terms)


class Formula:
    """A tensor. Its public methods are those of torch's that can be followed, with the same arguments."""

    def __init__(self, terms: Terms) -> None:
        self.terms: Terms | None = terms  # None once a part of it has been overwritten
        self._whole: Formula | None = None

    def _inside(self, function: str) -> "Formula":
        return variable(f"{function}({_text(_terms(self))})")

    def _overwrite(self, value: "Formula") -> "Formula":
        self.terms = value.terms
        if self._whole:
            self._whole.terms = None
        return self

    def add(self, other: Any) -> "Formula":
        return _sum((*_terms(self).items(), *_terms(other).items()))

    def mul(self, other: Any) -> "Formula":
        pairs = itertools.product(_terms(self).items(), _terms(other).items())
        return _sum((tuple(sorted(a + b)), x * y) for (a, x), (b, y) in pairs)

    def div(self, other: float) -> "Formula":
        return self.mul(1 / other)

    def pow(self, exponent: float) -> "Formula":
        if exponent not in (2, 3):
            raise UnknownError
        return self.mul(self) if exponent == 2 else self.mul(self).mul(self)

    def square(self) -> "Formula":
        return self.pow(2)

    def clamp(self, min: float | None = None, max: float | None = None) -> "Formula":
        if (min, max) == (0, None):  # its slope at 0 is not relu's
            raise UnknownError
        return self._inside(f"clamp{[None if x is None else float(x) for x in (min, max)]}")

    def sigmoid(self) -> "Formula":
        return self._inside("sigmoid")

    def tanh(self) -> "Formula":
        return self._inside("tanh")

    def erf(self) -> "Formula":
        return self._inside("erf")

    def relu(self, inplace: bool = False) -> "Formula":
        return self._overwrite(self.relu()) if inplace else self._inside("relu")

    def silu(self, inplace: bool = False) -> "Formula":
        return self._overwrite(self.silu()) if inplace else self * self.sigmoid()

    def gelu(self, approximate: str = "none") -> "Formula":
        curves = {
            "none": lambda: (self * math.sqrt(0.5)).erf(),
            "tanh": lambda: ((self + self.pow(3) * 0.044715) * math.sqrt(2 / math.pi)).tanh(),
        }
        return self * 0.5 * (curves[approximate]() + 1)

    __add__ = __radd__ = add
    __mul__ = __rmul__ = multiply = mul
    __truediv__, __pow__, clip = div, pow, clamp


def variable(name: str) -> Formula:
    return Formula({(name,): 1.0})


def in_place(formula: Any, value: Formula) -> Formula:
    """A layer's result that has been split is left alone, as its parts would change too."""
    if not isinstance(formula, Formula) or (isinstance(formula, Output) and formula.parts):
        raise UnknownError
    return formula._overwrite(value)


class Output(Formula):
    """A layer's result, which may be split into its halves, or into its even and its odd columns."""

    def __init__(self, name: str, width: int) -> None:
        super().__init__({(name,): 1.0})
        self.name, self.width = name, width
        self.parts: list[Formula] = []
        self.is_interleaved = False
        self.rank: int | None = None  # if the code counts on it

    def _overwrite(self, value: Formula) -> Formula:
        if self.parts:
            raise UnknownError
        return super()._overwrite(value)

    def _check_last(self, dim: int) -> None:
        if type(dim) is not int or dim < -1 or dim == 0 or (dim > 0 and self.rank not in (None, dim + 1)):
            raise UnknownError
        self.rank = self.rank if dim < 0 else dim + 1

    def _halves(self, sizes: Any, dim: int, is_interleaved: bool = False) -> tuple[Formula, ...]:
        self._check_last(dim)
        if list(sizes) != [self.width / 2] * 2 or self.width % 2 or self.terms != {(self.name,): 1.0}:
            raise UnknownError
        if not self.parts:
            self.parts, self.is_interleaved = [variable(f"{self.name}.{place}") for place in range(2)], is_interleaved
            for part in self.parts:
                part._whole = self
        if is_interleaved != self.is_interleaved:
            raise UnknownError
        return tuple(self.parts)

    def size(self, dim: int) -> int:
        self._check_last(dim)
        return self.width

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Formula, ...]:
        return self._halves([self.width / chunks] * 2, dim)

    def split(self, split_size: Any, dim: int = 0) -> tuple[Formula, ...]:
        return self._halves([split_size] * 2 if isinstance(split_size, int) else split_size, dim)

    tensor_split = chunk

    def __getitem__(self, index: Any) -> Formula:
        *before, last = index
        if before != [...] and before != [slice(None)] * len(before):
            raise UnknownError
        columns, half = range(self.width), self.width // 2
        place = [columns[:half], columns[half:], columns[::2], columns[1::2]].index(columns[last])
        return self._halves([half] * 2, -1 if before == [...] else len(before), place >= 2)[place % 2]


METHODS = frozenset(
    name for cls in (Formula, Output) for name, value in vars(cls).items() if callable(value) and name[0] != "_"
)
_ACTIVATIONS: dict[str | None, Callable[[Formula], Formula]] = {
    "silu": Formula.silu,
    "gelu": Formula.gelu,
    "gelu_tanh": lambda x: x.gelu("tanh"),
    "relu": Formula.relu,
    None: lambda x: x,
}


@functools.lru_cache(maxsize=64)
def _gatings(gate: str, up: str, numbers: frozenset[float]) -> dict[Hashable, Gating]:
    def each() -> Iterator[tuple[str, Gating]]:
        positive = sorted(float(x) for x in numbers if 0 < x < math.inf)
        kinds = [*((name, 1.0) for name in _ACTIVATIONS), *(("silu", alpha) for alpha in positive)]
        for (name, alpha), limit, offset in itertools.product(kinds, (None, *positive), (0.0, 1.0)):
            g, u = variable(gate), variable(up)
            if limit:
                g, u = g.clamp(max=limit), u.clamp(-limit, limit)
            product = _ACTIVATIONS[name](g * alpha) / alpha * (u + offset if offset else u)
            yield _text(_terms(product)), Gating(name, limit, alpha, offset)

    return dict(each())


def gating_of(formula: Formula, gate: str, up: str, numbers: Iterable[float]) -> Gating | None:
    """`numbers` has all that the code names, among which any limit and alpha are."""
    atoms = "".join(itertools.chain(*_terms(formula)))
    return _gatings(gate, up, frozenset(numbers)).get(_text(_terms(formula))) if gate in atoms and up in atoms else None


@functools.cache
def _activations(name: str) -> dict[str, str | None]:
    return {_text(_terms(function(variable(name)))): each for each, function in _ACTIVATIONS.items()}


def activation_of(formula: Formula, name: str) -> str | None:
    return _activations(name).get(_text(_terms(formula)))
