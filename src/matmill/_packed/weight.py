"""The holder of a packed weight's tensors."""

from collections.abc import Callable, Iterator
from typing import Any, final

import torch
from torch import Tensor

from matmill._call import decoding
from matmill._call.arrays import Packed
from matmill._call.call import Call
from matmill._options import passed
from matmill._packed import checks, indexing, state
from matmill._torch_internals import register_pytree

Tensors = tuple[Tensor, Tensor, Tensor | None, Tensor | None]  # codes, scales, zeros and global_scale


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _each(function: Callable[[Tensor], Tensor], tensors: Tensors) -> Any:
    return tuple(None if x is None else function(x) for x in tensors)


@final
class PackedWeight(Packed):
    """A weight of (N, K) or (G, N, K), as codes of 4 or 8 bits with a scale for each group along K.

    `matmill.pack` and `PackedWeight.from_codes` make one. It is the `weight` of `linear`, and its `mT` is the `b` of
    `matmul` and `ragged_matmul`. It is no tensor, never changes, and has no gradient.
    """

    __module__ = "matmill"  # which pickles store

    def __init__(
        self,
        tensors: Tensors,
        format: str,
        group_size: int,
        in_features: int,
        dtype: torch.dtype,
        transposed: bool = False,
    ) -> None:
        """Private: it neither checks nor copies. The tensors have the layout of native/runtime/packing.h."""
        self._tensors = tensors
        self._format = format
        self._group_size = group_size
        self._in_features = in_features
        self._dtype = dtype
        self._transposed = transposed

    @staticmethod
    def from_codes(
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        format: str,
        group_size: int | None,
        global_scale: Tensor | None = None,
    ) -> "PackedWeight":
        """Returns the weight that these stand for, with every bit kept. It shares no memory with them.

        Args:
            codes: uint8 with the weight's shape, one code to an element.
            scales: (..., N, groups): uint8 for "mxfp4", float8_e4m3fn for "nvfp4", else float16, bfloat16 or float32.
            zeros: for "int4" and "int8", uint8 in the codes' range and shaped like `scales`. By default 8 or 128.
            format, group_size: as for `pack`.
            global_scale: for "nvfp4", float32 that broadcasts to (..., N, 1). It divides.
        """
        size = checks.check_codes(codes, scales, zeros, global_scale, format, group_size)
        dtype = scales.dtype if scales.dtype in decoding.WIDE_FLOATS else torch.bfloat16
        with torch.inference_mode(False):  # a backward pass could not save an inference tensor
            tensors = _each(_copy, (decoding.stored(codes, format), scales, zeros, global_scale))
        return PackedWeight(tensors, format, size, codes.shape[-1], dtype)

    def to_codes(self) -> Tensors:
        """Returns new tensors `(codes, scales, zeros, global_scale)`, as `from_codes` takes them."""
        if self._transposed:
            raise ValueError("the weight is transposed, but codes are always (..., N, K); use its mT.to_codes()")
        codes, scales, zeros, global_scale = self._tensors
        codes = decoding.unstored(codes, self._format, self._in_features)
        return _each(_copy, (codes, scales, zeros, global_scale))  # type: ignore[no-any-return]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the weight's values as a new tensor. They are computed in float32 or float64, and rounded once."""
        if dtype not in (*decoding.WIDE_FLOATS, torch.float64):
            raise TypeError(f"dtype is {dtype!r}, but must be torch.float16, bfloat16, float32 or float64")
        codes, scales, zeros, global_scale = self._tensors
        weight = Call(
            None, codes, scales=scales, zeros=zeros, global_scale=global_scale, format=self._format,
            group_size=self._group_size, in_features=self._in_features, linear=True,
        )  # fmt: skip
        values = decoding.dequantize(weight, dtype)
        return values.mT if self._transposed else values

    @property
    def format(self) -> str:
        return self._format

    @property
    def group_size(self) -> int:
        return self._group_size

    @property
    def dtype(self) -> torch.dtype:
        """That of the weight that was packed. A product has the type of its input, whatever this is."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._tensors[0].device

    @property
    def shape(self) -> torch.Size:
        *experts, n, _ = self._tensors[0].shape
        return torch.Size([*experts, self._in_features, n] if self._transposed else [*experts, n, self._in_features])

    @property
    def nbytes(self) -> int:
        """Of the codes, the scales and the zero points."""
        return sum([x.numel() * x.itemsize for x in self._tensors if x is not None])

    @property
    def mT(self) -> "PackedWeight":
        """A view with the last two dimensions swapped."""
        return PackedWeight(
            self._tensors, self._format, self._group_size, self._in_features, self._dtype, not self._transposed
        )

    def _with(self, tensors: Tensors) -> "PackedWeight":
        return PackedWeight(tensors, self._format, self._group_size, self._in_features, self._dtype, self._transposed)

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        """Returns the weight on that device: itself, if it is there."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device is {device!r}, but must be a device; for another dtype, use dequantize(dtype)")
        tensors = _each(lambda x: x.to(device), self._tensors)
        return self if tensors[0] is self._tensors[0] else self._with(tensors)

    def __getitem__(self, key: Any) -> "PackedWeight":
        """An expert, or some experts or rows. Numbers and slices give views."""
        codes, scales, zeros, global_scale = self._tensors
        entries = indexing.before_k(key, codes.dim(), self._in_features, self._transposed)
        selected = _each(lambda x: x[tuple(entries)], (codes, scales, zeros, None))
        if global_scale is not None:
            global_scale = indexing.select_broadcast(global_scale, entries)
        return self._with((selected[0], selected[1], selected[2], global_scale))

    def __iter__(self) -> Iterator["PackedWeight"]:
        """Without this, Python would take the IndexError of a single matrix for the end of an empty sequence."""
        if len(self.shape) == 2:
            raise TypeError("a packed weight of two dimensions has no experts to iterate over; use dequantize()")
        return (self[expert] for expert in range(self.shape[0]))

    def __repr__(self) -> str:
        settings = f"format={self._format!r}, group_size={self._group_size}, dtype={self._dtype}"
        transposed = ", transposed" if self._transposed else ""
        return f"PackedWeight(shape={tuple(self.shape)}, {settings}, device='{self.device}'{transposed})"

    def _settings(self) -> state.Settings:
        return self._format, self._group_size, self._in_features, self._dtype, self._transposed

    def __getstate__(self) -> dict[str, Any]:
        return state.saved(self._tensors, self._settings())

    def __setstate__(self, saved: dict[str, Any]) -> None:
        tensors, settings = state.loaded(saved)
        PackedWeight.__init__(self, tensors, *settings)

    def _product(
        self,
        linear: bool,
        a: Any,
        bias: Any = None,
        activation: Any = None,
        a_scale: Any = None,
        b_scale: Any = None,
        out: Any = None,
        out_dtype: Any = None,
        offsets: Any = None,
        c: Any = None,
        alpha: Any = 1.0,
        beta: Any = 1.0,
    ) -> Call:
        """The Call with this weight as its b. A layer pays for this in every call."""
        if self._transposed == linear or a_scale is not None or b_scale is not None or not isinstance(a, Tensor):
            checks.refuse_product(linear, a, self._transposed, a_scale)
        codes, scales, zeros, global_scale = self._tensors
        return Call(
            a, codes, c, bias, out, None, None, offsets, scales, zeros, global_scale, out_dtype, alpha, beta,
            activation, linear, self._format, self._group_size, self._in_features, None, False, passed(),
        )  # fmt: skip


def _flatten(weight: PackedWeight) -> tuple[list[Tensor], Any]:
    present = tuple(x is not None for x in weight._tensors)
    return [x for x in weight._tensors if x is not None], (present, weight._settings())


def _unflatten(leaves: Any, context: Any) -> PackedWeight:
    (present, settings), remaining = context, iter(leaves)
    tensors: Any = tuple([next(remaining) if is_present else None for is_present in present])
    return PackedWeight(tensors, *settings)


torch.serialization.add_safe_globals([PackedWeight])
register_pytree(PackedWeight, "matmill.PackedWeight", _flatten, _unflatten, state.context_text, state.context_of)
