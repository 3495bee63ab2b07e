"""The device's two ceilings, measured in the same run as the cases."""

import functools
from dataclasses import dataclass

import torch

from matmill._backends.cuda.nvrtc import KERNELS, Kernel, constants
from matmill._call import runtime
from matmill._call.call import Call
from matmill._cli.bench.case import Case
from matmill._cli.bench.peers import Inputs
from matmill._plan.operands import DTYPES
from matmill._plan.plan import Plan, word64
from matmill._plan.slots import ADDRESSES
from matmill._planner import loading
from matmill._tuner import timing

_PROBE_BLOCK_BYTES = 16384


@functools.cache
def peak_rate(dtype: str, allow_tf32: bool, device: torch.device) -> float:
    """Operations a second: the peer's on a large product of zeros, which draw too little power to slow the clock.

    `allow_tf32` only tells results apart: the caller has set it.
    """
    size = 1024 if device.type == "cpu" else 8192 if DTYPES[dtype].bits <= 16 else 4096
    case = Case(size, size, size, dtype)
    zeros = torch.zeros(size, size, dtype=getattr(torch, dtype), device=device)
    rounds = 5 if device.type == "cpu" else 50  # long enough for a GPU's clock to recover from the last case
    inputs = Inputs(zeros, zeros.mT.clone(), {})
    return case.operations / min(timing.compare(case.peers([inputs]), [0], device, rounds).values()) * 1e6


def probe_plan(size: int, capability: int) -> Plan:
    """Reads the first `size` bytes of `a`."""
    arguments = {"data": word64(ADDRESSES["a"].data), "sink": word64(ADDRESSES["out"].data)}
    kernel = Kernel(KERNELS / "probe.cu", capability, (constants(),))
    step = kernel.step("read", (size // _PROBE_BLOCK_BYTES, 1, 1), 256, arguments)
    return Plan("hopper", "the memory's bandwidth", "probe", (step,))


@functools.cache
def bandwidth(device: torch.device) -> float:
    """Bytes a second, of a kernel that only reads far more than the caches hold."""
    data = torch.rand(2**26 if device.type == "cpu" else 2**28, device=device)
    if device.type == "cpu" or torch.version.hip:
        return data.nbytes / timing.compare({"read": torch.sum}, [data], device, rounds=5)["read"] * 1e6
    program = loading.load(probe_plan(data.nbytes, loading.machine_of(device.index).capability), device.index)
    times = timing.compare({"read": lambda _: runtime.multiply(Call(data, data), program)}, [data], device, rounds=5)
    return data.nbytes / times["read"] * 1e6


@dataclass(frozen=True)
class Roofline:
    peak_tflops: float
    bandwidth_tbs: float

    @classmethod
    def measure(cls, case: Case, device: torch.device) -> "Roofline":
        return cls(peak_rate(case.dtype, case.allow_tf32, device) / 1e12, bandwidth(device) / 1e12)

    def microseconds(self, case: Case) -> float:
        return max(case.operations / self.peak_tflops, case.bytes / self.bandwidth_tbs) / 1e6
