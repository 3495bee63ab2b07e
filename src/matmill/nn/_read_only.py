"""A tensor that is computed only when an operation reads it, and that only PEFT's merging may write."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from matmill._torch_internals import disable_function_subclasses, tree_leaves, tree_map_only
from matmill.nn._libraries import is_peft_initializing, is_peft_merging

# These reach a tensor's memory without being dispatched.
_COPIES = (Tensor.tolist, Tensor.__deepcopy__, Tensor.__reduce_ex__)
_ARRAYS = (Tensor.numpy, Tensor.__array__)
_WRITES = (Tensor.data.__set__, Tensor.data_ptr, Tensor.__dlpack__, Tensor.share_memory_, Tensor.apply_, Tensor.map_)  # type: ignore[attr-defined]


def _refuse_write() -> NoReturn:
    if is_peft_initializing():
        raise RuntimeError("this init_lora_weights of PEFT changes the base, so add the adapter before quantizing")
    raise RuntimeError(
        "the weight of a quantized layer cannot be changed in place, nor has it an address; assign a new Parameter "
        "to layer.weight, or name the layer in `skip`"
    )


def _may_write(weight: Any) -> bool:
    """A write quantizes all the weight again, and so changes other elements too. Only a merge is known to mean that."""
    return getattr(weight, "assign", None) is not None and is_peft_merging()


class ReadOnlyWeight(Tensor):
    """What a quantized layer shows as its `weight`. Its shape, dtype and device cost nothing to ask."""

    _compute: Callable[[], Tensor]
    assign: Callable[[Tensor], None] | None = None  # gives the layer a new weight, which it quantizes

    @staticmethod
    def __new__(cls: Any, shape: Any, strides: Any, dtype: Any, device: Any, compute: Callable[[], Tensor]) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        self._compute = compute
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnlyWeight({self._compute()})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having one also keeps nn.TransformerEncoderLayer off its fused path, which would not call the layer."""
        if func == _WRITES[0] and _may_write(args[0]):
            return None if getattr(args[1], "assign", None) is args[0].assign else args[0].assign(args[1])
        if func in _WRITES:
            _refuse_write()
        if func in _ARRAYS:
            array = func(args[0]._compute(), *args[1:], **kwargs or {})
            array.flags.writeable = False
            return array
        if func in _COPIES:
            args = (args[0]._compute(), *args[1:])
        with disable_function_subclasses():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | (kwargs or {})
        written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
        written, first = [each for each in tree_leaves(written) if isinstance(each, cls)], args[0]
        if written and not (len(written) == 1 and written[0] is first and _may_write(first)):
            _refuse_write()
        args, kwargs = tree_map_only(cls, lambda each: each._compute(), (args, kwargs or {}))
        result = func(*args, **kwargs)
        if written:
            first.assign(result)
            first._compute = lambda: result
            return first
        if not func.is_view:
            return result

        def protected(view: Tensor) -> Any:
            """A write to a view would be lost just the same. But `to` and `reshape` may have made a copy."""
            if view.untyped_storage() is not args[0].untyped_storage():
                return view
            guard = cls(view.shape, view.stride(), view.dtype, view.device, lambda: view)
            guard.assign = first.assign if func is torch.ops.aten.detach.default else None
            return guard

        return tree_map_only(Tensor, protected, result)
