"""Fits the Hopper cost model to measurements, and tells how far its choices are from the best.

    python tools/calibrate.py measure all.json                                       # on the GPU
    python tools/calibrate.py measure large.json --seed 3 --count 350 --least-mb 30
    python tools/calibrate.py measure models.json --seed 5 --models
    python tools/calibrate.py fit all.json large.json models.json                    # anywhere; needs SciPy
    python tools/calibrate.py compare                                                # on the GPU

The problems are random, so no benchmark's shape is favoured. `fit` prints the values for `costs.Constants`.
"""

import functools
import itertools
import json
import math
import random
import statistics
import tempfile
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import typer

import matmill
from matmill import _cache, _native
from matmill._backends.hopper import costs, planner
from matmill._call import arguments
from matmill._cli.bench.suites import SUITES
from matmill._cli.bench.sweep import sweep
from matmill._cli.shapes.case import LAYOUTS, Case
from matmill._plan.plan import Plan
from matmill._plan.problem import Machine, Problem
from matmill._planner import ranking
from matmill._tuner import timing, tuner

_GPU = torch.device("cuda", 0)
_LONG_US = 80
_FILLER_BYTES_PER_US = 10**6  # reading and writing them takes 0.7 of the product's time, as in a training step

app = typer.Typer(add_completion=False, help=__doc__)


def random_case(rng: random.Random) -> Case:
    """From the ranges that models use: decoding, prefill, training, batches of heads or experts, and thin sums."""

    def between(low: int, high: int, multiple: int = 1) -> int:
        return max(1, round(math.exp(rng.uniform(math.log(low), math.log(high))) / multiple)) * multiple

    def width(low: int, high: int) -> int:
        return between(low, high, rng.choices((1, 8, 64, 256, 1024), (1, 1, 3, 6, 5))[0] if low >= 256 else 8)

    kind = rng.choices(("decode", "large", "batch", "experts", "thin", "wide type"), (8, 8, 1.5, 4, 1.5, 1))[0]
    layout = rng.choices(LAYOUTS, (3, 8, 1.5, 0.5))[0]
    if kind == "decode":
        case = Case(between(1, 256), width(768, 32768), width(512, 16384), layout=layout)
    elif kind == "large":
        case = Case(between(128, 8192, rng.choice((1, 8, 256))), width(256, 16384), width(256, 8192), layout=layout)
    elif kind == "batch":
        case = Case(between(1, 1024), width(32, 1024), width(32, 1024), layout=layout, batch=between(2, 256))
    elif kind == "experts":
        case = Case(between(1, 2048, rng.choice((1, 8, 32))), width(768, 8192), width(512, 8192), batch=between(4, 32))
    elif kind == "thin":
        case = Case(between(1, 1024), between(1, 512), width(16, 131072), layout=layout)
    else:
        case = Case(
            between(1, 8),
            width(256, 8192),
            width(256, 8192),
            rng.choice(("float32", "float32", "float64", "int32", "int8")),
            layout,
        )
    if kind != "wide type" and rng.random() < 0.5:
        dtype, scales = rng.choice([("int8", "rows")] * 2 + [("float8_e4m3fn", "rows"), ("float8_e4m3fn", "blocks")])
        case = replace(case, dtype=dtype, scales=scales, layout=case.layout if rng.random() < 0.2 else "NT")
    if case.operations > 6e11 or case.bytes > 6e8:
        return random_case(rng)
    return replace(case, fused=case.batch == 1 and kind != "wide type" and rng.random() < 0.12)


def random_cases(seed: int, count: int, least_mb: int = 0) -> list[Case]:
    rng = random.Random(seed)
    cases = (random_case(rng) for _ in itertools.count())
    return list(itertools.islice((case for case in cases if case.bytes >= least_mb * 1e6), count))


def _contenders(case: Case, machine: Machine) -> tuple[tuple[Any, ...], list[Plan]]:
    a, b, keywords = case.make_inputs(_GPU)
    signature = _native.signature(arguments.parse(a, b, **keywords)[1])[0]
    problem = Problem.from_signature(signature)
    guesses = {each: planner.microseconds(each, problem, machine) for each in planner.candidates(problem, machine)}
    ranked = sorted(guesses, key=guesses.__getitem__)[:28]
    return signature, [
        planner.build(each, problem, machine) for each in ranked if guesses[each] < 2 * guesses[ranked[0]]
    ]


def _times(plans: list[Plan], calls: list[arguments.Call]) -> dict[Plan, float]:
    """Long products run into the power limit in a loop, but less so in a model, where other plans win. Both count."""
    in_loop = tuner.measure(plans, calls, rounds=5, sample_us=300)
    if (least := min(in_loop.values())) < _LONG_US:
        return in_loop
    filler = torch.zeros(int(least * _FILLER_BYTES_PER_US) // 4, device=_GPU)

    def after_filler(program: _native.Program | None, call: arguments.Call) -> None:
        filler.neg_()
        if program:
            _native.multiply(call, None, program)

    programs = {plan: None if plan is None else ranking.load(plan, 0) for plan in (*plans, None)}
    runs = {plan: functools.partial(after_filler, program) for plan, program in programs.items()}
    times = timing.compare(runs, calls[:4], _GPU, rounds=7, sample_us=2000)
    return {plan: math.sqrt(in_loop[plan] * (times[plan] - times[None])) for plan in plans}


@app.command()
def measure(path: Path, seed: int = 1, count: int = 600, least_mb: int = 0, models: bool = False) -> None:
    """Times every candidate that the model puts within twice the time of its favourite.

    With --models, the problems are drawn like those of the `sweep` suite, whose own seed is 0.
    """
    cases = [x for x in sweep(seed, count) if x.dtype != "float32"] if models else random_cases(seed, count, least_mb)
    machine, records = ranking.machine_of(0), []
    work = [(case, *_contenders(case, machine)) for case in cases]
    ranking.load_kernels((plan for _, _, plans in work for plan in plans), 0)
    for case, signature, plans in work:
        times = _times(plans, tuner.rehearsals(*case.make_inputs(_GPU)))
        named = {plan._configuration: round(time, 3) for plan, time in times.items()}
        records.append({"case": str(case), "signature": signature, "times": named})
        path.write_text(json.dumps({"machine": astuple(machine), "records": records}))


class Sample:
    """One problem's measured candidates."""

    def __init__(self, record: dict[str, Any], machine: Machine) -> None:
        problem = Problem.from_signature(record["signature"])
        self.case, self.machine, self.sides = record["case"], machine, (problem, problem.transposed())
        self.candidates = [each for each in planner.candidates(problem, machine) if str(each) in record["times"]]
        self.logs = np.log([record["times"][str(each)] for each in self.candidates])
        self.losses = self.logs - self.logs.min()

    def guesses(self, fit: costs.Constants) -> Any:
        return np.log([costs.microseconds(x, self.sides[x.swap], self.machine, fit) for x in self.candidates])

    def residuals(self, fit: costs.Constants) -> Any:
        """Errors of order count for more than errors of scale, and those among the best most of all."""
        guesses = self.guesses(fit)
        errors, weights = guesses - self.logs, 1 / (1 + 8 * self.losses)
        common = np.average(errors, weights=weights)
        chances = np.exp((guesses.min() - guesses) / 0.02)
        return np.append((errors - common) * weights, [0.5 * common, 4 * np.average(self.losses, weights=chances)])


def load_samples(paths: list[Path]) -> list[Sample]:
    documents = [json.loads(path.read_text()) for path in paths]
    return [Sample(record, Machine(*each["machine"])) for each in documents for record in each["records"]]


@app.command()
def fit(paths: list[Path], steps: int = 15) -> None:
    """Prints fitted constants, and the loss of the model's choices before and after."""
    from scipy.optimize import least_squares

    samples, start = load_samples(paths), np.log(astuple(costs.FITTED))

    def residuals(logs: Any) -> Any:
        constants = costs.Constants(*np.exp(logs).tolist())
        return np.concatenate([*(sample.residuals(constants) for sample in samples), 0.1 * (logs - start)])

    solution = least_squares(residuals, start, loss="soft_l1", f_scale=0.1, max_nfev=steps, diff_step=1e-4)
    fitted = costs.Constants(*(float(f"{value:.3g}") for value in np.exp(solution.x)))
    print(json.dumps(asdict(fitted)))
    for name, constants in (("before", costs.FITTED), ("after", fitted)):
        losses = [sample.losses[sample.guesses(constants).argmin()] for sample in samples]
        print(f"{name}: {math.expm1(np.mean(losses)):.2%} slower than the best, in geometric mean")


@app.command()
def compare(seed: int = 2, count: int = 80, suites: bool = True) -> None:
    """Tunes the suites and random problems into a scratch cache, then times each default plan beside the tuned one."""
    groups = {
        "suites": [
            case for suite in ("dense", "gemv", "decode", "odd", "fused", "int8", "fp8") for case in SUITES[suite]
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
                times = tuner.measure([default, tuned], tuner.rehearsals(a, b, keywords), rounds=9, sample_us=1000)
            ratios.append(times[default] / times[tuned])
            print(f"{ratios[-1]:.3f} {case}: {default._configuration} against {tuned._configuration}")
        print(f"{name}: default over tuned {statistics.geometric_mean(ratios):.3f}, at worst {max(ratios):.2f}")


if __name__ == "__main__":
    app()
