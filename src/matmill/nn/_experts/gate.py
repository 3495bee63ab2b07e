"""Recognizes the gate of experts by what it computes: its values and its slopes, over the whole range of floats."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from matmill._fused.layer import HALVES, INTERLEAVED, Gating
from matmill._ops.activations import ACTIVATIONS
from matmill.nn._experts.stand_in import on_trial, stand_in
from matmill.nn._fusion.in_steps import gate_in_steps

_LARGE = 2.0**50  # beyond any limit
_SMALL = 2.0**-6  # within any
_TOLERANCE = 2e-6  # a gate may compute in float32; the two forms of GELU are a hundred times further apart


class Gate(NamedTuple):
    """The formula holds for as long as the module has these attributes and children, and those have no hooks."""

    formula: Gating
    settings: tuple[tuple[str, Any], ...]
    children: tuple[tuple[str, nn.Module], ...]


def _candidates(gate: Callable[[Tensor, Tensor], Tensor], joined: str, width: int) -> Iterator[Gating]:
    """A gate is linear in u up to its limit, so three of its values give all the settings."""
    yield from (Gating(activation, joined=joined) for activation in (*ACTIVATIONS, None))
    u = torch.tensor([0, _SMALL, _LARGE], dtype=torch.float64)[:, None].expand(3, width)
    at_zero, at_small, at_large = gate(torch.full_like(u, _SMALL), u)[:, 0].tolist()
    opened = (at_small - at_zero) / _SMALL
    if not 0 < opened <= _SMALL * (1 + _TOLERANCE):
        return
    offset, limit, sigmoid = at_zero / opened, (at_large - at_zero) / opened, opened / _SMALL
    alpha = math.log(sigmoid / (1 - sigmoid)) / _SMALL if sigmoid < 1 else 1.0
    for digits in (4, 9):  # fewer survive a gate that computes in float32
        its_limit, its_alpha, its_offset = (float(f"{x:.{digits}g}") for x in (limit, alpha, offset))
        plain = Gating(None, its_limit if limit < _LARGE / 2 else None, 1.0, its_offset, joined)
        if its_limit > 0:
            yield from (plain._replace(activation=activation) for activation in (*ACTIVATIONS, None))
            if its_alpha > 0:
                yield plain._replace(activation="silu", alpha=its_alpha)


def _points(width: int) -> tuple[Tensor, Tensor]:
    """Every pair of some magnitudes and signs, shuffled into rows. None is round, as a limit would be."""
    magnitudes = 1.0371 * 2 ** torch.cat([torch.arange(-4, 6, 0.5), torch.tensor([-12, 8, 12, 16, 48])]).float()
    pairs = torch.cartesian_prod(*[torch.cat([magnitudes, -magnitudes]).double()] * 2)
    rows = max(-(-len(pairs) // width), 2)
    g, u = pairs[torch.arange(rows * width) * 1013 % len(pairs)].T.reshape(2, rows, width)
    return g.requires_grad_(), u.requires_grad_()


def _behaviour(gate: Callable[[Tensor, Tensor], Tensor], g: Tensor, u: Tensor) -> Tensor:
    result = gate(g, u)
    return torch.stack([result.detach(), *torch.autograd.grad(result.sum(), (g, u))])


def _formula(module: Any, width: int, joined: str, read: dict[str, Any]) -> Gating | None:
    def gate(g: Tensor, u: Tensor, training: bool = False) -> Tensor:
        both = torch.stack([g, u], -1 if joined == INTERLEAVED else -2).flatten(-2)
        return stand_in(module, read, training=training)._apply_gate(both)  # type: ignore[no-any-return]

    g, u = _points(width)
    found, margin = _behaviour(gate, g, u), _TOLERANCE * (1 + g.abs()) * (1 + u.abs())
    if not torch.equal(found, _behaviour(lambda g, u: gate(g, u, True), g, u)):
        return None
    for formula in _candidates(gate, joined, width):
        if ((_behaviour(functools.partial(gate_in_steps, formula), g, u) - found).abs() <= margin).all():
            return formula
    return None


def _is_constant(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return not (value._modules or value._parameters or value._buffers or "forward" in vars(value))
    return value is None or isinstance(value, (int, float, str)) or inspect.isroutine(value)


def recognized_gate(module: Any, width: int) -> Gate | None:
    """None if the module's `_apply_gate`, which turns 2 * `width` outputs into `width`, cannot be fused."""
    if "_apply_gate" in vars(module) or not width:
        return None
    for joined in (HALVES, INTERLEAVED) if module.is_concatenated else (INTERLEAVED, HALVES):
        read: dict[str, Any] = {}
        try:
            with on_trial():
                formula = _formula(module, width, joined, read)
        except Exception:  # it needs a GPU, another dtype or a real input, so it runs as it is
            return None
        if formula and "training" not in read and all(map(_is_constant, read.values())):
            children = {name: each for name, each in read.items() if isinstance(each, nn.Module)}
            settings = {name: vars(module).get(name) for name in read if name not in children}
            return Gate(formula, tuple(settings.items()), tuple(children.items()))
    return None
