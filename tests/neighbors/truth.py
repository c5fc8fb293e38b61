"""Float64 brute force, by SciPy and NumPy alone."""

import numpy as np
import torch
from scipy.spatial.distance import cdist


def array(values):
    return (
        values.detach().cpu().double().numpy()
        if isinstance(values, torch.Tensor)
        else np.asarray(values, float)
    )


def all_distances(queries, points, metric="euclidean", period=None):
    queries, points = array(queries), array(points)
    if period is not None:
        gaps = np.abs(queries[:, None] - points)
        sides = np.broadcast_to(period, gaps.shape)
        closed = np.isfinite(sides)
        gaps[closed] = np.minimum(gaps[closed] % sides[closed], sides[closed] - gaps[closed] % sides[closed])
        return np.linalg.norm(gaps, 1 if metric == "manhattan" else 2, axis=-1)
    if metric == "cosine":
        # SciPy's own cosine subtracts from 1, which loses small angles.
        unit = [x / np.linalg.norm(x, axis=1, keepdims=True) for x in (queries, points)]
        return cdist(*unit, "sqeuclidean") / 2
    return cdist(queries, points, {"manhattan": "cityblock"}.get(metric, metric))


def assert_exact(found, X, metric="euclidean", period=None, queries=None, n_rows=400):
    """The distances are the k smallest, belong to the indices, and equal ones come in index order."""
    distances, indices = array(found.distances), array(found.indices).astype(int)
    rows = np.unique(np.linspace(0, len(distances) - 1, n_rows).astype(int))
    table = all_distances(array(X if queries is None else queries)[rows], X, metric, period)
    if queries is None:
        table[np.arange(len(rows)), rows] = np.inf
    distances, indices, k = distances[rows], indices[rows], distances.shape[1]
    floor = 1e-28 if metric == "cosine" else 0
    np.testing.assert_allclose(distances, np.sort(np.partition(table, k - 1)[:, :k]), rtol=1e-5, atol=floor)
    np.testing.assert_allclose(distances, np.take_along_axis(table, indices, 1), rtol=1e-5, atol=floor)
    assert (np.diff(np.sort(indices)) > 0).all()
    if metric != "cosine":
        assert (np.diff(indices)[np.diff(distances) == 0] > 0).all()
    return table, indices


def gaussian(n=1000, d=5, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d))


def rotated(n=1000, d=5, n_features=256, seed=0):
    basis = np.linalg.qr(np.random.default_rng(seed + 1).normal(size=(n_features, d)))[0]
    return (gaussian(n, d, seed) @ basis.T).astype(np.float32)


def curved(n, d, n_features, seed=0):
    weights = np.random.default_rng(seed + 1).normal(size=(d, n_features)) / np.sqrt(d)
    return np.tanh(gaussian(n, d, seed) @ weights).astype(np.float32)
