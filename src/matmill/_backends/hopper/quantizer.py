"""Plans for `quantize`."""

from dataclasses import replace

from matmill._backends.hopper.compiler import Kernel, constants
from matmill._backends.hopper.steps import Operand
from matmill._plan import Plan, Step, words32, words64
from matmill._problem import PHASES, SCALE_BLOCK, Machine, Quantization, ceil_div
from matmill._slots import INNER, MATRICES, OUTER, M, N, count_of

_RUN, _MOST_RUNS, _MOST_THREADS = 8, 4, 1024  # of quantize_rows.cu


def build(problem: Quantization, machine: Machine) -> Plan:
    x, q = Operand("x", problem.x, M, N, *MATRICES["a"]), Operand("q", problem.q, M, N, *MATRICES["out"])
    scales, grain = Operand("scale", problem.q, M, N, *MATRICES["a_scale"]), problem.scale
    turns = problem.x.order == "column_major" and problem.m > 1  # the kernels read along rows
    if turns:
        x, q, scales, grain = x.transposed(), q.transposed(), scales.transposed(), grain.transposed()
    arguments = (x.argument(), q.argument(), scales.argument(), words64(OUTER, INNER, x.rows, x.columns, 0))

    def kernel(name: str, **choices: bool) -> Kernel:
        wide = x.layout.aligned and x.layout.order == "row_major"
        return Kernel(
            name, machine.capability, (constants(In=x.layout.dtype, Out=q.layout.dtype, WIDE=wide, **choices),)
        )

    within_rows = problem.is_by_rows or (problem.scale.rows, problem.scale.columns) == ("element", "block")
    if within_rows and not turns and SCALE_BLOCK < problem.n <= _RUN * _MOST_RUNS * _MOST_THREADS:
        few = problem.batch[0] * problem.batch[1] * problem.m <= machine.multiprocessors  # so only latency counts
        threads = min(_MOST_THREADS, 32 * ceil_div(problem.n, 32 * _RUN * (1 if few else _MOST_RUNS)))
        step = Step(
            "quantise rows",
            kernel("quantize_rows", IN_BLOCKS=not problem.is_by_rows),
            (M * OUTER * INNER, 1, 1),
            threads,
            arguments,
        )
        return Plan("hopper", str(problem), "rows", (step,))

    tiles = kernel("quantize_tiles", BY_ROW=grain.rows == "element", BY_COLUMN=grain.columns == "element", TURNS=turns)
    step = Step("", tiles, (count_of(M, SCALE_BLOCK) * count_of(N, SCALE_BLOCK) * OUTER * INNER, 1, 1), 256, ())
    steps = (
        replace(step, purpose=phase, arguments=(*arguments, words32(PHASES.index(phase))))
        for phase in problem.phases(SCALE_BLOCK, SCALE_BLOCK)
    )
    return Plan("hopper", str(problem), "tiles", tuple(steps))
