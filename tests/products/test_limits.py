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


def test_more_than_2_to_the_20_groups_are_refused():
    a, offsets = ONE[:0, :0], torch.zeros(2**20 + 1, dtype=torch.int32)
    assert matmill.ragged_matmul(a, a, offsets[:2]).shape == (2, 0, 0)
    with pytest.raises(ValueError, match=r"at most 2\^20 groups"):
        matmill.ragged_matmul(a, a, offsets)


@pytest.mark.parametrize(("m", "k"), [(2**28, 1), (2**32, 1), (1, 2**56), (1, 2**63 - 1)])
def test_a_tensor_of_2_to_the_56_elements_is_refused(m, k):
    with pytest.raises(ValueError, match=r"fewer than 2\^56 elements"):
        matmill.matmul(ONE.expand(m, k), ONE.expand(k, m))
