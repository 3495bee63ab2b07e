"""Brings other libraries' codes into the layout of native/runtime/packing.h, on the device where they are.

The CPU has a native routine for each, which takes one pass. Other devices take torch's operations.
"""

import math
from collections.abc import Callable, Sequence

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from matmill import _native
from matmill._plan.problem import ceil_div

AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # which nibble of a word has each of its columns
_HUGE_PAGE = 2**21


def as_bytes(words: Tensor) -> Tensor:
    """The last dimension grows. torch checks its stride even where its size is 1."""
    return words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)


def transposed(x: Tensor) -> Tensor:
    """A contiguous copy of a small matrix. Without a third axis torch would make it on one thread."""
    return x.T[None].contiguous()[0]


def unpacked(words: Tensor, bits: int, count: int, order: Sequence[int] | None = None) -> Tensor:
    """The first `count` rows of uint8 that the rows of int32 words hold. By default the lowest field comes first."""
    shifts = torch.tensor([[bits * field] for field in order or range(32 // bits)], device=words.device).int()
    return (words.contiguous()[:, None] >> shifts).to(torch.uint8).bitwise_and_((1 << bits) - 1).flatten(0, 1)[:count]


def _is_on_cpu(x: Tensor) -> bool:
    return x.is_cpu


def _empty_on_cpu(rows: int, length: int) -> Tensor:
    """Faults on small pages would take most of the time. NumPy asks for huge ones, which must be aligned."""
    if (size := rows * length) < _HUGE_PAGE:
        return torch.empty(rows, length, dtype=torch.uint8, device="cpu")
    room = numpy.empty(size + _HUGE_PAGE, numpy.uint8)
    return torch.from_numpy(room[-room.ctypes.data % _HUGE_PAGE :][:size].reshape(rows, length))


def _natively(routine: Callable[[Tensor, Tensor], None], source: Tensor, rows: int, length: int) -> Tensor:
    routine(source.data.resolve_neg().contiguous(), codes := _empty_on_cpu(rows, length))
    return codes


def swap_nibbles(pairs: Tensor) -> Tensor:
    """Of a matrix of bytes."""
    if _is_on_cpu(pairs):
        return _natively(_native.swap_nibbles, pairs, *pairs.shape)
    return (pairs >> 4).add_(pairs, alpha=16)


def transpose_words(words: Tensor) -> Tensor:
    """From GPTQ's int32 words of (K * bits / 32, N) to N rows of bytes."""
    if _is_on_cpu(words):
        return _natively(_native.transpose_words, words, words.shape[1], 4 * len(words))
    strips = torch.unflatten(words, 1, (-1, math.gcd(words.shape[1], 32))).transpose(0, 1).contiguous()  # fit the cache
    return as_bytes(strips.mT.contiguous().flatten(0, 1))


def transpose_nibbles(words: Tensor) -> Tensor:
    """From AWQ's int32 words of (K, N / 8) to N rows of bytes, which are padded to whole words."""
    if _is_on_cpu(words):
        return _natively(_native.transpose_nibbles, words, 8 * words.shape[1], 4 * ceil_div(len(words), 8))
    squares = pad(words, (0, 0, 0, -len(words) % 8)).unflatten(0, (-1, 8))  # a copy
    for side, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):  # transposes each by swapping its corners
        upper, lower = squares.unflatten(1, (-1, 2, side)).unbind(2)
        change = (upper >> 4 * side).bitwise_xor_(lower).bitwise_and_(mask)
        lower ^= change
        upper ^= change.bitwise_left_shift_(4 * side)
    by_nibble = transpose_words(squares.flatten(1)).view(torch.int32).unflatten(0, (2, 4, -1))  # even columns, then odd
    return as_bytes(by_nibble.permute(2, 1, 0, 3).flatten(0, 2))
