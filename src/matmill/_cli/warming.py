"""Finds every kernel that the calls of a shapes file will need."""

from collections.abc import Iterable

from matmill._cli.shapes import Shape
from matmill._plan.plan import Kernel
from matmill._plan.problem import Machine
from matmill._planner import ranking


def kernels_for(shapes: Iterable[Shape], machine: Machine) -> list[Kernel]:
    records = (record for shape in shapes for record in shape.records())
    signatures = dict.fromkeys(filter(None, (record.signature() for record in records)))
    return list(dict.fromkeys(step.kernel for each in signatures for step in ranking.plan_for(each, machine)._steps))
