"""Plans for `quantize`."""

from matmill._backends.cuda.builder import Operand
from matmill._backends.cuda.nvrtc import Kernel, constants
from matmill._plan.plan import Argument, Plan, Step, words64
from matmill._plan.problem import PHASES, SCALE_BLOCK, Machine, Quantization, ceil_div
from matmill._plan.slots import INNER, MATRICES, OUTER, M, N, Value, count_of

_RUN, _MOST_RUNS, _MOST_THREADS = 8, 4, 1024  # of quantize_rows.cu


def build(problem: Quantization, machine: Machine) -> Plan:
    x, q = Operand("x", problem.x, M, N, *MATRICES["a"]), Operand("q", problem.q, M, N, *MATRICES["out"])
    scales, grain = Operand("scale", problem.q, M, N, *MATRICES["a_scale"]), problem.scale
    turns = problem.x.order == "column_major" and problem.m > 1  # the kernels read along rows
    if turns:
        x, q, scales, grain = x.transposed(), q.transposed(), scales.transposed(), grain.transposed()

    def arguments(rows: Value, columns: Value) -> tuple[Argument, ...]:
        return x.argument(), q.argument(), scales.argument(), words64(OUTER, INNER, rows, columns, 0)

    def kernel(name: str, **choices: int) -> Kernel:
        wide = x.layout.aligned and x.layout.order == "row_major"
        return Kernel(
            name, machine.capability, (constants(In=x.layout.dtype, Out=q.layout.dtype, WIDE=wide, **choices),)
        )

    within_rows = problem.is_by_rows or (problem.scale.rows, problem.scale.columns) == ("element", "block")
    if within_rows and not turns and SCALE_BLOCK < problem.n <= _RUN * _MOST_RUNS * _MOST_THREADS:
        few = problem.batch[0] * problem.batch[1] * problem.m <= machine.multiprocessors  # so only latency counts
        threads = min(_MOST_THREADS, 32 * ceil_div(problem.n, 32 * _RUN * (1 if few else _MOST_RUNS)))
        step = Step(
            "quantize rows",
            kernel("quantize_rows", IN_BLOCKS=not problem.is_by_rows),
            (M * OUTER * INNER, 1, 1),
            threads,
            arguments(M, N),
        )
        return Plan("hopper", str(problem), "rows", (step,))

    def tiles(phase: str) -> Step:
        by_row, by_column = grain.rows == "element", grain.columns == "element"
        code = kernel("quantize_tiles", BY_ROW=by_row, BY_COLUMN=by_column, TURNS=turns, PHASE=PHASES.index(phase))
        rows, columns = (  # of the tiles that share a scale, one clears it
            1 if phase == "clear" and extent == "whole" else size
            for size, extent in ((x.rows, grain.rows), (x.columns, grain.columns))
        )
        blocks = count_of(rows, SCALE_BLOCK) * count_of(columns, SCALE_BLOCK) * OUTER * INNER
        return Step(phase, code, (blocks, 1, 1), 256, arguments(rows, columns))

    return Plan("hopper", str(problem), "tiles", tuple(map(tiles, problem.phases(SCALE_BLOCK, SCALE_BLOCK))))
