"""Fits the cost models to measurements, and tells how far their choices are from the best.

    python tools/calibrate.py measure FILE                                       # on the GPU; each appends to FILE
    python tools/calibrate.py measure FILE --seed 3 --count 350 --least-mb 30
    python tools/calibrate.py measure FILE --seed 5 --models
    python tools/calibrate.py measure FILE --seed 7 --count 150 --long-sums
    python tools/calibrate.py measure FILE --seed 9 --count 40 --ragged
    python tools/calibrate.py measure FILE --count 250 --packed
    python tools/calibrate.py fit                                                # anywhere; needs SciPy
    python tools/calibrate.py compare                                            # on the GPU

Each file in src/matmill/_plan/chips names its files of measurements, and one set of constants is fitted to them all.
The first line of each describes a GPU, and each other a problem and its plans' microseconds.
"""

import copy
import functools
import itertools
import json
import math
import random
import statistics
import tempfile
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import typer
from random_cases import random_cases, random_long_sum, random_packed_case, random_ragged_case

import matmill
from matmill import _api, _cache, _native
from matmill._backends.cuda.costs import Costs
from matmill._backends.cuda.packed_ring import RingCosts
from matmill._backends.hopper import planner
from matmill._backends.hopper.sliced import Sliced
from matmill._call import runtime
from matmill._call.arguments import described
from matmill._call.call import Call
from matmill._cli.bench.case import Case
from matmill._cli.bench.grouped_cases import Experts
from matmill._cli.bench.packed_case import Packed
from matmill._cli.bench.suites import SUITES
from matmill._cli.bench.sweep import sweep
from matmill._options import passed
from matmill._plan.machine import CHIPS, FALLBACK_CHIP, Machine, chip_named
from matmill._plan.plan import Plan
from matmill._plan.problem import problem_of
from matmill._planner import loading
from matmill._tuner import timing, tuner

ROOT = Path(__file__).parents[1]
FORMAT = {"format": "matmill-measurements", "version": 1}
_GPU = torch.device("cuda", 0)
_LONG_US = 80
_FILLER_BYTES_PER_US = 10**6  # reading and writing them takes 0.7 of the product's time, as in a training step
_ROTATION_BYTES = 5 * 10**8
_NUDGE = 1e-4
# The models and constants that a fit leaves alone. docs/architecture.md says where they come from.
_KEPT = {"PlainCosts", "Float32Costs", "MmaCosts", "UnalignedCosts", "CopyFirstCosts", "empty_box"}
_KEPT |= {"drift", "lone_triangle", "mma_columns", "narrow_energy", "narrow_ragged", "pingpong_writes"}
_KINDS = {"format": Packed, "part": Experts}  # by the field that tells a stored case of that class

Constants = dict[tuple[str, str], Any]  # by the names of a class of `Costs` and of its field

app = typer.Typer(add_completion=False, help=__doc__)


def _call(case: Case, device: torch.device) -> Call:
    a, b, keywords = case.make_inputs(device)
    if isinstance(case, Experts):
        return Call(a, b, **keywords, options=passed())
    return _api._call_of_matmul("tune", a, b, keywords)


def _problem(case: Case) -> Any:
    """It needs no GPU."""
    call = _call(case, torch.device("meta"))
    return problem_of(_native.signature(described(call))[0])


def _rehearsals(case: Case) -> list[Call]:
    """Fewer than the tuner takes, as there are hundreds of problems."""
    call = _call(case, _GPU)
    with patch.object(timing, "rotation", lambda size, _: min(max(2, _ROTATION_BYTES // size), 32)):
        return tuner.rehearsals(call)


def _contenders(case: Case, machine: Machine) -> list[Plan]:
    problem = _problem(case)
    prices = {each: each.price(problem, machine) for each in planner.candidates(problem, machine)}
    ranked = sorted(prices, key=prices.__getitem__)
    surplus = [each for each in ranked if isinstance(each, Sliced)][12:]  # or they would crowd all others out
    ranked = [each for each in ranked if each not in surplus][:28]
    return [each.plan(problem, machine) for each in ranked if prices[each] < 1.6 * prices[ranked[0]]]


def _times(plans: list[Plan], calls: list[Call]) -> dict[Plan, float]:
    """Long products run into the power limit in a loop, but less so in a model, where other plans win. Both count."""
    in_loop = tuner.measure(plans, calls, rounds=5, sample_us=300)
    if (least := min(in_loop.values())) < _LONG_US:
        return in_loop
    filler = torch.zeros(int(least * _FILLER_BYTES_PER_US) // 4, device=_GPU)

    def after_filler(program: _native.Program | None, call: Call) -> None:
        filler.neg_()
        if program:
            runtime.multiply(call, program)

    programs = {plan: None if plan is None else loading.load(plan, 0) for plan in (*plans, None)}
    runs = {plan: functools.partial(after_filler, program) for plan, program in programs.items()}
    times = timing.compare(runs, calls[:4], _GPU, rounds=5, sample_us=1000)
    return {plan: math.sqrt(in_loop[plan] * (times[plan] - times[None])) for plan in plans}


@app.command()
def measure(
    path: Path,
    seed: int = 1,
    count: int = 600,
    least_mb: int = 0,
    models: bool = False,
    packed: bool = False,
    long_sums: bool = False,
    ragged: bool = False,
) -> None:
    """Times every candidate that the model puts within 1.6 times the time of its favourite.

    With --models, the problems are drawn like those of the `sweep` suite, whose own seed is 0. With --packed,
    they have packed weights, with --long-sums few tiles and a long K, and with --ragged groups of rows.
    """
    if packed or long_sums or ragged:
        rng = random.Random(seed)
        draw = random_packed_case if packed else random_ragged_case if ragged else random_long_sum
        cases = [draw(rng) for _ in range(count)]
    elif models:
        cases = [x for x in sweep(seed, count) if x.dtype != "float32"]
    else:
        cases = random_cases(seed, count, least_mb)
    machine = loading.machine_of(0)
    work = [(case, _contenders(case, machine)) for case in cases]
    loading.load_kernels((plan for _, plans in work for plan in plans), 0)
    with path.open("a", buffering=1) as file:
        if not file.tell():
            gpu = {field.name: getattr(machine, field.name) for field in fields(machine) if field.init}
            print(json.dumps(FORMAT | {"gpu": gpu}), file=file)
        for case, plans in work:
            times = {plan._configuration: round(time, 2) for plan, time in _times(plans, _rehearsals(case)).items()}
            stored = {field.name: x for field in fields(case) if (x := getattr(case, field.name)) != field.default}
            stored |= {name: getattr(case, name) for name, kind in _KINDS.items() if isinstance(case, kind)}
            print(json.dumps({"case": stored, "times": times}, separators=(",", ":")), file=file)


class Sample:
    """One problem's measured candidates."""

    def __init__(self, record: dict[str, Any], machine: Machine) -> None:
        self.machine, self.is_packed = machine, "format" in record["case"]
        kind = next((kind for name, kind in _KINDS.items() if name in record["case"]), Case)
        problem, times = _problem(kind(**record["case"])), record["times"]
        self.sides = {False: problem.typical(), True: problem.typical().transposed()}
        self.candidates = [each for each in planner.candidates(problem, machine) if str(each) in times]
        self.logs = np.log([times[str(each)] for each in self.candidates])
        self.losses = self.logs - self.logs.min()

    def guesses(self, machine: Machine) -> Any:
        """If its constants are arrays, each of their elements gives a column."""
        return np.log(np.broadcast_arrays(*(x.microseconds(self.sides[x.swap], machine) for x in self.candidates)))

    def residuals(self, machine: Machine, columns: int) -> Any:
        """Errors of order count for more than errors of scale, and those among the best most of all."""
        guesses = np.broadcast_to(self.guesses(machine).T, (columns, len(self.logs))).T
        errors, weights = guesses - self.logs[:, None], 1 / (1 + 8 * self.losses)
        common = np.average(errors, 0, weights)
        chances = np.exp((guesses.min(0) - guesses) / 0.02)
        return np.vstack(
            [(errors - common) * weights[:, None], 0.5 * common, 4 * self.losses @ chances / chances.sum(0)]
        )


def load_samples(path: str) -> list[Sample]:
    head, *records = map(json.loads, (ROOT / path).read_text().splitlines())
    if {name: head.get(name) for name in FORMAT} != FORMAT:
        raise SystemExit(f"{path} does not begin with {json.dumps(FORMAT)}")
    machine = Machine(**head["gpu"])
    return [Sample(record, machine) for record in records]


def _with_constants(machine: Machine, values: Constants) -> Machine:
    fitted = copy.deepcopy(machine.chip.fitted)
    for (model, name), value in values.items():
        fitted.setdefault(model, {})[name] = value
    changed = copy.copy(machine)
    vars(changed)["chip"] = replace(machine.chip, fitted=fitted)
    return changed


def losses(samples: list[Sample], values: Constants | None = None) -> Any:
    """For each problem of one file, the logarithm of the chosen plan's time over the best one's."""
    machine = _with_constants(samples[0].machine, values or {})
    return np.array([sample.losses[sample.guesses(machine).argmin()] for sample in samples])


def _fitted(files: list[list[Sample]], values: Constants, steps: int) -> Constants:
    from scipy.optimize import least_squares

    start = np.log(list(values.values()))

    def residuals(logs: Any) -> Any:
        """For each column of logarithms of the constants. One pass through the models takes them all."""
        found = [0.1 * (logs - start[:, None])]
        for samples in files:
            machine = _with_constants(samples[0].machine, dict(zip(values, np.exp(logs), strict=True)))
            found += [sample.residuals(machine, logs.shape[1]) for sample in samples]
        return np.vstack(found)

    def slopes(logs: Any) -> Any:
        found = residuals(logs[:, None] + _NUDGE * np.eye(len(logs), len(logs) + 1))
        return (found[:, :-1] - found[:, -1:]) / _NUDGE

    solution = least_squares(
        lambda logs: residuals(logs[:, None])[:, 0], start, slopes, loss="soft_l1", f_scale=0.1, max_nfev=steps
    )
    return {key: float(f"{value:.3g}") for key, value in zip(values, np.exp(solution.x), strict=True)}


@app.command()
def fit(steps: int = 15, packed: bool = False) -> None:
    """Prints the `fitted` of the H100's file, unless --steps is 0, and what the choices lose to the best plans.

    The models of packed weights are fitted apart from the others, with --packed.
    """
    paths = [path for chip in sorted(CHIPS.glob("*.json")) for path in chip_named(chip.stem).measurements]
    files = {path: samples for path in paths if (samples := load_samples(path))[0].is_packed == packed}
    machine = replace(next(iter(files.values()))[0].machine, name=FALLBACK_CHIP)
    models = [x for x in Costs.__subclasses__() if issubclass(x, RingCosts) == packed]
    trials = {"before": {(x.__name__, name): value for x in models for name, value in asdict(x.on(machine)).items()}}
    if steps:
        free = {key: value for key, value in trials["before"].items() if _KEPT.isdisjoint(key)}
        trials["after"] = _fitted(list(files.values()), free, steps)
        print(json.dumps(_with_constants(machine, trials["after"]).chip.fitted, indent=2))
    for (name, values), (path, samples) in itertools.product(trials.items(), files.items()):
        found = losses(samples, values)
        over = f"{(found > math.log(1.1)).sum()} of {len(found)} problems lose over 10%"
        print(f"{name}, {path}: {math.expm1(found.mean()):.2%} slower than the best, in geometric mean; {over}")


@app.command()
def compare(seed: int = 2, count: int = 80, suites: bool = True) -> None:
    """Tunes the suites and random problems into a scratch cache, then times each default plan beside the tuned one."""
    groups = {
        "suites": [
            case
            for suite in ("dense", "gemv", "decode", "odd", "fused", "int8", "fp8")
            for case in SUITES[suite]
            if type(case) is Case
        ],
        "random": random_cases(seed, count),
    }
    if not suites:
        del groups["suites"]
    for name, cases in groups.items():
        ratios = []
        for case in cases:
            with tempfile.TemporaryDirectory() as folder, patch.object(_cache, "tuning_folder", lambda: Path(folder)):
                a, b, keywords = case.make_inputs(_GPU)
                default, tuned = matmill.explain(a, b, **keywords), matmill.tune(a, b, **keywords)
                if default._configuration == tuned._configuration:
                    ratios.append(1.0)
                    continue
                times = tuner.measure([default, tuned], _rehearsals(case), rounds=9, sample_us=1000)
            ratios.append(times[default] / times[tuned])
            print(f"{ratios[-1]:.3f} {case}: {default._configuration} against {tuned._configuration}")
        print(f"{name}: default over tuned {statistics.geometric_mean(ratios):.3f}, at worst {max(ratios):.2f}")


if __name__ == "__main__":
    app()
