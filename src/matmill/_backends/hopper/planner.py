"""Lists the legal plans of a problem, prices them, and picks. All of it is arithmetic that needs no GPU."""

from matmill._backends.hopper import costs, stream, tile
from matmill._backends.hopper.costs import Configuration
from matmill._backends.hopper.plain import Plain
from matmill._backends.hopper.steps import Builder
from matmill._plan import Plan
from matmill._problem import Machine, Problem

CAPABILITY = 90


def candidates(problem: Problem, machine: Machine) -> list[Configuration]:
    """Each has its own `str()`, which is the name that tuning files store."""
    found: list[Configuration] = [Plain()]
    if machine.capability != CAPABILITY or not problem.typical().k:
        return found
    if problem.form != "dense":
        return found + list(tile.grouped_candidates(problem))
    for swap, oriented in ((False, problem), (True, problem.transposed())):
        found += stream.candidates(oriented, machine, swap)
        found += tile.candidates(oriented, machine, swap)
    return found


def microseconds(configuration: Configuration, problem: Problem, machine: Machine) -> float:
    problem = problem.typical()
    return costs.microseconds(configuration, problem.transposed() if configuration.swap else problem, machine)


def build(configuration: Configuration, problem: Problem, machine: Machine) -> Plan:
    builder = Builder(problem, machine, configuration.swap)
    configuration.add_steps(builder)
    return builder.plan("hopper", problem, configuration)
