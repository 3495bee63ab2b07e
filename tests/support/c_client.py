"""matmill.h through ctypes, for torch tensors."""

import ctypes
from ctypes import POINTER, byref, c_double, c_int32, c_int64, c_size_t, c_void_p

import pytest
import torch

from support.tensors import ACTIVATIONS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = ["float16", "bfloat16", "float32", "float64", "int8", "int32", "float8_e4m3fn", "float8_e5m2"]
OPERANDS = ["a", "b", "c", "bias", "out", "a_scale", "b_scale"]
OPTIONS = ["activation", "allow_tf32", "batch_invariant", "sm_limit"]


class Library:
    def __init__(self, folder):
        self.c = c = ctypes.CDLL(str(folder / "lib" / "libmatmill.so"))
        c.matmill_last_message.restype = ctypes.c_char_p
        c.matmill_product_set_tensor.argtypes = [c_void_p, *[c_int32] * 3, POINTER(c_int64), POINTER(c_int64)]
        c.matmill_product_set_option.argtypes = [c_void_p, c_int32, c_int64]
        c.matmill_plan_execute.argtypes = [*[c_void_p] * 8, c_double, c_double, c_void_p, c_size_t, c_void_p]

    def call(self, name, *arguments):
        if status := getattr(self.c, f"matmill_{name}")(*arguments):
            raise RuntimeError(f"status {status}: {self.c.matmill_last_message().decode()}")


class Plan:
    """Takes the keywords of matmul, with `out`, and those of options."""

    def __init__(self, library, a, b, **keywords):
        self.library, self.handle, product, size = library, c_void_p(), c_void_p(), c_size_t()
        keywords |= {"a": a, "b": b, "activation": list(ACTIVATIONS).index(keywords.get("activation"))}
        library.call("product_create", byref(product))
        for operand, name in enumerate(OPERANDS):
            if (x := keywords.get(name)) is not None:
                dtype, numbers = DTYPES.index(str(x.dtype).removeprefix("torch.")), c_int64 * x.dim()
                library.call(
                    "product_set_tensor", product, operand, dtype, x.dim(), numbers(*x.shape), numbers(*x.stride())
                )
        for option, name in enumerate(OPTIONS):
            library.call("product_set_option", product, option, keywords.get(name, 0))
        library.call("plan_create", product, a.get_device(), byref(self.handle))
        library.c.matmill_product_destroy(product)
        library.call("plan_workspace_size", self.handle, byref(size))
        self.workspace_bytes = size.value

    def __del__(self):
        self.library.c.matmill_plan_destroy(self.handle)

    def __call__(self, a, b, out, alpha=1, beta=1, **keywords):
        tensors = [out, a, b, *map(keywords.get, ("c", "bias", "a_scale", "b_scale"))]
        workspace = a.new_empty(self.workspace_bytes + 1, dtype=torch.int8)[1:] if self.workspace_bytes else None
        *pointers, scratch = (None if x is None else x.data_ptr() for x in (*tensors, workspace))
        stream = torch.cuda.current_stream().cuda_stream if a.is_cuda else None
        self.library.call("plan_execute", self.handle, *pointers, alpha, beta, scratch, self.workspace_bytes, stream)
        return out
