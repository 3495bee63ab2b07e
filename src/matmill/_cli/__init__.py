"""The `matmill` command. Installed scripts name `main` here."""

from matmill._cli.commands import app, main

__all__ = ["app", "main"]
