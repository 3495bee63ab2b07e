"""What the tests of matmill.nn share."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D

on_each_device = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
in_each_format = pytest.mark.parametrize("quantize", ["int8", "fp8"])
in_each_mode = pytest.mark.parametrize("quantize", [None, "int8", "fp8"])
DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
ERRORS = {None: 1e-5, "int8": 0.03, "fp8": 0.1}


def small_model():
    model = nn.Sequential(nn.Linear(32, 48), nn.GELU(), Conv1D(64, 48), nn.Linear(64, 16, bias=False))
    nn.init.normal_(model[2].weight, std=0.2)
    nn.init.normal_(model[2].bias, std=0.2)
    return model


def error(result, expected):
    return float((result.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def assert_same(result, expected):
    assert_close(result, expected, rtol=0, atol=0)


def through_torch(state, weights_only=True):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
