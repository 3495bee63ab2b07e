"""Runs every plan of a call, and plans calls for a GPU that need not be there."""

import contextlib
import itertools

import torch

from matmill import PackedWeight, _native
from matmill._call import quantization, runtime
from matmill._call.arrays import STORED_CODES
from matmill._call.call import ARRAYS, Call, Description, Gate, with_arrays
from matmill._options import passed
from matmill._plan import problem
from matmill._plan.machine import Machine
from matmill._plan.plan import Loaded, program_of
from matmill._plan.slots import Encoder
from matmill._planner import loading, ranking
from support.packed_cases import Codes, random_codes
from support.tensors import assert_right, laid_out, poison, reference, surroundings_intact

WORKSPACE = 1 << 50  # a made-up address
H100 = Machine("NVIDIA H100 80GB HBM3", 90, 132, 232448, 50 * 2**20, 3.352e12)


def call_of(a, b, **keywords):
    """For the arguments of `matmul` or `ragged_matmul`, under this thread's options."""
    return b._product(False, a, **keywords) if type(b) is PackedWeight else Call(a, b, **keywords, options=passed())


def problem_of_call(call):
    return problem.problem_of(_native.signature(call)[0])


def every_program(call):
    """Yields the name and the loaded program of each candidate plan of a call on the GPU."""
    device = call.a.get_device()
    plans = [build() for build in ranking.ranked(problem_of_call(call), loading.machine_of(device)).values()]
    loading.load_kernels(plans, device)
    for plan in plans:
        yield plan._configuration, loading.load(plan, device)


@contextlib.contextmanager
def forced_cpu(isa, main_path=False):
    _native.force_cpu(isa, main_path)
    try:
        yield
    finally:
        _native.force_cpu(_native.CPU_ISAS[0], False)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _every_way(call):
    """Yields the name of each plan, its program, and a context to run it in."""
    if not runtime.is_native(call) or _native.signature(call)[1]:
        yield "default", None, contextlib.nullcontext()
    elif call[0].is_cuda:
        yield from ((name, program, contextlib.nullcontext()) for name, program in every_program(call))
    else:
        plans = {}  # by name, as the main path may be the default too
        for forced in itertools.product(_native.CPU_ISAS, (False, True)):
            with forced_cpu(*forced):
                plans[_native.cpu_plan(call)] = forced
        yield from ((name, None, forced_cpu(*forced)) for name, forced in plans.items())


def every_plan(a, b, prepare=lambda out: out.fill_(poison(out.dtype)), **keywords):
    """Yields the name and the result of each candidate plan. `prepare` resets `out` before each."""
    call = call_of(a, b, **keywords)
    out = keywords.get("out")
    for name, program, context in _every_way(call):
        if out is not None:
            prepare(out)
        with context:
            result = runtime.multiply(call, program)
        yield name, result


def check_every_plan(a, b, **keywords):
    expected = reference(a, b, **keywords)
    for name, result in every_plan(a, b, **keywords):
        assert_right(result, expected, keywords.get("activation"), name)
        assert "out" not in keywords or surroundings_intact(result), f"{name} wrote outside out"


def _on_gpu(x, number):
    address = (number << 44) + x.storage_offset() * x.element_size()
    return Description(address, STORED_CODES[x.dtype], 0, tuple(x.shape), x.stride())


def moved_to_gpu(call):
    if call.gate:  # the up keeps its distance from the gate
        up, limit, alpha, offset, slopes = call.gate
        up = with_arrays(up, [x if x is None else _on_gpu(x, number) for number, x in enumerate(up[:ARRAYS], 1)])
        call = call._replace(gate=Gate(up, limit, alpha, offset, None if slopes is None else _on_gpu(slopes, 0)))
    return with_arrays(call, [None if x is None else _on_gpu(x, number) for number, x in enumerate(call[:ARRAYS], 1)])


def as_if_on_gpu(a, b, **keywords):
    """The call for these CPU or meta tensors, had they been on a GPU. It can be planned, but not run."""
    return moved_to_gpu(call_of(a, b, **keywords))


def problem_of(a, b, **keywords):
    return problem_of_call(as_if_on_gpu(a, b, **keywords))


def packed_problem(format, m, n, k, group_size=0, dtype=torch.bfloat16, scale_dtype=torch.bfloat16):
    def grown(x):
        return torch.empty(n, x.shape[1], dtype=x.dtype, device="meta") if isinstance(x, torch.Tensor) else x

    row = random_codes((1, k), format, group_size, scale_dtype=scale_dtype)
    call = Codes(*map(grown, vars(row).values())).call(torch.empty(m, k, dtype=dtype, device="meta"))
    return problem_of_call(moved_to_gpu(call))


def quantization_of(source, dtype, block, layout="N"):
    call = quantization.prepare(laid_out((4096, 4096), layout, source, "meta", 0), dtype, block)[2]
    return problem_of_call(call._replace(x=_on_gpu(call.x, 1), q=_on_gpu(call.q, 2), scale=_on_gpu(call.scale, 3)))


def evaluator(plan, call):
    """Gives the values that the runtime would work out for this call."""
    encoder = Encoder()
    values = program_of(plan, [Loaded(0)] * len(plan._steps), encoder).evaluate(call, WORKSPACE)[0][0]
    return lambda value: values[encoder.slot(value)]
