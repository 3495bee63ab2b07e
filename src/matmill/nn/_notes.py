"""How a model departs from the checkpoint that it came from. It keeps those sentences for `report`."""

from collections.abc import Iterable, Iterator

from torch import nn

_NAME = "_matmill_checkpoint_notes"


def keep(model: nn.Module, notes: Iterable[str]) -> None:
    if notes := tuple(notes):
        vars(model)[_NAME] = notes


def forget(module: nn.Module) -> None:
    vars(module).pop(_NAME, None)


def lines(modules: Iterable[nn.Module]) -> Iterator[str]:
    if notes := dict.fromkeys(note for each in modules for note in vars(each).get(_NAME, ())):
        yield "From the checkpoint:"
        yield from (f"  {note}" for note in notes)
