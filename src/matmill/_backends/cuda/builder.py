"""What the kernel families share in building a plan: operands, the workspace, padding copies and split-K."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from matmill import _native
from matmill._backends.cuda.nvrtc import Kernel, constants
from matmill._plan.plan import Argument, Plan, Step, words32, words64
from matmill._plan.problem import SCALE_BLOCK, Layout, Machine, Problem, Scale
from matmill._plan.slots import ALPHA, BETA, INNER, MATRICES, OUTER, WORKSPACE, K, M, N, Value, count_of

MOST_GRID_X = 2**31 - 1
MOST_GRID_YZ = 65535
_RESULTS = OUTER * INNER * M * N
_COPY_THREADS, _COPY_UNROLL = 256, 4  # of copy.cuh
_ELEMENTS = {1: "unsigned char", 2: "u16", 4: "u32", 8: "u64"}


@dataclass(frozen=True)
class Operand:
    """A batch of matrices at launch time. Strides count elements."""

    name: str
    layout: Layout
    rows: Value
    columns: Value
    data: Value
    outer: Value
    inner: Value
    row: Value
    column: Value

    def transposed(self) -> Self:
        swapped = replace(self, rows=self.columns, columns=self.rows, row=self.column, column=self.row)
        return replace(swapped, layout=self.layout.transposed())

    @property
    def batch(self) -> tuple[Value, Value]:
        """The batch sizes, with 1 where the operand is broadcast."""
        return 1 if self.layout.repeats[0] else OUTER, 1 if self.layout.repeats[1] else INNER

    def argument(self) -> Argument:
        """A `Matrix` of prelude.cuh."""
        return words64(self.data, self.outer, self.inner, self.row, self.column)


@dataclass(frozen=True)
class Slices:
    """How K is split: among the blocks of a cluster, and then among clusters, through the workspace."""

    cluster: int = 1
    clusters: int = 1

    @property
    def count(self) -> int:
        return self.cluster * self.clusters

    def of(self, steps: Value) -> tuple[Value, Value]:
        """A `Slicing` of split.cuh."""
        each = steps // self.count
        return each, steps - each * self.count

    def __str__(self) -> str:
        return "" if self.count == 1 else f"-split{self.cluster}" + (f"x{self.clusters}" if self.clusters > 1 else "")


def ways_to_slice(tiles: int, most_slices: int, most_blocks: int) -> Iterator[Slices]:
    """Clusters of up to 8 blocks, and several clusters only where those would leave most of the GPU idle."""
    yield Slices()
    most = min(most_slices, most_blocks // tiles)
    yield from (Slices(cluster) for cluster in (2, 3, 4, 6, 8) if cluster <= most)
    yield from (Slices(2, clusters) for clusters in (4, 8, 16, 32, 64, 128, 256) if 2 * clusters <= most)


def _shift(scale: Scale | None) -> int:
    """From the number of a row to that of its scale."""
    return SCALE_BLOCK.bit_length() - 1 if scale and scale.rows == "block" else 0


class Builder:
    """Collects the steps of one plan, and the workspace that they need. With `swap`, all is transposed."""

    def __init__(self, problem: Problem, machine: Machine, swap: bool) -> None:
        self.problem, self.machine = problem.transposed() if swap else problem, machine
        self.steps: list[Step] = []
        self.workspace_bytes: Value = 0
        self.tile = (1, 1)  # of a list
        a = Operand("a", problem.a, M, K, *MATRICES["a"])
        b = Operand("b", problem.b, K, N, *MATRICES["b"])
        c, bias, out = (Operand(name, problem.out, M, N, *MATRICES[name]) for name in ("c", "bias", "out"))
        a_scale, b_scale = (Operand(name, problem.out, M, N, *MATRICES[name]) for name in ("a_scale", "b_scale"))
        scales = [
            (*a_scale.argument().values, _shift(problem.a_scale)),
            (*b_scale.transposed().argument().values, _shift(problem.transposed().a_scale)),
        ]
        if swap:
            a, b, c, bias, out = (x.transposed() for x in (b, a, c, bias, out))
            scales.reverse()
        self.a, self.b, self.out = a, b, out
        matrices = (word for x in (c, bias, out) for word in x.argument().values)
        sizes = (OUTER, INNER, out.rows, out.columns, K)
        self.result = words64(*sizes, *matrices, ALPHA, BETA, *scales[0], *scales[1])  # of epilogue.cuh

    def kernel(self, name: str, *headers: tuple[str, str], **choices: int | str) -> Kernel:
        """A kernel with the problem's types and epilogue."""
        problem = self.problem
        a_scale, b_scale = (
            "SCALES_BLOCKS" if blocks else "SCALES_SUM" if scale else "UNSCALED"
            for scale, blocks in zip((problem.a_scale, problem.b_scale), problem.scales_blocks, strict=True)
        )
        header = constants(
            In=problem.a.dtype,
            InB=problem.b.dtype,
            Sum=problem.sum_dtype,
            Real=problem.epilogue_dtype,
            Out=problem.out.dtype,
            CElement=(problem.c or problem.out).dtype,
            BiasElement=(problem.bias or problem.out).dtype,
            HAS_C=problem.c is not None,
            HAS_BIAS=problem.bias is not None,
            ACTIVATION=problem.activation.upper(),
            FORM=problem.form.upper(),
            A_SCALE=a_scale,
            B_SCALE=b_scale,
            BATCH_INVARIANT=problem.batch_invariant,
            **choices,
        )
        return Kernel(name, self.machine.capability, (header, *headers))

    def plan(self, backend: str, subject: Problem, configuration: object) -> Plan:
        steps = tuple(self.steps)
        return Plan(backend, f"sizes up to {subject}", str(configuration), steps, self.workspace_bytes, _tile=self.tile)

    def reserve(self, size: Value) -> Value:
        """The address of `size` more bytes of workspace."""
        address = WORKSPACE + self.workspace_bytes
        self.workspace_bytes += count_of(size, 256) * 256
        return address

    def padded(self, x: Operand, length: int) -> Operand:
        """Adds a step that copies `x`, whose rows have up to `length` elements, into aligned rows."""
        itemsize, (outer, inner) = x.layout.itemsize, x.batch
        vector = 16 // itemsize
        unit = 8 * vector if length >= 32 * vector else vector  # the copy engine is fastest on whole cache lines
        pitch = count_of(x.columns, unit) * unit
        matrix = x.rows * pitch
        outer_repeats, inner_repeats = x.layout.repeats[:2]
        copy = replace(
            x,
            layout=Layout(x.layout.dtype, "row_major", True, True, False, (outer_repeats, inner_repeats, False, False)),
            data=self.reserve(matrix * inner * outer * itemsize),
            outer=0 if outer_repeats else matrix * inner,
            inner=0 if inner_repeats else matrix,
            row=pitch,
            column=1,
        )
        are_weights = self.problem.form == "ragged_rows" and x.name == "b" and not inner_repeats
        offsets = words64(*MATRICES["offsets"]) if are_weights else words64(*[0] * 5)
        arguments = (x.argument(), copy.argument(), words64(outer, inner, x.rows, x.columns, 0), offsets)
        element, purpose = _ELEMENTS[itemsize], f"copy {x.name} to aligned memory"
        if x.layout.order == "column_major":
            columns = max(64, 8 * vector)
            rows = _COPY_THREADS * _COPY_UNROLL * vector // columns
            name, purpose = "transpose", f"{purpose}, transposed"
            choices = constants(Element=element, ROWS=rows, COLUMNS=columns)
            blocks = count_of(x.rows, rows) * count_of(x.columns, columns) * outer * inner
        else:
            name, choices = "pad", constants(Element=element)
            blocks = count_of(count_of(x.rows, _COPY_UNROLL) * (pitch // vector) * outer * inner, _COPY_THREADS)
        kernel = Kernel(name, self.machine.capability, (choices,))
        self.steps.append(Step(purpose, kernel, (blocks, 1, 1), _COPY_THREADS, arguments))
        return copy

    def add_sliced(self, step: Step, slices: Slices) -> None:
        """Adds a step that slices K, with the `Partials` of split.cuh as its last argument, and what must follow."""
        if slices.count > 1:
            step = replace(
                step, purpose=f"{step.purpose}, with K in {slices.count} slices", cluster=(1, slices.cluster)
            )
        if slices.clusters == 1:
            self.steps.append(replace(step, arguments=(*step.arguments, words64(*[0] * 6))))
            return
        data = self.reserve_partials(slices.clusters)
        partials = words64(data, INNER * M * N, M * N, self.out.columns, 1, _RESULTS)
        self.steps.append(replace(step, arguments=(*step.arguments, partials)))
        self.add_up(data, slices.clusters)

    def reserve_partials(self, count: int) -> Value:
        return self.reserve(_RESULTS * (count * _native.DTYPES[self.problem.sum_dtype]))

    def add_up(self, partials: Value, count: int) -> None:
        """Adds the step that finishes the sums of `count` slices."""
        arguments, grid = (words64(partials), self.result, words32(count)), (count_of(_RESULTS, 128), 1, 1)
        self.steps.append(Step(f"add up {count} partial sums", self.kernel("reduce"), grid, 128, arguments))
