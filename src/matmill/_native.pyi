"""The native runtime (native/python/module.cpp). A `call` is a tuple from `_calls.parse` or `_quantize.parse`."""

from collections.abc import Callable, Sequence
from typing import Any

DTYPES: dict[str, int]  # bytes per element by name, in the order of their codes
ACTIVATIONS: tuple[str, ...]
BACKENDS: tuple[str, ...]
SCALE_BLOCK: int
OPERATIONS: tuple[str, ...]
ARGUMENTS: tuple[str, ...]
INPUT_SLOTS: int
CPU: int  # the device number of the CPU; a GPU's is its index

class Program:
    """A plan whose kernels are loaded. See native/runtime/program.h."""

    def __init__(self, words: Sequence[int], functions: Sequence[int], /) -> None: ...
    def evaluate(self, call: tuple[Any, ...], workspace: int, /) -> tuple[list[list[int]], bool]:
        """The value of every slot in each launch of this call, and whether a and b changed places. Needs no GPU."""

def connect(
    exchange_api: object,
    dtypes: tuple[Any, ...],
    plain_types: tuple[type, type],
    empty_on_cpu: Callable[..., Any] | None,
    find_program: Callable[[tuple[Any, ...]], Program],
    cpu_threads: Callable[[], int],
    /,
) -> None:
    """Gives the runtime torch's DLPack functions, types and allocator, the planner, and the thread count."""

def connect_shortcut(
    unset: tuple[Any, ...],
    options_for: Callable[[str, Any, tuple[Any, ...]], tuple[Any, ...]],
    mark_written: Callable[[Any], None],
    long_way: Callable[[tuple[Any, ...]], Any],
    /,
) -> None:
    """Gives `product` the options that ask for nothing, what converts any others, and what it does with an `out`."""

def product(arguments: tuple[Any, ...], /) -> Any:
    """Checks and runs a call whose fields are still as the user gave them. Returns `out` or the new result.

    It leaves the call to `long_way(arguments)` unless every argument is plainly in order (native/python/plain.h), the
    result can be written in place, and a GPU's plan is in the cache.
    """

def multiply(call: tuple[Any, ...], allocate: Callable[..., tuple[Any, Any]] | None, forced: Program | None, /) -> Any:
    """Checks and runs the call. Returns None if the result went to `out`, and otherwise the array that holds it.

    `allocate(shape, dtype code)` gives a new array and its tuple. Without it, new arrays are tensors beside `a`.
    """

def multiply_list(
    call: tuple[Any, ...],
    view: Callable[[int, int], Any],
    allocate: Callable[..., tuple[Any, Any]] | None,
    gradients: bool,
    /,
    hand_over: tuple[Callable[..., Program], Callable[..., None]] | None = None,
) -> list[tuple[int, Any]]:
    """As `multiply`, for a call with a tuple of arrays for each. Returns the index and the array of each new result.

    It reads a tensor that is plainly in order by itself, unless that needs a gradient under `gradients`, or there is an
    `allocate`. For any other array, `view(operand, index)` gives what to read, or raises. With `hand_over` nothing is
    launched: for each table, its first function gets the signature, and its second that, the program's values and the
    table's words.
    """

def overlaps_itself(array: tuple[Any, ...], /) -> bool: ...
def quantize(call: tuple[Any, ...], /) -> None:
    """Runs a quantization that is not empty."""

def scale_rule(name: str, operand: tuple[Any, ...], k_is_last: bool, /) -> str:
    """Says what would do as this operand's scale."""

def signature(call: tuple[Any, ...], /) -> tuple[tuple[Any, ...], bool]:
    """Checks the call. Returns what a planner may know of it, and whether the result is empty."""

def listed_signature(call: tuple[Any, ...], /) -> tuple[Any, ...] | None:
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

def read_request(request: bytes, /) -> tuple[tuple[Any, ...], bool]:
    """Its signature, and whether it asks for a fallback."""

def kernel_file(cubin: bytes, name: str, /) -> tuple[str, bytes]:
    """The name and the content of a stored kernel."""

def plan_file(
    request: bytes, gpu: tuple[int, int, int], words: Sequence[int], kernels: Sequence[str], /
) -> tuple[str, bytes]:
    """The same of a stored plan, for a GPU's capability, multiprocessors and shared bytes, and its steps' files."""

CPU_ISAS: tuple[str, ...]  # the instruction sets that this CPU can run; the first is the default

def cpu_plan(call: tuple[Any, ...], /) -> str:
    """The path and the instruction set that this call takes on the CPU."""

def force_cpu(isa: str, main_path: bool, /) -> None:
    """For tests: sets this thread's instruction set, and whether it takes the main path for every shape."""
