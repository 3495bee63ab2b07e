"""Chooses the reader for a checkpoint's quantization_config."""

import re
from collections.abc import Mapping
from typing import Any

from matmill.nn._formats.bitsandbytes import Bitsandbytes
from matmill.nn._formats.compressed import CompressedTensors
from matmill.nn._formats.float8 import Float8
from matmill.nn._formats.format import Format, setting
from matmill.nn._formats.gpt_oss import GptOss
from matmill.nn._formats.gptq import Awq, Gptq

_BY_METHOD: dict[str, type[Format]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": Float8,
    "gptq": Gptq,
    "awq": Awq,
    "mxfp4": GptOss,
    "bitsandbytes": Bitsandbytes,
}


def format_for(settings: Any) -> Format:
    """Early checkpoints of bitsandbytes name no method."""
    implied = "bitsandbytes" if isinstance(settings, Mapping) and "load_in_4bit" in settings else None
    try:
        return _BY_METHOD[setting(settings, "quant_method", implied, *_BY_METHOD)](settings)
    except re.error as error:
        raise ValueError(f"quantization_config has the pattern {error.pattern!r}, which is wrong: {error}") from None
