"""The kernels that move rows to their experts and back. A record has only the products between them."""

import itertools
from collections.abc import Iterator

from matmill._backends.cuda import expert_rows
from matmill._call.expert_rows import vector_of
from matmill._cli.shapes.record import Record
from matmill._plan.machine import Machine
from matmill._plan.operands import DTYPES, bytes_of
from matmill._plan.plan import Step


def steps_around(record: Record, machine: Machine) -> Iterator[Step]:
    """Each variant that may run before or after this product, if it is one of a layer of experts."""
    arrays, dtype = record.named_arrays, str(record.out_dtype)
    if "offsets" not in arrays or len(arrays["b"].shape) != 3 or DTYPES[dtype].is_integer or bytes_of(dtype) < 2:
        return
    sizes = arrays["a"].shape[-1], arrays["b"].shape[1 if record.weight_format else 2]
    of_inputs, of_results = (vector_of(size, bytes_of(dtype)) for size in sizes)
    weights, is_sorted = (dtype, "float32"), not record.is_indexed
    if is_sorted:
        yield from (expert_rows.route(machine, ids, False) for ids in ("int32", "int64"))
        units = 16, bytes_of(arrays["a"].dtype), bytes_of(dtype), 4  # the last for the scales of 8-bit rows
        yield from (expert_rows.gather(machine, unit) for unit in units)
    if not record.gate:
        ids = arrays["offsets"].dtype
        for each in (*weights, None) if is_sorted else weights:
            yield expert_rows.combine(machine, dtype, dtype, ids, each, of_results, 1, is_sorted)
    if record.gate == "result_and_slopes":
        for each, interleaved in itertools.product(weights, (False, True)):
            yield expert_rows.through_gate(machine, dtype, each, of_results, interleaved)
        for parts in (1, 2):
            yield expert_rows.combine(machine, dtype, dtype, "int32", None, of_inputs, parts, True)
