"""Data larger than the budget, and data spread over processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.base import clone

import torchid
from tests.neighbors.truth import assert_exact, curved, gaussian
from torchid.neighbors import find_neighborhood
from torchid.neighbors.backends.rounding import Frame, Products, Rounded
from torchid.neighbors.backends.scanning import torch_scan
from torchid.neighbors.backends.tiles import Tiles
from torchid.neighbors.certify import refine
from torchid.neighbors.select import keep_nearest, smallest
from torchid.neighbors.space import EUCLIDEAN


@pytest.mark.slow
def test_a_file_four_times_the_budget_streams(tmp_path, device):
    X = curved(2048, 4, 512)
    np.save(tmp_path / "points.npy", X)
    mapped, budget = np.load(tmp_path / "points.npy", mmap_mode="r"), X.nbytes // 4
    with torchid.memory_budget(budget):
        assert_exact(
            torchid.knn(mapped, 2, queries=mapped[:200], device=device), X, queries=X[:200], n_rows=50
        )
    assert 0 < peak_memory(budget, lambda: torchid.knn(mapped, 2, queries=mapped[:100])) < budget


def peak_memory(budget, function):
    with (
        torchid.memory_budget(budget),
        torch.autograd.profiler.profile(profile_memory=True) as profile,
    ):
        function()
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in profile.kineto_results.events()
        if event.name() == "[memory]"
    )
    return np.cumsum([size for _, size in changes]).max()


@pytest.mark.parametrize(
    ("name", "order"), [("TwoNN", "F"), ("TLE", "C"), ("CorrInt", "C"), ("FisherS", "C")]
)
def test_estimators_copy_no_data_that_stream(name, order):
    X = curved(8000, 4, 128)
    X[:1000] *= 0.02
    X, mask = np.asarray(np.r_[X, X[:9]], order=order), np.arange(8009) % 50 > 0
    streamed = getattr(torchid.dimension, name)(max_queries=60)
    assert peak_memory(X.nbytes // 4, lambda: streamed.fit(X, mask=mask)) < X.nbytes / 2
    assert streamed.dimension_ == pytest.approx(clone(streamed).fit(X, mask=mask).dimension_, rel=1e-9)


def on_shards(rank, group, X, bounds):
    shard = X[bounds[rank] : bounds[rank + 1]]
    found = torchid.knn(shard, 3, process_group=group)
    asked = torchid.knn(shard, 3, "cosine", queries=X[: 10 * rank] + 1, process_group=group)
    distinct = find_neighborhood(shard, 3, process_group=group)
    results = {
        "distances": found.distances,
        "indices": found.indices,
        "asked": asked.indices,
        "distinct": distinct.distances,
        "distinct indices": distinct.indices,
        "per input": distinct.per_input(distinct.distances[:, 0]),
        "copies": distinct.n_duplicates,
        "sampled": len(find_neighborhood(shard[:200], 3, max_queries=50, process_group=group).distances),
    }
    for name, bad in ("NaN", shard * np.nan), ("features", shard[:, :2]):
        with pytest.raises(ValueError, match=name):
            torchid.knn(bad if rank == 2 else shard, 3, process_group=group)
    return results


def test_uneven_and_empty_shards_equal_one_process(run_ranks):
    G = gaussian(600)
    X = np.r_[G, G[:40], G[[50] * 20 + [60] * 3] + 1e-8 * gaussian(23, seed=1)]
    results = run_ranks(on_shards, 3, X, [0, 250, 250, len(X)])
    whole, distinct = torchid.knn(X, 3), find_neighborhood(X, 3)
    expected = {
        "distances": whole.distances,
        "indices": whole.indices,
        "asked": torchid.knn(X, 3, "cosine", queries=np.r_[X[:10], X[:20]] + 1).indices,
        "distinct": distinct.distances,
        "distinct indices": distinct.indices,
        "per input": distinct.per_input(distinct.distances[:, 0]),
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(np.concatenate([result[name] for result in results]), values, name)
    assert [result["copies"] for result in results] == [63] * 3
    assert [result["sampled"] for result in results] == [25, 0, 25]


def test_the_example_runs_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "distributed.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", example]
    path = os.pathsep.join([str(example.parents[1]), os.environ.get("PYTHONPATH", "")])
    env = {**os.environ, "PYTHONPATH": path}
    printed = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert float(re.search(r"4500 points have dimension (.*)", printed)[1]) == pytest.approx(2, abs=0.15)


def test_a_search_tile_never_reads_the_device():
    points = torch.empty(2, 4096, 20, device="meta")
    rounded = Rounded.of(points, Frame.around(points, points, None), torch.float16)
    scores, indices = smallest(Products()(rounded.facing(rounded.table), rounded.table), 8)
    floors = rounded.lowest_distance(scores, rounded.norms, rounded.drift)
    lengths, indices = keep_nearest(EUCLIDEAN.lengths(points, points, indices), indices, 3)
    assert (floors.device.type, lengths.shape, indices.shape) == ("meta", (2, 4096, 3), (2, 4096, 3))


@pytest.mark.parametrize("masked", [False, True])
def test_a_small_search_is_proposed_and_certified_without_reading_the_device(masked):
    points, own = (
        torch.empty(2, 300, 20, device="meta"),
        torch.empty(2, 300, dtype=torch.int64, device="meta"),
    )
    mask = own > 0 if masked else None
    (proposal,) = Tiles(points, mask, torch.float16, torch_scan, EUCLIDEAN).propose(points, 8, 4)
    settled = refine(proposal, points, own, points, mask, EUCLIDEAN, 3)
    assert [(x.device.type, x.shape[2:]) for x in settled] == [("meta", (3,)), ("meta", (3,)), ("meta", ())]


def test_a_search_leaves_scikit_learns_own_threads_alone():
    script = """
import numpy, torchid
X = numpy.random.rand(1500, 100).astype("float32")
torchid.knn(X, 2)
from sklearn.neighbors import NearestNeighbors
NearestNeighbors().fit(X).kneighbors()
"""
    env = {**os.environ, "OMP_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", script], env=env, check=True, capture_output=True, text=True)
    assert "OpenBLAS" not in done.stdout + done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="FAISS is used unasked on Linux alone")
def test_a_forked_worker_can_search_when_faiss_was_imported_first():
    pytest.importorskip("faiss")
    script = """
import faiss, torch, torchid
X = torch.randn(300, 20)
search = lambda _: torchid.knn(X, 5).distances
expected = search(None)
loader = torch.utils.data.DataLoader(
    [0], collate_fn=search, num_workers=1, timeout=30, multiprocessing_context="fork"
)
assert torch.equal(next(iter(loader)), expected)
assert faiss.omp_get_max_threads() == 2
"""
    env = {**os.environ, "OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], check=True, env=env, cwd=Path(__file__).parents[2])
