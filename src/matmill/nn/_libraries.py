"""What quantized modules must do for transformers and PEFT, which offer no hook for it."""

import functools
import importlib
import sys
from collections.abc import Collection
from traceback import walk_stack
from typing import Any

import torch
from torch import nn


def _is_within(module: str, *functions: str) -> bool:
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return any(x.f_code.co_name in functions and x.f_globals.get("__name__", "").startswith(module) for x in frames)


def is_peft_merging() -> bool:
    return _is_within("peft.", "merge", "unmerge")


def is_peft_initializing() -> bool:
    return _is_within("peft.", "update_layer")


def take_over_saving() -> None:
    """Wraps the `save_pretrained` of transformers' base class, which would write tensors that no loader knows.

    A layer cannot reach the models that hold it, and those keep their classes. Others are saved as before.
    """
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or hasattr(original := base.save_pretrained, "_saves_matmill"):
        return

    @functools.wraps(original)
    def save_pretrained(self: Any, *arguments: Any, **keywords: Any) -> Any:
        has_only_adapters_to_save = getattr(self, "_hf_peft_config_loaded", False)
        if has_only_adapters_to_save or not any(isinstance(each, HoldsCodes) for each in self.modules()):
            return original(self, *arguments, **keywords)
        return importlib.import_module("matmill.nn._pretrained.entries").save(original, self, *arguments, **keywords)

    vars(save_pretrained)["_saves_matmill"] = True
    base.save_pretrained = save_pretrained


class HoldsCodes(nn.Module):
    """A module that has quantized weights in place of some parameters."""

    def quantized_names(self) -> Collection[str]:
        """Of those parameters."""
        raise NotImplementedError

    def take_from(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        """Removes its quantized weights from a state that it has saved, and returns them by those names."""
        raise NotImplementedError

    def make_trainable(self) -> None:
        """Dequantizes them, and stays on matmill."""
        raise NotImplementedError

    def restore(self, state: dict[str, Any]) -> None:
        """Finishes a copy or an unpickled module, which has just been given this state."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The copy that PEFT makes for `modules_to_save` is there to be trained."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.restore(state)
        take_over_saving()
        if _is_within("peft.utils.other", "update"):
            self.make_trainable()

    def named_parameters(self, *arguments: Any, **keywords: Any) -> Any:
        """PEFT looks here for its `target_parameters`, and would pass over those that it does not find."""
        if not torch.compiler.is_dynamo_compiling() and (x := sys._getframe(1)).f_code.co_name == "_inject_parameters":
            self._refuse_targets(x.f_locals["module_name"], x.f_locals["peft_config"].target_parameters)
        return super().named_parameters(*arguments, **keywords)

    def _refuse_targets(self, own_name: str, targets: Collection[str]) -> None:
        for key in (f"{own_name}.{name}" for name in self.quantized_names()):
            if any(f".{key}".endswith(f".{target}") for target in targets):
                raise TypeError(
                    f"PEFT's target_parameters has {key}, which is quantized and cannot be adapted. PEFT also puts "
                    "experts there for 'all-linear' and for the names of their projections. Give target_modules only "
                    f"other layers, such as the attention's, or keep these wide with skip={own_name!r}"
                )
