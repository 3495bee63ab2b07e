"""Generates wgmma.h. The instruction names every register of its accumulators, which no template can do."""

from collections.abc import Sequence
from dataclasses import dataclass

from matmill._plan.operands import DTYPES

_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "int8": "s8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float32": "tf32",  # it is read as it is stored, so the tensor cores truncate it
}


@dataclass(frozen=True)
class Wgmma:
    """Adds a @ b to the accumulators, or sets them to it, for 64 rows and 32 bytes of K in shared memory."""

    a_dtype: str
    b_dtype: str
    a_k_major: bool = True
    b_k_major: bool = True

    def _instruction(self, accumulators: range, a: str, b: str, accumulate: str) -> str:
        """`accumulators` are numbers of the statement's operands."""
        depth, whole = 256 // DTYPES[self.a_dtype].bits, DTYPES[self.a_dtype].is_integer
        types = f"{'s32' if whole else 'f32'}.{_TYPES[self.a_dtype]}.{_TYPES[self.b_dtype]}"
        signs = "" if whole else ", 1, 1"
        orders = [self.b_k_major] if a.startswith("{") else [self.a_k_major, self.b_k_major]  # registers have none
        transpositions = "".join(f", {int(not k_major)}" for k_major in orders) if depth == 16 else ""
        operands = f"{{{', '.join(f'%{i}' for i in accumulators)}}}, {a}, {b}, {accumulate}{signs}{transpositions}"
        return f"wgmma.mma_async.sync.aligned.m64n{2 * len(accumulators)}k{depth}.{types} {operands};"

    def _header(self, head: str, lines: list[str], accumulators: list[str], inputs: list[str]) -> tuple[str, str]:
        """The operands are `accumulators`, `accumulate`, which `lines` know as p, and `inputs`."""
        opening = f"{{ .reg .pred p; setp.ne.b32 p, %{len(accumulators)}, 0;"
        text = "\n".join(f'    "{line}"' for line in (opening, *lines, "}"))
        outputs = ", ".join(f'"+{"r" if self.a_dtype == "int8" else "f"}"({each})' for each in accumulators)
        statement = f'asm volatile(\n{text}\n    : {outputs}\n    : "r"(accumulate), {", ".join(inputs)} : "memory");'
        return "wgmma.h", f"{head} {{\n  {statement}\n}}\n"

    def single(self, width: int) -> tuple[str, str]:
        """wgmma(), which is one instruction."""
        count = width // 2
        return self._header(
            f"DEVICE void wgmma(Dot (&accumulators)[{count}], u64 a, u64 b, int accumulate)",
            [self._instruction(range(count), f"%{count + 1}", f"%{count + 2}", "p")],
            [f"accumulators[{i}]" for i in range(count)],
            ['"l"(a)', '"l"(b)'],
        )

    def from_registers(self, width: int) -> tuple[str, str]:
        """wgmma(), which is one instruction whose a is in registers."""
        count = width // 2
        a = f"{{{', '.join(f'%{count + i}' for i in range(1, 5))}}}"
        return self._header(
            f"DEVICE void wgmma(Dot (&accumulators)[{count}], const u32 (&a)[4], u64 b, int accumulate)",
            [self._instruction(range(count), a, f"%{count + 5}", "p")],
            [f"accumulators[{i}]" for i in range(count)],
            [*(f'"r"(a[{i}])' for i in range(4)), '"l"(b)'],
        )

    def stage(self, widths: Sequence[int], slabs: int) -> tuple[str, str]:
        """start_stage(), which starts one group: the four quarters of a stage, for `slabs` of 64 rows.

        Its operands are each an `Operand` of tile_multiply.cuh. An instruction has one width, so it holds several, and
        jumps to the narrowest of `widths` that covers `octets` of 8 columns. The planner can thus narrow tiles to fill
        the last wave, without another kernel. The same choice in C++ would double the time to compile.
        """
        count = widths[-1] // 2
        a, a_high, a_quarter, b, b_high, b_quarter, slab_apart, octets = (f"%{slabs * count + i}" for i in range(1, 9))
        table = [f"WIDTH_{min(width for width in widths if width >= n)}" for n in range(0, widths[-1] + 1, 8)]
        jump = f"TABLE: .branchtargets {', '.join(table)}; brx.idx.uni {octets}, TABLE;"
        lines = [".reg .b32 low; .reg .b64 a, b;", jump if len(widths) > 1 else ""]
        for width in widths:
            lines.append(f"WIDTH_{width}: wgmma.fence.sync.aligned;")
            for k in range(4):
                lines.append(f"add.u32 low, {b}, {k} * {b_quarter}; mov.b64 b, {{low, {b_high}}};")
                for slab in range(slabs):
                    offset = f"{k} * {a_quarter} + {slab} * {slab_apart}"
                    lines.append(f"add.u32 low, {a}, {offset}; mov.b64 a, {{low, {a_high}}};")
                    accumulators = range(slab * count, slab * count + width // 2)
                    lines.append(self._instruction(accumulators, "a", "b", "1" if k else "p"))
            lines.append("wgmma.commit_group.sync.aligned; bra.uni DONE;")
        operands = [f'"r"({x}.low), "n"({x.upper()}::HIGH), "n"({x.upper()}::QUARTER)' for x in "ab"]
        return self._header(
            "template <class A, class B>\n"
            f"DEVICE void start_stage(Dot (&accumulators)[{slabs}][{count}], A a, B b, int accumulate, int octets = 0)",
            [*lines, "DONE:"],
            [f"accumulators[{slab}][{i}]" for slab in range(slabs) for i in range(count)],
            [*operands, '"n"(A::SLAB)', '"r"(octets)'],
        )
