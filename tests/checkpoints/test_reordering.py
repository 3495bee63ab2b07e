"""Other libraries' codes in our layout, by the CPU's routines and by the operations that other devices take."""

import pytest
import torch

from matmill.nn._formats import reordering

# Single words, tiles that are whole, short or many, and a result on huge pages.
each_shape = pytest.mark.parametrize("shape", [(1, 1), (7, 3), (256, 64), (203, 65), (67, 1030), (1030, 521)], ids=str)


@pytest.fixture(params=["native", "torch"])
def place(request, device, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(reordering, "_is_on_cpu", lambda x: False)
    return device


def _words(shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


@each_shape
def test_swapped_nibbles(place, shape):
    pairs = _words(shape).view(torch.uint8)[:, 1:]
    assert torch.equal(reordering.swap_nibbles(pairs.to(place)).cpu(), pairs // 16 + pairs % 16 * 16)


@each_shape
def test_transposed_words(place, shape):
    words = _words(shape)
    expected = words.T.flatten().view(torch.uint8).view(shape[1], -1)
    assert torch.equal(reordering.transpose_words(words.to(place)).cpu(), expected)


@each_shape
def test_transposed_nibbles(place, shape):
    words = _words(shape)
    codes = torch.zeros(shape[1] * 8, -(-shape[0] // 8) * 8, dtype=torch.uint8)
    for nibble, column in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
        codes[column::8, : shape[0]] = (words >> 4 * nibble & 15).T
    assert torch.equal(reordering.transpose_nibbles(words.to(place)).cpu(), codes[:, ::2] + 16 * codes[:, 1::2])
