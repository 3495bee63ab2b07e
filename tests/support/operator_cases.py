"""What the tests of gradients, compilation and transforms share."""

import pytest
import torch

from support import tensors

ACTIVATIONS = tensors.ACTIVATIONS | {"silu": lambda x: x * x.sigmoid()}  # torch's own lacks some second derivatives
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def torch_matmul(a, b, *, c=None, alpha=1.0, beta=1.0, bias=None, activation=None):
    """`matmill.matmul` in torch's own operators."""
    total = alpha * (a @ b) + (0 if c is None else beta * c) + (0 if bias is None else bias)
    return ACTIVATIONS[activation](total)


def torch_linear(x, weight, bias=None, *, activation=None):
    return torch_matmul(x, weight.mT if weight.dim() > 1 else weight, bias=bias, activation=activation)


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def with_gradients(function, *tensors):
    """The result, and the gradients of a sum that weighs each of its elements differently."""
    result = function(*tensors)
    weights = torch.arange(result.numel(), device=result.device).view(result.shape) % 5 - 2
    return result, *torch.autograd.grad(result, [x for x in tensors if x.requires_grad], weights.to(result.dtype))
