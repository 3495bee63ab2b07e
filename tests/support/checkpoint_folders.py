"""The folder of a checkpoint: what the writers of every format share."""

import copy
import json
import re
import tempfile
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

_EMBEDDINGS = r"(embed_tokens|wte|wpe)$"
_HEAD_AND_ROUTERS = r"(^|\.)(lm_head|gate|router)$"
_INDEX = "model.safetensors.index.json"


class Draft:
    """A model's tensors under the names that they have on the hub, whose layers a writer replaces one by one.

    `layers` names the linear layers to quantise and `kept` those that stay wide: the head, the routers, and those in
    which a pattern of `skip` is found. A layer in which a pattern of `also` is found is quantised all the same.
    """

    def __init__(self, model, folder, skip=(), also=()):
        self.model, self.folder = model, Path(folder)
        model.save_pretrained(self.folder)
        self.tensors = read_tensors(self.folder)
        self.dequantised = dict(self.tensors)
        self.transposed = {name for name, module in model.named_modules() if type(module).__name__ == "Conv1D"}
        matrices = [key for key, tensor in self.tensors.items() if key.endswith(".weight") and tensor.ndim == 2]
        linear = [name for key in matrices if not re.search(_EMBEDDINGS, name := key.removesuffix(".weight"))]
        self.layers = [name for name in linear if _found(also, name) or not _found([_HEAD_AND_ROUTERS, *skip], name)]
        self.kept = [name for name in linear if name not in self.layers]
        # A tied head has no tensor, but configs list it.
        if "lm_head" not in linear:
            self.kept.append("lm_head")

    def weight(self, name):
        """A layer's weight with a row for each output, which is the transpose of what a Conv1D holds."""
        weight = self.tensors[f"{name}.weight"]
        return weight.T.contiguous() if name in self.transposed else weight

    def replace(self, name, tensors, dequantised):
        """Stores these tensors in place of a layer's weight, and notes the weight that they stand for."""
        del self.tensors[f"{name}.weight"]
        self.tensors |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
        self.dequantised[f"{name}.weight"] = dequantised.T if name in self.transposed else dequantised

    def finish(self, quantization_config=None):
        """Writes the folder, and returns the float32 model whose weights are the dequantised ones."""
        write_tensors(self.folder, self.tensors)
        if quantization_config is not None:
            path = self.folder / "config.json"
            write_json(path, json.loads(path.read_text()) | {"quantization_config": quantization_config})
        with tempfile.TemporaryDirectory() as wide:
            write_tensors(wide, self.dequantised)
            self.model.config.save_pretrained(wide)
            reference, report = type(self.model).from_pretrained(wide, dtype=torch.float32, output_loading_info=True)
            assert not any(report.values()), report
            # The copy owns its memory, whereas loaded tensors may be mapped from the file.
            return copy.deepcopy(reference)


def _found(patterns, name):
    return any(re.search(pattern, name) for pattern in patterns)


def write_json(path, content):
    path.write_text(json.dumps(content, indent=2))


def read_tensors(folder):
    """Every tensor of a folder, in memory of its own so that the files may be written again."""
    files = sorted(Path(folder).glob("*.safetensors"))
    return {key: tensor.clone() for file in files for key, tensor in safetensors.load_file(file).items()}


def write_tensors(folder, tensors, file="model.safetensors"):
    own = {key: tensor.detach().clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    safetensors.save_file(own, Path(folder) / file, metadata={"format": "pt"})


def shard(folder, files=3):
    """Deals a folder's tensors out to several files with an index, so that those of one layer lie in different ones."""
    folder = Path(folder)
    tensors = read_tensors(folder)
    for old in list(folder.glob("*.safetensors")):
        old.unlink()
    names = [f"model-{i + 1:05}-of-{files:05}.safetensors" for i in range(files)]
    places = {key: names[i % files] for i, key in enumerate(sorted(tensors))}
    for name in names:
        write_tensors(folder, {key: tensor for key, tensor in tensors.items() if places[key] == name}, name)
    size = sum(tensor.nbytes for tensor in tensors.values())
    write_json(folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": places})
