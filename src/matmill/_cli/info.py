"""Which devices are here, and whether each back end works on them."""

from collections.abc import Callable

import torch

from matmill import _native
from matmill._backends.cuda import nvrtc
from matmill._backends.hopper import planner
from matmill._backends.triton.compiler import triton_version
from matmill._plan.machine import Machine
from matmill._planner import loading


def best_device() -> torch.device:
    """The benchmark's timing needs CUDA graphs, which ROCm has too."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def nvidia_gpus() -> list[Machine]:
    """Each model of NVIDIA GPU here."""
    try:
        return list(dict.fromkeys(map(loading.machine_of, range(_native.gpu_count()))))
    except RuntimeError:
        return []


def _failures(*requirements: Callable[[], object]) -> list[str]:
    reasons = []
    for requirement in requirements:
        try:
            requirement()
        except RuntimeError as error:
            reasons.append(str(error))
    return reasons


def hopper_status() -> list[str]:
    """The verdict, and then its details."""
    reasons = [] if torch.version.cuda else ["this PyTorch is not a CUDA build; install one"]
    reasons += _failures(lambda: _native.gpu_properties(0), nvrtc.nvrtc_version)
    if not reasons and not torch.cuda.is_available():
        reasons.append(f"PyTorch cannot use the GPU; install a driver for CUDA {torch.version.cuda}")
    if reasons:
        return ["does not work here", *reasons]
    gpus = [loading.machine_of(index) for index in range(torch.cuda.device_count())]
    lines = [f"cuda:{index} is {gpu.name} (sm_{gpu.capability})" for index, gpu in enumerate(gpus)]
    if all(gpu.capability != planner.CAPABILITY for gpu in gpus):
        return ["does not work here", f"it needs an H100 or an H200 (sm_{planner.CAPABILITY})", *lines]
    return [f"works, with NVRTC {nvrtc.nvrtc_version()}", *lines]


def triton_status() -> list[str]:
    device = best_device()
    reasons = _failures(triton_version) + (["PyTorch sees no GPU"] if device.type == "cpu" else [])
    return ["does not work here", *reasons] if reasons else [f"works, with Triton {triton_version()}, on {device}"]
