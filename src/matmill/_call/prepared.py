"""A list of products that has been checked and planned once, and can be run many times."""

from typing import Any

import torch

from matmill import _native
from matmill._call import arguments, lists
from matmill._call.arrays import ORDINARY_TENSORS, Tensors
from matmill._call.call import ARRAYS, Call, names, with_arrays
from matmill._torch_internals import address_of_data_pointer


def _ready(call: Call) -> Any:
    """None where only `lists.multiply` can run it. Either way the call has been checked, and nothing written."""
    if call.a[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a list cannot be prepared, nor its storages resized, while a CUDA graph is captured")
    tensors = [x for items in call[:ARRAYS] for x in items or () if x.numel()]
    is_plain = all(type(x) in ORDINARY_TENSORS and not x.is_neg() for x in tensors)  # or it is read through a copy
    watched: list[Any] = [address_of_data_pointer(x.untyped_storage()) for x in tensors] if is_plain else [None]
    if (ready := _native.prepare_list(call, arguments.view, sorted(set(watched) - {None}))) is NotImplemented:
        lists.multiply(call._replace(out=tuple(map(torch.empty_like, call.out))), torch_has_seen_it=True)
    if ready in (None, NotImplemented) or None in watched:
        return None
    if call.a[0].is_cuda:  # the tables are then there for every stream
        torch.cuda.current_stream(call.a[0].device).synchronize()
    return ready


class PreparedList:
    """What `prepare_grouped` returns. Only calling it is public."""

    def __init__(self, call: Call) -> None:
        if call.out is None:
            raise TypeError("out is None, but must be a list or a tuple, with a tensor for each problem's result")
        self._out, call = call.out, lists.with_tuples(call)
        for name, items in zip(names(call), call, strict=False):
            for index, x in enumerate(items or ()):
                Tensors.check_dense(f"{name}[{index}]", x)
        backend, allow_tf32, *others = call.options
        if allow_tf32 is None:
            allow_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        # Their views stay as they are whatever becomes of the tensors, and share their version counters.
        views = [items and tuple(x.detach() for x in items) for items in call[:ARRAYS]]
        self._tensors, self._call = call, with_arrays(call, views)._replace(options=(backend, allow_tf32, *others))
        if not call.a:
            lists.multiply(call, torch_has_seen_it=True)
        self._ready = _ready(self._call) if call.a else None

    def __call__(self) -> Any:
        if self._ready is not None and not self._ready.run():  # a storage has been resized
            self._ready = _ready(self._call)
            return self()
        if self._ready is None:
            lists.multiply(self._call, torch_has_seen_it=True)
        else:
            torch.autograd.graph.increment_version(self._call.out)
        return self._out
