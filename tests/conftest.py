import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

import matmill
from matmill import _native

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keeps the tests away from the user's cache. Parallel workers and subprocesses inherit the folder."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="matmill-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["MATMILL_CACHE_DIR"] = folder.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    ):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("hopper", marks=pytest.mark.gpu)])
def backend(request):
    """Runs a test on each back end."""
    with matmill.options(backend=request.param):
        yield request.param


@pytest.fixture
def device(backend):
    return torch.device("cpu") if backend == "cpu" else torch.device("cuda", 0)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty cache folder, and no plans remembered from another."""
    monkeypatch.setenv("MATMILL_CACHE_DIR", str(tmp_path / "cache"))
    _native.forget_programs()
    yield tmp_path / "cache"
    _native.forget_programs()
