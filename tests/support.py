"""What the tests share: guarded tensors, the reference, and a way to run every plan of a call."""

import contextlib
import itertools
import os
import subprocess
import sys
import textwrap

import torch
import torch.nn.functional as F

import matmill
from matmill import _calls, _native, _planning, _quantize
from matmill._arrays import TORCH_DTYPES
from matmill._problem import OPERANDS, Machine, Problem, Quantization

H100 = Machine("NVIDIA H100 80GB HBM3", 90, 132, 232448, 50 * 2**20, 3.352e12)
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter gets bfloat16 wrong
HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int8, torch.int32]
DTYPES = [*FLOATS, *INTEGERS, *FLOAT8S]
ACTIVATIONS = {  # in the order of their codes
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


def scale_shape(shape, block):
    """`block` is as for quantize()."""
    return (*shape[:-2], *(-(-size // each) if each else 1 for size, each in zip(shape[-2:], block, strict=True)))


def powers_of_two(shape, device, layout="N"):
    """Scales that keep sums of whole numbers exact, with NaN all around them."""
    return whole_numbers(shape, torch.float32, device, layout, limit=1).exp2_()


def dequantized(x, scale):
    if scale is None:
        return x.double()
    for axis in range(-min(x.dim(), scale.dim(), 2), 0):
        if scale.shape[axis] not in (1, x.shape[axis]):
            scale = scale.repeat_interleave(128, axis).narrow(axis, 0, x.shape[axis])
    return x.double() * scale.double()


def reference(a, b, c=None, alpha=1.0, beta=1.0, bias=None, activation=None, a_scale=None, b_scale=None, **_):
    result = alpha * (dequantized(a, a_scale) @ dequantized(b, b_scale))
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


def every_program(call):
    """Yields the name and the loaded program of each candidate plan of a call on the GPU."""
    signature = _native.signature(call)[0]
    problem, machine = Problem.from_signature(signature), _planning.machine_of(signature[0])
    plans = [build() for build in _planning.ranked(problem, machine).values()]
    _planning.load_kernels(plans, signature[0])
    for plan in plans:
        yield plan._configuration, _planning.load(plan, signature[0])


@contextlib.contextmanager
def forced_cpu(isa, main_path=False):
    _native.force_cpu(isa, main_path)
    try:
        yield
    finally:
        _native.force_cpu(_native.CPU_ISAS[0], False)


def _every_way(call):
    """Yields the name of each plan, its program, and a context to run it in."""
    if not _calls.is_native(call) or _native.signature(call)[1]:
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
    kind, call = _calls.parse(a, b, **keywords)
    out = keywords.get("out")
    for name, program, context in _every_way(call):
        if out is not None:
            prepare(out)
        with context:
            result = _calls.run(kind, call, out, program)
        yield name, result


def check_every_plan(a, b, **keywords):
    expected = reference(a, b, **keywords)
    for name, result in every_plan(a, b, **keywords):
        assert_right(result, expected, keywords.get("activation"), name)
        assert "out" not in keywords or surroundings_intact(result), f"{name} wrote outside out"


def _moved_to_gpu(call):
    arrays = tuple(
        None
        if x is None
        else (
            (slot + 1 << 44) + x.storage_offset() * x.element_size(),
            TORCH_DTYPES.index(x.dtype),
            0,
            tuple(x.shape),
            x.stride(),
        )
        for slot, x in enumerate(call[: len(OPERANDS)])
    )
    return arrays + call[len(arrays) :]


def as_if_on_gpu(a, b, **keywords):
    """The native call for these CPU or meta tensors, had they been on a GPU. It can be planned, but not run."""
    return _moved_to_gpu(_calls.parse(a, b, **keywords)[1])


def problem_of(a, b, **keywords):
    return Problem.from_signature(_native.signature(as_if_on_gpu(a, b, **keywords))[0])


def quantization_of(source, dtype, block, layout="N"):
    call = _quantize.parse(laid_out((4096, 4096), layout, source, "meta", 0), dtype, block)[2]
    return Quantization.from_signature(_native.signature(_moved_to_gpu(call))[0])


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
