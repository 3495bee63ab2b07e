"""Which kernels take the time of a call."""

from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity

_CALLS = 3


def top_kernels(title: str, function: Callable[[], object], device: torch.device, most: int) -> str:
    """On the CPU, operators. A kernel of matmill may start before the last has ended, so times can add up to more."""
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        for _ in range(_CALLS):
            function()
        torch.get_device_module(device).synchronize()
    events = [
        ((each.self_device_time_total if on_gpu else each.self_cpu_time_total) / _CALLS, each.count / _CALLS, each.key)
        for each in profiler.key_averages()
    ]
    events = sorted((each for each in events if each[0]), reverse=True)
    lines = [f"{title}: {sum(x[1] for x in events):.0f} kernels, {sum(x[0] for x in events):.0f} µs"]
    return "\n".join(
        lines + [f"  {time:9.1f} µs in {count:3.0f} of {name[:90]}" for time, count, name in events[:most]]
    )
