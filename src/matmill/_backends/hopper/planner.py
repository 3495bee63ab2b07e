"""Lists the legal plans of a problem, prices them, and picks. All of it is arithmetic that needs no GPU."""

from matmill._backends.cuda.builder import Builder
from matmill._backends.cuda.plain import Plain
from matmill._backends.hopper import copy_first, costs, gemv, tile_persistent, tile_split
from matmill._backends.hopper.costs import Configuration
from matmill._backends.hopper.tile_persistent import Persistent
from matmill._backends.hopper.tile_split import Split
from matmill._plan.plan import Plan
from matmill._plan.problem import Machine, Problem

CAPABILITY = 90
_EXTRA_KERNEL = 1.05  # what keeps the model, but not the tuner, from compiling a kernel for a slight gain


def _all_candidates(problem: Problem, machine: Machine) -> list[Configuration]:
    found: list[Configuration] = [Plain()]
    if machine.capability != CAPABILITY or not problem.typical().k:
        return found
    if problem.form != "dense":
        return found + list(tile_persistent.grouped_candidates(problem, machine))
    for swap, oriented in ((False, problem), (True, problem.transposed())):
        for family in (gemv, tile_split, tile_persistent):
            found += family.candidates(oriented, machine, swap)
    return found


def _keeps_to_limit(each: Configuration, problem: Problem) -> bool:
    """The other two kernels loop over their tiles, in as many blocks as they are given."""
    if isinstance(each, Split | gemv.Stream):
        return each.blocks(problem.transposed() if each.swap else problem) <= problem.sm_limit
    return not isinstance(each, Persistent) or each.sharers <= problem.sm_limit


def _sums_in_one_run(each: Configuration) -> bool:
    """The tensor cores give such a sum the same bits in every shape of tile, swapped or not."""
    return isinstance(each, Persistent) or (isinstance(each, Split) and each.slices.count == 1)


def candidates(problem: Problem, machine: Machine) -> list[Configuration]:
    """Each has its own `str()`, which is the name that tuning files store."""
    found = _all_candidates(problem, machine)
    if problem.sm_limit:
        found = [each for each in found if _keeps_to_limit(each, problem)]
    if problem.batch_invariant and problem.sum_dtype != "int32":  # whole numbers add up alike in any order
        # Whether the tile kernels take these depends on their sizes or their strides.
        on_tiles = problem.form != "list" and (problem.out.itemsize <= 4 or not problem.sm_limit)
        found = [each for each in found if on_tiles and _sums_in_one_run(each)] or [Plain()]
    if copy_first.may_pay(problem):
        of_copy = candidates(copy_first.after_copy(problem), machine)
        found += [copy_first.Packed(each) for each in of_copy if isinstance(each, Persistent | Split)]
    return found


def microseconds(configuration: Configuration, problem: Problem, machine: Machine) -> float:
    problem = problem.typical().transposed() if configuration.swap else problem.typical()
    gains_little = isinstance(configuration, Persistent) and configuration.shape.gains_little(problem)
    return costs.microseconds(configuration, problem, machine) * (_EXTRA_KERNEL if gains_little else 1)


def build(configuration: Configuration, problem: Problem, machine: Machine) -> Plan:
    builder = Builder(problem, machine, configuration.swap)
    configuration.add_steps(builder)
    return builder.plan("hopper", problem, configuration)
