"""How the persistent kernel finishes and stores a tile: the constants of tile_store.cuh."""

from dataclasses import dataclass
from typing import Self

from matmill._backends.hopper.tile_ring import scales_each_column
from matmill._plan.problem import Layout, Problem

_LONG_ACTIVATIONS = ("gelu",)  # those that take many registers


def _read_of(addend: Layout | None, out: Layout) -> str:
    """A `Read` of prelude.cuh."""
    if addend is None:
        return "READ_NOTHING"
    if addend.order == "row_major" and addend.repeats[2]:
        return "READ_SAME_ROWS"
    if addend.order == "row_major" and addend.aligned and addend.itemsize == out.itemsize > 1:
        return "READ_STAGED"
    return "READ_STRIDED"


@dataclass(frozen=True)
class Store:
    by_tma: bool
    by_columns: bool
    c_read: str
    bias_read: str
    rolled: bool  # it loops over the pieces. Unrolled it would be 8% faster on short sums, but spill.
    long: bool  # it leaves no registers for holding a result back
    short: bool  # it fits beside 192 accumulators

    @classmethod
    def of(cls, problem: Problem, swap: bool) -> Self:
        """`problem` is already transposed, if `swap`."""
        out, bias, dense = problem.out, problem.bias, problem.form == "dense"
        # The copy engine stores whole 16 bytes, so it would write past the end of any other row.
        by_tma = out.whole_vectors and out.order == ("column_major" if swap else "row_major") and problem.form != "list"
        by_columns = out.order == "column_major" and (swap or not dense)
        c_read, bias_read = _read_of(problem.c, out), _read_of(bias, out)
        if swap and bias and bias.repeats[3] and problem.epilogue_dtype == "float32":
            bias_read = "READ_SAME_COLUMNS"
        rolled = (
            problem.activation in _LONG_ACTIVATIONS
            or "READ_STRIDED" in (c_read, bias_read)
            or bool(problem.c and problem.activation not in ("none", "relu"))
        )
        scaled = any(
            x and not blocks
            for x, blocks in zip((problem.a_scale, problem.b_scale), problem.scales_blocks, strict=True)
        )
        crowded = bool(bias and (problem.c or scales_each_column(problem) or (scaled and not (by_tma and dense))))
        long = rolled or crowded or problem.form == "list" or (by_columns and not swap)
        short_bias = not bias or (bias_read.startswith("READ_SAME") and bias.itemsize == 2 and by_tma)
        rounds_apart = bool(bias and scaled and problem.batch_invariant)  # it may not fuse the product and the sum
        short = short_bias and not (problem.c or long or rounds_apart)
        return cls(by_tma, by_columns, c_read, bias_read, rolled, long, short)

    def constants(self) -> dict[str, int | str]:
        reads = {"C_READ": self.c_read, "BIAS_READ": self.bias_read}
        return {"TMA_STORE": self.by_tma, "OUT_BY_COLUMNS": self.by_columns, "ROLLED": self.rolled, **reads}
