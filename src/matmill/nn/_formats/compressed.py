"""Reads compressed-tensors, whose config gives each group of layers a scheme."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from matmill._call import decoding
from matmill._call.decoding import WIDE_FLOATS
from matmill._plan.problem import ceil_div
from matmill.nn._formats.format import Format, Settings, Stored, block_setting, check_order, setting
from matmill.nn._formats.reordering import as_bytes, unpacked
from matmill.nn._formats.rows import Rows, divides, group_sizes, spread

Block = tuple[int | None, int | None]  # the rows and the columns that share a scale; None is all
_UNPACKED = ("naive-quantized", "int-quantized", "float-quantized")
_FORMATS = (*_UNPACKED, "pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized")


def _names(settings: Settings, name: str, default: Any) -> list[str]:
    entries: list[str] = setting(settings, name, default, list)
    if odd := [each for each in entries if not isinstance(each, str)]:
        raise ValueError(f"quantization_config has {odd[0]!r} in {name}, which is no name")
    return entries


class _Patterns:
    """Names of layers, patterns after "re:" and names of classes, which take precedence in that order."""

    def __init__(self, entries: Collection[str]) -> None:
        self._names = set(entries)
        self._patterns = {each: re.compile(each[3:]) for each in sorted(entries) if each.startswith("re:")}

    def matches(self, names: tuple[str, ...], layer_class: type) -> Iterator[str]:
        yield from (name for name in names if name in self._names)
        yield from (each for each, pattern in self._patterns.items() if any(map(pattern.match, names)))
        yield from (each.__name__ for each in layer_class.__mro__ if each.__name__ in self._names)


def _block(weights: Settings) -> Block:
    size = setting(weights, "group_size", 0, int)
    implied = "tensor" if size == 0 else "channel" if size < 0 else "group"
    strategy = setting(weights, "strategy", implied, "tensor", "channel", "group", "tensor_group", "block")
    if strategy == "block":
        return block_setting(weights, "block_structure", None)
    if "group" in strategy and size <= 0:
        raise ValueError(f"quantization_config has strategy={strategy!r}, but no positive group_size")
    return (None, None) if strategy == "tensor" else (1, None) if strategy == "channel" else (1, size)


def _unsigned(stored: Stored, values: Tensor, bits: int) -> Tensor:
    """From int8 to codes, which have the middle of their range added."""
    codes = values.view(torch.uint8) + (1 << bits - 1)
    if bits < 8 and int(codes.max()) >> bits:
        stored.refuse(f"holds values that do not fit the {bits} bits of its config")
    return codes


def _zeros(stored: Stored, weights: Settings, n: int, block: Block) -> Tensor | None:
    """Beside packed codes, those for rows or groups are packed along N."""
    part, bits, is_symmetric = "_zero_point", weights["num_bits"], setting(weights, "symmetric", True, bool)
    if is_symmetric and not stored.has(part):
        return None
    if stored.get(part, (torch.int8, torch.int32)).dtype is torch.int8:
        zeros = _unsigned(stored, stored.scales(part, (torch.int8,), (n,), block), bits)
    else:
        k, rows = stored.in_features, ceil_div(n, block[0] or n)
        words = stored.get(part, (torch.int32,), (ceil_div(rows * bits, 32), ceil_div(k, block[1] or k)))
        zeros = spread(unpacked(words, bits, rows), block[0] or n, n, 0)
    if is_symmetric and not (zeros == 1 << bits - 1).all():
        stored.refuse("has zero points, but its config says that it is symmetric")
    return None if is_symmetric else zeros


def _integer_codes(stored: Stored, bits: int, is_packed: bool) -> Tensor:
    k = stored.in_features
    if not is_packed:
        values = stored.get("", (torch.int8,), (None, k)).to(stored.device)
        return decoding.stored(_unsigned(stored, values, bits), f"int{bits}")
    words = stored.get("_packed", (torch.int32,), (None, ceil_div(k * bits, 32)))
    if (shape := stored.get("_shape", (torch.int64, torch.int32), (2,)).tolist()) != [len(words), k]:
        stored.refuse(f"has weight_shape {shape}, but its config needs {[len(words), k]}")
    return as_bytes(words)[:, : ceil_div(k * bits, 8)]


def _integers(stored: Stored, weights: Settings, is_packed: bool, has_eight_bit_inputs: bool) -> Rows:
    bits, block, k = setting(weights, "num_bits", 8, 4, 8), _block(weights), stored.in_features
    if is_direct := has_eight_bit_inputs and bits == 8 and not is_packed:  # the codes need no copy
        codes = stored.get("", (torch.int8,), (None, k))
    else:
        codes = _integer_codes(stored, bits, is_packed)
    scales = stored.scales("_scale", WIDE_FLOATS, codes.shape[:1], block)
    zeros = _zeros(stored, {**weights, "num_bits": bits}, len(codes), block)
    has_kernel = zeros is None and any(divides(size, block[1] or k, k) for size in group_sizes("int8", k))
    if has_eight_bit_inputs and bits == 8 and has_kernel:
        return stored.rows("int8", block[1], codes if is_direct else (codes - 128).view(torch.int8), scales.float())
    codes = _unsigned(stored, codes, 8) if is_direct else codes
    return stored.rows("int4" if bits == 4 else "int8-weights", block[1], codes, scales, zeros)


def _floats(stored: Stored, weights: Settings, has_eight_bit_inputs: bool) -> Rows:
    block, k = _block(weights), stored.in_features
    setting(weights, "symmetric", True, True)
    if stored.has("_zero_point") and stored.tensors[stored.key + "_zero_point"].float().any():
        stored.refuse("has zero points, but its config says that it is symmetric")
    if setting(weights, "num_bits", 8, 4, 8) == 8:
        codes = stored.get("", (torch.float8_e4m3fn,), (None, k))
        scales = stored.scales("_scale", WIDE_FLOATS, codes.shape[:1], block)
        if has_eight_bit_inputs:
            return stored.rows("fp8", block[1], codes, scales.float())
        return stored.rows("fp8-weights", block[1], codes.view(torch.uint8), scales)
    codes = stored.get("_packed", (torch.uint8,), (None, ceil_div(k, 2)))
    if setting(weights, "group_size", None, 16, 32) == 32:
        return stored.rows("mxfp4", 32, codes, stored.scales("_scale", (torch.uint8,), codes.shape[:1], block))
    scales = stored.scales("_scale", (torch.float8_e4m3fn,), codes.shape[:1], block)
    global_scale = stored.scales("_global_scale", WIDE_FLOATS, codes.shape[:1], (None, None))
    return stored.rows("nvfp4", 16, codes, scales, None, global_scale.float())


class CompressedTensors(Format):
    NAME, TRANSPOSES = "compressed-tensors", False
    PARTS = ("_packed", "_global_scale", "_scale", "_zero_point", "_shape", "_g_idx")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if setting(settings, "transform_config", {}, dict).get("config_groups", settings.get("transform_config")):
            raise ValueError("quantization_config has a transform_config, but matmill applies no rotations")
        if setting(setting(settings, "sparsity_config", {}, dict), "format", "dense", str) != "dense":
            raise ValueError("quantization_config has a sparsity_config, but matmill reads no sparse weights")
        if settings.get("kv_cache_scheme"):
            self.note("The KV cache is not quantized.")
        groups = setting(settings, "config_groups", {}, dict).values()
        self._groups = {target: each for each in groups for target in _names(each, "targets", None)}
        self._targets, self._ignored = _Patterns(self._groups), _Patterns(_names(settings, "ignore", []))

    def _group_of(self, names: tuple[str, ...], layer_class: type) -> Any:
        target = next(self._targets.matches(names, layer_class), None)
        group = self._groups[target] if target else {}
        return group if group.get("weights") and not any(self._ignored.matches(names, layer_class)) else None

    def check_wide(self, names: tuple[str, ...], layer_class: type[nn.Module]) -> None:
        if issubclass(layer_class, nn.Linear) and self._group_of(names, layer_class):
            raise ValueError(f"the checkpoint's {names[0]} is wide, but its config targets it and does not ignore it")

    def read(self, stored: Stored) -> Rows:
        if (group := self._group_of(stored.names, stored.layer_class)) is None:
            stored.refuse("is quantized, but its config ignores it, or has no group that targets it")
        weights, inputs = setting(group, "weights", None, dict), setting(group, "input_activations", {}, dict)
        own = group if group.get("format") else self.settings
        is_packed = stored.has("_packed")
        if own.get("format") != "mixed-precision":
            is_packed = setting(own, "format", None, *_FORMATS) not in _UNPACKED
        if weights.get("actorder") in (True, "group", "dynamic") and not stored.has("_g_idx"):
            stored.refuse(f"has act-order (actorder={weights['actorder']!r}), which matmill does not take")
        check_order(stored, "_g_idx", _block(weights)[1] or stored.in_features)
        kind = setting(weights, "type", "int", "int", "float")
        bits, input_kind = setting(inputs, "num_bits", 8, int), setting(inputs, "type", "int", "int", "float")
        has_eight_bit_inputs = bool(inputs) and (bits, input_kind) == (8, kind)
        if kind == "int":
            rows = _integers(stored, weights, is_packed, has_eight_bit_inputs)
        else:
            rows = _floats(stored, weights, has_eight_bit_inputs)
        if inputs and rows.encoding.scheme not in ("int8", "fp8"):
            self.note(f"Activations stay wide in {rows.encoding.scheme} layers, where the checkpoint has {bits} bits.")
        if group.get("output_activations"):
            self.note("The layers' outputs are not quantized.")
        return rows
