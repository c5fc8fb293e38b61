import os
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import hypothesis
import pytest
import torch

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="a torch device to compute on, or 'simulated'")


def pytest_configure(config):
    if config.getoption("--device") == "simulated":
        config.pluginmanager.import_plugin("tests.simulated_gpu")


@pytest.fixture(scope="session")
def device(request):
    return torch.empty(0, device=request.config.getoption("--device")).device


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data sets that docs/data.md describes."""
    if "TORCHID_DATA" not in os.environ:
        pytest.skip("TORCHID_DATA is not set")
    return Path(os.environ["TORCHID_DATA"])


@pytest.fixture
def run_ranks(tmp_path):
    """``run_ranks(function, world_size, *args)`` calls ``function(rank, group, *args)`` in real gloo
    processes and returns their results. Starting them takes seconds, so check many things in one call."""

    def run(function, world_size, *args):
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        (tmp_path / "job").write_bytes(cloudpickle.dumps((function, args)))
        (tmp_path / "rendezvous").unlink(missing_ok=True)
        script = Path(__file__).with_name("rank_main.py")
        root = os.pathsep.join([str(script.parents[1]), os.environ.get("PYTHONPATH", "")])
        env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": root}
        ranks = [
            subprocess.Popen([sys.executable, script, tmp_path, str(rank), str(world_size)], env=env)
            for rank in range(world_size)
        ]
        try:
            assert [process.wait(timeout=300) for process in ranks] == [0] * world_size
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        return [pickle.loads((tmp_path / f"result{rank}").read_bytes()) for rank in range(world_size)]

    return run
