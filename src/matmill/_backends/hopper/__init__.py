"""The back end for H100 and H200 GPUs: CUDA kernels, compiled at first use, and the planner that picks among them."""

from pathlib import Path

KERNELS = Path(__file__).parent / "kernels"
