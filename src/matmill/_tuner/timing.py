"""Side-by-side timing, for the tuner and the benchmark. Candidates take turns in shuffled rounds; the median counts."""

import contextlib
import itertools
import random
import statistics
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

Name = TypeVar("Name", bound=Hashable)
Inputs = TypeVar("Inputs")

_MOST_SETS = 64
_MOST_CALLS = 256  # in one graph
_PAUSE_SECONDS = 0.15  # the longest wait for the last library's threads on the CPU: OpenBLAS's spin for 0.12 s
_EAGER_CALLS = 16
_THREADS = Path("/proc/self/task")


def rotation(input_bytes: int, device: torch.device) -> int:
    """How many copies of the inputs must take turns for each to have left a GPU's L2 cache before its next use.

    A few times the cache's size is too little: lines that are marked to be evicted first spare the others, which then
    outlast a whole turn and flatter a memory-bound kernel by up to 5%.
    """
    if device.type != "cuda":
        return 1
    room = min(32 * torch.cuda.get_device_properties(device).L2_cache_size, torch.cuda.mem_get_info(device)[0] // 4)
    return max(1, min(_MOST_SETS, int(room) // max(input_bytes, 1)))


def _median_of_rounds(samplers: Mapping[Name, Callable[[], float]], rounds: int) -> dict[Name, float]:
    samples: dict[Name, list[float]] = {name: [] for name in samplers}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(samplers), len(samplers)):
            samples[name].append(samplers[name]())
    return {name: statistics.median(times) for name, times in samples.items()}


def _behind_another(work: Callable[[], object]) -> float:
    """The GPU's microseconds for `work`, which is run twice and timed the second time."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # keeps the GPU busy, which hides the launch of the timed one
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _graph_sampler(
    function: Callable[[Inputs], object], sets: Sequence[Inputs], calls: int, pool: Any
) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        for call in range(calls):
            function(sets[call % len(sets)])
    finally:
        graph.capture_end()
    return lambda: _behind_another(graph.replay) / calls


_side_streams: dict[int, torch.cuda.Stream] = {}  # one each: cuBLAS keeps a workspace for every stream that it sees


def _on_gpu(
    candidates: Mapping[Name, Callable[[Inputs], object]], sets: Sequence[Inputs], rounds: int, sample_us: float
) -> dict[Name, float]:
    stream = _side_streams.setdefault(torch.cuda.current_device(), torch.cuda.Stream())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for function in candidates.values():
            function(sets[0])
        pool = torch.cuda.graph_pool_handle()
        probe = _graph_sampler(next(iter(candidates.values())), sets, len(sets), pool)
        calls = len(sets) * max(1, min(_MOST_CALLS, round(sample_us / probe())) // len(sets))
        samplers = {name: _graph_sampler(function, sets, calls, pool) for name, function in candidates.items()}
        return _median_of_rounds(samplers, rounds)


def _another_thread_runs() -> bool:
    for thread in set(_THREADS.iterdir()) - {_THREADS / str(threading.get_native_id())}:
        with contextlib.suppress(OSError):  # it has ended
            if (thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R"):
                return True
    return False


def _let_threads_fall_asleep() -> None:
    end = time.perf_counter() + _PAUSE_SECONDS
    while time.perf_counter() < end and _another_thread_runs():
        time.sleep(0.001)


def _cpu_sampler(function: Callable[[Inputs], object], sets: Sequence[Inputs], sample_us: float) -> Callable[[], float]:
    turns = itertools.cycle(sets)

    def sample() -> float:
        _let_threads_fall_asleep()
        function(next(turns))
        calls, start = 0, time.perf_counter()
        while (elapsed := (time.perf_counter() - start) * 1e6) < sample_us or not calls:
            function(next(turns))
            calls += 1
        return elapsed / calls

    return sample


def _eager_sampler(
    function: Callable[[Inputs], object], sets: Sequence[Inputs], device: torch.device
) -> Callable[[], float]:
    def sample() -> float:
        function(sets[-1])
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for call in range(_EAGER_CALLS):
            function(sets[call % len(sets)])
        torch.cuda.synchronize(device)
        return (time.perf_counter() - start) * 1e6 / _EAGER_CALLS

    return sample


def compare(
    candidates: Mapping[Name, Callable[[Inputs], object]],
    sets: Sequence[Inputs],
    device: torch.device,
    rounds: int = 9,
    sample_us: float = 3000,
    eager: bool = False,
) -> dict[Name, float]:
    """Microseconds per call of each candidate. On a GPU, each runs as a CUDA graph of the same number of calls.

    With `eager` there are no graphs, and the time is the host's or the GPU's, whichever is behind.
    """
    if device.type == "cuda" and eager:
        return _median_of_rounds({name: _eager_sampler(f, sets, device) for name, f in candidates.items()}, rounds)
    if device.type == "cuda":
        with torch.cuda.device(device):
            times = _on_gpu(candidates, sets, rounds, sample_us)
        torch.cuda.empty_cache()  # the graphs are gone, and nothing else can use their pool
        return times
    return _median_of_rounds({name: _cpu_sampler(f, sets, sample_us) for name, f in candidates.items()}, rounds)


def compare_queued(
    candidates: Mapping[Name, Callable[[Inputs], object]], sets: Sequence[Inputs], rounds: int
) -> dict[Name, float]:
    """Microseconds per call on the current GPU, without graphs, for calls that take milliseconds."""

    def sampler(function: Callable[[Inputs], object]) -> Callable[[], float]:
        turns = itertools.cycle(sets)
        return lambda: _behind_another(lambda: function(next(turns)))

    return _median_of_rounds({name: sampler(function) for name, function in candidates.items()}, rounds)


def host_times(
    candidates: Mapping[Name, Callable[[], object]], device: torch.device, calls: int = 200
) -> dict[Name, float]:
    """Microseconds that an eager call keeps the host busy. `calls` must fit the GPU's launch queue."""

    def sampler(function: Callable[[], object]) -> Callable[[], float]:
        def sample() -> float:
            function()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            start = time.perf_counter()
            for _ in range(calls):
                function()
            return (time.perf_counter() - start) * 1e6 / calls

        return sample

    return _median_of_rounds({name: sampler(function) for name, function in candidates.items()}, 15)
