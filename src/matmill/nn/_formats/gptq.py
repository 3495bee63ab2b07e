"""Reads GPTQ and AWQ, which both store a weight as (K, N), with fields of 4 or 8 bits in int32 words."""

import re
from typing import Any

import torch

from matmill._call.decoding import WIDE_FLOATS
from matmill._plan.problem import ceil_div
from matmill.nn._formats.format import Format, Settings, Stored, check_order, setting
from matmill.nn._formats.reordering import AWQ_ORDER, transpose_nibbles, transpose_words, transposed, unpacked
from matmill.nn._formats.rows import Rows

_WORDS = (torch.int32,)


def _group_size(settings: Settings, k: int) -> int:
    if (size := setting(settings, "group_size", 128, int)) <= 0 and size != -1:
        raise ValueError(f"quantization_config has group_size={size}, but it must be positive, or -1 for the row")
    return k if size == -1 else min(size, k)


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
        zeros: Any = unpacked(stored.get("qzeros", _WORDS, (groups, ceil_div(n * bits, 32))).T, bits, n)
        if self._stores_one_less:
            zeros = (zeros + 1) & (1 << bits) - 1
        if setting(settings, "sym", True, bool):
            if not (zeros == 1 << bits - 1).all():
                stored.refuse(f"has qzeros other than {1 << bits - 1}, which contradict its sym and checkpoint_format")
            zeros = None
        codes = transpose_words(words.to(stored.device))[:, : ceil_div(k * bits, 8)]
        return stored.rows("int4" if bits == 4 else "int8-weights", size, codes, transposed(scales), zeros)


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
            zeros = unpacked(stored.get("qzeros", _WORDS, (groups, n // 8)).T, 4, n, AWQ_ORDER)
        codes = transpose_nibbles(words.to(stored.device))[:, : ceil_div(k, 2)]
        return stored.rows("int4", size, codes, transposed(scales), zeros)
