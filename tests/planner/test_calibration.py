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
    machine, samples = tool["load_samples"](chip_named(chip))
    assert chip in machine.name.lower() and len(samples) > 500
    assert tool["losses"](samples, machine).mean() < math.log(1.03)
