"""Draws the README's plot from the table of whole models in docs/performance.md.

    python tools/plot_models.py

The image carries a copy of that table, so tests/test_docs.py notices when it is stale.
"""

import itertools
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

DOCS = Path(__file__).parents[1] / "docs"
PLOT = DOCS / "models.png"
# By the column of a ratio and the row's library: the bar's colour, and its label in the legend.
BARS = {
    ("Eager ratio", "matmill"): ("#9ecae1", "matmill against PyTorch, both eager"),
    ("Compiled ratio", "matmill"): ("#08519c", "matmill against PyTorch, both compiled"),
    ("Eager ratio", "bitsandbytes"): ("#fdae6b", "bitsandbytes against PyTorch, both eager"),
    ("Compiled ratio", "torchao"): ("#a63603", "torchao against PyTorch, both compiled"),
}
HEIGHT = 0.3  # of a bar, where a step has 1

Row = dict[str, str]


def table() -> str:
    """The first one under its heading."""
    lines = (DOCS / "performance.md").read_text(encoding="utf-8").partition("\n## Whole models\n")[2].splitlines()
    runs = itertools.groupby(lines, lambda line: line.startswith("|"))
    return next("\n".join(run) for is_table, run in runs if is_table)


def _rows(text: str) -> list[Row]:
    header, _, *body = ([cell.strip() for cell in line[1:-1].split("|")] for line in text.splitlines())
    return [dict(zip(header, cells, strict=True)) for cells in body]


def _grouped(rows: list[Row], column: str) -> dict[str, list[Row]]:
    return {name: list(group) for name, group in itertools.groupby(rows, lambda row: row[column])}


def _draw(axes: Axes, steps: dict[str, list[Row]]) -> None:
    for place, rows in enumerate(steps.values()):
        bars = [
            (float(row[column].removesuffix("x")), BARS[column, row["Library"].split()[0]][0])
            for row in rows
            for column in ("Eager ratio", "Compiled ratio")
            if row[column]
        ]
        for index, (ratio, colour) in enumerate(bars):
            y = place + (index - (len(bars) - 1) / 2) * HEIGHT
            axes.barh(y, ratio, HEIGHT, color=colour)
            label, ink = (f"{ratio:.2f}x", "black") if ratio >= 1 else (f"{ratio:.2f}x, slower", "tab:red")
            axes.text(max(ratio, 1) + 0.015, y, label, va="center", size=8, color=ink)
    axes.set_yticks(range(len(steps)), steps, size=9)
    axes.set_ylim(len(steps) - 0.45, -0.55)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    text = table()
    panels = {title: _grouped(rows, "Step") for title, rows in _grouped(_rows(text), "Measured on").items()}
    figure = Figure(figsize=(8, 11), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, height_ratios=[len(steps) for steps in panels.values()])
    for axes, (title, steps) in zip(grid, panels.items(), strict=True):
        _draw(axes, steps)
        axes.set_title(title.replace("`", ""), loc="left", size=9, weight="bold")
    grid[-1].xaxis.set_major_formatter("{x:g}x")
    grid[-1].set_xlabel("Speed relative to the same model in bfloat16 on PyTorch (higher is better)", size=9)
    grid[0].margins(x=0.1)
    handles = [Patch(color=colour, label=label) for colour, label in BARS.values()]
    figure.legend(handles=handles, loc="outside upper right", ncols=2, fontsize=8, frameon=False)
    figure.savefig(PLOT, dpi=110, metadata={"Description": text})


if __name__ == "__main__":
    main()
