"""Turns a quantized model's state into the tensors and the settings of a public format, or says why there is none."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from matmill.nn._formats import bitsandbytes, compressed_writer, gpt_oss
from matmill.nn._formats.compressed_writer import Scheme, scheme_of
from matmill.nn._formats.rows import REGROUPED, SHORT_GROUPS, Rows, in_groups_of
from matmill.nn._pretrained.contents import is_transposed, owner_of
from matmill.nn._pretrained.inventory import (
    Inventory,
    Tensors,
    check_bitsandbytes,
    check_compressed,
    inventory_of,
    refuse,
)
from matmill.nn._pretrained.routes import Routes

_ALL_EXPERTS = r"re:.*experts\.\d+\..*"  # transformers knows the experts' group by such a pattern
_HEADS = ("lm_head", "score", "classifier", "qa_outputs")


@contextlib.contextmanager
def _usual_names(model: Any) -> Iterator[None]:
    """transformers would write the names of the checkpoint that the model came from, which may have had any."""
    own = vars(model).pop("_weight_conversions", None)
    try:
        yield
    finally:
        if own is not None:
            model._weight_conversions = own


def _renamings(whole: Inventory) -> dict[str, str] | None:
    """The key that each layer's weight has on the hub. None if some are joined or split there."""
    names = [*(key.removesuffix(".weight") for key in whole.layers()), *whole.wide_layers()]
    probes = {
        f"{name}.weight": torch.empty(whole.model.get_submodule(name).weight.shape, device="meta") for name in names
    }
    by_identity = {id(x): key for key, x in revert_weight_conversion(whole.model, dict(probes)).items()}
    found = {key: by_identity[id(x)] for key, x in probes.items() if id(x) in by_identity}
    return found if found.keys() >= whole.layers().keys() else None


def _renamed_wide(whole: Inventory) -> Tensors:
    """Wide experts stay stacked, as transformers 5.17 would silently drop single ones in a quantized checkpoint."""
    modules = tuple(f"{name}." for name in whole.wide_experts())
    stacked = {key: x for key, x in whole.wide.items() if key.startswith(modules)}
    others = {key: x for key, x in whole.wide.items() if key not in stacked}
    return stacked | revert_weight_conversion(whole.model, others)  # type: ignore[no-any-return]


def _are_linear_layers(experts: nn.Module) -> bool:
    return not is_transposed(experts) and not experts.has_bias


def _one_by_one(whole: Inventory) -> dict[str, Rows]:
    """Each expert's matrices, by the keys that they have on the hub.

    Each conversion walks the whole model, so one takes the codes of all the layers, another their scales, and so on.
    """
    model, found, pieces = whole.model, dict[str, Rows](), defaultdict(list)
    routes = Routes(model, get_model_conversion_mapping(model), [*whole.weights, *whole.wide])
    stacks = {key: rows for key, rows in whole.experts().items() if _are_linear_layers(owner_of(model, key)[0])}
    parts: list[Tensors] = []
    for tensors in zip(*(rows.tensors for rows in stacks.values()), strict=True):
        part = {key: x for key, x in zip(stacks, tensors, strict=True) if x is not None}
        parts.append(revert_weight_conversion(model, part) if part else {})
    for each in parts[0] if parts else ():
        if (way := routes.route(each)) and way.stacks and way.keeps_rows:
            pieces[way.key].append(each)
    for key, rows in whole.experts().items():
        if not pieces[key] or sum(parts[0][each].numel() for each in pieces[key]) != rows.codes.numel():
            refuse(key, "the checkpoints of this model do not hold its experts as linear layers")
        for each in pieces[key]:  # transformers 5.17 drops every axis of size 1
            own: Any = (part[each].reshape(len(parts[0][each]), -1) if each in part else None for part in parts)
            found[each] = Rows(rows.encoding, *own)
    return found


def _in_like_groups(weights: dict[str, Rows]) -> tuple[dict[str, Rows], dict[str, Scheme]]:
    """transformers may take one group size for all layers, so integers get their smallest. Loading undoes that."""
    found, schemes = dict(weights), {key: scheme_of(rows) for key, rows in weights.items()}
    for name in REGROUPED:
        sizes = {key: x.encoding.group_size for key, x in weights.items() if x.encoding.scheme == name}
        sizes = {key: size for key, size in sizes.items() if size in SHORT_GROUPS}
        if any(schemes[key].strategy == "group" for key in sizes):
            smallest = min(sizes.values())
            found |= {key: in_groups_of(weights[key], smallest) for key in sizes}
            schemes |= {key: schemes[key]._replace(strategy="group", group_size=smallest) for key in sizes}
    return found, schemes


def _needs_wide_weights(whole: Inventory) -> bool:
    """Whether transformers would fail while it loads packed layers, as it initializes them through their parents."""
    try:
        with torch.device("meta"):
            skeleton = type(whole.model)(copy.deepcopy(whole.model.config))
        for key in whole.layers():
            delattr(*owner_of(skeleton, key))
        skeleton.initialize_weights()
    except (AttributeError, LookupError, TypeError):
        return True
    return False


def _as_compressed(whole: Inventory, matrices: dict[str, Rows], names: dict[str, list[str]], wide: list[str]) -> Any:
    """`names` has those by which a config may call each layer."""
    matrices, schemes = _in_like_groups(matrices)
    layers: dict[Scheme, list[str]] = defaultdict(list)
    for key in (each for each in schemes if each in names):
        layers[schemes[key]] += names[key]
    targets = dict(sorted(layers.items(), key=lambda each: -len(each[1])))
    for first in list(targets)[:1]:
        targets[first] = ["Linear"]
    of_experts = {scheme: key for key, scheme in schemes.items() if key not in names}
    if len(of_experts) > 1:
        refuse(list(of_experts.values())[1], "transformers would silently read all experts with one scheme")
    groups = [*targets.items(), *((each, [_ALL_EXPERTS]) for each in of_experts if list(targets) != [each])]
    tensors = {
        key + part: x
        for key, rows in matrices.items()
        for part, x in compressed_writer.tensors(rows, schemes[key]).items()
    }
    config = compressed_writer.config(groups, wide)
    if len(targets) == 1 and "pack" in config["format"] and _needs_wide_weights(whole):  # it dequantizes one scheme
        config["dequantize"] = True
    return tensors, config


def _for_other_heads(prefix: str, wide: list[str], names: dict[str, list[str]]) -> Any:
    """Another class may load the folder, with or without the prefix, and with a new head that is wide."""
    own = {*wide, *chain(*names.values())}

    def both_ways(some: list[str]) -> list[str]:
        others = (x.removeprefix(f"{prefix}.") if x.startswith(f"{prefix}.") else f"{prefix}.{x}" for x in some)
        return some + [each for each in others if prefix and each not in own]

    heads = [head for head in _HEADS if not any(each.split(".")[0] == head for each in own)]
    return both_ways(wide) + heads, {key: both_ways(some) for key, some in names.items()}


def _untying(whole: Inventory) -> dict[str, Any]:
    """A head that was given a weight of its own, to be quantized, must not be tied again."""
    ties = whole.model.get_expanded_tied_weights_keys(all_submodels=True)
    if not (untied := [key for key in (*ties, *ties.values()) if key in whole.weights]):
        return {}
    if not ties.keys() <= whole.weights.keys() or whole.model.config.sub_configs:
        refuse(untied[0], "its config ties it to another weight")
    return {"tie_word_embeddings": False}


def published(model: Any, state: Tensors, wants_usual_names: bool) -> tuple[Tensors, dict[str, Any]]:
    """The tensors to write, and what to change in the config. It empties `state` of the quantized weights."""
    with _usual_names(model), torch.no_grad():
        whole = inventory_of(model, state)
        settings, schemes = _untying(whole), {rows.encoding.scheme for rows in whole.weights.values()}
        renamings = _renamings(whole) if wants_usual_names else None
        tensors = whole.wide if renamings is None else _renamed_wide(whole)

        def aliases(name: str) -> list[str]:
            return list(dict.fromkeys([name, (renamings or {}).get(f"{name}.weight", name).removesuffix(".weight")]))

        wide = [alias for name in whole.wide_layers() for alias in aliases(name)]
        names = {f"{own[-1]}.weight": own for own in (aliases(key.removesuffix(".weight")) for key in whole.layers())}
        wide, names = _for_other_heads(model.base_model_prefix, wide, names)
        if model.config.model_type == "gpt_oss" and schemes == {"mxfp4"} and not names and not whole.wide_experts():
            check_compressed(whole)
            own = {key + part: x for key, rows in whole.weights.items() for part, x in gpt_oss.tensors(rows).items()}
            return tensors | own, settings | {"quantization_config": gpt_oss.config(wide)}
        if "nf4" in schemes:
            check_bitsandbytes(whole, wide)
        else:
            check_compressed(whole)
        matrices = dict(zip(names, whole.layers().values(), strict=True)) | _one_by_one(whole)
        if "nf4" in schemes:
            parts = {key: bitsandbytes.tensors(rows, model.dtype) for key, rows in matrices.items()}
            own = {key + part: x for key, found in parts.items() for part, x in found.items()}
            config = bitsandbytes.config(wide, model.dtype)
        else:
            own, config = _as_compressed(whole, matrices, names, wide)
        return tensors | own, settings | {"quantization_config": config}
