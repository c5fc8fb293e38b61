"""The compiled back end: what it chooses, what it costs small jobs, and where it runs."""

import re
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d

import torchid
from tests.neighbors.truth import all_distances, assert_exact, curved, gaussian
from torchid.neighbors import Space
from torchid.neighbors.backends import chain
from torchid.neighbors.compiled import Compiled, kernels, searches
from torchid.neighbors.compiled.projection import Projected


def image_patches():
    """Smooth sky beside foliage: some rows are settled by a few components, and others by none."""
    return extract_patches_2d(
        load_sample_image("china.jpg"), (8, 8), max_patches=6000, random_state=0
    ).reshape(6000, -1)


COMPILED = pytest.mark.parametrize("backend", ["compiled tree", "compiled scan"], indirect=True)


@pytest.mark.parametrize(
    ("X", "method"),
    [
        (gaussian(12_000, 3), "k-d tree in 3 features"),
        (curved(8000, 2, 100), "k-d tree in 8 principal components"),
        (image_patches(), "int16 scan in .* principal components, with tests after"),
        (gaussian(7500, 50), "int16 scan in 50 features"),
    ],
)
def test_the_method_follows_the_data_and_is_shown(X, method, rounds):
    assert_exact(torchid.knn(X, 5), X, n_rows=150)
    assert re.search(method, rounds()[0])
    assert sum(int(line.split()[0]) for line in rounds()) < 1.1 * len(X)


@COMPILED
@given(
    seed=st.integers(0, 2**16),
    n_features=st.sampled_from([1, 9, 70, 700]),
    spread=st.sampled_from([0, 1, 8]),
    order=st.sampled_from(["euclidean", "manhattan"]),
    separate=st.booleans(),
)
def test_no_point_but_the_candidates_is_nearer_than_the_floor(
    backend, seed, n_features, spread, order, separate
):
    X = curved(300, 4, n_features, seed) * np.exp(spread * np.random.default_rng(seed).normal(size=(300, 1)))
    points = torch.tensor(X[:150])[None]
    queries = torch.tensor(X[150:])[None] if separate else points
    ((_, indices, floor, clean),) = Compiled(points, Space(order)).propose(queries, 7, 5)
    others = all_distances(queries[0], points[0], order) + np.diag(np.full(150, np.inf if clean else 0))
    np.put_along_axis(others, indices[0].numpy(), np.inf, 1)
    assert (floor[0].numpy() <= others.min(1)).all()
    assert np.median(floor[0].numpy() / others.min(1)) > 0.99


def test_rounding_moves_a_projection_no_more_than_stated():
    rows = torch.full((8, 4096), 0.1) + torch.arange(8)[:, None]
    axes = torch.linalg.qr(torch.ones(4096, 8, dtype=torch.float64).tril()).Q
    projected = Projected.of(rows, axes.float())
    moved = (projected.scores - rows.double() @ axes).norm(dim=1) / rows.norm(dim=1)
    assert 0 < moved.max() <= projected.error


@COMPILED
def test_any_number_of_threads_gives_the_same_result(backend, monkeypatch):
    X, pools, pool = curved(2100, 6, 24), [], searches.ThreadPoolExecutor
    expected = torchid.knn(X, 9)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(searches, "ThreadPoolExecutor", lambda size: pools.append(size) or pool(size))
    found = torchid.knn(X, 9)
    assert set(pools) == {3}
    np.testing.assert_array_equal(found.indices, expected.indices)
    np.testing.assert_array_equal(found.distances, torchid.knn(X, 9, backend="torch").distances)


@COMPILED
def test_queries_are_taken_within_the_budget(backend):
    points, queries = (torch.tensor(curved(n, 4, 12))[None] for n in (200, 500))
    whole = torchid.knn(points, 5, queries=queries).indices
    with torchid.memory_budget(2**16):
        parts = list(Compiled(points, Space()).propose(queries, 8, 6))
    assert len(parts) > 4
    assert [row for part in parts for row in range(500)[part.rows]] == list(range(500))
    assert torch.equal(torch.cat([part.indices for part in parts], 1)[..., :5], whole)


@COMPILED
def test_subnormal_numbers_may_be_read_as_zero(backend):
    X = np.repeat(gaussian(100), 3, 0)
    torch.set_flush_denormal(True)
    try:
        assert_exact(torchid.knn(X, 4), X)
    finally:
        torch.set_flush_denormal(False)


def test_kernels_are_cached_where_they_can_be_and_work_where_not(monkeypatch):
    assert all(Path(kernel.stats.cache_path).is_dir() for kernel in (kernels.scan, kernels.descend))
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    uncached = kernels._compiled(lambda x: x + 1)
    assert (uncached(1), uncached.stats.cache_path) == (2, None)


def test_small_jobs_do_not_load_numba():
    script = """
import sys, numpy, scipy.sparse, torchid
for X in numpy.random.rand(5000, 3), numpy.random.rand(2000, 300), scipy.sparse.eye(2000):
    torchid.knn(X, 5)
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(("fast", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_torch_multiplies_bfloat16_where_the_cpu_can(fast, dtype, monkeypatch, rounds):
    monkeypatch.setattr(chain, "has_bfloat16", lambda: fast)
    X = curved(2000, 12, 40)
    assert_exact(torchid.knn(X, 3, backend="torch"), X, n_rows=40)
    assert f"torch.{dtype}" in rounds()[0]
