"""The ways in, which check the version of transformers before they import anything that needs it."""

import importlib.metadata
import os
from collections.abc import Callable, Iterable
from typing import Any

from torch.torch_version import TorchVersion

from matmill.nn._selection import Scheme, check_arguments

OLDEST = "5.17"


def _require_transformers(purpose: str, otherwise: str = "") -> None:
    try:
        found = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found is None or TorchVersion(found) < f"{OLDEST}.dev0":
        raise ImportError(
            f"{purpose} needs transformers {OLDEST} or later, but {found or 'none'} is installed; "
            f"run pip install 'transformers>={OLDEST}'{otherwise}"
        )


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    quantize: Scheme | None = None,
    skip: str | Iterable[str] = (),
    group_size: int | None = None,
    **keywords: Any,
) -> Any:
    """Loads a model of transformers onto matmill's kernels. It has the class that `config.architectures` names.

    A quantized checkpoint keeps exactly its weights. It may be of compressed-tensors, fine-grained float8, GPTQ, AWQ,
    gpt-oss's MXFP4 or bitsandbytes' NF4.

    Args:
        name_or_folder: a name on the Hugging Face hub, or a folder.
        quantize, group_size: as for `convert`. Each wide weight is quantized on its device as soon as it is read.
        skip: as for `convert`. Where the checkpoint has quantized these modules, they are dequantized.
        keywords: those of transformers' `from_pretrained`, such as `dtype`, `device_map` and `revision`.

    Raises:
        ValueError: for a checkpoint that is damaged, incomplete, or not one that matmill can run exactly.
        ImportError: without transformers 5.17 or later.
    """
    check_arguments(quantize, group_size)
    _require_transformers("matmill.nn.from_pretrained")
    from matmill.nn._pretrained.loading import load

    return load(name_or_folder, quantize, skip, group_size, keywords)


from_pretrained.__module__ = "matmill.nn"


def save(original: Callable[..., Any], model: Any, /, *arguments: Any, **keywords: Any) -> None:
    """`save_pretrained` for a model with quantized layers. `original` is transformers' own."""
    _require_transformers("save_pretrained of a quantized model", ", or save model.state_dict()")
    from matmill.nn._pretrained import saving

    saving.save(original, model, arguments, keywords)
