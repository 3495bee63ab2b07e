"""What the operators do with real tensors: the direct call, with their own options instead of the thread's."""

from typing import Any

from matmill._call import lists, quantization, runtime
from matmill._call.call import Call
from matmill._ops.schemas import is_grouped, operator_of, tensors
from matmill._torch_internals import profiler_event, profiler_state


def multiply(call: Call) -> Any:
    return lists.multiply(call, torch_has_seen_it=True) if is_grouped(call) else runtime.multiply(call)


def multiply_eagerly(call: Call) -> Any:
    """Without an operator, so a profiler must be given the operator's event."""
    if not profiler_state._is_profiler_enabled:
        return multiply(call)
    with profiler_event(operator_of(call).name(), tensors(call)):
        return multiply(call)


def quantize(
    x: Any, dtype: Any, block_rows: Any = 1, block_columns: Any = None, backend: str | None = None, *_: Any, **__: Any
) -> tuple[Any, Any]:
    return quantization.quantize(x, dtype, (block_rows, block_columns), backend)
