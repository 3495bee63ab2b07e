"""Lists the legal configurations of a problem. It needs no GPU."""

from matmill._backends.cuda.family import Family
from matmill._backends.cuda.packed_rows import PackedRows
from matmill._backends.cuda.plain import Plain
from matmill._backends.hopper.copy_first import CopyFirst
from matmill._backends.hopper.gemv import Gemv
from matmill._backends.hopper.mma_tile import MmaTile
from matmill._backends.hopper.packed_tile import PackedTile
from matmill._backends.hopper.sliced import Sliced
from matmill._backends.hopper.tile_float32 import Float32
from matmill._backends.hopper.tile_persistent import Persistent
from matmill._backends.hopper.tile_split import Split
from matmill._backends.hopper.unaligned import Unaligned
from matmill._plan.machine import Machine
from matmill._plan.problem import Problem

FAMILIES: list[type[Family]] = [
    Plain,
    Gemv,
    Split,
    Persistent,
    Sliced,
    CopyFirst,
    Float32,
    MmaTile,
    Unaligned,
    PackedRows,
    PackedTile,
]


def candidates(problem: Problem, machine: Machine) -> list[Family]:
    # A product without terms has only its epilogue.
    families: list[type[Family]] = FAMILIES if problem.typical().k else [Plain]
    if problem.gate and problem.gate.gating == "gradient":
        families = [Persistent]
    found = [each for family in families for each in family.candidates(problem, machine)]
    if problem.sm_limit:
        found = [each for each in found if each.least_blocks(each.oriented(problem)) <= problem.sm_limit]
    if problem.batch_invariant and problem.accumulator_dtype != "int32":  # whole numbers add up alike in any order
        # Whether the tile kernels take these depends on their sizes or their strides.
        on_tiles = problem.form != "list" and (problem.out.bits <= 32 or not problem.sm_limit)
        found = [each for each in found if on_tiles and each.accumulates_in_order()]
        return found or list(Plain.candidates(problem, machine))
    return found
