"""Checks and times one case."""

import contextlib
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import matmill
from matmill import _timing
from matmill._bench import peers
from matmill._bench.cases import Case, Inputs, Quantizing
from matmill._bench.peers import on_sets, peers_of
from matmill._bench.roofline import Roofline

# A 16-bit result is rounded once. The others gather the rounding of their sums.
TOLERANCES = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 1e-5, "tf32": 4e-3, "float64": 1e-12, "int32": 0}
_GPU_ROUNDS = 25  # at the power limit the clock jumps by 10% between samples
_CPU_ROUNDS = 5


class WrongResultError(Exception):
    pass


@dataclass(frozen=True)
class Result:
    suite: str
    case: Case
    device: str
    plan: str
    tuned: bool
    error: float
    microseconds: float
    peer: str
    peer_microseconds: float
    roofline: Roofline
    rms_error: float | None = None  # these two for float8, where libraries sum in different ways
    peer_rms_error: float | None = None

    @property
    def ratio(self) -> float:
        return self.peer_microseconds / self.microseconds

    @property
    def tflops(self) -> float:
        return self.case.operations / self.microseconds / 1e6

    @property
    def tbs(self) -> float:
        return self.case.bytes / self.microseconds / 1e6

    @property
    def roofline_share(self) -> float:
        return self.roofline.microseconds(self.case) / self.microseconds


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    listing = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.*)", listing.read_text() if listing.exists() else "", re.MULTILINE)
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def _ours(x: Inputs) -> Any:
    return matmill.quantize(x.a, **x.keywords) if "block" in x.keywords else matmill.matmul(x.a, x.b, **x.keywords)


@contextlib.contextmanager
def _settings(case: Case) -> Iterator[None]:
    """The same for matmill and its peers."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = case.allow_tf32
    try:
        with matmill.options(backend=case.backend, allow_tf32=case.allow_tf32):
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _device_for(case: Case, best: torch.device) -> torch.device:
    return torch.device("cpu") if case.backend == "cpu" else best


def check(case: Case, inputs: Inputs) -> float:
    """The largest error of any element, relative to its own size plus that of a typical one."""
    if isinstance(case, Quantizing):
        pairs = zip(_ours(inputs), peers.quantized(inputs), strict=True)
        if not all(torch.equal(ours.float(), theirs.float()) for ours, theirs in pairs):
            raise WrongResultError(f"{case} is wrong: it differs from the same steps in PyTorch")
        return 0
    expected = peers.reference(inputs)
    typical = max(float(expected.square().mean().sqrt()), 1 if case.fused else case.k**0.5)
    error = float(((_ours(inputs) - expected).abs_() / expected.abs_().add_(typical)).max())
    allowed = TOLERANCES["tf32" if case.allow_tf32 else case.out_dtype]
    if not error <= allowed:
        raise WrongResultError(f"{case} is wrong: its error is {error:.2g}, where {allowed:.2g} is allowed")
    return error


def _rms_errors(case: Case, inputs: Inputs) -> list[float]:
    """Of matmill and of its peer, relative to the size of the result."""
    if not case.dtype.startswith("float8") or not peers.has_8bit_peer(case, inputs.a.device):
        return []
    expected, results = peers.reference(inputs), (_ours(inputs), peers.scaled_mm(peers.for_scaled_mm(inputs)))
    return [float((result - expected).double().norm() / expected.double().norm()) for result in results]


def _plan_of(case: Case, x: Inputs) -> tuple[str, bool]:
    if isinstance(case, Quantizing):
        return "quantize", False
    plan = matmill.explain(x.a, x.b, **x.keywords)
    return plan._configuration, plan._tuned


def measure(suite: str, case: Case, best: torch.device) -> Result:
    device = _device_for(case, best)
    torch.manual_seed(0)
    sets = [case.make_inputs(device) for _ in range(_timing.rotation(case.input_bytes, device))]
    with _settings(case):
        error, errors = check(case, sets[0]), _rms_errors(case, sets[0])
        rounds = _CPU_ROUNDS if device.type == "cpu" else _GPU_ROUNDS
        times = _timing.compare(
            {"matmill": on_sets(_ours, sets), **peers_of(case, sets)}, range(len(sets)), device, rounds
        )
        plan, roofline = _plan_of(case, sets[0]), Roofline.measure(case, device)
    ours, peer = times.pop("matmill"), min(times, key=times.__getitem__)
    return Result(suite, case, device_name(device), *plan, error, ours, peer, times[peer], roofline, *errors)


def host_times(device: torch.device) -> dict[str, float]:
    """Microseconds that one small eager call keeps the host busy."""
    case = Case(8, 8, 8, "float32", "NN") if device.type == "cpu" else Case(256, 256, 256)
    a, b, _ = case.make_inputs(device)
    return _timing.host_times({"matmill": lambda: matmill.matmul(a, b), "torch.mm": lambda: torch.mm(a, b)}, device)


def write_trace(cases: list[Case], best: torch.device, path: Path) -> None:
    """A Chrome trace of a few eager calls of matmill and of each peer. It is taken apart from the timings."""
    with torch.profiler.profile(acc_events=True) as profiler:
        for case in cases:
            sets = [case.make_inputs(_device_for(case, best))]
            for name, function in {"matmill": on_sets(_ours, sets), **peers_of(case, sets)}.items():
                with _settings(case), torch.profiler.record_function(f"{name}: {case}"):
                    for _ in range(3):
                        function(0)
                    if best.type == "cuda":
                        torch.cuda.synchronize(best)
    profiler.export_chrome_trace(str(path))
