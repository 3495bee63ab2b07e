"""A program that was written against the released matmill.h:  released_client.py DRIVER LIBRARY RECORD

It plans each product of the record, and executes it on addresses that nothing reads.
"""

import json
import sys
from ctypes import CDLL, byref, c_char_p, c_double, c_int64, c_size_t, c_void_p
from pathlib import Path

# Each name's position is its number in the released header.
DTYPES = ["float16", "bfloat16", "float32", "float64", "int8", "int32", "float8_e4m3fn", "float8_e5m2"]
OPERANDS = ["a", "b", "c", "bias", "out", "a_scale", "b_scale"]
OPTIONS = ["activation", "allow_tf32", "batch_invariant", "sm_limit"]
ACTIVATIONS = ["none", "relu", "gelu", "gelu_tanh", "silu"]

EXECUTE_ORDER = ["out", "a", "b", "c", "bias", "a_scale", "b_scale"]
WORKSPACE, STREAM = c_void_p((8 << 44) + 1), c_void_p(0x57)


def call(library, name, *arguments):
    if status := getattr(library, f"matmill_{name}")(*arguments):
        sys.exit(f"{name} gave status {status}: {library.matmill_last_message().decode()}")


def create_plan(library, record):
    product, plan = c_void_p(), c_void_p()
    call(library, "product_create", byref(product))
    for operand, name in enumerate(OPERANDS):
        if x := record.get(name):
            rank = len(x["shape"])
            shape, strides = (c_int64 * rank)(*x["shape"]), (c_int64 * rank)(*x["strides"])
            call(library, "product_set_tensor", product, operand, DTYPES.index(x["dtype"]), rank, shape, strides)
    values = record | {"activation": ACTIVATIONS.index(record["activation"])}
    for option, name in enumerate(OPTIONS):
        call(library, "product_set_option", product, option, c_int64(values[name]))
    call(library, "plan_create", product, 0, byref(plan))
    library.matmill_product_destroy(product)
    return plan


def run(library, record):
    """An offset of 4 bytes takes the plan for unaligned addresses, and a beta of 0 the one that does not read c."""
    plan, size = create_plan(library, record), c_size_t()
    call(library, "plan_workspace_size", plan, byref(size))
    print(f"  workspace={size.value}", flush=True)
    for beta in (0, -3) if "c" in record else (0,):
        for offset in (0, 4):
            print(f"  beta={beta} offset={offset}", flush=True)
            addresses = {name: ((n + 1) << 44) + offset for n, name in enumerate(OPERANDS) if name in record}
            pointers = [c_void_p(addresses.get(name)) for name in EXECUTE_ORDER]
            call(library, "plan_execute", plan, *pointers, c_double(2), c_double(beta), WORKSPACE, size, STREAM)
    library.matmill_plan_destroy(plan)


def main(driver, library, record):
    CDLL(driver)  # Once it is loaded, the library finds it as libcuda.so.1, in place of any real one.
    library = CDLL(library)
    library.matmill_last_message.restype = c_char_p
    for line in Path(record).read_text().splitlines():
        if line.startswith("#"):
            print(line, flush=True)
        else:
            run(library, json.loads(line))


if __name__ == "__main__":
    main(*sys.argv[1:])
