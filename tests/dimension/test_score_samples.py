"""The local dimension of new rows."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import torchid

LOCAL = ["MLE", "MOM", "MADA", "TLE", "ESS", "LocalPCA"]
RNG = np.random.default_rng(0)
G, NEW = RNG.random((120, 6)), RNG.random((7, 6))


def rows_for(metric):
    if metric == "precomputed":
        return cdist(G, G), cdist(NEW, G)
    if metric == "hamming":
        bits = np.sin(30 * np.r_[G, NEW] @ np.random.default_rng(1).normal(size=(6, 3000)) / 20) > 0
        return bits[:120], bits[120:]
    return G, NEW


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "hamming", "precomputed", "periodic"])
def test_mle_equals_brute_force(metric, device):
    X, new = rows_for(metric)
    if metric == "periodic":
        gaps, settings = abs(new[:, None] - X), {"period": 1}
        table = np.linalg.norm(np.minimum(gaps, 1 - gaps), axis=-1)
    else:
        table = new if metric == "precomputed" else cdist(new, X, metric.replace("manhattan", "cityblock"))
        table, settings = np.sqrt(2 * table) if metric == "cosine" else table, {"metric": metric}
    r = np.sort(table)[:, :10]
    found = torchid.MLE(10, device=device, **settings).fit(X).score_samples(new)
    np.testing.assert_allclose(found, 9 / np.log(r[:, -1:] / r).sum(1), rtol=1e-5)


@pytest.mark.parametrize("name", LOCAL)
@pytest.mark.parametrize("metric", ["euclidean", "hamming", "precomputed"])
def test_a_fitted_row_gets_its_own_value(name, metric, device):
    rows = np.r_[0:120, 0:5]
    X = rows_for(metric)[0][rows]
    X = X[:, rows] if metric == "precomputed" else X
    fitted = getattr(torchid, name)(12, metric=metric, device=device).fit(X)
    np.testing.assert_allclose(fitted.score_samples(X[-9:]), fitted.dimension_pw_[-9:], rtol=1e-5)


def test_rows_off_the_manifold_read_high_however_far_they_are(device):
    X = torchid.datasets.random_manifold(1100, 4, 64, random_state=0, device=device)
    fitted, noise = torchid.MLE().fit(X[100:]), torch.tensor(RNG.normal(size=(100, 64))).to(X)
    usual = fitted.score_samples(X[:100]).quantile(0.95)
    for size in (0.5, 100, 1e9):
        assert (fitted.score_samples(X[:100] + size * noise) > usual).all()


def test_the_reference_survives_changes_to_the_data_and_saving(tmp_path):
    X = G.copy()
    fitted = torchid.MLE().fit(torchid.knn(X, 20, "cosine"))
    expected = torchid.MLE(metric="cosine").fit(G).score_samples(NEW)
    X[:] = 1
    torchid.save(fitted, tmp_path / "fit")
    np.testing.assert_allclose(torchid.load(tmp_path / "fit").score_samples(NEW), expected)


def test_what_cannot_be_scored_is_named():
    with pytest.raises(ValueError, match="fitted to a batch"):
        torchid.MLE().fit(G.reshape(2, 60, 6)).score_samples(NEW)
    with pytest.raises(ValueError, match="5 features"):
        torchid.MLE().fit(G).score_samples(NEW[:, :5])
