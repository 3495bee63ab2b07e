"""A row of a CSV file of shapes: one product for each M of a range."""

from collections.abc import Iterator
from dataclasses import dataclass

from matmill import _native
from matmill._cli.bench.case import Case
from matmill._cli.shapes.record import Record, Stored
from matmill._plan.operands import SCALE_BLOCK

_PERIOD = 128  # within one plan's range, M matters only through the alignment of runs of M elements


@dataclass(frozen=True)
class Row:
    case: Case  # with the first M
    last_m: int
    bias: bool = False
    activation: str = "none"

    def ends_of_plans(self) -> Iterator[int]:
        """The last M that each plan serves."""
        m = self.case.m - 1
        while m < self.last_m:
            yield (m := min(_native.top_of_range(m + 1), self.last_m))

    def ends_and_powers_of_two(self) -> list[int]:
        powers = (1 << bits for bits in range(self.case.m.bit_length(), self.last_m.bit_length()))
        return sorted({self.case.m, *powers, self.last_m})

    def _matrix(self, dtype: str, rows: int, columns: int, letter: str) -> Stored:
        if letter == "T":
            return self._matrix(dtype, columns, rows, "N").transposed()
        return Stored.contiguous(dtype, *self.case.batch_shape, rows, columns)

    def record(self, m: int) -> Record:
        """Scales lie as `quantize` leaves them, for a and for a weight."""
        case = self.case
        arrays = {
            "a": self._matrix(case.dtype, m, case.k, case.layout[0]),
            "b": self._matrix(case.dtype, case.k, case.n, case.layout[1]),
            "bias": Stored.contiguous(case.out_dtype, case.n) if self.bias else None,
        }
        if case.scales:
            steps, columns = case.b_scale_shape
            arrays["a_scale"] = self._matrix("float32", m, steps, "N")
            arrays["b_scale"] = self._matrix("float32", steps, columns, "T")
        return Record.of("matmul", arrays, out_dtype=case.out_dtype, activation=self.activation)

    def _quantization(self, product: Record) -> Record:
        """The call that makes a and its scale, from the result's type."""
        a, scale = product.named_arrays["a"], product.named_arrays["a_scale"]
        x, q = (Stored.contiguous(dtype, *a.shape) for dtype in (self.case.out_dtype, a.dtype))
        block = (1, SCALE_BLOCK if self.case.scales == "blocks" else None)
        return Record.of("quantize", {"a": x, "out": q, "a_scale": scale}, block=block)

    def records(self) -> Iterator[Record]:
        """Together they have the signature of every call in the range."""
        case = self.case
        has_runs_of_m = case.layout[0] == "T" or 1 in (case.n, case.k)  # a single column is transposed into a row
        quantizes_batch_as_rows = case.scales and case.batch > 1
        first, period = case.m, _PERIOD if has_runs_of_m or quantizes_batch_as_rows else 1
        for last in self.ends_of_plans():
            for m in range(max(first, last + 1 - period), last + 1):
                yield (product := self.record(m))
                if case.scales:
                    yield self._quantization(product)
            first = last + 1
