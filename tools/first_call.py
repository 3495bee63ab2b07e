"""Times the first product of a new process on the GPU, with an empty cache and then with a warm one."""

import os
import subprocess
import sys
import tempfile
import time

CASES = [(16, 4096, 4096, None), (4096, 4096, 4096, None), (3000, 3072, 3072, None), (4095, 4095, 4095, "gelu_tanh")]


def time_first_call(m: int, n: int, k: int, activation: str | None) -> float:
    import torch

    import matmill

    x, weight, bias = (torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in ((m, k), (n, k), (n,)))
    torch.cuda.synchronize()
    start = time.perf_counter()
    matmill.linear(x, weight, bias if activation else None, activation=activation)
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    if sys.argv[1:]:
        print(f"{time_first_call(*CASES[int(sys.argv[1])]):.3f}")
        sys.exit()
    for index, case in enumerate(CASES):
        with tempfile.TemporaryDirectory() as folder:
            command, environment = [sys.executable, __file__, str(index)], os.environ | {"MATMILL_CACHE_DIR": folder}
            environment["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own
            empty, warm = (subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2))
        print(f"{case}: {empty} s with an empty cache, {warm} s with a warm one")
