"""Reads fine-grained float8, as DeepSeek and Qwen publish it."""

import torch
from torch import Tensor

from matmill._call.decoding import WIDE_FLOATS, scale_values
from matmill.nn._formats.format import Format, Settings, Stored, block_setting, setting
from matmill.nn._formats.reordering import as_bytes
from matmill.nn._formats.rows import Rows

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_FP4_PAIRS = (torch.int8, torch.float4_e2m1fn_x2)


def _in_float32(scales: Tensor) -> Tensor:
    return scale_values(scales.view(torch.uint8) if scales.dtype in _EXPONENTS else scales)


class Float8(Format):
    """The scale multiplies under each of its names."""

    NAME, PARTS, TRANSPOSES = "fine-grained float8", ("_scale_inv", "_scale", "scale"), False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        setting(settings, "fmt", "e4m3", "e4m3")
        self._block = block_setting(settings, "weight_block_size", (128, 128))

    def read(self, stored: Stored) -> Rows:
        part, k = next(filter(stored.has, self.PARTS), self.PARTS[0]), stored.in_features
        codes = stored.get("", (torch.float8_e4m3fn, *(_FP4_PAIRS if "experts" in stored.key else ())))
        rows = codes.shape[:-1]
        if codes.dtype in _FP4_PAIRS:
            self.note("Activations of 4-bit experts stay wide.")
            codes = as_bytes(stored.get("", _FP4_PAIRS, (None, k // 2), (None, None, k // 2)))
            return stored.rows("mxfp4", 32, codes, stored.scales(part, _EXPONENTS, rows, (1, 32)).view(torch.uint8))
        stored.get("", (codes.dtype,), (None, k), (None, None, k))
        dtypes = (*WIDE_FLOATS, *_EXPONENTS)
        is_for_whole = self.settings.get("weight_block_size") is None and stored.get(part, dtypes).numel() == 1
        block = (None, None) if is_for_whole else self._block
        return stored.rows("fp8", block[1], codes, _in_float32(stored.scales(part, dtypes, rows, block)))
