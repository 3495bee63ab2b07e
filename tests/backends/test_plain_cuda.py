"""The plain CUDA kernel, which loads a step ahead and cuts its last step short."""

import pytest
import torch
from support.plans import call_of, problem_of_call
from support.tensors import assert_right, blank, reference, surroundings_intact, whole_numbers

from matmill._backends.cuda.plain import Plain
from matmill._call import runtime
from matmill._planner import loading


@pytest.mark.gpu
@pytest.mark.parametrize("layouts", ["N N", "N T", "Tu Nu", "Ts Ts"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_it_adds_every_term_and_no_other_wherever_the_sum_ends(dtype, layouts):
    of_a, of_b = layouts.split()
    for k in range(1, 99):
        m, n = 1 + k * 5 % 71, 1 + k * 11 % 67
        a, b = whole_numbers((2, m, k), dtype, "cuda", of_a), whole_numbers((2, k, n), dtype, "cuda", of_b)
        call = call_of(a, b, out=blank((2, m, n), dtype, "cuda"))
        plan = Plain().plan(problem_of_call(call), loading.machine_of(a.get_device()))
        result = runtime.multiply(call, loading.load(plan, a.get_device()))
        assert_right(result, reference(a, b), label=f"{m}x{n}x{k}")
        assert surroundings_intact(result), (m, n, k)
