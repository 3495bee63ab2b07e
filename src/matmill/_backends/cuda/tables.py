"""The steps that come before a grouped product, and leave the tables of tables.cuh in the workspace."""

from matmill._backends.cuda.builder import Builder
from matmill._backends.cuda.nvrtc import Kernel, constants
from matmill._plan.plan import Argument, Step, words32, words64
from matmill._plan.slots import ENTRIES, INNER, MATRICES, OUTER, TILES, K, M, N, Value, count_of

# A launch copies all of its parameters, so a short list gets a kernel with few. Those of the second need CUDA 12.1.
_PIECE_WORDS = (448, 2048)
_STRIP_BYTES, _MAP_BYTES = 16, 128


def upload(
    builder: Builder, tile: tuple[int, int], models: tuple[Argument, Argument] | None = None
) -> tuple[Value, Value, Value]:
    """Adds the steps for a list. Returns the addresses of its entries, their owners and any copies of `models`."""
    problem = builder.problem
    entries = builder.reserve(ENTRIES * (8 * problem.entry_words) + 4 * TILES)
    owners = entries + ENTRIES * (8 * problem.entry_words)
    maps = builder.reserve(ENTRIES * (2 * _MAP_BYTES)) if models else 0
    unused = words64(*[0] * (_MAP_BYTES // 8))
    arguments = (words64(entries), words64(owners), *map(words32, tile), words64(maps), *(models or (unused, unused)))
    for words in _PIECE_WORDS:
        header = constants(In=problem.a.dtype, PIECE_WORDS=words, ENTRY_WORDS=problem.entry_words, MAPS=bool(models))
        kernel, purpose = Kernel("list_upload", builder.machine.capability, (header,)), f"send up to {words} words"
        builder.steps.append(Step(purpose, kernel, (words // 64, 1, 1), 128, (Argument("table", (words,)), *arguments)))
    builder.tile = tile
    return entries, owners, maps


def _strips(builder: Builder, height: int, alignment: int) -> tuple[Value, Value]:
    """Adds the step for a ragged product. Returns the address of its strips, and the most rows of tiles."""
    problem, by_rows = builder.problem, builder.problem.form == "ragged_rows"
    rows = count_of(M, height) + 2 * INNER if by_rows else count_of(M, height) * INNER
    strips = builder.reserve((1 + (rows if by_rows else INNER)) * _STRIP_BYTES)
    header = constants(Out=problem.out.dtype, FORM=problem.form.upper())
    matrices = (words64(*MATRICES["offsets"]), builder.out.argument(), words64(OUTER, INNER, M, N, K))
    builder.steps.append(
        Step(
            "find the groups' tiles" + ", and zero the rows past them" * by_rows,
            Kernel("ragged_prepare", builder.machine.capability, (header,)),
            (builder.machine.multiprocessors if by_rows else 1, 1, 1),
            256,
            (*matrices, words64(strips), words32(height), words32(alignment)),
        )
    )
    return strips, rows


def prepare(
    builder: Builder, tile: tuple[int, int], alignment: int = 1, models: tuple[Argument, Argument] | None = None
) -> tuple[Argument, Value, Value]:
    """Adds the steps that the problem's form needs. Returns a `Tables`, the most tiles, and the address of any maps."""
    if builder.problem.form == "dense":
        return words64(0, 0, 0, 0), count_of(M, tile[0]) * count_of(N, tile[1]) * OUTER * INNER, 0
    if builder.problem.form == "list":
        entries, owners, maps = upload(builder, tile, models)
        return words64(0, entries, owners, TILES), TILES, maps
    strips, rows = _strips(builder, tile[0], alignment)
    tiles = rows * count_of(N, tile[1])
    return words64(strips, 0, 0, tiles), tiles, 0
