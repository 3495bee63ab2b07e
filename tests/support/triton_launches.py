"""Runs a chosen tiling of the Triton kernel, without the native runtime's launcher."""

import torch

from matmill._call import triton_launcher
from matmill._plan.plan import Loaded, program_of
from matmill._plan.slots import Encoder
from support.plans import problem_of_call


def run_tiling(tiling, call):
    """Triton's launcher lacks the kernel that adds up slices, so their partial sums are returned.

    The rows of an up's follow the gate's.
    """
    described, encoder = triton_launcher._described(call), Encoder()
    problem, (rows, *others) = problem_of_call(described), call.out.shape
    plan = tiling.plan(problem, triton_launcher._machine(call.a.device))
    partials = call.a.new_full((tiling.slices, problem.parts * rows, *others), torch.nan, dtype=torch.float32)
    step, program = plan._steps[0], program_of(plan, [Loaded(0)] * len(plan._steps), encoder)
    slots = [encoder.slot(value) for value in (step.grid[0], *(each.values[0] for each in step.arguments))]
    (values,), _ = program.evaluate(described, partials.data_ptr())
    tensors = triton_launcher._tensors(call) | ({"out": partials, "second_out": partials} if tiling.slices > 1 else {})
    triton_launcher._start(
        triton_launcher._Prepared(plan, step.kernel, program, [slots]), values, tensors, call.a.device
    )
    return partials
