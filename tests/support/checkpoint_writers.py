"""Writes quantised checkpoints as the hub has them, without the help of matmill.

Each writer takes a wide model, which it leaves as it is, and a folder. It returns the reference: a float32 model whose
weights are the checkpoint's dequantised values. `skip` holds patterns for more layers to leave wide, and `also` for
the head or the routers if they are to be quantised.
"""

import re

import pytest
import torch
from torch.nn.functional import pad

from support.checkpoint_compressed import SCHEMES, write_compressed
from support.checkpoint_folders import Draft, read_tensors, shard, transformers, write_json

__all__ = [
    "SCHEMES",
    "read_tensors",
    "shard",
    "write_awq",
    "write_bitsandbytes",
    "write_compressed",
    "write_fine_fp8",
    "write_gpt_oss",
    "write_gptq",
]

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def write_bitsandbytes(
    model, folder, double=False, storage=torch.uint8, blocksize=64, quant_type="nf4", *, skip=(), also=()
):
    """Four-bit weights by bitsandbytes' own functions. A Conv1D is stored as the linear layer that replaces it."""
    functional = pytest.importorskip("bitsandbytes.functional")
    draft = Draft(model, folder, skip, also)
    for name in draft.layers:
        packed, state = functional.quantize_4bit(
            draft.weight(name),
            blocksize=blocksize,
            compress_statistics=double,
            quant_type=quant_type,
            quant_storage=storage,
        )
        stored = state.as_dict(packed=True)
        read = functional.QuantState.from_dict(dict(stored), device=packed.device)
        read.dtype = torch.float32
        tensors = {"weight": packed} | {f"weight.{key}": tensor for key, tensor in stored.items()}
        draft.replace(name, tensors, functional.dequantize_4bit(packed, read))
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quant_type,
        bnb_4bit_use_double_quant=double,
        bnb_4bit_compute_dtype=model.dtype,
        bnb_4bit_quant_storage=storage,
        llm_int8_skip_modules=None if draft.kept == ["lm_head"] else draft.kept,
    )
    return draft.finish(config.to_dict())


def write_fine_fp8(model, folder, scale_fmt=None, *, scale_dtype=None, block=(128, 128), listed=True, skip=(), also=()):
    """Float8 weights with a scale for each block, where the last blocks of a side may be short.

    With "ue8m0" the scales are powers of two, of one byte each unless `scale_dtype` says otherwise. Other scales are
    float32 by default. Without `listed` the config does not name the wide layers, as DeepSeek's does not.
    """
    draft = Draft(model, folder, skip, also)
    scale_dtype = scale_dtype or (torch.float8_e8m0fnu if scale_fmt == "ue8m0" else torch.float32)
    for name in draft.layers:
        weight = draft.weight(name).float()
        n, k = weight.shape
        padded = pad(weight.abs(), (0, -k % block[1], 0, -n % block[0]))
        scales = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).amax((1, 3)).clamp(min=1e-6) / 448
        if scale_fmt == "ue8m0":
            scales = scales.log2().ceil().exp2()
        scales = scales.to(scale_dtype)
        spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:n, :k]
        values = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        draft.replace(name, {"weight": values, "weight_scale_inv": scales}, values.float() * spread)
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    if scale_fmt:
        config["scale_fmt"] = scale_fmt
    if listed:
        config["modules_to_not_convert"] = draft.kept
    return draft.finish(config)


def write_gpt_oss(model, folder):
    """MXFP4 blocks and scales for the experts of gpt-oss, whose other layers stay wide."""
    draft = Draft(model, folder)
    for key in [key for key in draft.tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        blocks = draft.tensors.pop(key).float().mT.unflatten(2, (-1, 32))
        exponents = (blocks.abs().amax(3, keepdim=True).log2().floor() - 2).clamp(min=-127)
        midpoints = (_E2M1[1:] + _E2M1[:-1]) / 2
        codes = torch.bucketize((blocks.abs() / exponents.exp2()).contiguous(), midpoints) + 8 * blocks.signbit()
        draft.tensors[f"{key}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
        draft.tensors[f"{key}_scales"] = (exponents[..., 0] + 127).to(torch.uint8)
        draft.dequantised[key] = (torch.cat([_E2M1, -_E2M1])[codes] * exponents.exp2()).flatten(2).mT
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return draft.finish({"quant_method": "mxfp4", "modules_to_not_convert": kept})


def write_gptq(
    model,
    folder,
    bits=4,
    group_size=128,
    sym=True,
    version=1,
    desc_act=False,
    dynamic=None,
    *,
    static_groups=False,
    zero_biases=False,
    skip=(),
    also=(),
):
    """GPTQ's tensors, rounded to nearest. The config does not name the wide layers, except in `dynamic`.

    `desc_act` shuffles the inputs among the groups, unless the groups are static. `dynamic` maps patterns, of which
    the first that matches a name from its start counts, to other settings. A pattern after "-:" leaves layers wide,
    and goes before the others wherever it stands. `zero_biases` gives every layer a bias, as old AutoGPTQ did.
    """
    draft = Draft(model, folder, skip, also)
    generator = torch.Generator().manual_seed(0)
    defaults = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    for name in draft.layers:
        rules = [rule for rule in dynamic or {} if re.match(re.sub(r"^[+-]:", "", rule), name)]
        if any(rule.startswith("-:") for rule in rules):
            continue
        own = defaults | (dynamic[rules[0]] if rules else {})
        weight = draft.weight(name)
        groups = _groups(weight, own["group_size"])
        if own["desc_act"] and not static_groups:
            groups = groups[torch.randperm(len(groups), generator=generator)]
        codes, zeros, scales, dequantised = round_to_nearest(weight, groups, own["bits"], own["sym"])
        stored_zeros = (zeros - 1) % 2 ** own["bits"] if version == 1 else zeros
        tensors = {
            "qweight": _pack(codes.T, own["bits"]).T,
            "qzeros": _pack(stored_zeros, own["bits"]),
            "scales": scales,
            "g_idx": groups.int(),
        }
        if zero_biases and f"{name}.bias" not in draft.tensors:
            tensors["bias"] = torch.zeros(len(weight), dtype=torch.float16)
        draft.replace(name, tensors, dequantised)
    config = defaults | {
        "quant_method": "gptq",
        "checkpoint_format": {1: "gptq", 2: "gptq_v2"}[version],
        "damp_percent": 0.01,
        "static_groups": static_groups,
        "true_sequential": True,
        "lm_head": "lm_head" in draft.layers,
    }
    if dynamic:
        config["dynamic"] = dynamic
    write_json(draft.folder / "quantize_config.json", config)
    return draft.finish(config)


def write_awq(model, folder, group_size=128, *, skip=(), also=()):
    """The GEMM version of AWQ's tensors, rounded to nearest with zero points."""
    draft = Draft(model, folder, skip, also)
    for name in draft.layers:
        weight = draft.weight(name)
        codes, zeros, scales, dequantised = round_to_nearest(weight, _groups(weight, group_size), 4, sym=False)
        qweight, qzeros = (_pack(x.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1), 4) for x in (codes, zeros))
        draft.replace(name, {"qweight": qweight, "qzeros": qzeros, "scales": scales}, dequantised)
    # The head goes without saying, and real configs name a router by its last part, or by its last two.
    routers = {"block_sparse_moe.gate": "gate", "mlp.gate": "mlp.gate"}
    kept = {routers.get(".".join(name.split(".")[-2:]), name) for name in draft.kept} - {"lm_head"}
    # Readers look for these anywhere in a name, so DeepSeek's router, which would match mlp.gate_proj, is not listed.
    kept = [part for part in kept if not any(part in name for name in draft.layers)]
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return draft.finish(config | {"modules_to_not_convert": sorted(kept) or None})


def round_to_nearest(weight, groups, bits, sym):
    """Codes (K, N), zero points and float16 scales (G, N), and the float32 weight (N, K) that they stand for."""
    values, top = weight.float().T, 2**bits - 1
    start, index = torch.zeros(int(groups.max()) + 1, len(weight)), groups[:, None].expand_as(values)
    low, high = (start.scatter_reduce(0, index, values, how) for how in ("amin", "amax"))
    span = 2 * torch.maximum(-low, high) if sym else high - low
    scales = (span / top).clamp(min=1e-6).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if sym else (-low / scales).round().clamp(0, top)
    codes = ((values / scales[groups]).round() + zeros[groups]).clamp(0, top)
    return codes.long(), zeros.long(), scales, ((codes - zeros[groups]) * scales[groups]).T


def _groups(weight, group_size):
    k = weight.shape[1]
    return torch.arange(k) // (k if group_size == -1 else group_size)


def _pack(fields, bits):
    """Lays each row's fields end to end in 32-bit words, low bits first. Those of three bits straddle words."""
    if 32 % bits:
        fields, bits = (fields[..., None] >> torch.arange(bits) & 1).flatten(1), 1
    return (fields.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).to(torch.int32)
