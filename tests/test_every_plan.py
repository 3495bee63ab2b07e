"""Every candidate plan, not just the one that the planner favours, is exact on the edge cases."""

import pytest
from edge_cases import EDGES
from support import check_every_plan


@pytest.mark.parametrize("edge", EDGES, ids=str)
def test_every_plan_is_exact_and_stays_inside_its_tensors(edge, device):
    a, b, keywords = edge.arguments(device)
    check_every_plan(a, b, **keywords)
