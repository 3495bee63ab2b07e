"""The device's two ceilings, measured in the same run as the cases."""

import functools
from dataclasses import dataclass

import torch

from matmill import _native
from matmill._backends.cuda.nvrtc import Kernel, constants
from matmill._call import arguments
from matmill._cli.bench.peers import peers_of
from matmill._cli.shapes.case import Case, Inputs
from matmill._plan.plan import Plan, Step, words64
from matmill._plan.slots import MATRICES
from matmill._planner import ranking
from matmill._tuner import timing

_PROBE_BLOCK_BYTES = 16384


@functools.cache
def peak_rate(dtype: str, allow_tf32: bool, device: torch.device) -> float:
    """Operations a second: the peer's on a large product of zeros, which draw too little power to slow the clock.

    `allow_tf32` only tells results apart: the caller has set it.
    """
    size = 1024 if device.type == "cpu" else 8192 if _native.DTYPES[dtype] <= 2 else 4096
    case = Case(size, size, size, dtype)
    zeros = torch.zeros(size, size, dtype=getattr(torch, dtype), device=device)
    rounds = 5 if device.type == "cpu" else 50  # long enough for a GPU's clock to recover from the last case
    inputs = Inputs(zeros, zeros.mT.clone(), {})
    return case.operations / min(timing.compare(peers_of(case, [inputs]), [0], device, rounds).values()) * 1e6


def probe_plan(size: int, capability: int) -> Plan:
    """Reads the first `size` bytes of `a`."""
    arguments = (words64(MATRICES["a"][0]), words64(MATRICES["out"][0]))
    step = Step("read", Kernel("probe", capability, (constants(),)), (size // _PROBE_BLOCK_BYTES, 1, 1), 256, arguments)
    return Plan("hopper", "the memory's bandwidth", "probe", (step,))


@functools.cache
def bandwidth(device: torch.device) -> float:
    """Bytes a second, of a kernel that only reads far more than the caches hold."""
    data = torch.rand(2**26 if device.type == "cpu" else 2**28, device=device)
    if device.type == "cpu" or torch.version.hip:
        return data.nbytes / timing.compare({"read": torch.sum}, [data], device, rounds=5)["read"] * 1e6
    program = ranking.load(probe_plan(data.nbytes, ranking.machine_of(device.index).capability), device.index)
    kind, call = arguments.parse(data, data)
    times = timing.compare({"read": lambda _: arguments.run(kind, call, None, program)}, [data], device, rounds=5)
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
