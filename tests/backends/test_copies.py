"""Hopper's copies into aligned rows, on their own."""

import pytest
import torch
from support.plans import problem_of_call
from support.tensors import GUARD, PATTERN, laid_out

from matmill._backends.cuda.builder import Builder
from matmill._call import runtime
from matmill._call.call import Call
from matmill._planner import loading


def copier(a, memory):
    """A function that copies matrices like `a` into `memory`, as the first step of a product does."""
    b, out = (a.new_empty(*a.shape[:-2], rows, 8) for rows in (a.shape[-1], a.shape[-2]))
    problem = problem_of_call(Call(a, b, out=out))
    builder = Builder(problem, loading.machine_of(a.get_device()), swap=False)
    builder.reserve = lambda size: memory.data_ptr()
    builder.padded(builder.a, problem.k)
    program = loading.load(builder.plan("hopper", problem, "copy"), a.get_device())
    return lambda a: runtime.multiply(Call(a, b, out=out), program)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["N", "Nu", "Ns", "T", "Tu"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.float64], ids=str)
def test_a_copy_is_exact_and_stays_in_its_rows(dtype, layout):
    for shape, unit_bytes in {(2, 3): 16, (3, 129, 21): 16, (70000, 2, 5): 16, (2, 3, 263, 531): 128}.items():
        a = laid_out(shape, layout, dtype, "cuda", 0).random_(100)
        pitch = shape[-1] + -shape[-1] % (unit_bytes // dtype.itemsize)
        memory = torch.full((a[..., 0].numel() * pitch + 2 * GUARD,), PATTERN, dtype=dtype, device="cuda")
        copier(a, memory[GUARD:])(a)
        assert torch.equal(memory[GUARD:-GUARD].view(*shape[:-1], pitch)[..., : shape[-1]], a), shape
        assert (memory[:GUARD] == PATTERN).all() and (memory[-GUARD:] == PATTERN).all(), shape
