"""How the `matmill` command shows its progress and its errors."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

Item = TypeVar("Item")


def new_console(stderr: bool = False) -> Console:
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, highlight=False, width=None if terminal else 120)


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    """Ends with a message instead of a traceback."""
    try:
        yield
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        typer.echo(f"matmill: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, ValueError) else 1) from None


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
