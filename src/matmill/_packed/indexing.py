"""Selects experts and rows of a packed weight."""

from typing import Any

from torch import Tensor

_WHOLE = slice(None)
_RULE = "a packed weight is indexed by an expert or by rows, as in w[e] or w[..., a:b:step, :], and keeps all of K"


def _is_one(entry: Any) -> bool:
    """Whether it takes one position, and so drops its axis."""
    return not isinstance(entry, (slice, list)) and getattr(entry, "ndim", 0) == 0


def before_k(key: Any, rank: int, k: int, transposed: bool) -> list[Any]:
    """An entry for each axis of (..., N). Each is a number, a slice, or a list or vector of positions."""
    entries = list(key) if isinstance(key, tuple) else [key]
    gaps = [place for place, entry in enumerate(entries) if entry is Ellipsis]
    place = gaps[0] if gaps else len(entries)
    if (missing := rank - len(entries) + len(gaps)) < 0 or len(gaps) > 1:
        raise IndexError(f"the index has too many entries for a packed weight of {rank} dimensions")
    entries[place : place + 1] = [_WHOLE] * missing
    along_k = entries.pop(-2 if transposed else -1)
    if (
        not isinstance(along_k, slice)
        or not (along_k == _WHOLE or along_k.indices(k) == (0, k, 1))
        or _is_one(entries[-1])
        or any(entry is None or isinstance(entry, bool) or getattr(entry, "ndim", 0) > 1 for entry in entries)
        or sum(not _is_one(entry) and not isinstance(entry, slice) for entry in entries) > 1
    ):
        raise IndexError(f"the index is {key!r}, but {_RULE}")
    return entries


def select_broadcast(x: Tensor, entries: list[Any]) -> Tensor:
    """Of a tensor that broadcasts to (..., N, 1), and still does afterwards."""
    own = entries[len(entries) + 1 - x.dim() :]
    return x[tuple([e if size != 1 else 0 if _is_one(e) else _WHOLE for e, size in zip(own, x.shape, strict=False)])]
