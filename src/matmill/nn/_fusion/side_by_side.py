"""Lays the tensors of layers that share an input side by side in memory, so that one product can read them all.

Each tensor keeps a storage of its own, which is a slice of the common one. Views of one storage would not do:
safetensors refuses them, and accelerate takes them for tied weights and saves only one.
"""

import contextlib
import functools
import sys
from collections.abc import Sequence
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from matmill._call.arrays import ORDINARY_TENSORS
from matmill._torch_internals import has_at_most
from matmill.nn._fusion.operands import operands_of

DEVICES = ("cuda",)  # where a launch costs enough
_ROW_WISE = ("weight", "qweight", "codes", "bias", "weight_scale", "scales", "zeros")
_ALIGNMENT = 16  # bytes; a tensor that had less would be slower on its own


class _Joined(NamedTuple):
    """A part's storage has this as an attribute, so it lasts just as long."""

    tensor: Tensor  # that part, and all that follow it
    layout: list[Any]


def _layout(parts: Sequence[Tensor]) -> list[Any]:
    return [(x.data_ptr(), x.shape, x.dtype, x.is_contiguous()) for x in parts]


def joined(parts: Sequence[Tensor]) -> Tensor | None:
    """Their concatenation, if they still lie as they were laid."""
    found = getattr(parts[0].untyped_storage(), "matmill_joined", None)
    return found.tensor if found is not None and found.layout == _layout(parts) else None


def _can_lay(parts: Sequence[Any]) -> bool:
    if not all(type(x) in ORDINARY_TENSORS and x.layout is torch.strided and x.dim() for x in parts):
        return False
    is_alike = len({(x.device, x.dtype, x.shape[1:], x.is_inference()) for x in parts}) == 1
    is_dense = all(x.is_contiguous() and x.numel() and x.nbytes == x.untyped_storage().nbytes() for x in parts)
    is_aligned = all(x.nbytes % _ALIGNMENT == 0 for x in parts[:-1])
    is_plain = is_alike and is_dense and is_aligned and parts[0].device.type in DEVICES
    return is_plain and len({x.data_ptr() for x in parts}) == len(parts)


def _shared_with_process(whole: Any, start: int, size: int) -> tuple[Any, ...]:
    """torch's allocator can give another process only the start of an allocation."""
    device, handle, _, offset, *rest = whole._share_cuda_()
    return device, handle, size, offset + start, *rest


def _copies(parts: Sequence[Tensor]) -> list[Tensor]:
    with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
        bits = torch.cat([x.data.view(-1).view(torch.uint8) for x in parts])
        storage, start, copies, starts = bits.untyped_storage(), 0, [], []
        for x in parts:
            own = storage[start : start + x.nbytes]
            own._share_cuda_ = functools.partial(_shared_with_process, storage, start, x.nbytes)
            copies.append(torch.empty(0, dtype=x.dtype, device=x.device).set_(own, 0, x.shape))
            starts.append(start)
            start += x.nbytes
        for place, x in enumerate(copies[:-1]):
            rest = bits[starts[place] :].view(x.dtype).view(-1, *x.shape[1:])
            x.untyped_storage().matmill_joined = _Joined(rest, _layout(copies[place:]))  # type: ignore[attr-defined]
    return copies


def _is_movable(x: Tensor, is_loaded: bool) -> bool:
    """Whether nothing else counts on its address: no other tensor, no other process, and no file. While a model
    is loaded, pickle has the tensor that each parameter was made from."""
    storage = x.untyped_storage()
    is_torchs = storage.resizable() or "_share_cuda_" in vars(storage)
    return is_torchs and has_at_most(1 + (x._base is not None) + is_loaded, storage)


def _is_being_read() -> bool:
    """torch.load's oldest format fills the storages only after it has built the modules."""
    return any(frame.f_code.co_name == "_legacy_load" for frame, _ in walk_stack(sys._getframe()))


def _columns(columns: list[list[Any]]) -> list[list[Tensor]]:
    """Those that have to be laid, or none if some cannot be."""
    given = [parts for parts in columns if any(x is not None for x in parts)]
    return [parts for parts in given if joined(parts) is None] if all(map(_can_lay, given)) else []


def lay(layers: Sequence[Any], is_loaded: bool) -> None:
    """The tensors stay the same objects. Without room for a copy, they stay where they are."""
    columns = _columns([list(parts) for parts in zip(*map(operands_of, layers), strict=True)])
    if columns and all(_is_movable(x, is_loaded) for parts in columns for x in parts) and not _is_being_read():
        for parts in columns:
            try:
                copies = _copies(parts)
            except torch.OutOfMemoryError:
                return
            for x, copy in zip(parts, copies, strict=True):
                with torch.inference_mode(x.is_inference()):
                    x.data = copy


def lay_in_state(state: dict[str, Any], prefixes: Sequence[str]) -> None:
    """For a state whose tensors are about to become the layers' own. Parameters would lose their ties."""
    for name in _ROW_WISE:
        parts = {prefix + name: state.get(prefix + name) for prefix in prefixes}
        if all(type(x) is Tensor for x in parts.values()) and (columns := _columns([list(parts.values())])):
            with contextlib.suppress(torch.OutOfMemoryError):
                state.update(zip(parts, _copies(columns[0]), strict=True))
