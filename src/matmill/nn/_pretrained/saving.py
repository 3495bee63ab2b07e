"""`save_pretrained` for a quantized model: transformers writes a public format into a folder of its own first."""

import copy
import inspect
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matmill.nn import _accelerate
from matmill.nn._pretrained.publishing import published

_CONFIG = "config.json"
_WEIGHTS = re.compile(r"model(?:\.(.+?))??(?:-\d+-of-\d+)?\.safetensors(?:\.index(?:\.(.+))?\.json)?")


def _weights_in(folder: Path, variant: str | None) -> list[Path]:
    """Those that a save replaces. All variants share one config, so it would ruin any others."""
    matches = {each: match for each in folder.glob("model*") if (match := _WEIGHTS.fullmatch(each.name))}
    if others := [each for each, match in matches.items() if (match[1] or match[2]) != variant]:
        raise FileExistsError(f"{others[0]} is of another variant, which needs its config; save to another folder")
    return list(matches)


def _move(source: Path, folder: Path, replaced: list[Path]) -> None:
    """Between the first step and the last the folder has no config, so it never loads as a mix of two models."""
    for old in (folder / _CONFIG, *replaced):
        old.unlink(missing_ok=True)
    for new in sorted(source.iterdir(), key=lambda each: each.name == _CONFIG):
        new.replace(folder / new.name)


def save(original: Callable[..., Any], model: Any, arguments: Any, keywords: Any) -> None:
    given = inspect.signature(original).bind(model, *arguments, **keywords).arguments
    given |= given.pop("kwargs", {})
    folder, state = Path(given.pop("save_directory")), given.pop("state_dict", None)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, but save_pretrained writes a folder")
    replaced = _weights_in(folder, given.get("variant"))
    if state is None and _accelerate.offloaded(model.modules()):
        from accelerate.utils.modeling import get_state_dict_offloaded_model

        state = get_state_dict_offloaded_model(model)
    state = dict(model.state_dict() if state is None else state)
    tensors, settings = published(model, state, given.get("save_original_format", True))
    tensors = {key: x.contiguous() for key, x in tensors.items()}
    if given.get("push_to_hub"):
        given.setdefault("repo_id", folder.name)
    config, model.config = model.config, copy.deepcopy(model.config)
    try:
        model.config.update(settings)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
            original(**given | {"save_directory": staging, "state_dict": tensors, "save_original_format": False})
            if (Path(staging) / _CONFIG).exists():  # only one process of a group writes
                _move(Path(staging), folder, replaced)
    finally:
        model.config = config
