"""What the tests share."""

from pathlib import Path

STORED_FILES = Path(__file__).parents[1] / "formats" / "data"  # what releases have written
