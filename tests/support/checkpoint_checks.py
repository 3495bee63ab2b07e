"""Compares models that were loaded from checkpoints, and edits the folders of those."""

import contextlib
import copy
import json

import torch
from torch.testing import assert_close

from matmill.nn import revert
from support.checkpoint_folders import read_tensors, write_json, write_tensors

TOKENS = torch.arange(3, 43).view(2, 20)
QUANTIZE = ("int8", "fp8", "int4", "nf4", "mxfp4", "nvfp4", "int8-weights", "fp8-weights")


def weights(model):
    """The state of the float32 model that it stands for."""
    return revert(copy.deepcopy(model).cpu().float()).state_dict()


def assert_has_weights_of(model, reference):
    """Only the order in which a code, its scale and a global scale are rounded may differ."""
    assert_close(weights(model), reference.state_dict(), rtol=3e-7, atol=0)


def assert_same_bits(model, other):
    found, wanted = model.state_dict(), other.state_dict()
    assert {key: (x.shape, x.dtype) for key, x in found.items()} == {k: (x.shape, x.dtype) for k, x in wanted.items()}
    for key, x in found.items():
        assert torch.equal(x.cpu().contiguous().view(torch.uint8), wanted[key].cpu().contiguous().view(torch.uint8)), (
            key
        )
    assert torch.equal(logits(model), logits(other))


@torch.no_grad()
def logits(model):
    return model(TOKENS.to("cpu" if model.device.type == "meta" else model.device)).logits.float().cpu()


def distance(model, reference):
    """That of the median token, as rounding may send a few to other experts."""
    found, wanted = logits(model), logits(reference)
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median())


@contextlib.contextmanager
def edited_config(folder):
    config = json.loads((folder / "config.json").read_text())
    yield config
    write_json(folder / "config.json", config)


@contextlib.contextmanager
def edited_tensors(folder):
    tensors = read_tensors(folder)
    yield tensors
    write_tensors(folder, tensors)
