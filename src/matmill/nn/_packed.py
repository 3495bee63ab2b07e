"""A linear layer with a packed weight, whose tensors are its buffers."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.fx
from torch import Tensor

from matmill._api import linear
from matmill._call.call import Call
from matmill._call.dispatch import dispatch_level
from matmill._call.runtime import multiply
from matmill._options import passed
from matmill._packed import checks
from matmill._packed.packing import pack
from matmill._packed.weight import PackedWeight
from matmill._plan.operands import FORMATS
from matmill.nn._eight_bit import DTYPES
from matmill.nn._quantized import Quantized, check_version, moved_in_place

# By the `quantize` that asks for each. A state stores a format's place among them, so a new one goes last.
PACKED_FORMATS = {f"{name}-weights" if name in DTYPES else name: name for name in FORMATS}
_SCHEMES = {name: scheme for scheme, name in PACKED_FORMATS.items()}
STATE_VERSION = 1


def group_size_for(format: str, asked: int | None, k: int) -> int:
    """Other libraries read no short last group, so int4 avoids one if it can."""
    if asked is None and format == "int4":
        asked = next((size for size in FORMATS[format].group_sizes if size and k % size == 0), None)
    return checks.group_size_of(format, asked, k)


def is_as_asked(scheme: str, size: int, k: int, quantize: str | None, group_size: int | None) -> bool:
    """Whether a weight of this scheme, with k inputs in groups of `size`, is what `convert` is asked for."""
    if quantize not in (None, scheme):
        return False
    return group_size is None or group_size_for(PACKED_FORMATS[scheme], group_size, k) == size


def packed_weight(wide: Tensor, format: str, group_size: int | None, symmetric: bool = False) -> PackedWeight:
    wide = wide.detach().float() if wide.dtype is torch.float64 else wide
    return pack(wide, format, group_size=group_size_for(format, group_size, wide.shape[-1]), symmetric=symmetric)


def packed_linear(
    x: Tensor,
    tensors: Any,
    bias: Tensor | None,
    format: str,
    group_size: int,
    in_features: int,
    activation: str | None = None,
) -> Any:
    """Pickled graphs call this function, so it keeps its arguments, and the name that they store."""
    weight = PackedWeight(tensors, format, group_size, in_features, dtype := x.dtype)
    if bias is not None and bias.dtype is not dtype:
        bias = bias.float()
    return linear(x, weight.dequantize(dtype) if dtype is torch.float64 else weight, bias, activation=activation)


packed_linear.__module__ = "matmill._layers"
torch.fx.wrap("packed_linear")


def _described(format_code: int, group_size: int, in_features: int) -> str:
    scheme = dict(enumerate(PACKED_FORMATS)).get(format_code, f"format {format_code}")
    return f"quantize={scheme!r}, group_size={group_size} and {in_features} inputs"


class Packed(Quantized):
    _TENSORS = ("codes", "scales", "zeros", "global_scale", "version")
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    global_scale: Tensor | None
    version: Tensor  # followed by what the other tensors do not tell: the format's code, the group size and K
    _packing: tuple[str, int, int]  # the format, the group size and K
    _weight_dtype: torch.dtype

    def forward(self, input: Tensor) -> Any:
        own: Any = self._parameters  # quicker than Module.__getattr__
        if type(input) is Tensor and "bias" in own and own.get("weight") is None:
            buffers, (format, group_size, k) = self._buffers, self._packing
            call = Call(
                input, buffers["codes"], bias=own["bias"], scales=buffers["scales"], zeros=buffers["zeros"],
                global_scale=buffers["global_scale"], linear=True, format=format, group_size=group_size, in_features=k,
                options=passed(),
            )  # fmt: skip
            try:
                if not dispatch_level(call):
                    return multiply(call)
            except TypeError:
                pass
        return self._any_forward(input)

    def _product(self, x: Tensor) -> Any:
        return packed_linear(x, self._tensors(), self.bias, *self._packing)

    def _tensors(self) -> Any:
        buffers = self._buffers
        return buffers["codes"], buffers["scales"], buffers["zeros"], buffers["global_scale"]

    def _scheme(self) -> str:
        return _SCHEMES[self._packing[0]]

    def _settings_text(self) -> str:
        return f"quantize={self._scheme()!r}, group_size={self._packing[1]}"

    def _held(self) -> PackedWeight:
        return PackedWeight(self._tensors(), *self._packing, self._weight_dtype)

    def take_from(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        own: Any = [None if self._buffers[name] is None else state.pop(prefix + name) for name in self._TENSORS]
        return {"weight": PackedWeight(tuple(own[:-1]), *self._packing, self._weight_dtype)}

    def _wide_dtype(self) -> torch.dtype:
        return self._weight_dtype

    def _quantized_alike(self, wide: Tensor) -> PackedWeight:
        format, group_size, k = self._packing
        return packed_weight(wide, format, group_size if wide.shape[-1] == k else None, self.zeros is None)

    def _version_numbers(self) -> list[int]:
        format, group_size, k = self._packing
        return [STATE_VERSION, list(FORMATS).index(format), group_size, k]

    def _renew_version(self) -> None:
        with torch.inference_mode(False):
            version = torch.tensor(self._version_numbers(), dtype=torch.int32, device=self.codes.device)
        self._buffers["version"] = version

    def store(self, weight: Any, wide_dtype: torch.dtype) -> None:
        self._parameters["weight"] = None
        self._buffers.update(zip(self._TENSORS, weight._tensors, strict=False))
        self._packing, self._weight_dtype = (weight.format, weight.group_size, weight.shape[-1]), wide_dtype
        self._renew_version()

    def forget(self) -> None:
        for name in self._TENSORS:
            del self._buffers[name]
        del self._packing, self._weight_dtype

    def _moved(self, fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        return super()._moved(fn, tensor) if tensor is self.version else moved_in_place(fn, tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._weight_dtype = fn(torch.empty(0, dtype=self._weight_dtype, device=self.codes.device)).dtype
        version = self.version
        super()._apply(fn, recurse)
        if self.version is not version:  # `to_empty` has lost it
            self._renew_version()
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Bare pickle cannot load a float8 tensor."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        if self.scales.dtype is torch.float8_e4m3fn:
            state["_buffers"] = self._buffers | {"scales": self.scales.view(torch.uint8)}
        return state

    def restore(self, state: dict[str, Any]) -> None:
        self._check_version(self._buffers, "")
        if torch.float8_e4m3fn in self._dtypes_for("scales"):
            self.scales = self.scales.view(torch.float8_e4m3fn)

    def _dtypes_for(self, name: str) -> tuple[torch.dtype, ...]:
        return checks.scale_dtypes(self._packing[0]) if name == "scales" else super()._dtypes_for(name)

    def _check_version(self, state: Mapping[str, Any], prefix: str) -> None:
        if (version := state.get(key := prefix + "version")) is None or version.is_meta:
            return
        found, own = version.flatten().tolist(), self._version_numbers()
        check_version(f"the first element of {key}", found[:1], STATE_VERSION)
        if found != own and len(found) == len(own):
            raise RuntimeError(
                f"{key} says that the state has {_described(*found[1:])}, but its layer has {_described(*own[1:])}; "
                "convert with the format and the group size that the state was saved with"
            )

    def _to_load(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        """Stored scales keep their bits, so the buffer takes their dtype. An assigned tensor is moved in place."""
        keys = (prefix + name for name in self._TENSORS)
        stored = {key: state[key].detach() for key in keys if isinstance(state.get(key), Tensor)}
        if (scales := stored.get(prefix + "scales")) is not None and scales.dtype != self.scales.dtype:
            with torch.inference_mode(False):
                self.scales.data = self.scales.to(scales.dtype)
        return state | stored
