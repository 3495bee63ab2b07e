"""Running the `matmill` command in this process, and checking what it makes of a recorded call."""

from typer.testing import CliRunner

from matmill import _cli
from matmill._cli.shapes import kernels_for
from matmill._cli.shapes.record import parse_records


def command(*arguments):
    return CliRunner().invoke(_cli.app, list(map(str, arguments)))


def assert_refused_or_planned(line, machine):
    """A line of a record is refused by its number, or else has kernels exactly when it has a product to compute."""
    try:
        records = parse_records([line], print)
    except ValueError as error:
        assert str(error).startswith("line 1 is not a recorded call")
    else:
        assert bool(kernels_for(records, machine)) == bool(records[0].problem())
