"""Lists the weights of a model that is to be saved, and refuses those that no public format holds."""

from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers.quantizers_utils import should_convert_module

from matmill._call.arrays import ORDINARY_TENSORS
from matmill.nn._experts.interface import follows_interface
from matmill.nn._experts.weights import taken_apart
from matmill.nn._formats.compressed_writer import scheme_of
from matmill.nn._formats.rows import Rows, gathered, rows_of
from matmill.nn._inputs import place_of
from matmill.nn._layers import is_conv1d, loaded_class, plain_class
from matmill.nn._libraries import HoldsCodes
from matmill.nn._pretrained.contents import owner_of

Tensors = dict[str, Tensor]


def refuse(name: str, reason: str) -> NoReturn:
    raise ValueError(
        f"save_pretrained cannot write {name.removesuffix('.weight')}, as {reason}. Nothing has been written. Save "
        "model.state_dict() instead, with torch.save or safetensors, or keep that weight wide with `skip`"
    )


class Inventory(NamedTuple):
    """Its weights have the keys that they would have if they were wide."""

    model: Any
    weights: dict[str, Rows]
    wide: Tensors

    def experts(self) -> dict[str, Rows]:
        return {key: rows for key, rows in self.weights.items() if len(rows.shape) == 3}

    def layers(self) -> dict[str, Rows]:
        return {key: rows for key, rows in self.weights.items() if len(rows.shape) == 2}

    def wide_layers(self) -> list[str]:
        """The names of all that some reader takes for a linear layer, which a router may be."""
        modules = ((name, each) for name, each in self.model.named_modules() if not isinstance(each, nn.Embedding))
        return [name for name, each in modules if (x := each._parameters.get("weight")) is not None and x.dim() == 2]

    def wide_experts(self) -> list[str]:
        return [
            name for name, x in self.model.named_modules() if follows_interface(x) and not isinstance(x, HoldsCodes)
        ]


def inventory_of(model: Any, state: Tensors) -> Inventory:
    weights, owners = {}, dict[Any, str]()
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, loaded_class("peft.tuners.tuners_utils", "BaseTunerLayer")):
            refuse(name, "it has an adapter, which PEFT's own save_pretrained writes and its merge_and_unload merges")
        if vars(module).get("hf_quantizer") is not None:
            refuse(name or "the model", "transformers' quantizer still has some of its layers, and matmill others")
        if not isinstance(module, HoldsCodes):
            continue
        try:
            found = module.take_from(state, f"{name}.")
        except KeyError as error:
            refuse(name, f"the given state_dict lacks {error}")
        for own_name, weight in found.items():
            key, codes = f"{name}.{own_name}", taken_apart(weight)[1][0]
            if type(codes) not in ORDINARY_TENSORS or codes.is_meta:
                refuse(key, "it is sharded, or on the meta device")
            if (other := owners.setdefault(place_of(codes), name)) != name:
                refuse(key, f"it is tied to {other}, and no public format ties quantized weights")
            weights[key] = rows_of(weight)
            _, size, k = weights[key].encoding
            if k % size:
                refuse(key, f"its groups of {size} do not divide its {k} inputs")
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    return Inventory(model, weights, remove_tied_weights_from_state_dict(state, model))


def check_bitsandbytes(whole: Inventory, wide: list[str]) -> None:
    passed_over = [*wide, *(whole.model._keep_in_fp32_modules or ())]
    for key, rows in whole.weights.items():
        if rows.encoding.scheme != "nf4":
            refuse(key, f"it is {rows.encoding.scheme!r} and others are 'nf4', which no one format holds together")
        if rows.encoding.group_size not in (64, 128):
            refuse(key, f"its {rows.shape[-1]} inputs are fewer than a block of bitsandbytes has")
    for key in whole.layers():
        cls: Any = plain_class(type(owner_of(whole.model, key)[0]))
        is_linear = cls is nn.Linear or is_conv1d(cls or type)
        if not is_linear or not should_convert_module(key.removesuffix(".weight"), passed_over):
            refuse(key, "transformers would not load it as a layer of bitsandbytes")


def check_compressed(whole: Inventory) -> None:
    for key, rows in whole.weights.items():
        scheme, size, k = rows.encoding
        if is_conv1d(type(owner_of(whole.model, key)[0])):
            refuse(key, "compressed-tensors has no Conv1D layers")
        if scheme in ("mxfp4", "nvfp4") and k % (size := scheme_of(rows).group_size or k):
            refuse(key, f"its groups of {size} do not divide its {k} inputs")
        if scheme == "nvfp4" and len(rows.shape) == 3:
            refuse(key, "transformers would silently misread experts in NVFP4")
        if rows.global_scale is not None and gathered(rows.global_scale, rows.shape[0], 0) is None:
            refuse(key, "its rows have several global scales")
