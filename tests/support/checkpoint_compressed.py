"""Writes checkpoints of compressed-tensors, with that package's own configs, scales and compressors."""

import re

import pytest
import torch
from torch import nn

from support.checkpoint_folders import Draft

PRESETS = (
    *("W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A16", "W4A16", "W4A16_ASYM"),
    *("MXFP4A16", "MXFP4", "NVFP4A16", "NVFP4"),
)
_WEIGHTS_ONLY = {
    "FP8A16": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "W8A16_CHANNEL": {"num_bits": 8, "strategy": "channel"},
    "W4A16_CHANNEL": {"num_bits": 4, "strategy": "channel"},
    "W4A16_G32": {"num_bits": 4, "strategy": "group", "group_size": 32},
    "W4A16_G64": {"num_bits": 4, "strategy": "group", "group_size": 64, "actorder": "weight"},
}
_MIXED = {r"re:.*self_attn\..*_proj.*": "FP8_DYNAMIC", r"re:.*(mlp|block_sparse_moe)\..*(_proj|w[123])$": "W4A16"}
SCHEMES = (*PRESETS, *_WEIGHTS_ONLY, "MIXED")

# Servers join these layers into one, so real NVFP4 checkpoints give them one global scale.
_JOINED = (r"\.[qkv]_proj$", r"\.(gate_proj|up_proj|w1|w3)$", r"\.(q_a_proj|kv_a_proj_with_mqa)$")


def write_compressed(model, folder, scheme, *, kv_cache=False, skip=(), also=(), shared_global_scales=True):
    """Writes a compressed-tensors checkpoint, and returns the float32 model that it stands for.

    `scheme` is a name in SCHEMES or any other preset's, a QuantizationScheme, a list of those objects, or a dict from
    targets to names. Layers that no group targets stay wide. The scales of activations and of the KV cache are
    plausible but not calibrated, and the reference quantises neither.
    """
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig
    from compressed_tensors.utils.match import match_targets

    draft = Draft(model, folder, skip, also)
    if draft.transposed:
        raise ValueError("compressed-tensors does not quantise Conv1D layers")
    groups = _groups(scheme)
    for group in groups:
        group.format = group.format or infer_module_format(nn.Linear, group).value
    by_target = {target: group for group in groups for target in group.targets}
    weights = {name: draft.weight(name) for name in draft.layers}
    linear = nn.Linear(1, 1, device="meta")
    for index, (name, weight) in enumerate(weights.items()):
        if targets := match_targets(name, linear, by_target):
            joined = [weights[other] for other in weights if _joined_name(other) == _joined_name(name)]
            group = by_target[targets[0]]
            tensors = _compress(weight, group, joined if shared_global_scales else [weight], 6 + index / 8)
            draft.replace(name, tensors, decompress(tensors, group))

    cache = QuantizationArgs(num_bits=8, type="float", strategy="tensor") if kv_cache else None
    if cache:
        for name in [name for name, _ in model.named_modules() if name.endswith(".self_attn")]:
            draft.tensors[f"{name}.k_scale"] = torch.tensor([0.03], dtype=model.dtype)
            draft.tensors[f"{name}.v_scale"] = torch.tensor([0.02], dtype=model.dtype)

    formats = {group.format for group in groups}
    config = QuantizationConfig(
        config_groups={f"group_{i}": group for i, group in enumerate(groups)},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        kv_cache_scheme=cache,
        ignore=draft.kept,
    )
    ModelCompressor(quantization_config=config).update_config(str(folder))
    return draft.finish()


def decompress(tensors, scheme):
    """One layer's weight in float32, as compressed-tensors reads it."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    scale = tensors["weight_scale"]
    scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
    if "fp4" in scheme.format:
        # The FP4 compressors always answer in bfloat16, so their two steps are called here in float32.
        packed, global_scale = tensors["weight_packed"], tensors.get("weight_global_scale")
        values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], dtype=torch.float32)
        return dequantize(values, scale, args=scheme.weights, global_scale=global_scale, dtype=torch.float32)
    if not scheme.format.startswith("mx"):
        tensors = tensors | {"weight_scale": scale}
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"].float()


def _groups(scheme):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme

    def named(name, target):
        if name in _WEIGHTS_ONLY:
            return QuantizationScheme(targets=[target], weights=QuantizationArgs(**_WEIGHTS_ONLY[name]))
        return preset_name_to_scheme(name, [target])

    if isinstance(scheme, str):
        scheme = _MIXED if scheme == "MIXED" else {"Linear": scheme}
    if isinstance(scheme, dict):
        return [named(name, target) for target, name in scheme.items()]
    return [group.model_copy(deep=True) for group in (scheme if isinstance(scheme, list) else [scheme])]


def _joined_name(name):
    for index, pattern in enumerate(_JOINED):
        name = re.sub(pattern, f".joined{index}", name)
    return name


def _compress(weight, scheme, joined, largest_input):
    """Calibrates a linear layer by the least and greatest values, and returns its compressed tensors."""
    from compressed_tensors.compressors import compress_module
    from compressed_tensors.quantization import initialize_module_for_quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    initialize_module_for_quantization(layer, scheme.model_copy(deep=True))

    def fill(prefix, args, low, high, whole):
        global_scale = getattr(layer, f"{prefix}_global_scale", None)
        if global_scale is not None:
            global_scale.copy_(generate_gparam(*whole.aminmax()))
        if hasattr(layer, f"{prefix}_scale"):
            scale, zero = calculate_qparams(low, high, args, global_scale)
            getattr(layer, f"{prefix}_scale").copy_(scale)
            getattr(layer, f"{prefix}_zero_point").copy_(zero)

    with torch.no_grad():
        fill("weight", scheme.weights, *_ranges(weight, scheme.weights), torch.cat([w.flatten() for w in joined]))
        if scheme.input_activations:
            inputs = torch.tensor([-0.75 * largest_input, largest_input], dtype=weight.dtype)
            fill("input", scheme.input_activations, *inputs.aminmax(), inputs)
    compress_module(layer)
    return dict(layer.state_dict())


def _ranges(weight, args):
    """The least and the greatest of the values that each scale serves."""
    if args.strategy == "tensor":
        return weight.aminmax()
    rows, columns = args.block_structure or (1, args.group_size if "group" in args.strategy else weight.shape[1])
    padded = nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return blocks.amin((1, 3)), blocks.amax((1, 3))
