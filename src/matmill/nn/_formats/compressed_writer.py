"""Writes compressed-tensors."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from matmill._call import decoding
from matmill._plan.operands import SCALE_BLOCK
from matmill.nn._eight_bit import DTYPES
from matmill.nn._formats.rows import Rows, gathered

# The format, the type and the bits of each of our schemes, and any type that its scales must have.
_KINDS = {
    "int8": ("int-quantized", "int", 8, None),
    "fp8": ("float-quantized", "float", 8, None),
    "int4": ("pack-quantized", "int", 4, None),
    "int8-weights": ("pack-quantized", "int", 8, None),
    "fp8-weights": ("naive-quantized", "float", 8, None),
    "mxfp4": ("mxfp4-pack-quantized", "float", 4, "torch.uint8"),
    "nvfp4": ("nvfp4-pack-quantized", "float", 4, "torch.float8_e4m3fn"),
}


class Scheme(NamedTuple):
    """Layers that have the same are in one group of the config."""

    name: str  # ours
    strategy: str
    group_size: int | None
    is_symmetric: bool

    def settings(self) -> dict[str, Any]:
        format, kind, bits, scale_dtype = _KINDS[self.name]
        common = {"num_bits": bits, "type": kind, "symmetric": self.is_symmetric}
        weights = common | {"strategy": self.strategy, "dynamic": False}
        if self.strategy == "block":
            weights["block_structure"] = [SCALE_BLOCK, SCALE_BLOCK]
        elif self.group_size:
            weights["group_size"] = self.group_size
        if scale_dtype:
            weights["scale_dtype"] = scale_dtype
        by = {"strategy": "group", "group_size": self.group_size} if self.group_size else {"strategy": "token"}
        inputs = common | by | {"dynamic": True} if self.name in DTYPES else None
        return {"format": format, "weights": weights, "input_activations": inputs, "output_activations": None}


def scheme_of(rows: Rows) -> Scheme:
    name, size, k = rows.encoding
    if name in ("mxfp4", "nvfp4"):
        return Scheme(name, *(("group", 32) if name == "mxfp4" else ("tensor_group", 16)), True)
    if size == k:
        return Scheme(name, "channel", None, rows.zeros is None)
    has_blocks = name in ("fp8", "fp8-weights") and gathered(rows.scales, SCALE_BLOCK, -2) is not None
    return Scheme(name, "block" if has_blocks else "group", size, rows.zeros is None)


def _words(x: Tensor) -> Tensor:
    """From bytes to int32, along the last dimension."""
    return (pad(x, (0, -x.shape[-1] % 4)) if x.shape[-1] % 4 else x).reshape(-1).view(torch.int32).view(len(x), -1)


def tensors(rows: Rows, scheme: Scheme) -> dict[str, Any]:
    """Of a matrix, by their parts."""
    format, kind, bits, _ = _KINDS[scheme.name]
    found: dict[str, Any] = {"_scale": rows.scales[:: SCALE_BLOCK if scheme.strategy == "block" else 1]}
    if "pack" not in format:
        return found | {"": rows.codes.view(torch.int8 if kind == "int" else torch.float8_e4m3fn)}
    if rows.global_scale is not None:
        found["_global_scale"] = rows.global_scale[0]
    if rows.zeros is not None:
        found["_zero_point"] = _words(decoding.stored(rows.zeros.T, f"int{bits}")).T
    if kind == "float":
        return found | {"_packed": rows.codes}
    return found | {"_packed": _words(rows.codes), "_shape": torch.tensor(rows.shape, device="cpu")}


def config(targets: Iterable[tuple[Scheme, Sequence[str]]], wide: Iterable[str]) -> dict[str, Any]:
    groups = {f"group_{i}": {"targets": list(own), **each.settings()} for i, (each, own) in enumerate(targets)}
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(wide),
        "kv_cache_scheme": None,
    }
