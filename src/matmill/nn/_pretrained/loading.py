"""`from_pretrained`: finds the class and the format, has transformers load the model, and places it."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.integrations.accelerate import accelerate_dispatch, check_and_set_device_map
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils import ADAPTER_CONFIG_NAME

from matmill._call import runtime
from matmill.nn._adopting import forget_quantizer
from matmill.nn._convert import convert
from matmill.nn._formats.choice import format_for
from matmill.nn._formats.format import Format
from matmill.nn._pretrained.jobs import NothingToQuantize, Request
from matmill.nn._pretrained.quantizer import Order
from matmill.nn._pretrained.skeleton import check_shape, listed
from matmill.nn._selection import Scheme

# AutoConfig uses these up, and the model needs them too.
_OF_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_OF_REMOTE_CODE = ("trust_remote_code", "code_revision")
_OF_PLACING = ("device_map", "max_memory", "offload_folder", "offload_buffers")
_ONLY_WIDE = ("distributed_config", "device_mesh", "tp_plan", "tp_size", "gguf_file")
_MOST_LAYERS = 4096  # transformers builds them all before it opens a file of weights


@contextlib.contextmanager
def _noting(work: str, is_done: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """transformers' error for a damaged file often names neither the file nor the field."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError | ImportError) and not is_done():
            error.add_note(f"This was raised while transformers {work}.")
        raise


def _config(name: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns it with the keywords that remain for the model."""
    rest = dict(keywords)
    if isinstance(given := rest.pop("config", None), transformers.PreTrainedConfig):
        return copy.deepcopy(given), rest
    dtypes = {key: rest.pop(key) for key in ("dtype", "torch_dtype") if key in rest}
    with _noting(f"read the config.json of {given or name}"):
        config, unused = transformers.AutoConfig.from_pretrained(given or name, return_unused_kwargs=True, **rest)
    return config, unused | dtypes | {
        key: rest[key] for key in (*_OF_HUB, *_OF_REMOTE_CODE, "gguf_file") if key in rest
    }


def _subclasses(cls: Any) -> Iterator[Any]:
    for each in cls.__subclasses__():
        yield from (each, *_subclasses(each))


def _loader(config: Any, keywords: dict[str, Any]) -> Any:
    """The model's class. For a checkpoint's own code it is the Auto class, which alone decides whether to run that."""
    if not config.architectures:
        raise ValueError("the checkpoint's config names no architectures; load it with transformers, and convert it")
    if not isinstance(config.architectures, list | tuple) or not isinstance(config.architectures[0], str):
        raise ValueError(f"the checkpoint's config has architectures={config.architectures!r}, but must list names")
    name, remote = config.architectures[0], getattr(config, "auto_map", {})
    auto = next((key for key, path in remote.items() if key.startswith("AutoModel") and path.endswith(f".{name}")), "")
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        registered = (x for x in _subclasses(transformers.PreTrainedModel) if x.config_class is type(config))
        found = None if auto else next((each for each in registered if each.__name__ == name), None)
    if hasattr(transformers, auto) and (found is None or keywords.get("trust_remote_code")):
        return getattr(transformers, auto)
    if found is None:
        raise ValueError(f"the checkpoint's config names {name!r}, which is no model of transformers")
    keywords.pop("code_revision", None)
    return found


def _take_format(config: Any) -> Format | None:
    """transformers is not to see the settings, which may be in the config of a model's text part."""
    parts = config, config.get_text_config(decoder=True)
    names = "quantization_config", "compression_config"  # the second is compressed-tensors' old one
    found = [vars(each).pop(name, None) for name in names for each in parts]
    if not (settings := next(filter(None, found), None)):
        return None
    return format_for(settings.to_dict() if hasattr(settings, "to_dict") else settings)


def _loaded(loader: Any, name: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    """The model and transformers' account of it. It would fill what is missing with random numbers."""
    try:
        model, info = loader.from_pretrained(
            name, **keywords | {"output_loading_info": True, "ignore_mismatched_sizes": True}
        )
    except SafetensorError as error:
        raise ValueError(f"a file of {name} is cut short or damaged: {error}") from None
    if info["missing_keys"]:
        raise ValueError(f"the checkpoint lacks the tensor {listed(info['missing_keys'])}")
    if info["mismatched_keys"] and not keywords.get("ignore_mismatched_sizes"):
        check_shape(*min(info["mismatched_keys"]))
    return model, info


@contextlib.contextmanager
def _without_adapter(folder: str) -> Iterator[str]:
    """A folder of links to its other files. transformers cannot be told to pass an adapter over."""
    with tempfile.TemporaryDirectory() as links:
        for file in Path(folder).resolve().iterdir():
            if file.name != ADAPTER_CONFIG_NAME:
                Path(links, file.name).symlink_to(file)
        yield links


def load(name: Any, quantize: Scheme | None, skip: Any, group_size: int | None, given: dict[str, Any]) -> Any:
    """For an adapter's folder it loads the base first, as transformers would forget what that lacked."""
    if given.get("quantization_config") is not None:
        raise TypeError("quantization_config is for transformers' own quantizers; give matmill `quantize` instead")
    skip, hub = list(skip) if isinstance(skip, Iterator) else skip, {key: given[key] for key in _OF_HUB if key in given}
    adapter, base, own = maybe_load_adapters(os.fspath(name), dict(hub), **given.get("adapter_kwargs") or {})
    of_adapter = () if adapter is None else ("adapter_kwargs", "revision", *["subfolder"] * (base != adapter))
    keywords = {key: x for key, x in given.items() if key not in of_adapter}
    with _without_adapter(base) if base == adapter else contextlib.nullcontext(base) as place:
        model, info = _load_base(place, quantize, skip, group_size, keywords)
    model.name_or_path = model.config.name_or_path = base
    if adapter is not None:
        model.load_adapter(adapter, given.get("adapter_name"), adapter_kwargs=hub | own)
    if gpu := next((x.device for x in model.parameters() if x.is_cuda), None):
        runtime.warm_up(gpu.index)
    return (model, info) if given.get("output_loading_info") else model


def _load_base(name: Any, quantize: Scheme | None, skip: Any, group_size: int | None, given: dict[str, Any]) -> Any:
    config, keywords = _config(name, {key: x for key, x in given.items() if key != "quantization_config"})
    loader, format, keywords["config"] = _loader(config, keywords), _take_format(config), config
    parallel = next((key for key in _ONLY_WIDE if keywords.get(key) is not None), None)
    if parallel and (quantize or format):
        raise ValueError(f"{parallel} is given, but a quantized model cannot be loaded with it")
    if isinstance(layers := getattr(config.get_text_config(), "num_hidden_layers", 0), int) and layers > _MOST_LAYERS:
        raise ValueError(f"the checkpoint's config has num_hidden_layers={layers}, but may have at most {_MOST_LAYERS}")
    has_more = "config" in given or "num_hidden_layers" in given
    has_more = has_more or bool(getattr(config.get_text_config(), "num_nextn_predict_layers", 0))
    request = Request(
        quantize, skip, group_size, format, has_more, bool(keywords.get("ignore_mismatched_sizes")),
        keywords.get("weights_only", True), keywords.get("offload_folder"),
    )  # fmt: skip
    order = Order(request, check_and_set_device_map(keywords.get("device_map")), keywords.get("max_memory"))
    try:
        if parallel:
            raise NothingToQuantize
        own = {key: x for key, x in keywords.items() if key not in _OF_PLACING}
        own |= {"quantization_config": order, "device_map": order.device_map and "cpu"}
        work = f"read the index of the weights of {name}, or built the model that its config.json describes"
        # A backward pass could not save an inference tensor.
        with torch.inference_mode(False), _noting(work, lambda: order.has_skeleton):
            model, info = _loaded(loader, name, own)
    except NothingToQuantize:
        model, info = _loaded(loader, name, keywords)
        convert(model, skip=skip)
    else:
        forget_quantizer(model)
        _finish(model, order)
    return model, info


def _finish(model: Any, order: Order) -> None:
    """Converts the wide layers, and moves them to where they belong. Quantized weights are offloaded as buffers."""
    request, devices = order.request, set((order.device_map or {}).values())
    if len(devices) == 1 and devices != {"disk"}:
        model.to(devices.pop())
    convert(model, quantize=request.quantize, skip=request.skip, group_size=request.group_size)  # type: ignore[arg-type]
    if devices:
        accelerate_dispatch(model, None, order.device_map, request.offload_folder, None, True)
