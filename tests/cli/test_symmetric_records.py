"""Records of `x @ x.mT`, and the commands that replay them."""

import os

import pytest
import torch
from support import STORED_FILES
from support.plans import call_of, problem_of_call
from support.processes import output_of, start_python

from matmill._cli.shapes.record import parse_records
from matmill._cli.shapes.recorded import Recorded
from matmill._tuner import timing, tuner

STORED = STORED_FILES / "record-v1-symmetric.jsonl"
RUN = """
    import torch, matmill
    x = torch.ones(2, 2048, 512, dtype=torch.bfloat16)
    matmill.matmul(x, x.mT)
    matmill.linear(x[0, :40, 1:], x[0, :40, 1:])
    matmill.linear(x[0, :40], x[1, :40])
"""


def records():
    return parse_records(STORED.read_text().splitlines(), pytest.fail)


def test_only_a_symmetric_call_says_so(tmp_path):
    output_of(start_python(RUN, env=os.environ | {"MATMILL_RECORD": str(tmp_path / "new")}))
    assert (tmp_path / "new").read_text() == STORED.read_text()
    assert [each.problem().symmetric for each in records()] == [True, True, False]


def test_a_replayed_call_and_its_copies_are_symmetric(monkeypatch):
    monkeypatch.setattr(timing, "rotation", lambda *_: 3)
    case = Recorded.of(records()[1])
    x = case.make_inputs(torch.device("cpu"))
    assert case.check(x) < case.tolerance
    assert [problem_of_call(each).symmetric for each in tuner.rehearsals(call_of(x.a, x.b))] == [True] * 3


def test_another_product_cannot_be_called_symmetric():
    line = STORED.read_text().splitlines()[1].replace("[1, 512]", "[1, 600]")
    with pytest.raises(ValueError, match="is not a bare product of a and its transpose"):
        parse_records([line], pytest.fail)
