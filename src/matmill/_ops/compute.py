"""What the operators do with real tensors: the direct call, with their own options instead of the thread's."""

from typing import Any

from matmill import _native, _options
from matmill._call import lists, quantization
from matmill._ops.schemas import OPTIONS, Product, is_grouped


def multiply(p: Product, out: Any = None) -> Any:
    a, b, c, bias, a_scale, b_scale, offsets, alpha, beta, activation, out_dtype, linear = p[:OPTIONS]
    if is_grouped(p):
        return lists.multiply((a, b, c, bias, out, a_scale, b_scale), alpha, beta, activation, out_dtype, p[OPTIONS:])
    return _native.product(
        (a, b, c, bias, out, a_scale, b_scale, offsets, out_dtype, alpha, beta, activation, linear, p[OPTIONS:])
    )


def quantize(x: Any, dtype: Any, rows: int | None = 1, columns: int | None = None, *options: Any) -> tuple[Any, Any]:
    return quantization.quantize(x, dtype, (rows, columns), options + _options.UNSET[len(options) :])
