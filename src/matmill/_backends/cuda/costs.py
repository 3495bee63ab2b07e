"""What every cost model shares. A model gives about the microseconds of a plan whose operands are outside the L2 cache.

Only the order of the candidates matters. tools/calibrate.py fits the constants to measurements on random problems.
"""

import functools
from dataclasses import dataclass
from typing import Any, Self

from matmill._plan.machine import Chip, Machine
from matmill._plan.problem import Layout, Problem


@functools.lru_cache(maxsize=64)
def _fitted(cls: type, chip: Chip) -> Any:
    return cls(**chip.fitted.get(cls.__name__, {}))


@dataclass(frozen=True)
class Costs:
    """The fitted constants of one model, which a chip's file has under the name of the class.

    A name that ends in `_us` is in microseconds, and the others are ratios unless they say otherwise. A new model gives
    its fields defaults until it has been fitted.
    """

    @classmethod
    def on(cls, machine: Machine) -> Self:
        return _fitted(cls, machine.chip)  # type: ignore[no-any-return, arg-type]


@dataclass(frozen=True)
class MemoryCosts(Costs):
    """Of the memory, and of the kernels that only copy or add."""

    efficiency: float  # The share of the nominal bandwidth that can be had.
    copy_launch_us: float  # The least time of a copy.
    copy_strided: float  # How many times slower a copy is if neither its rows nor its columns are contiguous.
    reduce_launch_us: float  # The least time of adding up partial sums.
    reduce_each_us: float  # What each slice of K adds to that.


def smooth_max(sharpness: float, *times: float) -> float:
    """Times that overlap cost a little more than the longest. The sharper this norm, the less."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))


def transfer_us(size: float, machine: Machine) -> float:
    return size / (machine.bandwidth * MemoryCosts.on(machine).efficiency) * 1e6


def factor_bytes(problem: Problem, x: Layout, length: int) -> float:
    """Of a factor with `length` rows or columns across K."""
    return problem.distinct(x) * length * problem.k * x.bits / 8


def result_bytes(problem: Problem) -> float:
    return problem.batches * problem.m * problem.n * problem.out.bits / 8


def least_traffic(problem: Problem) -> float:
    """The bytes that must pass through memory."""
    results = result_bytes(problem) * (2 if problem.c else 1)
    return factor_bytes(problem, problem.a, problem.m) + factor_bytes(problem, problem.b, problem.n) + results


def copy_us(problem: Problem, x: Layout, length: int, machine: Machine) -> float:
    fit = MemoryCosts.on(machine)
    size = 2 * factor_bytes(problem, x, length) * (fit.copy_strided if x.order == "strided" else 1)
    return fit.copy_launch_us + transfer_us(size, machine)


def mirror_us(problem: Problem, machine: Machine) -> float:
    return MemoryCosts.on(machine).copy_launch_us + transfer_us(result_bytes(problem), machine)


def reduce_us(problem: Problem, partials: int, machine: Machine) -> float:
    if partials == 1:
        return 0
    fit, size = MemoryCosts.on(machine), 8 * problem.batches * problem.m * problem.n * partials
    return fit.reduce_launch_us + fit.reduce_each_us * partials + transfer_us(size, machine)
