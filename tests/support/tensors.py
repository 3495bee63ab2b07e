"""Tensors between guard values, and the reference that results are compared with."""

import os

import torch
import torch.nn.functional as F

import matmill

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
