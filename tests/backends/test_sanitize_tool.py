"""tools/sanitize.py still finds its plans, reaches every kernel, and expects the right results."""

import runpy
from pathlib import Path

from support.plans import H100

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools/sanitize.py"))


def test_its_plans_have_every_kernel():
    others = {name for case in TOOL["CASES"] for name in getattr(case, "others", ())}
    assert TOOL["missing_from"](list(TOOL["planned"](H100, TOOL["CASES"]))) == others


def test_the_cpu_agrees_with_its_references():
    assert [case.name for case in TOOL["CASES"] if not case.is_right("cpu")] == []
