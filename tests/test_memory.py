"""What cannot fit is refused with its size, before it is allocated."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from torchid import memory

linux = pytest.mark.skipif(sys.platform != "linux", reason="Linux's limits")

# Each would fit in 200 GB, so that it is the cap that refuses them.
_UNDER_A_CAP = """
import resource
import numpy as np, pytest, scipy.sparse, torch, torchid

X = np.random.default_rng(0).normal(size=(60_000, 3))
segments = torchid.Hidalgo(1, n_sweeps=10).fit(X)
cap = resource.getpagesize() * int(open("/proc/self/statm").read().split()[0]) + 2**31
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for request in (
    lambda: torchid.knn(X, 50_000),
    lambda: torchid.ESS(k=50_000).fit(X),
    lambda: torchid.PCA().fit(scipy.sparse.eye_array(50_000, format="csr")),
    lambda: torchid.PH(n_subsamples=10**9).fit(X[:99]),
    lambda: torchid.Hidalgo(2, n_chains=10_000).fit(X),
    lambda: segments.coclustering(np.arange(200_000) % len(X)),
    lambda: torchid.ElasticMap((1000, 1000)).fit(X),
    lambda: torchid.PrincipalTree(10_000).fit(X),
    lambda: torchid.metrics.qdm(X, X, max_points=len(X)),
    lambda: torchid.nn.MemoryQueue(10**7, 4000),
):
    with pytest.raises(MemoryError, match="would need [0-9.]+ GB"):
        request()
"""


@linux
def test_requests_beyond_a_cap_on_the_process():
    subprocess.run([sys.executable, "-c", _UNDER_A_CAP], check=True, cwd=Path(__file__).parents[1])


@pytest.mark.parametrize(
    ("own", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("5:cpu:/other\n4:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("4:memory:/docker/abc", "memory/memory.limit_in_bytes"),
    ],
)
@pytest.mark.parametrize(("limit", "binds"), [("300000000\n", True), ("max\n", False)])
def test_the_limit_of_a_container_or_a_job_counts(own, file, limit, binds, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(limit)
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_physical_memory", memory._physical_memory.__wrapped__)
    assert (memory.capacity(torch.device("cpu")) == 300_000_000) == binds


def test_windows_has_a_limit_too(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(MemoryError):
        memory.check_memory(10**15, "It", torch.device("cpu"))


@pytest.mark.parametrize(("free", "cached", "expected"), [(78, 0, 20), (3, 0, 1), (1, 8, 4), (0, 0, 1 / 32)])
def test_the_budget_follows_what_a_model_leaves_free_on_a_card(free, cached, expected, monkeypatch):
    GiB = 2**30
    monkeypatch.setattr(memory, "_default_budgets", {})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * GiB))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GiB, 80 * GiB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: (80 - free) * GiB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: (80 - free - cached) * GiB)
    assert memory.budget(torch.device("cuda", 0)) == expected * GiB
