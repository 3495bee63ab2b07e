"""How the `matmill` command shows its progress and its errors."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

Item = TypeVar("Item")


def new_console(stderr: bool = False) -> Console:
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, highlight=False, width=None if terminal else 160)


class Failures(list[str]):
    """What went wrong with single shapes or GPUs, while the work on the others went on."""

    @contextlib.contextmanager
    def of(self, subject: object) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            # torch has no class for the CPU's want of memory, nor for a size that no address can reach.
            said = re.search(
                "can't allocate memory|size calculation overflowed|integer multiplication overflow", str(error)
            )
            if said or isinstance(error, MemoryError | torch.OutOfMemoryError):
                self.append(f"{subject} is too large for the memory that is free")
            else:
                self.append(str(error) if str(error).startswith(str(subject)) else f"{subject} failed: {error}")


@contextlib.contextmanager
def short_errors() -> Iterator[Failures]:
    """Ends with messages instead of a traceback, and with a status of 0 only if nothing failed."""
    failures, status = Failures(), 1
    try:
        yield failures
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        failures.append(str(error))
        status = 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        failures.append("interrupted")
        status = 130
    for failure in failures:
        typer.echo(f"matmill: {failure}", err=True)
    if failures:
        raise typer.Exit(status)


@contextlib.contextmanager
def progress(items: Sequence[Item], labels: Iterable[object]) -> Iterator[Iterator[Item]]:
    """Gives the items, with a bar on a terminal, and a line for each anywhere else."""

    def steps() -> Iterator[Item]:
        task = bar.add_task("", total=len(items))
        for number, (item, label) in enumerate(zip(items, labels, strict=True)):
            bar.update(task, description=str(label), completed=number)
            if not console.is_terminal:
                console.print(f"[{number + 1}/{len(items)}] {label}")
            yield item

    console = new_console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        yield steps()
