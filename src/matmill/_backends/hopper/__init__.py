"""The back end for H100 and H200 GPUs: CUDA kernels, compiled at first use, and the planner that picks among them."""
