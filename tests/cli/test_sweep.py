"""The `sweep` suite, and what the benchmark does differently for a long one."""

import hashlib
from collections import Counter

import pytest
import torch

from matmill._cli.bench import measure
from matmill._cli.bench.case import LAYOUTS, Case
from matmill._cli.bench.other_cases import Quantizing
from matmill._cli.bench.report import Report
from matmill._cli.bench.roofline import Roofline
from matmill._cli.bench.suites import SUITES
from matmill._planner import loading
from matmill._tuner import timing


def test_the_draw_never_changes():
    names = "\n".join(map(str, SUITES["sweep"]))
    assert hashlib.sha256(names.encode()).hexdigest()[:16] == "f384f49b412ea2e8"


def test_the_draw_covers_its_ranges():
    cases = SUITES["sweep"]
    assert len(set(cases)) == 200
    assert max(case.bytes for case in cases) <= 2**30
    assert {case.m.bit_length() for case in cases} >= set(range(1, 16))
    layouts = Counter(case.layout for case in cases)
    assert min(layouts[layout] for layout in LAYOUTS) >= 10
    assert sum(case.batch > 1 for case in cases) >= 20
    assert 180 <= sum(case.dtype.endswith("float16") for case in cases) < 200


def test_few_cases_have_the_unaligned_rows_that_slow_the_peer():
    def pitches(case):
        return (case.k if case.layout[0] == "N" else case.m, case.n if case.layout[1] == "N" else case.k, case.n)

    assert 5 <= sum(any(pitch % 8 for pitch in pitches(case)) for case in SUITES["sweep"]) <= 20


def test_only_a_long_suite_reports_the_share_that_keeps_up(tmp_path):
    def result(suite, peer_time):
        peer = ("peer", peer_time, {"peer": peer_time})
        return measure.Result(suite, Case(8, 8, 8), "a GPU", "plain", False, 0, 100, *peer, Roofline(1, 1))

    results = [*(result("long", time) for time in [94] * 4 + [95] * 6 + [120] * 40), result("short", 94)]
    Report(torch.device("cpu"), results, {}).write_markdown(tmp_path / "report.md")
    long, short = (tmp_path / "report.md").read_text(encoding="utf-8").split("## short")
    assert "Median 1.200x; 46 of 50 cases (92.0%) are at 0.95x or better." in long
    assert "or better" not in short


@pytest.mark.gpu
def test_a_long_suite_compiles_ahead_and_takes_fewer_rounds(monkeypatch):
    device, cases = torch.device("cuda", 0), [Case(300, 512, 256, "float16", "TT"), Case(1, 1024, 2048)]
    monkeypatch.setattr(loading, "_functions", {})
    measure.compile_ahead([*cases, Quantizing(256, 256, 0), Case(8, 8, 8, backend="cpu")], device)
    loaded, rounds, compare = set(loading._functions), [], timing.compare
    assert len(loaded) >= 2
    monkeypatch.setattr(Roofline, "measure", lambda *_: None)
    monkeypatch.setattr(timing, "compare", lambda *given, **named: rounds.append(given[3]) or compare(*given, **named))
    for case, length in zip(cases, (1, 200), strict=True):
        measure.measure("own", case, device, length)
    assert (rounds, set(loading._functions)) == ([25, 7], loaded)
