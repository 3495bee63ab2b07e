"""Shows a benchmark's results: on the terminal, and as results.json, report.md and speedups.png."""

import datetime
import importlib.metadata
import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from matmill._cli.bench import packed_means, packed_peers
from matmill._cli.bench.layer_case import AGAINST, NO_PEER, Layer, lacks_liger
from matmill._cli.bench.measure import LONG_SUITE, Result, device_name
from matmill._cli.bench.packed_case import Packed
from matmill._cli.terminal import Failures

FORMAT, VERSION = "matmill-results", 1
_HEADINGS = ("case", "µs", "TFLOPS", "TB/s", "peer µs", "ratio", "roofline", "peer")
_LEVEL = 0.95  # a ratio that counts as keeping up with the peer
_FAR = 1.1  # the share of a roofline beyond which it says little about other cases; a GPU's own noise stays below
_LEGEND = "A ratio is the peer's time over matmill's. Under roofline is the share of it that matmill reached."
_MEANS = "The geometric mean of the ratios to each peer, and in brackets the lowest"
_NO_HUMMING = "Humming is not among the peers, as it is not installed: pip install humming-kernels"
_NO_LIGER = "Liger is not among the peers, as it is not installed: pip install liger-kernel"
_BEATEN = (
    "A roofline that a case has beaten by far is no ceiling, so its other shares are marked with a ?. Either the "
    "device was busy while it was measured, or the data fit in a cache, or the peer is slow in that type."
)


def version() -> str:
    try:
        return importlib.metadata.version("matmill")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _figure(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    if not value:
        return "0"
    return f"{value:.{next((places for places in range(6) if value >= 10 ** (2 - places)), 6)}f}"


def _peers(result: Result) -> str:
    """Its name, or for several each one's ratio, the fastest first."""
    ranked = sorted(result.peers, key=result.peers.__getitem__)
    each = (f"{name} {result.peers[name] / result.microseconds:.2f}x" for name in ranked)
    text = ", ".join(each) if len(ranked) > 1 else result.peer
    if result.functions_microseconds:
        text += f"; {NO_PEER} {_figure(result.functions_microseconds)} µs"
    if result.peak_bytes:
        text += "; peak MB: " + ", ".join(f"{name} {peak / 1e6:.0f}" for name, peak in result.peak_bytes.items())
    return text


def line(result: Result) -> str:
    """For a case that has just finished."""
    peers = _peers(result) if len(result.peers) > 1 else f"{result.ratio:.2f}x {_peers(result)}"
    return f"{result.case}: {_figure(result.microseconds)} µs; {peers}"


def _terminal_table(title: str, columns: Iterable[Column], rows: Iterable[list[str]]) -> Table:
    table = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for row in rows:
        table.add_row(*row)
    return table


def _markdown_table(rows: Iterable[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in rows]


def _summary(results: list[Result]) -> str:
    ratios = [result.ratio for result in results]
    text = f"Geometric mean {statistics.geometric_mean(ratios):.3f}x, lowest {min(ratios):.3f}x."
    if len(results) >= LONG_SUITE:
        level = sum(ratio >= _LEVEL for ratio in ratios)
        text += f" Median {statistics.median(ratios):.3f}x; {level} of {len(ratios)} cases"
        text += f" ({level / len(ratios):.1%}) are at {_LEVEL}x or better."
    if len(names := dict.fromkeys(name for result in results for name in result.peers)) > 1:
        for name in names:
            each = [x.peers[name] / x.microseconds for x in results if name in x.peers]
            text += f" Against {name}: {statistics.geometric_mean(each):.2f}x, lowest {min(each):.2f}x."
    if errors := [x.rms_error / x.peer_rms_error for x in results if x.rms_error and x.peer_rms_error]:
        text += f" The RMS error is {min(errors):.4f} to {max(errors):.4f} times the peer's."
    return text


def _ceilings(device: str, results: list[Result]) -> str:
    rooflines = {"TF32" if x.case.allow_tf32 else x.case.dtype: x.roofline for x in results if x.device == device}
    peaks = ", ".join(f"{_figure(each.peak_tflops)} TFLOPS in {dtype}" for dtype, each in rooflines.items())
    return f"Roofline of {device}: {_figure(next(iter(rooflines.values())).bandwidth_tbs)} TB/s; {peaks}."


@dataclass(frozen=True)
class Report:
    device: torch.device
    results: list[Result]
    host_microseconds: dict[str, float]
    planned: int = 0  # the number of cases that were asked for
    failures: Failures = field(default_factory=Failures)

    def _unfinished(self) -> int:
        return max(self.planned - len(self.results), 0)

    def _is_beaten(self, result: Result) -> bool:
        """Whether any case ran far faster than this one's roofline, which is then no ceiling."""
        return any(x.roofline == result.roofline and x.roofline_share > _FAR for x in self.results)

    def _lacks_humming(self) -> bool:
        on_gpu = any(isinstance(x.case, Packed) and x.case.backend != "cpu" for x in self.results)
        return on_gpu and self.device.type == "cuda" and not packed_peers.has_humming()

    def _layer_notes(self) -> list[str]:
        layers = [x.case for x in self.results if isinstance(x.case, Layer)]
        names = dict.fromkeys(name for layer in layers for name in layer.names() if name in AGAINST)
        notes = ["; ".join(f"'{name}' is {AGAINST[name]}" for name in names) + "."] if names else []
        wanted = any("liger" in layer.against and "liger" in layer.ways() for layer in layers)
        return notes + ([_NO_LIGER] if wanted and lacks_liger() else [])

    def _cells(self, result: Result) -> list[str]:
        figures = map(_figure, (result.microseconds, result.tflops, result.tbs, result.peer_microseconds))
        name = f"{result.case} (tuned)" if result.tuned else str(result.case)
        share = f"{result.roofline_share:.0%}{'?' if self._is_beaten(result) else ''}"
        share = "beaten" if result.roofline_share > 1 else share
        return [name, *figures, f"{result.ratio:.2f}x", share, _peers(result)]

    def _suites(self) -> dict[str, list[Result]]:
        return {x.suite: [y for y in self.results if y.suite == x.suite] for x in self.results}

    def _environment(self) -> dict[str, str | None]:
        return {
            "date": datetime.date.today().isoformat(),
            "device": device_name(self.device),
            "matmill": version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
        }

    def _notes(self) -> list[str]:
        host = ", ".join(f"{name} {time:.1f} µs" for name, time in self.host_microseconds.items())
        tuned = any(result.tuned for result in self.results)
        but = ", but for those marked as tuned" if tuned else ""
        return [
            *([f"{self._unfinished()} of {self.planned} cases did not finish."] if self._unfinished() else []),
            *(f"{failure}." for failure in self.failures),
            f"Every result shown passed its check. Plans are the default ones{but}.",
            _LEGEND,
            *([_NO_HUMMING] if self._lacks_humming() else []),
            *self._layer_notes(),
            *([_BEATEN] if any(map(self._is_beaten, self.results)) else []),
            *(_ceilings(device, self.results) for device in dict.fromkeys(x.device for x in self.results)),
            f"Host time of a small eager call: {host}.",
        ]

    def show(self, console: Console) -> None:
        for suite, results in self._suites().items():
            columns = [Column(x, justify="right", no_wrap=True) for x in _HEADINGS[1:-1]]
            columns = [Column(_HEADINGS[0], overflow="fold"), *columns, Column(_HEADINGS[-1], overflow="fold")]
            table = _terminal_table(f"{suite}, on {results[0].device}", columns, map(self._cells, results))
            console.print(table, _summary(results), sep="", end="\n\n")
            if means := packed_means.table(results):
                console.print(_terminal_table(_MEANS, (Column(x, justify="right") for x in means[0]), means[1:]), "")
        console.print("\n".join(self._notes()))

    def write_json(self, path: Path) -> None:
        results = [
            asdict(x)
            | {"ratio": x.ratio, "tflops": x.tflops, "tbs": x.tbs, "roofline_share": x.roofline_share}
            | {"roofline_beaten": self._is_beaten(x)}
            for x in self.results
        ]
        document: dict[str, object] = {"format": FORMAT, "version": VERSION, "environment": self._environment()}
        document |= {"host_microseconds": self.host_microseconds, "results": results}
        document |= {"unfinished": self._unfinished(), "failures": self.failures}
        path.write_text(json.dumps(document, indent=2))

    def write_markdown(self, path: Path) -> None:
        lines = ["# matmill bench", "", *(f"- {name}: {value}" for name, value in self._environment().items() if value)]
        for suite, results in self._suites().items():
            rows = [[*_HEADINGS, "plan"], ["---", *["--:"] * 6, "---", "---"]]
            rows += ([*self._cells(x), x.plan] for x in results)
            lines += ["", f"## {suite}, on {results[0].device}", "", *_markdown_table(rows), "", _summary(results)]
            if means := packed_means.table(results):
                lines += ["", f"{_MEANS}:", "", *_markdown_table([means[0], ["--:"] * len(means[0]), *means[1:]])]
        path.write_text("\n".join([*lines, "", *self._notes(), ""]), encoding="utf-8")

    def write_plot(self, path: Path) -> None:
        """Raises ImportError without matplotlib."""
        from matplotlib.figure import Figure

        count = len(self.results)
        figure = Figure(figsize=(9, min(200, 1.5 + 0.24 * count)), layout="constrained")
        axes, first = figure.subplots(), 0
        for suite, results in self._suites().items():
            bars = axes.barh(range(first, first + len(results)), [x.ratio - 1 for x in results], left=1, label=suite)
            axes.bar_label(bars, [f"{x.ratio:.2f}x" for x in results], padding=3, fontsize=8)
            first += len(results)
        ratios = [1, *(x.ratio for x in self.results)]
        axes.set_xscale("log")
        ticks = [0.02, 0.05, 0.1, 0.2, 0.5, 0.8, 1, 1.2, 1.5, 2, 3, 5, 10, 20]
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.minorticks_off()
        axes.set(xlim=(min(ratios) / 1.3, max(ratios) * 1.3), ylim=(count - 0.3, -0.7))
        axes.set_yticks(range(count), [str(x.case) for results in self._suites().values() for x in results], fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=f"matmill on {self.results[0].device}", xlabel="the peer's time over matmill's")
        figure.legend(loc="outside lower center", ncols=6, frameon=False)
        figure.savefig(path, dpi=120)
