import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import pearsonr, spearmanr
from sklearn.decomposition import PCA

from torchid import metrics


def cloud(n=120, seed=0):
    return np.random.default_rng(seed).normal(size=(n, 6)) * [5, 4, 3, 2, 1, 1]


def brute_neighbors(X, k):
    return cdist(X, X).argsort(1)[:, 1 : k + 1]


def expression_matrix(path):
    X = np.load(path)["X"].astype(np.float64)
    X = X[:, np.argsort(-np.nanvar(X, 0))[:3000]]
    return (X - np.nanmean(X, 0)) / np.nanstd(X, 0)


def test_the_published_bladder_table(data_dir):
    table = metrics.quality_table(expression_matrix(data_dir / "bladder.npz"), {})
    assert list(table) == ["PC1", "PC2", "PC3", "PC4", "PC5", "PC10"]
    np.testing.assert_allclose(table.loc["RMS distance"], [48.7, 45.4, 42.8, 40.7, 39.2, 33.0], atol=0.1)
    published = {
        "variance explained": [0.210, 0.314, 0.389, 0.448, 0.488, 0.638],
        "QDM Pearson": [0.82, 0.84, 0.88, 0.89, 0.91, 0.96],
        "QDM Spearman": [0.57, 0.60, 0.70, 0.70, 0.75, 0.90],
        "QNP": [0.34, 0.53, 0.61, 0.64, 0.70, 0.80],
    }
    np.testing.assert_allclose(table.loc[list(published)], list(published.values()), atol=0.015)


def test_residuals_agree_with_pca():
    X = cloud() + 100
    pca = PCA(2).fit(X)
    P = pca.inverse_transform(pca.transform(X))
    assert metrics.variance_explained(X, P) == pytest.approx(pca.explained_variance_ratio_.sum())
    assert metrics.rms_distance(X, P) == pytest.approx(np.sqrt(np.mean(np.sum((X - P) ** 2, 1))))


def test_gaps_count_for_nothing_in_residuals_and_as_means_in_distances():
    X = np.array([[0.0, np.nan, np.nan], [2, 1, np.nan], [4, 3, np.nan]])
    assert metrics.rms_distance(X, np.ones((3, 3))) == pytest.approx(np.sqrt(15 / 3))
    assert metrics.variance_explained(X, np.ones((3, 3))) == pytest.approx(1 - 15 / 10)
    X = cloud() + 7
    X[::3, 1] = np.nan
    filled = np.where(np.isnan(X), np.nanmean(X, 0), X)
    assert metrics.qnp(X, filled) == 1
    assert metrics.qdm(X, filled) == pytest.approx(1)


@pytest.mark.parametrize(("method", "correlate"), [("pearson", pearsonr), ("spearman", spearmanr)])
def test_qdm_equals_its_definition(method, correlate):
    X = cloud(60)
    before, after = cdist(X, X), cdist(X[:, :2], X[:, :2])
    pairs = [np.unravel_index(before.argmax(), before.shape)]
    chosen = list(pairs[0])
    while len(chosen) < len(X):
        far = before[:, chosen].min(1).argmax()
        pairs.append((far, chosen[before[far, chosen].argmin()]))
        chosen.append(far)
    a, b = np.transpose(pairs)
    assert metrics.qdm(X, X[:, :2], method) == pytest.approx(correlate(before[a, b], after[a, b])[0])


def test_qnp_and_qgc_equal_their_definitions(device):
    X = cloud()
    labels = np.where(X[:, 2] > 1, "high", "low").astype(object)
    labels[:9] = None
    before, after = brute_neighbors(X, 7), brute_neighbors(X[:, :3], 7)
    kept = np.mean([len(set(a) & set(b)) / 7 for a, b in zip(before, after, strict=True)])
    tensor = torch.tensor(X, device=device, requires_grad=True)
    assert metrics.qnp(tensor, X[:, :3], k=7) == pytest.approx(kept)
    compact = {label: np.mean(labels[after[labels == label]] == label) for label in ("high", "low")}
    assert metrics.qgc(tensor[:, :3], labels, k=7) == pytest.approx(compact)


@pytest.mark.parametrize("jitter", [0.0, 1e-9])
def test_copies_earn_a_random_projection_nothing(device, jitter):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 200))
    copied = torch.tensor(X.repeat(3, 0) + jitter * rng.normal(size=(1200, 200)), device=device)
    P = copied[:, :2]
    assert metrics.qnp(copied, P) < 0.04
    assert metrics.quality_table(copied, {"P": P}, components=[]).loc["QNP", "P"] == metrics.qnp(copied, P)
    assert metrics.qnp(copied, 2 * copied) == 1
    if not jitter:
        assert metrics.qnp(copied, P) == metrics.qnp(X, X[:, :2])
        assert metrics.qdm(copied, P) == pytest.approx(metrics.qdm(X, X[:, :2]))


def test_ties_do_not_reward_rows_sorted_by_class():
    places = np.tile(np.arange(100.0), 40)[:, None]
    scores = metrics.qgc(places, np.repeat([0, 1], 2000))
    assert scores == pytest.approx({0: 0.5, 1: 0.5}, abs=0.1)


def test_samples_estimate_the_full_values_and_keep_rare_classes():
    X = cloud(4000)
    labels = (X[:, 0] > 13).astype(int)
    assert 0 < labels.sum() < 100
    assert metrics.qnp(X, X[:, :4], max_points=1000) == pytest.approx(metrics.qnp(X, X[:, :4]), abs=0.03)
    sampled, full = metrics.qgc(X, labels, max_points=200), metrics.qgc(X, labels)
    assert sampled[1] == full[1]
    assert sampled[0] == pytest.approx(full[0], abs=0.02)


def test_the_table_holds_the_separate_criteria(device):
    X = cloud()
    labels, P = X[:, 0] > 0, X * [1, 1, 1, 0, 0, 0]
    table = metrics.quality_table(torch.tensor(X, device=device), {"cut": P, "flat": X[:, :2]}, labels, k=4)
    assert list(table) == ["cut", "flat", "PC1", "PC2", "PC3", "PC4", "PC5"]
    pca = PCA(3).fit(X)
    for name, Q in {"cut": P, "PC3": pca.inverse_transform(pca.transform(X))}.items():
        residuals = [metrics.rms_distance(X, Q), metrics.variance_explained(X, Q)]
        others = [metrics.qdm(X, Q), metrics.qdm(X, Q, "spearman"), metrics.qnp(X, Q, 4)]
        np.testing.assert_allclose(table[name], [*residuals, *others, *metrics.qgc(Q, labels, 4).values()])
    assert table["flat"].isna().tolist() == [True] * 2 + [False] * 5


@given(st.integers(0, 10**6), st.sampled_from([1e-20, 1.0, 1e20]), st.floats(0, 1e3))
def test_criteria_ignore_order_rotation_shift_and_units(seed, scale, shift):
    rng = np.random.default_rng(seed)
    X, order = cloud(50, seed), rng.permutation(50)
    moved = (X[order] @ np.linalg.qr(rng.normal(size=(6, 6)))[0] + shift) * scale
    table = metrics.quality_table(moved, {}, X[order, 0] > 0, components=[2])
    table.loc["RMS distance"] /= scale
    np.testing.assert_allclose(table, metrics.quality_table(X, {}, X[:, 0] > 0, components=[2]), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: metrics.rms_distance(X, X[:, :2]), "data space"),
        (lambda X: metrics.qnp(X, X[:-1]), "one row for each"),
        (lambda X: metrics.qnp(X[:5], X[:5]), "at least 6 rows"),
        (lambda X: metrics.qdm(X, X * np.nan), "P contains NaN at row 0"),
        (lambda X: metrics.qdm(X, X * 0), "equally far apart in P"),
        (lambda X: metrics.qdm(X[:2], X[:2]), "at least 3 rows"),
        (lambda X: metrics.qdm(X, X, "kendall"), "method"),
        (lambda X: metrics.variance_explained(X * 0 + 0.1, X), "no variance"),
        (lambda X: metrics.qgc(X, [0, 1]), "labels must have shape"),
        (lambda X: metrics.qgc(X, [None] * len(X)), "all are missing"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(cloud())
