"""NumPy arrays in, NumPy arrays out."""

import re
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import matmill

RNG = np.random.default_rng(0)


def numbers(shape, dtype=np.float32):
    return RNG.integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "result_dtype"),
    [
        *((dtype, dtype) for dtype in (np.float16, np.float32, np.float64, np.int32, ml_dtypes.bfloat16)),
        (np.int8, np.int32),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16),
        (ml_dtypes.float8_e5m2, ml_dtypes.bfloat16),
    ],
)
def test_every_type(dtype, result_dtype):
    a, b = numbers((2, 9, 20), dtype), numbers((20, 7), dtype)
    result = matmill.matmul(a, b)
    assert (type(result), result.dtype, result.flags.c_contiguous) == (np.ndarray, result_dtype, True)
    assert np.array_equal(result.astype(float), a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("m", [1, 3, 70])
def test_negative_strides(m):
    a, b, c = numbers((2, m, 50))[::-1, ::-1, ::-1], numbers((100, 60))[::-2], numbers((60,))[::-1]
    out = np.zeros((2, m, 60), np.float32)[:, ::-1, ::-1]
    assert matmill.matmul(a, b, c=c, out=out) is out
    assert np.array_equal(out, a @ b + c)


def test_out_may_be_an_input_reversed():
    a = numbers((40, 40))
    expected = a @ a
    assert np.array_equal(matmill.matmul(a, a, out=a[::-1]), expected)


@pytest.mark.parametrize("out_dtype", [np.float64, "float64", np.dtype("float64"), torch.float64], ids=repr)
def test_out_dtype(out_dtype):
    assert matmill.linear(numbers((3, 4)), numbers((5, 4)), out_dtype=out_dtype).dtype == np.float64


def test_operands_are_not_copied():
    a = np.broadcast_to(numbers((1000, 1000)).T, (1000, 1000))  # read-only, too
    tracemalloc.start()
    try:
        matmill.matmul(a, a[:, :2])
        assert tracemalloc.get_traced_memory()[1] < a.nbytes / 10
    finally:
        tracemalloc.stop()


def test_torch_compile_passes_every_argument_on():
    x, weight, bias, offsets = numbers((4, 6)), numbers((5, 6)), numbers(5), np.array([3], np.int32)

    def calls(x, weight, bias, offsets):
        q, scale = matmill.quantize(x, np.int8, (None, None))
        return [
            matmill.matmul(q, q.T, c=scale, alpha=2, beta=3, a_scale=scale, b_scale=scale, out_dtype=np.float32),
            matmill.linear(x, weight, bias, activation="relu"),
            *matmill.grouped_matmul([x], [weight.T], bias=[bias], alpha=2),
            matmill.ragged_matmul(x, weight.T[None], offsets, bias=bias[None], activation="relu"),
        ]

    arrays = x, weight, bias, offsets
    for result, expected in zip(torch.compile(calls, backend="eager")(*arrays), calls(*arrays), strict=True):
        assert type(result) is np.ndarray and np.array_equal(result, expected)


def test_refusals():
    a = numbers((4, 4))
    for error, message, keywords in [
        (ValueError, "b is byte-swapped", {"b": a.astype(">f4")}),
        (ValueError, "not aligned", {"b": np.zeros((4, 4), "i1,f4")["f1"]}),
        (ValueError, "out is read-only", {"out": np.broadcast_to(a, (4, 4))}),
        (TypeError, "b has dtype int64", {"b": a.astype(np.int64)}),
        (TypeError, "b is a Tensor", {"b": torch.ones(4, 4)}),
        (TypeError, "b is a MaskedArray", {"b": np.ma.array(a)}),
        (TypeError, "out_dtype is 'nonsense'", {"out_dtype": "nonsense"}),
    ]:
        with pytest.raises(error, match=message):
            matmill.matmul(**{"a": a, "b": a} | keywords)


@pytest.mark.parametrize("value", [[[1.0]], ((1.0,),), 1.0, np.float64(1)], ids=repr)
def test_what_is_no_array_gets_the_remedy_of_the_other_operand(value):
    for other, remedy in [(np.ones((1, 1)), "np.asarray"), (torch.ones(1, 1), "torch.as_tensor")]:
        for name, call in [
            ("a", lambda x=other: matmill.matmul(value, x)),
            ("b", lambda x=other: matmill.matmul(x, value)),
            ("x", lambda x=other: matmill.linear(value, x)),
            ("bias", lambda x=other: matmill.linear(x, x, value)),
            ("a[0]", lambda x=other: matmill.grouped_matmul([value], [x])),
            ("a", lambda x=other: matmill.explain(value, x)),
        ]:
            with pytest.raises(TypeError, match=re.escape(f"use {remedy}({name})")):
                call()


def test_a_type_that_has_been_met_is_still_checked():
    """After the first call, the runtime reads such arrays without Python."""
    x = np.ones((2, 2), np.float32)
    assert matmill.matmul(x, x).tolist() == [[2, 2], [2, 2]]
    unaligned = np.ndarray((2, 2), np.float32, bytes(17), offset=1)
    for wrong in (x.astype(">f4"), unaligned, np.ndarray((2, 2), np.float32, bytes(32), strides=(10, 4))):
        with pytest.raises(ValueError, match="byte-swapped, or its elements are not aligned"):
            matmill.matmul(x, wrong)
    with pytest.raises(ValueError, match="out is read-only"):
        matmill.matmul(x, x, out=np.ndarray((2, 2), np.float32, bytes(16)))
    with pytest.raises(TypeError, match=r"b is a MaskedArray"):
        matmill.matmul(x, np.ma.array(x))
    with pytest.raises(TypeError, match="b is a Tensor"):
        matmill.matmul(x, torch.ones(2, 2))
