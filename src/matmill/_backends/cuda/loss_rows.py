"""The steps of the loss's kernels. _call/loss_rows.py gives their inputs."""

from matmill._backends.cuda.nvrtc import kernel_of
from matmill._plan.machine import Machine
from matmill._plan.operands import bytes_of
from matmill._plan.plan import Step, struct, word32, word64
from matmill._plan.slots import count_of, minimum, numbered

_ROWS = (
    "logits", "pitch", "count", "columns", "targets", "ignored", "first", "classes", "factors", "statistics", "tokens",
)  # fmt: skip
_NUMBERS = ("inner", "outer", "on_target", "on_each", "gain")
_THREADS = 1024  # on a multiprocessor, which is as many as their registers allow
_SET_ASIDE = 2048  # bytes of shared memory for each block: the driver's, and the kernel's sums


def _share(machine: Machine, vectors: int) -> tuple[int, int, int]:
    """The blocks on a multiprocessor, their threads, and the vectors that each holds. Short rows get small blocks."""
    for blocks in (8, 4, 2, 1):
        threads, room = _THREADS // blocks, (machine.shared_bytes // blocks - _SET_ASIDE) // 16
        if vectors <= room:
            return blocks, threads, vectors
    return blocks, threads, room // threads * threads


def cross_entropy(
    machine: Machine, dtype: str, columns: int, capped: bool, smoothed: bool, differentiates: bool, sm_limit: int | None
) -> Step:
    inputs = numbered(len(_ROWS) + len(_NUMBERS))
    rows = dict(zip(_ROWS, inputs, strict=False))
    numbers = dict(zip(_NUMBERS, inputs[len(rows) :], strict=True))
    together, threads, held = _share(machine, -(-bytes_of(dtype, columns) // 16))
    held = held if differentiates else 0
    blocks = sm_limit if sm_limit and sm_limit < machine.multiprocessors else together * machine.multiprocessors
    kernel = kernel_of(
        "cross_entropy", machine, Logit=dtype, CAPPED=capped, SMOOTHED=smoothed, DIFFERENTIATES=differentiates
    )
    arguments = {"rows": struct(64, **rows), "numbers": struct(32, **numbers), "held": word32(held)}
    return kernel.step(
        "reduce rows of logits", (minimum(rows["count"], blocks), 1, 1), threads, arguments, shared_bytes=16 * held
    )


def rescale(machine: Machine, dtype: str) -> Step:
    inputs = dict(zip(("source", "factor", "target", "count"), numbered(4), strict=True))
    kernel = kernel_of("rescale", machine, Out=dtype)
    arguments = {name: word64(value) for name, value in inputs.items()}
    return kernel.step("scale and round", (count_of(inputs["count"], 8 * 256), 1, 1), 256, arguments)
