"""The cases of a shapes file, for the benchmark and the tuner."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from matmill._cli.bench.case import Case
from matmill._cli.shapes.record import Record
from matmill._cli.shapes.recorded import Recorded, RecordedPacked
from matmill._cli.shapes.recorded_fused import RecordedFused
from matmill._cli.shapes.row import Row


def cases_of(shapes: Iterable[Row | Record], rows: Callable[[Row], Iterable[int]]) -> Iterator[Case]:
    """For the products that can be timed and are not empty. `rows` picks from a range of M."""
    for shape in shapes:
        if isinstance(shape, Row):
            bare = not shape.bias and shape.activation == "none"
            yield from (replace(shape.case, m=m) if bare else Recorded.of(shape.record(m)) for m in rows(shape))
        elif shape.can_be_timed and shape.problem():
            kind = RecordedPacked if shape.weight_format else Recorded
            yield (RecordedFused if shape.gate or shape.is_indexed else kind).of(shape)
