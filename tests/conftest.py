import multiprocessing
import os
import pickle
import sys
from pathlib import Path

import cloudpickle
import hypothesis
import pytest
import torch

from tests import rank_main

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
    processes and returns their results."""

    def run(function, world_size, *args):
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        (tmp_path / "job").write_bytes(cloudpickle.dumps((function, args)))
        (tmp_path / "rendezvous").unlink(missing_ok=True)
        # Forking from a server that has done the imports saves each rank several seconds.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["pytest", "torch._dynamo", "torchid.mixture", "torchid.elastic.graphs", "torchid.elastic.maps"]
        )
        ranks = [
            context.Process(target=rank_main.main, args=(tmp_path, rank, world_size))
            for rank in range(world_size)
        ]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(300)
            assert [process.exitcode for process in ranks] == [0] * world_size
        finally:
            for process in ranks:
                process.kill()
                process.join()
        return [pickle.loads((tmp_path / f"result{rank}").read_bytes()) for rank in range(world_size)]

    return run
