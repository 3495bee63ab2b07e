"""Reads GPTQ and AWQ, which both store a weight as (K, N), with fields of 4 or 8 bits in int32 words."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from matmill._call.decoding import WIDE_FLOATS
from matmill._plan.problem import ceil_div
from matmill.nn._formats.format import Format, Settings, Stored, as_bytes, check_order, setting, unpacked
from matmill.nn._formats.rows import Rows

_WORDS = (torch.int32,)
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the columns in a word, from its lowest nibble up


def _group_size(settings: Settings, k: int) -> int:
    if (size := setting(settings, "group_size", 128, int)) <= 0 and size != -1:
        raise ValueError(f"quantization_config has group_size={size}, but it must be positive, or -1 for the row")
    return k if size == -1 else min(size, k)


def _transposed(words: Tensor) -> Tensor:
    """By strips that fit a CPU's cache. torch would transpose a whole matrix on one thread."""
    strips = torch.unflatten(words, 1, (-1, math.gcd(words.shape[1], 32))).transpose(0, 1).contiguous()
    return strips.mT.contiguous().flatten(0, 1)


class Gptq(Format):
    NAME, PARTS = "GPTQ", ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        setting(settings, "is_marlin_format", False, False)
        name = "checkpoint_format" if settings.get("checkpoint_format") else "format"
        self._stores_one_less = setting(settings, name, "gptq", "gptq", "gptq_v2") == "gptq"
        rules = setting(settings, "dynamic", {}, dict)  # gptqmodel's other settings for the layers that match
        self._patterns = {rule: re.compile(re.sub("^[-+]:", "", rule)) for rule in rules}

    def _settings_for(self, stored: Stored) -> Settings:
        """The first pattern that matches counts, but one that excludes goes before all others."""
        matching = [rule for rule, pattern in self._patterns.items() if any(map(pattern.match, stored.names))]
        if excluding := [rule for rule in matching if rule.startswith("-:")]:
            stored.refuse(f"is quantized, but its config excludes it by {excluding[0]!r}")
        return {**self.settings, **(setting(self.settings["dynamic"], matching[0], {}, dict) if matching else {})}

    def read(self, stored: Stored) -> Rows:
        settings, k = self._settings_for(stored), stored.in_features
        bits, size = setting(settings, "bits", None, 4, 8), _group_size(settings, k)
        if setting(settings, "desc_act", False, bool) and size < k and not settings.get("static_groups"):
            stored.refuse("has act-order (desc_act=True), but matmill takes only groups of neighbouring inputs")
        words = stored.get("qweight", _WORDS, (ceil_div(k * bits, 32), None))
        n, groups = words.shape[1], ceil_div(k, size)
        scales = stored.get("scales", WIDE_FLOATS, (groups, n))
        check_order(stored, "g_idx", size)
        zeros: Any = unpacked(stored.get("qzeros", _WORDS, (groups, ceil_div(n * bits, 32))), bits, n).T
        if self._stores_one_less:
            zeros = (zeros + 1) & (1 << bits) - 1
        if setting(settings, "sym", True, bool):
            if not (zeros == 1 << bits - 1).all():
                stored.refuse(f"has qzeros other than {1 << bits - 1}, which contradict its sym and checkpoint_format")
            zeros = None
        codes = stored.rewritten(lambda x: as_bytes(_transposed(x)), words, 1, n)[:, : ceil_div(k * bits, 8)]
        return stored.rows("int4" if bits == 4 else "int8-weights", size, codes, scales.T, zeros)


def _in_column_order(fields: Tensor) -> Tensor:
    """Along the first dimension."""
    return torch.unflatten(fields, 0, (-1, 8))[:, [_AWQ_ORDER.index(column) for column in range(8)]].flatten(0, 1)


def _awq_codes(words: Tensor) -> Tensor:
    """Transposes each square of 8 x 8 nibbles, by swapping ever smaller corners, and then the words."""
    k, squares = len(words), pad(words, (0, 0, 0, -len(words) % 8)).unflatten(0, (-1, 8))  # a copy
    for side, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = squares.unflatten(1, (-1, 2, side)).unbind(2)
        change = (upper >> 4 * side).bitwise_xor_(lower).bitwise_and_(mask)
        lower ^= change
        upper ^= change.bitwise_left_shift_(4 * side)
    by_nibble = _transposed(squares.flatten(1)).unflatten(0, (2, 4, -1))  # the even columns, then the odd
    return as_bytes(by_nibble.permute(2, 1, 0, 3).flatten(0, 2))[:, : ceil_div(k, 2)]


class Awq(Format):
    NAME, PARTS = "AWQ", ("qweight", "qzeros", "scales")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        setting(settings, "bits", 4, 4)
        for name in ("version", "format"):
            setting(settings, name, "gemm", "gemm", "GEMM")

    def read(self, stored: Stored) -> Rows:
        k = stored.in_features
        words, size = stored.get("qweight", _WORDS, (k, None)), _group_size(self.settings, k)
        n, groups = words.shape[1] * 8, ceil_div(k, size)
        scales, zeros = stored.get("scales", WIDE_FLOATS, (groups, n)), None
        if stored.has("qzeros") or setting(self.settings, "zero_point", True, bool):
            zeros = _in_column_order(unpacked(stored.get("qzeros", _WORDS, (groups, n // 8)), 4, n).T)
        return stored.rows("int4", size, stored.rewritten(_awq_codes, words, 1, n), scales.T, zeros)
