"""The two kinds of array that we take, and how each is handed to the native runtime."""

import functools
from typing import Any, NoReturn

import numpy as np
import torch

from matmill import _native
from matmill._call.call import Description
from matmill._call.frozen import FrozenParameter
from matmill._plan.operands import ARRAY_DTYPES, DTYPES
from matmill._torch_internals import dispatch_keys

DTYPE_NAMES = ARRAY_DTYPES
TORCH_DTYPES = tuple(getattr(torch, name) for name in DTYPE_NAMES)
_TORCH_CODES = {dtype: code for code, dtype in enumerate(TORCH_DTYPES)}
# With the bytes of a packed weight, and the ids of experts.
STORED_CODES = _TORCH_CODES | {getattr(torch, name): list(DTYPES).index(name) for name in ("uint8", "int64")}
ORDINARY_TENSORS = (torch.Tensor, torch.nn.Parameter, FrozenParameter)


def sum_dtype(x: torch.Tensor) -> torch.dtype:
    """The type in which the elements of a float tensor are added up."""
    return torch.promote_types(x.dtype, torch.float32)


def span_of(x: torch.Tensor) -> int:
    """The elements from the first to the last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0


class Packed:
    """The base of PackedWeight, by which errors know one. A Call holds only its tensors."""


def _refuse_dtype(subject: str, dtype: object) -> NoReturn:
    raise TypeError(f"{subject} {dtype}, but must be one of {', '.join(DTYPE_NAMES)}")


def _refuse_kind(name: str, x: object, wanted: str, convert: str) -> NoReturn:
    if isinstance(x, Packed):
        raise TypeError(
            f"{name} is a packed weight, which is only ever the right operand of linear, matmul or ragged_matmul; "
            f"pass {name}.dequantize()"
        )
    is_array = isinstance(x, (torch.Tensor, np.ndarray))
    remedy = "the arrays of one call are of one kind" if is_array or x is None else f"use {convert}({name})"
    raise TypeError(f"{name} is a {type(x).__name__}, but must be {wanted}; {remedy}")


class Tensors:
    """torch tensors. The runtime reads them through DLPack, which ignores all but their memory."""

    ARRAY, FLOAT32, INT32 = torch.Tensor, torch.float32, torch.int32

    @staticmethod
    def check_dense(name: str, x: Any) -> None:
        if not isinstance(x, torch.Tensor):
            _refuse_kind(name, x, "a torch.Tensor", "torch.as_tensor")
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} has no strided data to read; pass a dense tensor, not a sparse or nested one")

    @staticmethod
    def check_plain(name: str, x: torch.Tensor) -> None:
        if type(x) not in ORDINARY_TENSORS and dispatch_keys(x).has(torch.DispatchKey.Python):
            raise TypeError(f"{name} is a {type(x).__name__}, which has no memory of its own; pass a plain tensor")

    @staticmethod
    def code_of(name: str, x: torch.Tensor, is_packed: bool = False) -> int:
        """`is_packed` is for any tensor of a packed weight, and for ids."""
        codes = STORED_CODES if is_packed else _TORCH_CODES
        if x.dtype not in codes:
            _refuse_dtype(f"{name} has dtype", x.dtype)
        return codes[x.dtype]

    @staticmethod
    def view(name: str, x: Any, is_packed: bool = False) -> Any:
        if type(x) not in ORDINARY_TENSORS:
            Tensors.check_dense(name, x)
            Tensors.check_plain(name, x)
        if x.dtype not in _TORCH_CODES:
            Tensors.code_of(name, x, is_packed)
        if x._is_zerotensor() and not name.startswith("out"):  # autograd's zeros have no memory
            return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        if x.storage_offset() and x.numel() and not x.is_meta and x.data_ptr() == x.storage_offset() * x.itemsize:
            raise TypeError(f"{name} has no strided data to read, as its storage has been freed or never had memory")
        if x.is_neg():
            if name.startswith("out"):
                raise ValueError(f"{name} is a lazily negated view, which cannot be written; pass a plain tensor")
            return x.resolve_neg()
        return x

    @staticmethod
    def dtype_code(dtype: Any) -> int:
        if not isinstance(dtype, torch.dtype) or dtype not in _TORCH_CODES:
            raise TypeError(f"out_dtype is {dtype!r}, but must be one of {', '.join(map(str, TORCH_DTYPES))}")
        return _TORCH_CODES[dtype]

    @staticmethod
    def empty(beside: Any, shape: tuple[int, ...], code: int) -> tuple[Any, Any]:
        """A new array with at least one dimension, and the same as the runtime reads it."""
        made = beside.new_empty(*shape, dtype=TORCH_DTYPES[code])  # torch parses separate sizes fastest
        return made, made

    @staticmethod
    def deliver(out: torch.Tensor, result: torch.Tensor) -> None:
        out.detach().copy_(result)


NUMPY_CODES: dict[np.dtype[Any], int] = {}  # of the types met so far, whose arrays the runtime reads by itself


@functools.cache
def _numpy_dtype(code: int) -> np.dtype[Any]:
    name = DTYPE_NAMES[code]
    if name.startswith(("bfloat", "float8")):
        try:
            import ml_dtypes  # noqa: F401  # which teaches NumPy the name
        except ImportError:
            raise TypeError(f"a {name} result in NumPy needs the package ml_dtypes; install it") from None
    NUMPY_CODES[np.dtype(name)] = code
    return np.dtype(name)


class NumpyArrays:
    """NumPy arrays. The runtime reads the plain ones by itself, and any other as a Description."""

    ARRAY, FLOAT32, INT32 = np.ndarray, np.float32, np.int32

    @staticmethod
    def view(name: str, x: Any) -> Any:
        if not isinstance(x, np.ndarray) or hasattr(x, "mask"):
            _refuse_kind(name, x, "a plain numpy.ndarray", "np.asarray")
        if x.dtype.name not in DTYPE_NAMES:
            _refuse_dtype(f"{name} has dtype", x.dtype)
        address, read_only = x.__array_interface__["data"]
        strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides, strict=True)]
        if not x.dtype.isnative or any(step % x.itemsize for step in (address, *strides)):
            raise ValueError(
                f"{name} is byte-swapped, or its elements are not aligned to their size; "
                f"pass {name}.astype({x.dtype.name!r})"
            )
        if read_only and name.startswith("out"):
            raise ValueError(f"{name} is read-only; pass a writeable array")
        steps = tuple(stride // x.itemsize for stride in strides)
        code = NUMPY_CODES[x.dtype] = DTYPE_NAMES.index(x.dtype.name)
        return Description(address, code, _native.CPU, x.shape, steps)

    @staticmethod
    def dtype_code(dtype: Any) -> int:
        try:
            return DTYPE_NAMES.index(
                str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else np.dtype(dtype).name
            )
        except (TypeError, ValueError):
            _refuse_dtype("out_dtype is", repr(dtype))

    @staticmethod
    def allocate(shape: tuple[int, ...], code: int) -> np.ndarray[Any, Any]:
        return np.empty(shape, _numpy_dtype(code))

    @staticmethod
    def empty(beside: Any, shape: tuple[int, ...], code: int) -> tuple[Any, Any]:
        made = NumpyArrays.allocate(shape, code)
        return made, NumpyArrays.view("the result", made)

    @staticmethod
    def deliver(out: np.ndarray[Any, Any], result: np.ndarray[Any, Any]) -> None:
        out[...] = result


Kind = type[Tensors] | type[NumpyArrays]


def kind_of(x: Any, other: Any = None) -> Kind:
    """If `x` is no array, `other` tells what it should have been."""
    decides = x if isinstance(x, (torch.Tensor, np.ndarray)) else other
    return NumpyArrays if isinstance(decides, np.ndarray) else Tensors
