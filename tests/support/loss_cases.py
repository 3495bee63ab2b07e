"""What the tests of linear_cross_entropy share."""

import torch
import torch.nn.functional as F

from matmill._call import loss_chunks


def inputs(tokens=(3, 7), features=24, classes=101, dtype=torch.float32, device="cpu", spread=2.0):
    """x, weight, bias and target, of which every fifth is ignored."""
    x, weight = torch.randn(*tokens, features), torch.randn(classes, features) * spread / max(features, 1) ** 0.5
    target = torch.randint(classes, tokens)
    target.view(-1)[1::5] = -100
    return *(each.to(device, dtype).requires_grad_() for each in (x, weight, torch.randn(classes))), target.to(device)


def unfused(x, weight, target, bias=None, softcap=None, **keywords):
    z = F.linear(x, weight, bias)
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    loss = F.cross_entropy(z.reshape(target.numel(), len(weight)), target.reshape(-1), **keywords)
    return loss.view(target.shape) if loss.dim() else loss


def results(function, x, weight, bias, target, factor=0.7, **keywords):
    """The loss and its gradients. Each token's own loss counts by another factor."""
    loss = function(x, weight, target, bias=bias, **keywords)
    factors = torch.arange(loss.numel(), device=loss.device).view(loss.shape).to(loss.dtype).cos() * factor
    leaves = [each for each in (x, weight, bias) if getattr(each, "requires_grad", False)]
    return [loss.detach(), *torch.autograd.grad(loss, leaves, factors)]


def exact(x, weight, bias, target, **keywords):
    wide = (
        None if each is None else each.detach().double().requires_grad_(each.requires_grad)
        for each in (x, weight, bias)
    )
    return results(unfused, *wide, target, **keywords)


def errors(found, expected):
    return [float((x.double() - y).norm() / y.norm().clamp_min(1e-300)) for x, y in zip(found, expected, strict=True)]


def cut_into(monkeypatch, rows):
    monkeypatch.setattr(loss_chunks, "chunk_rows", lambda tokens, *_: min(rows, tokens))
