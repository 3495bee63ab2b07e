"""Stored tuning results: one JSON file for each model of GPU. docs/tuning.md describes the format."""

import json
import re
import threading
import warnings
from pathlib import Path
from typing import Any

from matmill import _cache, _native
from matmill._files import read_at_most
from matmill._plan.machine import Machine
from matmill._plan.problem import Problem

FORMAT, VERSION = "matmill-tuning", 1
MOST_BYTES = 16 << 20  # a result takes some 450

Entry = dict[str, Any]

_loaded: dict[Path, dict[str, Entry]] = {}
_lock = threading.Lock()


def path_for(machine: Machine) -> Path:
    model = re.sub(r"[^a-z0-9]+", "-", machine.name.lower()).strip("-")
    return _cache.tuning_folder() / f"{model}-{machine.multiprocessors}sm.json"


def files() -> list[Path]:
    return sorted(_cache.tuning_folder().glob("*sm.json"))


def _describe(problem: Problem) -> Entry:
    layouts = {name: str(layout) for name, layout in problem.present.items()}
    sizes = {"batch": list(problem.batch), "m": problem.m, "n": problem.n, "k": problem.k}
    settings = {"activation": problem.activation, "backend": problem.backend, "allow_tf32": problem.allow_tf32}
    rarer = {name: value for name in ("batch_invariant", "sm_limit", "symmetric") if (value := getattr(problem, name))}
    return sizes | layouts | settings | rarer | ({"gate": str(problem.gate)} if problem.gate else {})


def _key(described: Entry) -> str:
    """The sizes are rounded again, so that an entry still applies if the ranges change, or somebody typed it."""
    return json.dumps(described | {size: _native.top_of_range(described[size]) for size in "mnk"}, sort_keys=True)


def _checked(entry: Any) -> Entry:
    if not isinstance(entry, dict) or not isinstance(entry["problem"], dict) or not isinstance(entry["plan"], str):
        raise ValueError("each result must be an object, with an object as its problem and a name as its plan")
    for name in "mnk":
        if type(size := entry["problem"][name]) is not int or not 0 <= size <= 2**56:
            raise ValueError(f"{name} is {size!r:.40}, but must be a whole number from 0 to 2^56")
    return entry


def read(path: Path) -> dict[str, Entry]:
    """The entries of a file by their key. Raises ValueError if it is not one that this release can read."""
    try:
        document = json.loads(read_at_most(path, MOST_BYTES))
        if not isinstance(document, dict):
            raise ValueError("it must be a JSON object")
        if document["format"] != FORMAT:
            raise ValueError(f"its format is {document['format']!r:.40}")
        if document["version"] != VERSION:
            raise ValueError(f"its version is {document['version']!r:.40}, and this matmill reads version {VERSION}")
        if not isinstance(document["results"], list):
            raise ValueError("its results must be a list")
        return {_key(entry["problem"]): entry for entry in map(_checked, document["results"])}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, KeyError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else getattr(error, "strerror", error)
        raise ValueError(f"cannot read the tuning file {path}: {reason}; repair or remove it") from error


def lookup(problem: Problem, machine: Machine) -> str | None:
    """The name of the stored configuration, if any. A process reads the file once."""
    path = path_for(machine)
    if path not in _loaded:
        try:
            _loaded[path] = read(path)
        except ValueError as error:
            _loaded[path] = {}
            warnings.warn(f"matmill uses its default plans, as it {error}", stacklevel=1)
    entry = _loaded[path].get(_key(_describe(problem))) if _loaded[path] else None
    return None if entry is None else str(entry["plan"])


def check_storable(machine: Machine) -> None:
    """Raises ValueError before any time is spent on a result that could not be kept."""
    path = path_for(machine)
    read(path)
    _cache.check_writable(path.parent)


def store(problem: Problem, machine: Machine, configuration: str, microseconds: float) -> None:
    """Adds a result to those in the file. A file that cannot be read is left alone."""
    from filelock import FileLock  # slow to import, and a first product does not need it

    path, described = path_for(machine), _describe(problem)
    _cache.make_folder(path.parent)
    with _lock, FileLock(path.with_suffix(".lock"), mode=0o600):
        entries = read(path)
        entries[_key(described)] = {"problem": described, "plan": configuration, "microseconds": round(microseconds, 2)}
        document = {"format": FORMAT, "version": VERSION, "gpu": machine.name, "results": list(entries.values())}
        if len(content := json.dumps(document, indent=2).encode() + b"\n") > MOST_BYTES:
            raise ValueError(f"the tuning file {path} is full, at {MOST_BYTES >> 20} MB; remove some of its results")
        _cache.write_atomically(path, content)
        _loaded[path] = entries
    _native.forget_programs()
    _cache.remove(_cache.plan_files())
