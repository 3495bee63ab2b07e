"""The native runtime (native/python/module.cpp). A `call` is one of the two records of _call/call.py."""

from collections.abc import Callable, Sequence
from typing import Any

# _plan/operands.py gives names to the fields of these.
OPERANDS: list[tuple[str, str, str, str, str, str]]
DTYPES: dict[str, tuple[int, bool, float]]
ACTIVATIONS: dict[str, str]
FORMATS: dict[str, tuple[str, str | None, bool, bool, tuple[int | None, ...]]]
CODE_VALUES: dict[str, tuple[float, ...]]
ARRAY_DTYPES: int  # the first so many types are those of ordinary operands
BACKENDS: tuple[str, ...]
GATINGS: tuple[str, ...]
FORMS: tuple[str, ...]
OPERATIONS: tuple[str, ...]
ARGUMENTS: tuple[str, ...]
SCALE_BLOCK: int
CPU: int  # the device number of the CPU; a GPU's is its index

class Program:
    """A plan whose kernels are loaded. See native/runtime/program.h."""

    def __init__(self, words: Sequence[int], functions: Sequence[int], /) -> None: ...
    def launch(self, device: int, inputs: tuple[int, ...], /) -> None:
        """Enqueues it on the current stream, with these as its first inputs."""
    def evaluate(self, call: tuple[Any, ...], workspace: int, /) -> tuple[list[list[int]], bool]:
        """The value of every slot in each launch of either kind of call, and whether a and b changed places."""

def connect(hooks: object, /) -> None:
    """Gives the runtime the Python objects that it needs. _call/runtime.py lists them."""

def inspect(arrays: tuple[Any, ...], /) -> int:
    """The `Finding` of native/python/arrays.h, for some arrays or those of a call."""

def connect_known_tensors(offsets: tuple[int, int] | None, /) -> None:
    """See native/python/known_tensors.h. With None, every tensor is read through DLPack."""

def mark_written(tensors: tuple[Any, ...], /) -> None:
    """Moves their version counters on."""

def with_tuples(call: tuple[Any, ...], /) -> Any:
    """The call with a tuple in place of each of its lists, or None unless they are plain ones of one length."""

def call_of_operator(places: dict[str, int], arguments: tuple[Any, ...], keywords: dict[str, Any], /) -> Any:
    """The Call that an operator's arguments make. See native/python/reader.h."""

def multiply(call: tuple[Any, ...], forced: Program | None, /) -> Any:
    """Checks and runs a Call. Returns `out` or the new result, or NotImplemented if Triton's launcher must."""

def multiply_list(
    call: tuple[Any, ...], view: Callable[..., Any], gradients: bool, may_keep: bool, launcher: object, /
) -> Any:
    """As `multiply`, for a call with a tuple of arrays for each. Returns the index and the array of each new result.

    `view(call, code, index)` gives what to read, or raises, for an array that is not an ordinary tensor, or needs a
    gradient under `gradients`. With a `launcher` (see _call/triton_launcher.py) it is asked about every array.
    With `may_keep`, its tables may outlive the call: see native/python/repeated_lists.h.
    """

def kept_lists() -> int: ...

class PreparedList:
    def run(self) -> int | None:
        """Returns the stream, or 0 on the CPU; or None, with nothing written, if a word that it watches has changed."""

    def tables(self) -> list[Any]:
        """The tensors that hold them on the GPU."""

def prepare_list(call: tuple[Any, ...], view: Callable[..., Any], watched: list[int], /) -> Any:
    """Checks a call of `multiply_list` with `out`, and enqueues the upload of its tables. Returns a PreparedList.

    It returns None if the call needs temporaries, and NotImplemented, unchecked, if Triton's launcher must run it.
    `watched` has the addresses of words. The caller keeps those alive, and all that the call reads and writes.
    """

def overlaps_itself(array: tuple[Any, ...], /) -> bool: ...
def quantize(call: tuple[Any, ...], /) -> bool:
    """Runs a QuantizeCall that is not empty. Returns False to leave it to Triton's launcher."""

def quantize_both(first: tuple[Any, ...], second: tuple[Any, ...], /) -> None:
    """Runs two QuantizeCalls on the CPU, of a matrix and of its transpose, in blocks of at most 128 x 128."""

def dequantize(call: tuple[Any, ...], /) -> bool:
    """Writes the packed weight of a call of `linear` to its x, which has the same shape, on an NVIDIA GPU."""

def quantize_ordinary(x: Any, dtype: Any, block: Any, /) -> tuple[Any, Any] | None:
    """A new q and scale, if `x` is an ordinary tensor and nothing is wrong with the arguments."""

def quantize_and_multiply(call: tuple[Any, ...], /) -> Any:
    """The result of a Call of _ops/quantized_linear.py, or None if anything about it is out of the ordinary."""

def scale_rule(name: str, operand: tuple[Any, ...], k_is_last: bool, /) -> str:
    """Says what would do as this operand's scale."""

def signature(call: tuple[Any, ...], /) -> tuple[dict[str, Any], bool]:
    """Checks either kind of call. Returns what a planner may know of it, and whether the result is empty."""

def listed_signature(call: tuple[Any, ...], /) -> dict[str, Any] | None:
    """The signature of a list that has only this call, or None if the result is empty."""

def result(call: tuple[Any, ...], /) -> tuple[tuple[int, ...], int, bool]:
    """Checks the call. Returns the result's shape and dtype code, and whether it can be written straight to `out`."""

def top_of_range(size: int, /) -> int:
    """The largest M, N or K that shares a plan with `size`."""

def forget_programs() -> None: ...
def cached_programs() -> int: ...
def gpu_count() -> int: ...
def gpu_properties(device: int, /) -> tuple[str, int, int, int, int, float]:
    """The name, compute capability, multiprocessors, bytes of shared memory and of L2, and nominal bytes a second."""

def load_kernel(device: int, cubin: bytes, name: str, /) -> int: ...
def requests(call: tuple[Any, ...], /) -> list[bytes]:
    """For each stored plan that the C library needs for this call on a GPU. See native/runtime/stored_plan.h."""

def read_request(request: bytes, /) -> tuple[dict[str, Any], bool, int]:
    """Its signature, whether it asks for a fallback, and the version of the format that it asks for."""

def kernel_file(cubin: bytes, name: str, /) -> tuple[str, bytes]:
    """The name and the content of a stored kernel."""

def plan_file(
    request: bytes, gpu: tuple[int, int, int], words: Sequence[int], kernels: Sequence[str], /
) -> tuple[str, bytes]:
    """The same of a stored plan, for a GPU's capability, multiprocessors and shared bytes, and its steps' files."""

CPU_ISAS: tuple[str, ...]  # the instruction sets that this CPU can run; the first is the default

def cpu_plan(call: tuple[Any, ...], /) -> str:
    """The path and the instruction set that this call takes on the CPU."""

def route(ids: Any, offsets: Any, places: Any, /) -> None:
    """This and the next three write, on the CPU, the results of their namesakes in _call/expert_rows.py."""

def gather(x: Any, places: Any, rows: Any, /) -> None: ...
def combine(rows: Any, ids: Any, out: Any, weights: Any, experts: int | None, /) -> None: ...
def through_gate(changes: Any, h: Any, slopes: Any, weights: Any, places: Any, out: Any, dots: Any, /) -> None: ...
def reduce_logits(
    logits: Any,
    targets: Any,
    statistics: Any,
    ignored: int,
    first: int,
    is_capped: bool,
    numbers: tuple[float, float, float, float, float],
    factors: Any,
    gradient: Any,
    /,
) -> None: ...
def count_targets(targets: Any, ignored: int, classes: int, /) -> int:
    """How many are not ignored, or -1 if one of those is no class."""

def add_losses(statistics: Any, count: int, total: Any, /) -> None: ...
def rescale(sums: Any, factor: float, out: Any, /) -> None: ...
def swap_nibbles(pairs: Any, codes: Any, /) -> None:
    """This and the next two rewrite a checkpoint's codes. See native/cpu/foreign_codes.h."""

def transpose_words(words: Any, codes: Any, /) -> None: ...
def transpose_nibbles(words: Any, codes: Any, /) -> None: ...
def force_cpu(isa: str, main_path: bool, /) -> None:
    """For tests: sets this thread's instruction set, and whether it takes the main path for every shape."""
