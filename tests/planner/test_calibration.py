"""The prices still choose well among the plans that were timed on each chip."""

import math
import runpy
from pathlib import Path

import pytest

from matmill._plan.machine import CHIPS, chip_named

TOOL = Path(__file__).parents[2] / "tools" / "calibrate.py"


@pytest.mark.parametrize("chip", sorted(path.stem for path in CHIPS.glob("*.json")))
def test_the_chosen_plans_were_measured_to_be_nearly_the_fastest(chip):
    tool = runpy.run_path(str(TOOL))
    files = [tool["load_samples"](path) for path in chip_named(chip).measurements]
    assert chip in files[0][0].machine.name.lower() and len(files[0]) > 500
    for samples in files:
        assert tool["losses"](samples, chip_named(chip)).mean() < math.log(1.03)
