"""Follows a checkpoint's names to a model's, by transformers' own table of conversions."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

_ON_ROWS = ("MergeModulelist", "Concatenate", "Chunk", "Split")


class Route(NamedTuple):
    key: str  # in the model; the first, if the converter gives several
    pattern: str | None = None  # the converter's, that the checkpoint's key matches
    converter: Any = None

    @property
    def keys(self) -> list[str]:
        targets = self.converter.target_patterns if self.converter else [self.key]
        return [self.key.replace(targets[0], each) for each in targets]

    @property
    def stacks(self) -> bool:
        return bool(self.converter) and type(self.converter.operations[0]).__name__ == _ON_ROWS[0]

    @property
    def may_transpose(self) -> bool:
        """Whether it only swaps the last two axes of a stack, if its shape asks for that."""
        operations = self.converter.operations if self.converter else []
        return len(operations) == 1 and vars(operations[0]) == {"dim0": 1, "dim1": 2, "check_dims": True}

    @property
    def keeps_rows(self) -> bool:
        """Whether it only stacks, joins or splits whole rows, which a quantized weight can follow."""
        operations = self.converter.operations if self.converter else []
        axes = [0, *[int(self.stacks)] * len(operations)]
        return all(type(x).__name__ in _ON_ROWS and x.dim == axis for x, axis in zip(operations, axes, strict=False))

    def apply(self, model: Any, tensors: Iterable[tuple[str | None, Tensor]]) -> dict[str, Tensor]:
        """From a checkpoint's tensors, each with its pattern, to the model's by their keys."""
        if self.converter is None:
            return {self.key: next(iter(tensors))[1]}
        converter = copy.deepcopy(self.converter)
        for pattern, tensor in tensors:
            converter.add_tensor(self.key, self.key, pattern, tensor)
        return converter.convert(self.key, model=model, config=model.config)  # type: ignore[no-any-return]


class Routes:
    def __init__(self, model: Any, conversions: Sequence[Any], keys: Iterable[str]) -> None:
        """`keys` are those that the model's state has, or would have if it were wide."""
        self._prefix, self._keys = model.base_model_prefix, dict.fromkeys(keys, True)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}

    def renamed(self, key: str) -> str:
        """Before any converter."""
        return rename_source_key(key, self._renamings, [], self._prefix, self._keys)[0]  # type: ignore[no-any-return]

    def route(self, key: str) -> Route | None:
        """None if the model has no place for it."""
        found, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, self._keys)
        if found in self._keys:
            return Route(found, pattern, self._by_pattern.get(pattern))
        return Route(key) if key in self._keys else None
