"""A call without its data: a line of the file that MATMILL_RECORD names. native/runtime/record.cpp writes them."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from matmill import _native
from matmill._call.arrays import DTYPE_NAMES, TORCH_DTYPES
from matmill._call.call import Call, Description, Gate, QuantizeCall
from matmill._options import MOST_MULTIPROCESSORS
from matmill._plan.operands import ACTIVATION_EFFORTS, DTYPES, FORMATS, OPERANDS, bytes_of, with_role
from matmill._plan.problem import BLOCK_EXTENTS, problem_of

FORMAT = "matmill-record"
_PLAIN, _PACKED, _FUSED = 1, 2, 3  # the versions of a line, which added packed weights, and then gates and ids
_FUNCTIONS = ("matmul", "ragged_matmul", "grouped_matmul", "quantize", "indexed_matmul")
_WITH_WEIGHT = ("matmul", "ragged_matmul", "indexed_matmul")
_PACKING_KEYS = ("weight_format", "group_size", *with_role("decoding"))
_FULL_GATE = (7.0, 1.702, 1.0)  # a limit, an alpha and an offset; their values do not matter to a plan
MOST_ELEMENTS = 2**56  # as in the C library
LONGEST_LINE = 1 << 20  # the recorder's stay under 30,000 characters
PACKED_ARRAYS = ("b", *with_role("decoding"))  # those that hold a packed weight
_OPENING = f'{{"format": "{FORMAT}"'  # of every line that the recorder writes


def _one_of(fields: dict[str, Any], name: str, choices: Sequence[Any], subject: str = "") -> Any:
    if not any(type(fields[name]) is type(choice) and fields[name] == choice for choice in choices):
        wanted = ", ".join(map(json.dumps, choices))
        raise ValueError(f"{subject or name} is {fields[name]!r}, but must be one of {wanted}")
    return fields[name]


def _check_version(fields: dict[str, Any]) -> None:
    if fields["version"] not in (_PLAIN, _PACKED, _FUSED):
        raise ValueError(f"its version is {fields['version']!r}, and this matmill reads versions 1 to {_FUSED}")
    needs = dict.fromkeys(_PACKING_KEYS, _PACKED) | dict.fromkeys(("gate", "full_gate", "indexed_matmul"), _FUSED)
    for name, version in needs.items():
        if (name in fields or name == fields.get("function")) and fields["version"] < version:
            raise ValueError(f"it has {name}, which needs version {version}")


def _gate(fields: dict[str, Any]) -> dict[str, Any]:
    """The settings of a line's gate, if it has one."""
    if "gate" not in fields and "full_gate" not in fields:
        return {}
    _one_of(fields, "function", _WITH_WEIGHT, "the function of a gated product")
    choices = {"gate": _native.GATINGS[1:], "full_gate": (False, True)}
    return {name: _one_of(fields, name, each) for name, each in choices.items()}


def _packing(fields: dict[str, Any]) -> dict[str, Any]:
    """The settings of a line's packed weight, if it has one."""
    if fields["version"] != _PACKED and not any(name in fields for name in _PACKING_KEYS):
        return {}
    _one_of(fields, "function", _WITH_WEIGHT, "the function of a packed weight")
    if type(size := fields["group_size"]) is not int or not 0 <= size < MOST_ELEMENTS:
        raise ValueError(f"group_size is {size!r}, but must be a whole number below 2^56")
    return {"weight_format": _one_of(fields, "weight_format", tuple(FORMATS)), "group_size": size}


@dataclass(frozen=True)
class Stored:
    """How an array lies in memory. Its first element is `offset` elements past a multiple of 16 bytes.

    Where a gated product has two such arrays, the other starts `second` elements after this one.
    """

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    second: int | None = None

    @classmethod
    def contiguous(cls, dtype: str, *shape: int) -> Self:
        return cls(dtype, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @classmethod
    def from_json(cls, name: str, fields: dict[str, Any], dtypes: Sequence[str]) -> Self:
        dtype = _one_of(fields, "dtype", dtypes, f"the dtype of {name}")
        x = cls(dtype, tuple(fields["shape"]), tuple(fields["strides"]), fields["offset"], fields.get("second"))
        whole = len(x.shape) == len(x.strides) and all(type(each) is int for each in (*x.shape, *x.strides, x.offset))
        if not whole or min((*x.shape, x.offset)) < 0 or x.offset > 15:
            raise ValueError(f"{name} needs as many strides as sizes, and an offset below 16, in whole numbers")
        if max(math.prod(size or 1 for size in x.shape), x.span, *map(abs, x.strides), 0) >= MOST_ELEMENTS:
            raise ValueError(f"{name} must have and span fewer than 2^56 elements")
        if x.second is not None and (type(x.second) is not int or abs(x.second) >= MOST_ELEMENTS):
            raise ValueError(f"the second of {name} is {x.second!r}, but must be a whole number within 2^56 of 0")
        return x

    @property
    def span(self) -> int:
        """The elements from the first to the last, gaps included."""
        return 1 + sum(max(size - 1, 0) * abs(stride) for size, stride in zip(self.shape, self.strides, strict=True))

    def described(self, number: int, beyond: int = 0) -> Description:
        """On the first GPU, at a made-up address that is far from those with another number."""
        address = (number << 59) + bytes_of(self.dtype) * (self.offset + beyond)
        return Description(address, list(DTYPES).index(self.dtype), 0, self.shape, self.strides)

    def transposed(self) -> Self:
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)


# From an array's name, layout and number, it makes what stands for the array and for any second.
Place = Callable[[str, Stored, int], tuple[Any, Any]]


def _made_up(name: str, x: Stored, number: int) -> tuple[Description, Description]:
    return x.described(number), x.described(number, x.second or 0)


@dataclass(frozen=True)
class Record:
    """In the record of `quantize`, x is called `a`, and its results are `out` and `a_scale`.

    With a `weight_format`, `b` is the bytes of a packed weight's codes, which are (..., N, bytes).
    """

    function: str
    arrays: tuple[tuple[str, Stored], ...]  # those that it has, by name
    out_dtype: str | None = None
    activation: str = "none"
    block: tuple[int | None, ...] = ()
    backend: str = "any"
    allow_tf32: bool = False
    batch_invariant: bool = False
    sm_limit: int = 0
    weight_format: str | None = None
    group_size: int = 0
    gate: str | None = None  # one of _native.GATINGS
    full_gate: bool = False
    symmetric: bool = False  # b lies in the memory of a, as its transpose

    @classmethod
    def of(cls, function: str, arrays: dict[str, Stored | None], **settings: Any) -> Self:
        return cls(function, tuple((name, x) for name in OPERANDS if (x := arrays.get(name))), **settings)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        _one_of(fields, "format", [FORMAT])
        _check_version(fields)
        gate, packing, function = _gate(fields), _packing(fields), _one_of(fields, "function", _FUNCTIONS)
        choices: dict[str, Sequence[Any]] = dict.fromkeys(("allow_tf32", "batch_invariant"), (False, True))
        choices["backend"] = _native.BACKENDS
        if function != "quantize":
            choices |= {"out_dtype": DTYPE_NAMES, "activation": tuple(ACTIVATION_EFFORTS)}
        settings = {name: _one_of(fields, name, each) for name, each in choices.items()}
        if type(limit := fields["sm_limit"]) is not int or not 0 <= limit <= MOST_MULTIPROCESSORS:
            raise ValueError(f"sm_limit is {limit!r}, but must be a whole number below {MOST_MULTIPROCESSORS + 1}")
        needed = ["a", "out", "a_scale"] if function == "quantize" else ["a", "b"]
        needed += ["offsets"] if function in ("ragged_matmul", "indexed_matmul") else []
        needed += ["scales"] if packing else []
        optional = [name for name in OPERANDS if name in fields and name != "offsets" and function != "quantize"]
        dtypes = dict.fromkeys(PACKED_ARRAYS if packing else (), (*DTYPE_NAMES, "uint8"))
        dtypes |= {"offsets": ("int32", "int64")} if function == "indexed_matmul" else {}
        arrays: dict[str, Any] = {
            name: Stored.from_json(name, fields[name], dtypes.get(name, DTYPE_NAMES)) for name in needed + optional
        }
        for name, x in arrays.items():
            is_pair = name in ("c", "out") if gate.get("gate") == "gradient" else OPERANDS[name].is_of_weight
            if (wanted := bool(gate) and is_pair) != (x.second is not None):
                raise ValueError(f"{name} {'lacks its' if wanted else 'has a'} second, but the call has {1 + wanted}")
        if packing and (not arrays["a"].shape or len(arrays["b"].shape) not in (2, 3)):
            raise ValueError("with a packed weight, a needs a dimension or more, and b two or three")
        if function == "quantize":
            settings["block"] = tuple(fields["block"])
            x, q, scale = arrays.values()
            fits = x.shape and x.shape == q.shape and len(scale.shape) == len(x.shape) and 0 not in x.shape
            if not fits or len(settings["block"]) != 2 or any(each not in BLOCK_EXTENTS for each in settings["block"]):
                raise ValueError("its shapes and its block are not those of a call of quantize")
        settings["symmetric"] = _one_of({"symmetric": False} | fields, "symmetric", (False, True))
        record = cls.of(function, arrays, sm_limit=limit, **settings, **packing, **gate)
        problem = record.problem()  # checks the rest
        if record.symmetric and not getattr(problem, "symmetric", False):
            raise ValueError("it is called symmetric, but is not a bare product of a and its transpose")
        return record

    @property
    def named_arrays(self) -> dict[str, Stored]:
        return dict(self.arrays)

    @property
    def is_indexed(self) -> bool:
        return self.function == "indexed_matmul"

    def call(self, place: Place = _made_up) -> Any:
        """What `_native` takes. By default it can be planned, but not run."""
        arrays, seconds = {}, dict[str, Any]()
        for number, (name, x) in enumerate(self.arrays, 1):
            is_turned = self.is_indexed and not self.weight_format and OPERANDS[name].rows == "k" and len(x.shape) > 1
            memory = 1 if self.symmetric and name == "b" else number  # the first is that of a
            arrays[name], second = place(name, x.transposed() if is_turned else x, memory)
            seconds |= {} if x.second is None else {name: second}
        backend = None if self.backend in ("any", "cpu") else self.backend
        if self.function == "quantize":
            return QuantizeCall(arrays["a"], arrays["out"], arrays["a_scale"], self.block, backend)
        call = Call(
            **arrays,
            out_dtype=self.out_dtype and TORCH_DTYPES[DTYPE_NAMES.index(self.out_dtype)],
            activation=None if self.activation == "none" else self.activation,
            format=self.weight_format,
            group_size=self.group_size,
            in_features=arrays["a"].shape[-1] if self.weight_format else 0,
            options=(backend, self.allow_tf32, self.batch_invariant, self.sm_limit),
            linear=self.is_indexed,
            indexed=self.is_indexed,
        )
        if not self.gate:
            return call
        gate = Gate(Call(**seconds), *_FULL_GATE) if self.full_gate else Gate(Call(**seconds))
        if self.gate == "result_and_slopes":
            *rows, n = _native.result(call)[0] or (1,)
            slopes = Stored.contiguous(str(self.out_dtype), math.prod(rows), 2, n)
            gate = gate._replace(slopes=place("slopes", slopes, len(self.arrays) + 1)[0])
        return call._replace(gate=gate)

    def problem(self) -> Any:
        """Its Problem or Quantization, or None if the result is empty."""
        if self.function == "grouped_matmul":
            listed = _native.listed_signature(self.call())
            return listed and problem_of(listed)
        signature, empty = _native.signature(self.call())
        return None if empty else problem_of(signature)

    @property
    def can_be_timed(self) -> bool:
        """A record does not tell how rows are spread over groups, and a gate's gradient runs only on some devices."""
        return self.function in ("matmul", "indexed_matmul") and self.gate != "gradient"

    def records(self) -> Iterator[Self]:
        yield self


def _is_cut_short(text: str) -> bool:
    """Whether this is the start of a line whose writing failed."""
    return _OPENING.startswith(text[: len(_OPENING)]) and text.count("{") > text.count("}")


def parse_records(lines: Iterable[str], note: Callable[[str], None]) -> list[Record]:
    """A line that is repeated, as by each process of a run, takes no more memory and counts once."""
    records: dict[str, Record] = {}
    for number, line in enumerate(lines, 1):
        try:
            if len(line) > LONGEST_LINE:
                raise ValueError(f"it is longer than {LONGEST_LINE >> 20} MB")
            if (line := line.strip().lstrip("\ufeff")).startswith(("#", "```")):
                note(f"passing over line {number}, a comment: {line[:80]!r}")
            elif line not in records:
                # Another process may have appended its call to a line that was cut short.
                for text in filter(None, re.split(f"(?={re.escape(_OPENING)})", line)):
                    if _is_cut_short(text):
                        note(f"passing over a call on line {number}, which was cut short")
                    elif text not in records:
                        records[text] = Record.from_json(json.loads(text))
                        if not records[text].problem():
                            note(f"passing over line {number}, whose result is empty")
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise ValueError(f"line {number} is not a recorded call: {reason}") from None
    if not records:
        raise ValueError("it has no whole recorded call")
    return list(records.values())
