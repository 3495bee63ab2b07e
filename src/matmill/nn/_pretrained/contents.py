"""Finds a checkpoint's quantized weights, checks that they fit the model, and reads them."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.core_model_loading import dot_natural_key

from matmill.nn._formats.format import PASSED_OVER, Format, Stored
from matmill.nn._formats.rows import Rows, in_largest_groups
from matmill.nn._inputs import FLOATS
from matmill.nn._layers import is_conv1d
from matmill.nn._pretrained.routes import Route, Routes

_OF_QUANTIZATION = re.compile(r"(scale|zero|qweight|packed|blocks|absmax|g_idx|quant_|transform\b)[^.]*$")
_EXPERT = re.compile(r"(?<=\.)\d+(?=(\.\D[^.]*)+$)")  # the last number in a key


def owner_of(model: Any, key: str) -> tuple[Any, str]:
    """The module that has the tensor, and its name there."""
    *path, name = key.split(".")
    for step in path:  # get_submodule would take ten times as long
        model = model._modules[step]
    return model, name


def is_transposed(module: nn.Module) -> bool:
    return is_conv1d(type(module)) or bool(vars(module).get("is_transposed"))


def _shape_of(model: Any, key: str) -> tuple[int, ...]:
    """As (..., N, K)."""
    module, name = owner_of(model, key)
    *experts, rows, columns = getattr(module, name).shape
    return (*experts, columns, rows) if is_transposed(module) else (*experts, rows, columns)


def _check_experts(keys: list[str], count: int) -> None:
    """The keys differ only in their experts' numbers."""
    if lacking := {_EXPERT.sub(str(expert), keys[0]) for expert in range(min(count, len(keys) + 1))}.difference(keys):
        raise ValueError(f"the checkpoint lacks {min(lacking)}, or holds it unlike the other experts")


class Source(NamedTuple):
    key: str  # that the weight would have in the checkpoint, were it wide
    route: Route
    nbytes: int


class Contents:
    """`weights` has the checkpoint's quantized weights, in lists of those that are converted together."""

    def __init__(self, model: Any, format: Format, tensors: dict[str, Tensor], routes: Routes) -> None:
        self._model, self._format, self._tensors, self._routes = model, format, tensors, routes
        self.taken: set[str] = set()  # the keys that transformers is not to load
        self._unplaced: list[str] = []
        self.wide: dict[str, Route] = {}  # the other tensors for which the model has a place
        parameters = dict(model.named_parameters(remove_duplicate=False))
        matrices = {key for key, x in parameters.items() if x.dim() in (2, 3)}
        parts = defaultdict(list)
        for key in tensors:
            if (route := routes.route(key)) and route.key in parameters and not isinstance(tensors[key], Tensor):
                raise ValueError(f"the checkpoint's {key} is a {type(tensors[key]).__name__}, but must be a tensor")
            if route and route.key in matrices and tensors[key].dtype not in FLOATS:
                parts[key].append(key)
            elif route:
                self.wide[key] = route
            elif PASSED_OVER.search(key):
                format.pass_over(key)
                self.taken.add(key)
            elif weight_key := format.weight_key(key):
                parts[weight_key].append(key)
            else:
                self._unplaced.append(key)
        weights = defaultdict(list)
        for key, own in sorted(parts.items(), key=lambda each: dot_natural_key(each[0])):
            if (route := routes.route(key)) and route.key in matrices:
                own += [key] if self.wide.pop(key, None) else []  # bitsandbytes may store its bytes as floats
                route = self._untransposed(route, key, own) if route.may_transpose else route
                weights[route.key].append(Source(key, route, sum(tensors[each].nbytes for each in own)))
                self.taken.update(own)
            else:
                self._unplaced += own
        self.weights: list[list[Source]] = list(weights.values())

    def _untransposed(self, route: Route, key: str, own: list[str]) -> Route:
        """Stacks with a byte for each element, and their scales, can be turned. Only their shape tells if they must."""
        experts, n, k = _shape_of(self._model, route.key)
        if n == k or key not in own or any(self._tensors[each].dim() != 3 for each in own):
            return route
        if self._tensors[key].shape == (experts, k, n):
            self._tensors |= {each: self._tensors[each].mT for each in own}
        return Route(route.key)

    def check_wide_stacks(self) -> None:
        """transformers would only log which experts it cannot stack."""
        stacks: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key, route in self.wide.items():
            if route.stacks:
                stacks[route.key][route.pattern].append(key)
        for by_pattern in stacks.values():
            for keys in by_pattern.values():
                _check_experts(keys, max(map(len, by_pattern.values())))
                if odd := [key for key in keys if self._tensors[key].shape != self._tensors[keys[0]].shape]:
                    raise ValueError(f"the checkpoint's {odd[0]} and {keys[0]} have different shapes")

    def _names(self, key: str) -> tuple[str, ...]:
        """By which the config may call the layer: the checkpoint's, the model's, and that of earlier models."""
        keys = (key, self._routes.renamed(key), f"{self._model.base_model_prefix}.{key}")
        return tuple(dict.fromkeys(each.removesuffix(".weight") for each in keys))

    def check(self, may_have_more: bool) -> None:
        """`may_have_more` says whether the checkpoint may have quantized layers that the model lacks."""
        layers = {source.key.rpartition(".")[0] for sources in self.weights for source in sources}
        expected = self._model._keys_to_ignore_on_load_unexpected or ()
        for key in self._unplaced:
            layer, _, name = key.rpartition(".")
            is_beside_weight = layer.removesuffix(".quant_state").removesuffix(".weight") in layers
            if is_beside_weight and name == "bias" and not self._tensors[key].any():  # as AutoGPTQ gave every layer
                self.taken.add(key)
            elif any(re.search(pattern, each) for pattern in expected for each in (key, self._routes.renamed(key))):
                continue
            elif is_beside_weight or (_OF_QUANTIZATION.search(key) and not may_have_more):
                raise ValueError(
                    f"the checkpoint has {key}, but {type(self._model).__name__} with this config has no place for it, "
                    f"or it is no part of {self._format.NAME}"
                )
        for sources in self.weights:
            self._check_sources(sources)
        for key, route in self.wide.items():
            if route.key.endswith(".weight") and route.converter is None:
                self._format.check_wide(self._names(key), type(owner_of(self._model, route.key)[0]))

    def _check_sources(self, sources: list[Source]) -> None:
        first, route = sources[0].key.removesuffix(".weight"), sources[0].route
        module, _ = owner_of(self._model, route.key)
        if not route.keeps_rows or (is_transposed(module) and (route.converter or not self._format.TRANSPOSES)):
            raise ValueError(f"the checkpoint's {first} is quantized, but the model rearranges it within its rows")
        for pattern in route.converter.source_patterns if route.converter else [None]:
            keys = [each.key.removesuffix(".weight") for each in sources if each.route.pattern == pattern]
            if not keys:
                raise ValueError(f"the checkpoint's {first} is quantized, but it has no quantized {pattern} beside it")
            count = _shape_of(self._model, route.key)[0] if route.stacks else 1
            if route.stacks:
                _check_experts(keys, count)
            if len(keys) > count:
                raise ValueError(f"the checkpoint has {keys[count]}, but its config has only {count} of those")

    def _read_one(self, source: Source, device: Any) -> Rows:
        module, name = owner_of(self._model, source.route.key)
        # Experts and routers were linear layers to whatever wrote the checkpoint.
        layer_class = type(module) if isinstance(module, nn.Linear | nn.Embedding) else nn.Linear
        k, dtype = _shape_of(self._model, source.route.key)[-1], getattr(module, name).dtype
        stored = Stored(self._tensors, source.key, self._names(source.key), layer_class, k, dtype, device)
        return self._format.weight(stored)

    def read(self, sources: list[Source], device: Any) -> dict[str, Rows]:
        """The model's weights by their keys."""
        route, found = sources[0].route, [self._read_one(each, device) for each in sources]
        shapes: dict[str | None, Any] = {}
        for source, rows in zip(sources, found, strict=True):
            if rows.kind != found[0].kind or shapes.setdefault(source.route.pattern, rows.shape) != rows.shape:
                name, first = (each.key.removesuffix(".weight") for each in (source, sources[0]))
                raise ValueError(
                    f"the checkpoint's {name} has shape {rows.shape} and {rows.encoding}, but must have the shape, the "
                    f"scheme and the types of {first}"
                )
        patterns, columns = [each.route.pattern for each in sources], zip(*(x.tensors for x in found), strict=True)
        parts = [{} if x[0] is None else route.apply(self._model, zip(patterns, x, strict=True)) for x in columns]
        weights = {key: Rows(found[0].encoding, *(part.get(key) for part in parts)) for key in route.keys}  # type: ignore[arg-type]
        for key, rows in weights.items():
            if rows.shape != (shape := _shape_of(self._model, key)):
                name = sources[0].key.removesuffix(".weight")
                raise ValueError(f"the checkpoint's {name} gives {key} the shape {rows.shape}, but it needs {shape}")
        return {key: in_largest_groups(rows) for key, rows in weights.items()}
