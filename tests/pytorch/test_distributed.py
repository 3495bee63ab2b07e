"""The checks in `distributed/`, on two processes with gloo. One launch of torchrun runs them all."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from distributed.run import check_names
from filelock import FileLock

HERE = Path(__file__).parent
RANKS = 2


def launch(folder, names):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", HERE / "distributed/run.py", folder, *names]
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log) as torchrun,
    ):
        try:
            torchrun.wait(timeout=600)
        finally:
            torchrun.terminate()  # which it passes on to its ranks


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """Holds the reports of the selected checks. Parallel workers share it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if hasattr(request.config, "workerinput") else base) / "distributed"
    names = [item.callspec.params["name"] for item in request.session.items if item.path == Path(__file__)]
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            launch(folder, names)
    return folder


@pytest.mark.parametrize("name", check_names())
def test_on_two_ranks(name, folder):
    lines = [json.loads(line) for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines()]
    failures = [failure for check, failure, _ in lines if check == name]
    assert not any(failures), "\n".join(filter(None, failures))
    assert len(failures) == RANKS, f"the ranks did not all get this far:\n{(folder / 'log').read_text()[-5000:]}"
