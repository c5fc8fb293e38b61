"""Whole numbers, whose many ties go to the lower index in every metric, against exact arithmetic."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import torchid
from tests.neighbors.truth import all_distances, array
from torchid.neighbors import Space
from torchid.neighbors.backends import chain as backends
from torchid.neighbors.select import earliest

METRICS = ["euclidean", "cosine", "manhattan", "hamming"]


def exact_keys(queries, X, metric):
    """Numbers that rank as the distances do, and are equal where those are."""
    if metric != "cosine":
        return all_distances(queries, X, metric)
    products = queries @ X.T
    return -products * abs(products) / (X**2).sum(1)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**16),
    metric=st.sampled_from(METRICS),
    n_features=st.sampled_from([6, 40, 130]),
    values=st.sampled_from([(1,), (-1, 1), (1, 2, 3), (1, 19), (1, 300)]),
    k=st.sampled_from([1, 7, 40]),
    dtype=st.sampled_from([np.int16, np.float32, np.float64]),
    separate=st.booleans(),
    budget=st.sampled_from([2**19, 2**30]),
    small_job=st.sampled_from([0, 2e8]),
)
@pytest.mark.slow
def test_sparse_codes(device, seed, metric, n_features, values, k, dtype, separate, budget, small_job):
    rng = np.random.default_rng(seed)
    X = np.zeros((2, 300, n_features), int)
    np.put_along_axis(X, rng.integers(n_features, size=(2, 300, 2)), rng.choice(values, (2, 300, 2)), 2)
    mask = rng.random((2, 300)) < rng.choice([0.8, 1])
    queries = X[::-1, :100] if separate else X
    with pytest.MonkeyPatch.context() as patch, torchid.memory_budget(budget):
        patch.setattr(backends, "_SMALL_JOB", small_job)
        patch.setattr(backends, "_plain_product_is_faster", lambda *job: bool(small_job))
        asked = queries.astype(dtype) if separate else None
        found = torchid.knn(X.astype(dtype), k, metric, queries=asked, mask=mask, device=device)
    for cloud in range(2):
        keys = np.where(mask[cloud], exact_keys(queries[cloud], X[cloud], metric), np.inf)
        rows = slice(None) if separate else mask[cloud]
        if not separate:
            np.fill_diagonal(keys, np.inf)
        expected = keys.argsort(1, kind="stable")[:, :k]
        np.testing.assert_array_equal(found.indices[cloud][rows], expected[rows])
        distances = np.take_along_axis(all_distances(queries[cloud], X[cloud], metric), expected, 1)
        np.testing.assert_allclose(found.distances[cloud][rows], distances[rows], rtol=1e-5, atol=1e-28)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("value", [1, 20])
def test_one_hot_codes_are_not_measured_pair_by_pair(device, monkeypatch, metric, value):
    measured, lengths = [], Space.lengths
    monkeypatch.setattr(Space, "lengths", lambda *job: measured.append(job[-1].numel()) or lengths(*job))
    found = torchid.knn(value * np.eye(200, dtype=np.float32), 3, metric, device=device)
    assert (found.indices[3:] == [0, 1, 2]).all()
    assert sum(measured) < 30 * 200


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("n_columns", "count"), [(64, 64), (640, 3), (4096, 20)])
def test_earliest_equals_a_stable_sort(device, dtype, n_columns, count):
    scores = np.random.default_rng(0).integers(n_columns // 8, size=(2, 50, n_columns))
    found = earliest(torch.tensor(scores, dtype=dtype, device=device), count)
    np.testing.assert_array_equal(array(found), scores.argsort(kind="stable")[..., :count])
