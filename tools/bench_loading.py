"""Times loading a quantized checkpoint and its first forward pass, against transformers over the wide model.

    python tools/bench_loading.py [FORMAT ...] [--layers N] [--tokens N] [--folder PATH]

The model is a Llama of the 8B model's sizes with random weights, on the GPU if there is one. Each sample is a process
of its own, which has done its imports and made its CUDA context, and finds the files in the page cache. A format's
first sample starts with an empty cache of kernels, and is shown apart. A ratio is our time over transformers'.
"""

import argparse
import functools
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import matmill

# A forked process can use the GPU only if this one has not. transformers would import torchao, which starts CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
sys.modules["torchao"] = None  # type: ignore[assignment]

from model_steps import DEVICE, hardware, llama, milliseconds, twin  # noqa: E402
from transformers import LlamaForCausalLM, logging  # noqa: E402

ROUNDS = 3


def _words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _integers(n: int, k: int, along_k: bool) -> dict[str, torch.Tensor]:
    codes, scales = _words(k // 8, n) if along_k else _words(k, n // 8), torch.rand(-(-k // 128), n).half() / 512
    return {"qweight": codes, "qzeros": _words(-(-k // 128), n // 8), "scales": scales}


def _blocks(n: int, k: int) -> dict[str, torch.Tensor]:
    codes = _words(n, k // 4).bitwise_and_(~0x40404040).view(torch.float8_e4m3fn)  # none is NaN
    return {"weight": codes, "weight_scale_inv": torch.rand(-(-n // 128), -(-k // 128)) / 32}


# matmill writes the other formats itself. These get random codes, and their heads stay wide.
FOREIGN: dict[str, tuple[Callable[[int, int], dict[str, torch.Tensor]], dict[str, Any]]] = {
    "gptq": (functools.partial(_integers, along_k=True), {"quant_method": "gptq", "bits": 4, "sym": False}),
    "awq": (functools.partial(_integers, along_k=False), {"quant_method": "awq"}),
    "fine-fp8": (_blocks, {"quant_method": "fp8"}),
}
FORMATS = ("int8", "fp8", "int4", "nf4", "mxfp4", "nvfp4", *FOREIGN)


def write(root: Path, formats: list[Any], tiny: bool, layers: int) -> None:
    (wide := llama(tiny, layers)).save_pretrained(root / "wide")
    for format in formats:
        if format not in FOREIGN:
            matmill.nn.convert(twin(wide), quantize=format).save_pretrained(root / format)
            continue
        (make, settings), tensors = FOREIGN[format], dict[str, torch.Tensor]()
        for key, x in wide.state_dict().items():
            parts = make(*x.shape) if key.endswith("_proj.weight") else {"weight": x.cpu()}
            tensors |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
        (root / format).mkdir(exist_ok=True)
        save_file(tensors, root / format / "model.safetensors")
        (root / format / "config.json").write_text(
            json.dumps(wide.config.to_dict() | {"quantization_config": settings})
        )


@torch.no_grad()
def seconds(folder: Path, caches: Path, tokens: int) -> tuple[float, float]:
    """For loading, and for the first forward pass."""
    os.environ["MATMILL_CACHE_DIR"] = str(caches / f"{folder.name}.cache")
    # NVRTC has a cache too. Each format's starts with only what torch has put there for the wide model.
    os.environ["CUDA_CACHE_PATH"] = str(own := caches / f"{folder.name}.cuda")
    if not own.exists() and (torchs := caches / "wide.cuda").exists():
        shutil.copytree(torchs, own)
    load = LlamaForCausalLM.from_pretrained if folder.name == "wide" else matmill.nn.from_pretrained
    text, made = torch.arange(tokens, device=DEVICE)[None], []
    loading = milliseconds(lambda: made.append(load(folder, device_map=DEVICE)))
    forward = milliseconds(lambda: made.append(made[0](text).logits))
    if not made[1].isfinite().all():
        raise ArithmeticError(f"the logits of {folder.name} are not finite")
    return loading / 1e3, forward / 1e3


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"by default all: {', '.join(FORMATS)}")
    parser.add_argument("--layers", type=int, default=4, metavar="N", help="the whole model has 32")
    parser.add_argument("--tokens", type=int, default=16, metavar="N", help="of the forward pass")
    parser.add_argument("--tiny", action="store_true", help="try the tool out on small sizes")
    parser.add_argument("--folder", type=Path, metavar="PATH", help="keeps the checkpoints, for runs of the same sizes")
    arguments = parser.parse_args()
    if unknown := set(arguments.formats) - set(FORMATS):
        parser.error(f"there is no format {min(unknown)!r}; choose from {', '.join(FORMATS)}")
    formats = arguments.formats or list(FORMATS)

    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as caches:
        root, names = arguments.folder or Path(caches), ["wide", *formats]
        if not all((root / name / "config.json").exists() for name in names):
            apart(write, root, formats, arguments.tiny, arguments.layers)
        print(apart(hardware))
        rounds = [
            {x: apart(seconds, root / x, Path(caches), arguments.tokens) for x in names} for _ in range(1 + ROUNDS)
        ]
    medians = {name: [statistics.median(each[name][i] for each in rounds[1:]) for i in (0, 1)] for name in names}
    print(f"{'':10}{'load, s':>9}{'forward':>9}{'ratio':>8}{'first time':>12}")
    for name, (loading, forward) in medians.items():
        ratios = (x / sum(medians["wide"]) for x in (loading + forward, sum(rounds[0][name])))
        print(f"{name:10}{loading:9.2f}{forward:9.2f}{next(ratios):8.2f}{next(ratios):12.2f}")


if __name__ == "__main__":
    main()
