"""Reads and writes bitsandbytes' NF4, whose blocks run over the flattened matrix, with even k in the high nibble."""

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from matmill._call.decoding import WIDE_FLOATS
from matmill._plan.operands import CODE_VALUES
from matmill._plan.problem import ceil_div
from matmill.nn._formats.format import Format, Settings, Stored, setting
from matmill.nn._formats.reordering import as_bytes, swap_nibbles
from matmill.nn._formats.rows import Rows, spread

_STATE = ".quant_state.bitsandbytes__nf4"
_FLOAT32 = (torch.float32,)


def _table() -> Tensor:
    return torch.tensor(CODE_VALUES["nf4"], dtype=torch.float32, device="cpu")


def _state(stored: Stored) -> dict[str, Any]:
    """It is JSON, in a tensor of bytes."""
    text = stored.get(_STATE, (torch.uint8,), (None,)).cpu().numpy().tobytes()
    try:
        state = json.loads(text)
        (n, k), sizes = state["shape"], [state["blocksize"], state.get("nested_blocksize", 1)]
        if all(type(size) is int and size > 0 for size in (n, k, *sizes)):
            return state | {"nested_offset": float(state["nested_offset"]) if "nested_blocksize" in state else None}  # type: ignore[no-any-return]
    except (ValueError, KeyError, TypeError):
        pass
    stored.refuse(f"has a damaged weight{_STATE}: {text[:200]!r}")


def _scales(stored: Stored, state: dict[str, Any], count: int) -> Tensor:
    """Doubly quantized ones are computed as bitsandbytes does, in float32."""
    if state["nested_offset"] is None:
        return stored.get(".absmax", _FLOAT32, (count,))
    size = state["nested_blocksize"]
    values = stored.get(".nested_quant_map", _FLOAT32, (256,))[stored.get(".absmax", (torch.uint8,), (count,)).int()]
    peaks = stored.get(".nested_absmax", _FLOAT32, (ceil_div(count, size),))
    return (values * spread(peaks, size, count, 0)).add_(state["nested_offset"])


def _narrowed(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """In that type if they all fit it, as the largest values of a 16-bit weight do."""
    narrow = scales.to(dtype)
    return narrow if torch.equal(narrow.float(), scales) else scales


class Bitsandbytes(Format):
    NAME, PARTS = "bitsandbytes' NF4", (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", _STATE)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        setting(settings, "load_in_8bit", False, False)
        setting(settings, "bnb_4bit_quant_type", "fp4", "nf4")

    def read(self, stored: Stored) -> Rows:
        state = _state(stored)
        (n, k), size = state["shape"], state["blocksize"]
        if k != stored.in_features:
            stored.refuse(f"has shape {(n, k)}, but its config needs {stored.in_features} inputs")
        if k % size or k % 2:
            stored.refuse(f"has NF4 blocks of {size} that cross its rows of {k}, but matmill scales each row by itself")
        if not torch.equal(stored.get(".quant_map", _FLOAT32, (16,)).cpu(), _table()):
            stored.refuse("has a quant_map that is not the table of NF4")
        storage = stored.get("", (torch.uint8, torch.int8, *WIDE_FLOATS))
        words = stored.get("", (storage.dtype,), (count := n * k // 2 // storage.itemsize, 1), (1, count), (count,))
        scales = _scales(stored, state, n * k // size).view(n, -1)
        if state["nested_offset"] is None and stored.dtype.itemsize == 2:
            scales = _narrowed(scales, stored.dtype)
        codes = swap_nibbles(as_bytes(words.flatten()).view(n, -1).to(stored.device))
        return stored.rows("nf4", size, codes, scales)


def tensors(rows: Rows, dtype: torch.dtype) -> dict[str, Tensor]:
    """By their parts."""
    state = {"quant_type": "nf4", "blocksize": rows.encoding.group_size, "shape": rows.shape}
    text = json.dumps(state | {"dtype": str(dtype).removeprefix("torch.")})
    return {
        "": swap_nibbles(rows.codes).reshape(-1, 1),
        ".absmax": rows.scales.float().flatten(),
        ".quant_map": _table(),
        _STATE: torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu"),
    }


def config(wide: Iterable[str], dtype: torch.dtype) -> dict[str, Any]:
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": str(dtype).removeprefix("torch."),
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": list(wide),
    }
