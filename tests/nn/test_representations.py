"""The comparisons of representations, against their definitions in float64 and against DADApy."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import entropy, rankdata

import torchid
from torchid import metrics


def pair(n_points=300, seed=0):
    rng = np.random.RandomState(seed)
    A = rng.randn(n_points, 6)
    return A, np.tanh(A[:, :3] @ rng.randn(3, 9)) + 0.1 * rng.randn(n_points, 9)


def distances(X, metric="euclidean"):
    return cdist(X, X, metric.replace("manhattan", "cityblock")) + np.diag(np.full(len(X), np.inf))


def nearest(X, k, metric="euclidean"):
    return distances(X, metric).argsort(1, kind="stable")[:, :k]


def imbalance(A, B, k=1, metric="euclidean"):
    ranks = rankdata(distances(B, metric), axis=1)
    return 2 / len(A) * np.take_along_axis(ranks, nearest(A, k, metric), 1).mean()


def alignment(A, B):
    H = np.eye(len(A)) - 1 / len(A)
    K, L = H @ A @ A.T @ H, H @ B @ B.T @ H
    return (K * L).sum() / np.sqrt((K * K).sum() * (L * L).sum())


@given(st.integers(8, 150), st.integers(1, 5), st.sampled_from(["euclidean", "cosine", "manhattan"]))
def test_they_equal_their_definitions_in_tiles_of_any_size(device, n_points, k, metric):
    A, B = pair(n_points, n_points)
    a, b = (torch.tensor(X, device=device) for X in (A, B))
    shared = [len(set(x) & set(y)) for x, y in zip(nearest(A, k, metric), nearest(B, k, metric), strict=True)]
    with torchid.memory_budget(2**16):
        assert metrics.neighbor_overlap(a, b, k, metric=metric) == pytest.approx(np.mean(shared) / k)
        assert metrics.information_imbalance(a, b, k, metric=metric) == pytest.approx(
            imbalance(A, B, k, metric)
        )
        assert metrics.cka(a, b + 1e6) == pytest.approx(alignment(A, B))
        assert metrics.cka(a.repeat(1, 40), b) == pytest.approx(alignment(A, B))
    assert metrics.effective_rank(b) == pytest.approx(np.exp(entropy(np.linalg.svd(B - B.mean(0))[1])))


def test_they_equal_dadapy():
    """DADApy 0.3's return_data_overlap, return_information_imbalace and return_label_overlap on `pair`."""
    A, B = pair()
    labels = np.digitize(A[:, 0], [-1, 0.5])
    found = [
        metrics.neighbor_overlap(A, B),
        metrics.information_imbalance(A, B),
        metrics.information_imbalance(B, A),
        metrics.label_overlap(B, labels, 10),
        metrics.label_overlap(B, labels, 10, balanced=True),
    ]
    assert found == pytest.approx([0.360555556, 0.157288889, 0.379711111, 0.748333333, 0.713897145])


def test_tied_points_share_their_ranks():
    A, B = pair()
    for tied in (B.round(), B[:, :1] > 0, np.zeros((300, 2))):
        assert metrics.information_imbalance(A, tied) == pytest.approx(imbalance(A, tied.astype(float)))


@pytest.mark.parametrize("gap", [0, 1e4])
def test_float32_products_rank_rightly_also_in_tight_clusters(gap, device, monkeypatch):
    monkeypatch.setattr("torchid.metrics.ranks._SMALL_WORK", 0)
    A, B = ((X + gap * (np.arange(300) % 2)[:, None]).astype(np.float32) for X in pair())
    a, b = (torch.tensor(X, device=device) for X in (A, B))
    with torch.autocast(device.type, torch.bfloat16):
        assert metrics.information_imbalance(a, b) == pytest.approx(imbalance(A, B), rel=1e-3)
        assert metrics.information_imbalance(b, b) == pytest.approx(2 / 300, rel=1e-2)
        assert metrics.cka(a, b) == pytest.approx(alignment(A.astype(float), B.astype(float)), rel=1e-5)


def test_all_pairs_of_arrays_neighbors_and_distances():
    A, B = pair()
    mixed = {"a": torchid.knn(A, 3), "b": torchid.knn(cdist(B, B), 40, "precomputed")}
    for measure, function in [
        ("overlap", metrics.neighbor_overlap),
        ("imbalance", metrics.information_imbalance),
    ]:
        frame = metrics.compare(mixed, measure=measure)
        assert frame.to_numpy() == pytest.approx(np.array([[function(x, y) for y in (A, B)] for x in (A, B)]))
        assert metrics.compare([A], {"b": B}, measure).loc[0, "b"] == pytest.approx(frame.loc["a", "b"])
    listed = torchid.Neighbors.from_arrays(np.sort(distances(B))[:, :30], nearest(B, 30))
    assert metrics.neighbor_overlap(A, listed) == metrics.neighbor_overlap(A, B)
    with pytest.raises(ValueError, match="lists only the nearest"):
        metrics.information_imbalance(A, listed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda A, B: metrics.cka(A, B[1:]), "A has 300, B has 299"),
        (lambda A, B: metrics.cka(A, 0 * B), "rows of B are all equal"),
        (lambda A, B: metrics.neighbor_overlap(A, B[None]), "B must have shape"),
        (lambda A, B: metrics.neighbor_overlap(A, B, 300), "at least 301"),
        (lambda A, B: metrics.information_imbalance(A, B * np.nan), "B contains NaN"),
        (lambda A, B: metrics.label_overlap(A, [None] * 300), "all are missing"),
        (lambda A, B: metrics.compare([A, B], measure="svcca"), "measure must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*pair())
