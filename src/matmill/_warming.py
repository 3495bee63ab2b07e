"""Finds every kernel that the calls of a shapes file will need."""

from collections.abc import Iterable

from matmill import _planning
from matmill._plan import Kernel
from matmill._problem import Machine
from matmill._shapes import Shape


def kernels_for(shapes: Iterable[Shape], machine: Machine) -> list[Kernel]:
    records = (record for shape in shapes for record in shape.records())
    signatures = dict.fromkeys(filter(None, (record.signature() for record in records)))
    return list(dict.fromkeys(step.kernel for each in signatures for step in _planning.plan_for(each, machine)._steps))
