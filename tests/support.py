"""What the tests share: guarded tensors, the reference, and a way to run every plan of a call."""

import contextlib
import subprocess
import sys
import textwrap

import torch
import torch.nn.functional as F

import matmill
from matmill import _calls, _native, _planning
from matmill._backends.hopper import planner
from matmill._problem import Machine, Problem

H100 = Machine("NVIDIA H100 80GB HBM3", 90, 132, 50 * 2**20, 3.352e12)
HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int8, torch.int32]
DTYPES = [*FLOATS, *INTEGERS, *FLOAT8S]
ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
PATTERN = -96
GUARD = 64  # elements before and after each tensor


def poison(dtype):
    return torch.nan if dtype.is_floating_point else 111


def laid_out(shape, layout, dtype, device, fill):
    """A tensor inside a larger buffer of `fill`.

    `layout` has "N" for contiguous rows or "T" for contiguous columns, which start on 16 bytes and have gaps between
    them; with "u" they are unaligned, and with "s" every other element is skipped.
    """
    transposed = "T" in layout and len(shape) > 1
    stored = [*shape[:-2], shape[-1], shape[-2]] if transposed else list(shape)
    strides, stride = [], 2 if "s" in layout else 1
    for size in reversed(stored):
        strides.insert(0, stride)
        stride = -(-stride * size // 16) * 16 + (17 if "u" in layout else 16)
    memory = torch.full((stride + 2 * GUARD,), fill, dtype=dtype, device=device)
    view = memory.as_strided(stored, strides, GUARD + ("u" in layout))
    return view.mT if transposed else view


def whole_numbers(shape, dtype, device, layout="N", limit=3):
    """Small whole numbers, whose sums are exact in any order, with NaN all around them."""
    x = laid_out(shape, layout, dtype, device, poison(dtype))
    return x.copy_(torch.randint(-limit, limit + 1, tuple(shape), device=device))


def blank(shape, dtype, device, layout="N"):
    """An output of NaN, with a pattern all around it."""
    return laid_out(shape, layout, dtype, device, PATTERN).fill_(poison(dtype))


def surroundings_intact(out):
    memory = torch.empty(0, dtype=out.dtype, device=out.device).set_(out.untyped_storage()).clone()
    memory.as_strided(out.shape, out.stride(), out.storage_offset()).fill_(PATTERN)
    return bool((memory == PATTERN).all())


def reference(a, b, c=None, alpha=1.0, beta=1.0, bias=None, activation=None, **_):
    result = alpha * (a.double() @ b.double())
    if c is not None and beta != 0:
        result = result + beta * c.double()
    if bias is not None:
        result = result + bias.double()
    return ACTIVATIONS[activation](result)


def assert_right(result, expected, activation=None, label=""):
    """Exact, but for the last bits of an activation that is not piecewise linear."""
    exact = activation in (None, "relu")
    if result.dtype == torch.int8:
        expected = expected.round().clamp(-128, 127)
    tolerance = 0 if exact else max(torch.finfo(result.dtype).eps, 1e-5)
    torch.testing.assert_close(
        result,
        expected.to(result.dtype),
        rtol=tolerance,
        atol=0 if exact else 2e-6,
        equal_nan=True,
        msg=lambda text: f"{label}: {text}",
    )


def check(a, b, **keywords):
    """Runs the default plan on whole numbers, and compares."""
    expected = reference(a, b, **keywords)
    result = matmill.matmul(a, b, **keywords)
    assert_right(result, expected, keywords.get("activation"))
    return result


@contextlib.contextmanager
def forced_cpu(isa, main_path=False):
    _native.force_cpu(isa, main_path)
    try:
        yield
    finally:
        _native.force_cpu(_native.CPU_ISAS[0], False)


def _every_cpu_plan(kind, call, out):
    plans = {}  # by name, as the main path may be the default too
    for isa in _native.CPU_ISAS:
        for main_path in (False, True):
            with forced_cpu(isa, main_path):
                plans[_native.cpu_plan(call)] = isa, main_path
    for name, forced in plans.items():
        if out is not None:
            out.fill_(poison(out.dtype))
        with forced_cpu(*forced):
            result = _calls.run(kind, call, out)
        yield name, result


def every_plan(a, b, only=lambda name: True, **keywords):
    """Yields the name and the result of each candidate plan. `only` selects among those of a GPU."""
    kind, call = _calls.parse(a, b, **keywords)
    out = keywords.get("out")
    signature, empty = _native.signature(call)
    if empty:
        yield "default", _calls.run(kind, call, out)
        return
    if signature[0] == _native.CPU:
        yield from _every_cpu_plan(kind, call, out)
        return
    problem, machine = Problem.from_signature(signature), _planning.machine_of(signature[0])
    plans = [planner.build(each, problem, machine) for each in planner.candidates(problem, machine) if only(str(each))]
    assert plans
    _planning.load_kernels(plans, signature[0])
    for plan in plans:
        if out is not None:
            out.fill_(poison(out.dtype))
        yield plan._configuration, _calls.run(kind, call, out, _planning.load(plan, signature[0]))


def check_every_plan(a, b, only=lambda name: True, **keywords):
    expected = reference(a, b, **keywords)
    for name, result in every_plan(a, b, only, **keywords):
        assert_right(result, expected, keywords.get("activation"), name)
        assert "out" not in keywords or surroundings_intact(result), f"{name} wrote outside out"


def as_if_on_gpu(a, b, **keywords):
    """The native call for these CPU or meta tensors, had they been on a GPU. It can be planned, but not run."""
    tensors = [a, b, *(keywords.get(name) for name in ("c", "bias", "out"))]
    arrays = tuple(
        None
        if x is None
        else (
            (slot + 1 << 44) + x.storage_offset() * x.element_size(),
            list(_native.DTYPES).index(str(x.dtype).removeprefix("torch.")),
            0,
            tuple(x.shape),
            x.stride(),
        )
        for slot, x in enumerate(tensors)
    )
    return arrays + _calls.parse(a, b, **keywords)[1][len(arrays) :]


def problem_of(a, b, **keywords):
    return Problem.from_signature(_native.signature(as_if_on_gpu(a, b, **keywords))[0])


def start_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def output_of(process):
    try:
        output = process.communicate(timeout=180)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output
