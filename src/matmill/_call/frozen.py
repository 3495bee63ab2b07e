"""The class of a quantized layer's parameters. The native runtime reads one as quickly as any ordinary tensor."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn


def _unpickle_float8(bits: Tensor) -> nn.Parameter:
    """Pickles call this function, so it keeps its argument, and the name that they store."""
    return nn.Parameter(bits.view(torch.float8_e4m3fn), requires_grad=False)


_unpickle_float8.__module__ = "matmill._layers"


class FrozenParameter(nn.Parameter):
    """It stays frozen when all the parameters of its model are told to require gradients."""

    requires_grad = property(Tensor.requires_grad.__get__, lambda self, value: None)  # type: ignore[attr-defined]

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self

    def detach(self) -> Any:
        """`nn.Parameter(x)` takes a subclass only if this keeps the class."""
        return FrozenParameter(self.data, requires_grad=False)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Bare pickle cannot load a float8 tensor. torch.save, whose protocol is 2, needs no help."""
        if self.dtype is torch.float8_e4m3fn and protocol > 2:
            return _unpickle_float8, (self.data.view(torch.uint8),)
        return super().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def thawed(*tensors: Any) -> Iterator[None]:
    """Makes frozen parameters ordinary ones for a while, as make_fx takes no other class for a constant."""
    frozen: list[Any] = [each for each in tensors if type(each) is FrozenParameter]
    for each in frozen:
        each.__class__ = nn.Parameter
    try:
        yield
    finally:
        for each in frozen:
            each.__class__ = FrozenParameter
