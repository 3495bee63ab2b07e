"""Reads a folder without a quantization_config, where the first release saved the state of its 8-bit layers."""

from collections.abc import Container

import torch

from matmill.nn._eight_bit import DTYPES, STATE_VERSION
from matmill.nn._formats.format import Format, Stored
from matmill.nn._formats.rows import Rows


class Released(Format):
    NAME = "a checkpoint whose config.json has no quantization_config"
    NEEDS_FINITE_SCALES = False  # whatever that release stored must open

    def __init__(self, keys: Container[str]) -> None:
        super().__init__({})
        self._keys = keys

    def weight_key(self, key: str) -> str | None:
        """A wide checkpoint may have other tensors with these names."""
        layer, _, name = key.rpartition(".")
        is_part = name in ("qweight", "weight_scale", "_extra_state") and f"{layer}.qweight" in self._keys
        return f"{layer}.weight" if is_part else None

    def read(self, stored: Stored) -> Rows:
        key, k = stored.key.removesuffix("weight") + "_extra_state", stored.in_features
        if key not in stored.tensors:
            stored.refuse(f"is quantized, but config.json has no quantization_config, and there is no {key}")
        if (version := sorted(set(stored.tensors[key].flatten().tolist()))) != [STATE_VERSION]:
            stored.refuse(f"has version {version}, but this matmill reads only {STATE_VERSION}; upgrade matmill")
        codes = stored.get("qweight", tuple(DTYPES.values()), (None, k))
        scales = stored.get("_scale", (torch.float32,), (len(codes), 1))
        return stored.rows("int8" if codes.dtype is torch.int8 else "fp8", None, codes, scales)
