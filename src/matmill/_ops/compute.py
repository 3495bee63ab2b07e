"""What the operators do with real tensors: the direct call, with their own options instead of the thread's."""

from typing import Any

from matmill._call import lists, quantization, runtime
from matmill._call.call import Call
from matmill._ops.schemas import is_grouped


def multiply(call: Call) -> Any:
    return lists.multiply(call, torch_has_seen_it=True) if is_grouped(call) else runtime.multiply(call)


def quantize(
    x: Any, dtype: Any, rows: int | None = 1, columns: int | None = None, backend: str | None = None, *_: Any
) -> tuple[Any, Any]:
    return quantization.quantize(x, dtype, (rows, columns), backend)
