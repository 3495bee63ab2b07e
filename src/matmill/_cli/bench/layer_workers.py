"""Compiles what the cases of layers need in processes side by side, which leave it in the caches on disk."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

from matmill._cli.bench.layer_case import Layer

_WORKER_BYTES = 6e9  # of the GPU's memory, on average
_COMPILING = ("compiled", "liger")  # the other peers have their kernels ready, or share matmill's


def _run_once(case: Layer, name: str | None, device: torch.device) -> None:
    """A peer, or else matmill. What fails here is left to the case's own call, which reports it."""
    from torch._inductor import config

    # Inductor's own workers would only add to the processes, and each would import torch again.
    serially = {"compile_threads": 1} if multiprocessing.parent_process() else {}
    with contextlib.suppress(RuntimeError), config.patch(serially):
        if name:
            case.candidate(name, [case.make_inputs(device)])
        else:
            case.run(case.make_inputs(device))
    torch.cuda.empty_cache()


def compile_ahead(cases: list[Layer], device: torch.device) -> None:
    jobs: list[tuple[Layer, str | None]]
    jobs = [(case, name) for case in cases for name in case.names() if name in _COMPILING]
    own, jobs = jobs[:1], [*jobs[1:], *((case, None) for case in cases)]
    count = min(len(jobs), len(os.sched_getaffinity(0)) - 1)
    if device.type == "cuda":
        count = min(count, int(torch.cuda.mem_get_info(device)[0] / _WORKER_BYTES) - 1)
    if count < 1:
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
    try:
        futures = [pool.submit(_run_once, case, name, device) for case, name in jobs]
        for case, name in own:  # so that this process has started its compiler too
            _run_once(case, name, device)
        for future in futures:
            future.exception()
    finally:
        pool.shutdown(cancel_futures=True)
