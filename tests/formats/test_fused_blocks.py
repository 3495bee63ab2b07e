"""Pickles of fused blocks, and graphs with a fused activation. Never write fused-blocks-v1.pickle again."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from matmill.nn import report
from matmill.nn._fusion import blocks

STORED = (Path(__file__).parent / "data" / "fused-blocks-v1.pickle").read_bytes()


@torch.no_grad()
def test_a_stored_block_and_its_graph_give_their_output():
    """The model has three layers in int8, with GELU, a skipped SiLU and ReLU. The graph is its trace."""
    stored = pickle.loads(STORED)
    for module in (stored["model"], stored["graph"]):
        assert_close(module(stored["input"]), stored["output"], rtol=0, atol=0.01)
    fused, _, others = str(report(stored["model"])).partition("Not fused")
    assert "gelu (0)" in fused and "relu (4)" in fused and "SiLU is skipped" in others


def test_a_later_version_is_refused(monkeypatch):
    model = pickle.loads(STORED)["model"]
    with monkeypatch.context() as patch:
        patch.setattr(blocks, "PICKLE_VERSION", 2)
        later = pickle.dumps(model)
    with pytest.raises(RuntimeError, match="has version 2, but this matmill reads only version 1"):
        pickle.loads(later)
