"""The limits of docs/limits.md that concern calls. Those of files are tested with their readers."""

import pytest
import torch

import matmill

ONE = torch.ones(1, 1)


def test_64_dimensions_and_no_more():
    x = torch.full([1] * 64, 3.0)
    assert torch.equal(matmill.matmul(x, x), x * x)
    for call in (lambda x: matmill.matmul(ONE, x), lambda x: matmill.quantize(x, torch.int8)):
        with pytest.raises(ValueError, match="has more than 64 dimensions"):
            call(x[None])


def test_a_dimension_of_2_to_the_30_in_a_grouped_product_and_no_more():
    def calls(k):
        a, b = ONE[:0].expand(0, k), ONE.expand(k, 1)
        yield lambda: matmill.grouped_matmul([a], [b])[0]
        yield lambda: matmill.ragged_matmul(a, b[None], torch.zeros(1, dtype=torch.int32))

    for within, beyond in zip(calls(2**30), calls(2**30 + 1), strict=True):
        assert within().shape == (0, 1)
        with pytest.raises(ValueError, match=r"may exceed 2\^30"):
            beyond()


def test_a_result_that_no_memory_holds_is_refused():
    for size in (2**27, 2**32):
        with pytest.raises((RuntimeError, ValueError), match=r"allocate|overflowed|2\^56"):
            matmill.matmul(ONE.expand(size, 1), ONE.expand(1, size))
