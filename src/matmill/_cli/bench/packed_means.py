"""The geometric means of a suite's packed cases, by format and by M."""

import statistics
from dataclasses import replace

from matmill._cli.bench.measure import Result
from matmill._cli.bench.packed_case import Packed


def _cell(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x ({min(ratios):.2f}x)" if ratios else ""


def table(results: list[Result]) -> list[list[str]]:
    """Headings, then a row for each format and M and one for each format; or nothing, without a packed case."""
    found = {x.case: x for x in results if isinstance(x.case, Packed)}
    ratios: dict[Packed, dict[str, float]] = {}
    for case, x in found.items():
        int4 = found.get(replace(case, format="int4")) if case.format != "int4" else None
        times = x.peers | ({"matmill in int4": int4.microseconds} if int4 else {})
        ratios[case] = {name: time / x.microseconds for name, time in times.items()}
    names = list(dict.fromkeys(name for each in ratios.values() for name in each))
    rows = [["format", "M", *names]] if found else []
    for format in dict.fromkeys(case.format for case in found):
        for m in [*sorted({case.m for case in found if case.format == format}), None]:
            chosen = [each for case, each in ratios.items() if case.format == format and m in (case.m, None)]
            rows.append([format, str(m or "all"), *(_cell([x[name] for x in chosen if name in x]) for name in names)])
    return rows
