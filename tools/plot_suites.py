"""Draws the README's plot, with a dot for each case, from the results of `matmill bench --output DIR`.

python tools/plot_suites.py DIR/results.json docs/speedups.png
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

SUITES = {
    "dense": "Large, 16-bit",
    "decode": "1 to 128 rows",
    "gemv": "Matrix by vector",
    "fused": "With bias and GELU",
    "odd": "Odd sizes",
    "strided": "Small and strided",
    "int8": "int8",
    "fp8": "float8",
    "moe": "Mixture of experts",
    "sweep": "200 random shapes",
}


def main(results: str, plot: str) -> None:
    cases = json.loads(Path(results).read_text())["results"]
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for row, suite in enumerate(SUITES):
        ratios = [case["ratio"] for case in cases if case["suite"] == suite]
        mean = statistics.geometric_mean(ratios)
        axes.scatter(ratios, [row] * len(ratios), 16, "tab:blue", alpha=0.4, linewidths=0)
        axes.scatter([mean], [row], 130, "tab:red", marker="|")
        axes.annotate(f"{mean:.2f}x", (1.01, row), xycoords=("axes fraction", "data"), va="center", color="tab:red")
    axes.set_xscale("log")
    ticks = [0.7, 1, 1.5, 2, 3, 5]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(SUITES)), SUITES.values())
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(
        f"Speed against cuBLAS and PyTorch on an {cases[0]['device']}: each case, and the geometric mean", size=9
    )
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
