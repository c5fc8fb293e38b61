"""Every estimator on the inputs that break other libraries, and under the symmetries of the problem."""

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings, strategies as st
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris

import torchid
from torchid import dimension
from torchid.sparse import SparseRows

RATIOS = ["TwoNN", "MLE", "Gride", "Decimation", "MOM", "MADA", "MiND_ML", "Binomial", "KNNGraph"]
METRIC = [*RATIOS, "TLE", "ESS", "DANCo", "CorrInt", "PH", "LocalPCA"]
MERGING = [*METRIC, "FisherS"]
ALL = [*MERGING, "PCA", "ParticipationRatio"]

G = np.random.default_rng(0).normal(size=(300, 5))
W = (G @ np.linalg.qr(np.random.default_rng(1).normal(size=(256, 5)))[0].T).astype(np.float32)
GRID = np.indices((20, 20)).reshape(2, -1).T


@pytest.fixture(scope="module")
def fit(device):
    def fit(name, X, mask=None, **settings):
        small = {"k": 30} if name in ("ESS", "LocalPCA", "MOM") else {}
        return getattr(dimension, name)(device=device, **small | settings).fit(X, mask=mask)

    return fit


@pytest.mark.parametrize("name", ["MOM", "ESS", "LocalPCA"])
def test_the_default_patch_stays_within_a_small_cluster(fit, name):
    clusters = np.split(G, [30, 90, 170, 250])
    X = np.vstack([cluster + 100 * np.eye(5)[place] for place, cluster in enumerate(clusters)])
    alone = np.concatenate([fit(name, cluster, k=len(cluster) - 1).dimension_pw_ for cluster in clusters])
    batch = fit(name, np.stack([X, G]), k=None).dimension_pw_
    np.testing.assert_allclose(batch, [alone, fit(name, G, k=100).dimension_pw_], rtol=1e-6)


@pytest.mark.parametrize("name", MERGING)
def test_copies_change_nothing(fit, name):
    clean = fit(name, G)
    rows = np.r_[0:300, 0, 0, 10:110]
    blurred = np.vstack([G, G[rows[300:]] * (1 + 1e-7 * np.random.default_rng(2).normal(size=(102, 5)))])
    for X in (G[rows], blurred):
        fitted = fit(name, X)
        assert fitted.dimension_ == pytest.approx(clean.dimension_, rel=1e-9)
        assert (fitted.n_points_, fitted.n_duplicates_) == (300, 102)
        if hasattr(clean, "dimension_pw_"):
            np.testing.assert_allclose(fitted.dimension_pw_, clean.dimension_pw_[rows], rtol=1e-9)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.slow
def test_units_offsets_and_idle_columns_change_nothing(fit, name):
    expected, single = fit(name, G).dimension_, G.astype(np.float32)
    extremes = [G * 1e200, G * 1e-200] if name in MERGING else []
    for X in (single * 1e-20, single * 1e20, G + 1e4, np.c_[G, np.full(300, 7.0)], W, *extremes):
        assert fit(name, X).dimension_ == pytest.approx(expected, rel=1e-3)
    far = W + 1000
    assert fit(name, far).dimension_ == pytest.approx(fit(name, far.astype(np.float64)).dimension_, rel=1e-4)


@pytest.mark.parametrize("name", METRIC)
@pytest.mark.parametrize("far", [30, 1e3, 1e9])
@pytest.mark.slow
def test_an_outlier_changes_little(fit, name, far):
    # The outlier replaces a row, so that PH draws the same subsamples.
    assert fit(name, np.r_[G[:1] * far, G[1:]]).dimension_ == pytest.approx(fit(name, G).dimension_, rel=0.03)


@pytest.mark.parametrize(("metric", "gulf"), [("euclidean", 10), ("euclidean", 1e5), ("manhattan", 10)])
def test_corrint_counts_every_pair_of_a_dense_cluster(fit, metric, gulf):
    rng = np.random.default_rng(0)
    clouds = rng.normal(size=(2, 600, 3))
    clouds[0, :250] = clouds[0, :250] / 100 + gulf
    found = fit("CorrInt", clouds, metric=metric)
    for X, radii, slope in zip(clouds, found.radii_, found.dimension_, strict=True):
        table = cdist(X, X, metric.replace("manhattan", "cityblock"))
        counts = [(table < radius).sum() - len(X) for radius in radii]
        assert slope == pytest.approx(np.diff(np.log(counts))[0] / np.diff(np.log(radii))[0], rel=1e-3)
    assert fit("CorrInt", clouds[0], metric=metric).dimension_ == pytest.approx(found.dimension_[0])


def test_ess_refuses_a_simplex(fit):
    with pytest.raises(ValueError, match="undefined"):
        fit("ESS", np.eye(100))


@pytest.mark.parametrize("name", METRIC)
def test_distances_and_neighbours_stand_in_for_points(fit, name):
    expected = fit(name, G).dimension_
    assert fit(name, cdist(G, G), metric="precomputed").dimension_ == pytest.approx(expected, rel=1e-6)
    for k in (2, 70):
        assert fit(name, torchid.knn(G, k)).dimension_ == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_rows_give_the_dense_answer_and_stay_sparse(name, metric, monkeypatch):
    rows = np.r_[0:120, 0:3] if name in MERGING else np.r_[0:120]
    narrow = scipy.sparse.csr_array(G[rows] * (abs(G[rows]) > 0.1))
    wide = scipy.sparse.csr_array((narrow.data, 8000 * narrow.indices, narrow.indptr), (len(rows), 40_000))
    estimator = getattr(dimension, name)(**{"metric": metric} if name in MERGING else {})
    expected = estimator.fit(narrow.toarray()).dimension_
    densify = SparseRows.contiguous

    def a_few_rows(rows):
        assert rows.numel() < wide.shape[0] * wide.shape[1] / 2
        return densify(rows)

    monkeypatch.setattr(SparseRows, "contiguous", a_few_rows)
    assert estimator.fit(wide).dimension_ == pytest.approx(expected, rel=1e-5)


def test_sparse_patches_that_use_different_columns():
    X = np.r_[G[:150] * [1, 0, 0, 0, 0] + [20, 0, 0, 0, 0], G[150:] * [0, 1, 1, 1, 1]]
    local = dimension.LocalPCA(30, "kaiser")
    with torchid.memory_budget(2**20):
        found = local.fit(scipy.sparse.csr_array(X)).dimension_pw_
    np.testing.assert_array_equal(found, local.fit(X).dimension_pw_)


@pytest.mark.parametrize("name", METRIC)
def test_the_metric_is_used_everywhere(fit, name):
    box = np.random.default_rng(0).random((300, 3))
    expected = fit(name, box, period=1).dimension_
    assert fit(name, (box + 0.37) % 1, period=1).dimension_ == pytest.approx(expected, rel=1e-6)
    unit = G / np.linalg.norm(G, axis=1, keepdims=True)
    assert fit(name, G, metric="cosine").dimension_ == pytest.approx(fit(name, unit).dimension_, rel=1e-6)


@pytest.mark.parametrize("name", ALL)
def test_a_batch_equals_a_loop(fit, name):
    clouds = np.stack([G[:150], G[150:] * [1, 1, 1, 0, 0]])
    np.testing.assert_allclose(
        fit(name, clouds).dimension_, [fit(name, X).dimension_ for X in clouds], rtol=1e-9
    )
    if name != "PH":  # Its subsamples are drawn over all the rows, masked or not.
        clouds[1, 100:], mask = np.nan, np.arange(150) < [[150], [100]]
        clouds[0, 5] = clouds[0, 3]
        expected = [fit(name, clouds[0]).dimension_, fit(name, clouds[1, :100]).dimension_]
        np.testing.assert_allclose(fit(name, clouds[None], mask[None]).dimension_, [expected], rtol=1e-9)


@pytest.mark.parametrize("name", ALL)
@settings(max_examples=3)
@given(seed=st.integers(0, 2**31), scale=st.floats(1e-3, 1e3))
def test_symmetries(fit, device, name, seed, scale):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(80, 4))
    order = np.arange(80) if name == "PH" else rng.permutation(80)
    moved = scale * (X[order] @ np.linalg.qr(rng.normal(size=(4, 4)))[0] + rng.normal(size=4))
    tensor, state = torch.tensor(moved, device=device, requires_grad=True), torch.get_rng_state()
    with torch.autocast(device.type, torch.bfloat16):
        found = fit(name, tensor).dimension_
    assert (found.device, found.shape) == (device, ())
    assert float(found) == pytest.approx(fit(name, X).dimension_, rel=1e-6)
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_array_equal(tensor.detach().cpu(), moved)


@pytest.mark.parametrize("name", ALL)
def test_one_column_few_rows_and_iris(fit, name):
    assert fit(name, G[:, :1]).dimension_ == pytest.approx(1, abs=0.35)
    assert 3 < fit(name, W[:50]).dimension_ < 7
    assert 1 <= fit(name, load_iris().data).dimension_ < 4.5


@pytest.mark.parametrize("name", ALL)
def test_bad_input_is_named(fit, name):
    with pytest.raises(ValueError, match="n_samples=40"):
        fit(name, np.ones((40, 3)))
    with pytest.raises(ValueError, match="empty"):
        fit(name, np.ones((0, 3)))
    with pytest.raises(ValueError, match="NaN at row 7, column 2"):
        fit(name, np.where(np.arange(1500).reshape(300, 5) == 37, np.nan, G))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    ("X", "d"), [(GRID, 2), (0.1 * GRID + 5, 2), (np.random.default_rng(0).integers(10, size=(1000, 5)), 5)]
)
def test_ties_give_a_fair_answer_or_an_error(fit, name, X, d):
    try:
        found = fit(name, X).dimension_
    except dimension.TiesError as error:
        found = str(error)
    assert "torchid.estimate" in found if isinstance(found, str) else found == pytest.approx(d, rel=0.25)


@pytest.mark.parametrize("name", ALL)
def test_booleans_are_numbers(fit, name):
    def answer(X):
        try:
            return fit(name, X).dimension_
        except ValueError as error:
            return str(error)

    bits = np.random.default_rng(0).random((80, 12)) < 0.5
    assert answer(bits) == pytest.approx(answer(bits.astype(np.float32)))


@pytest.mark.parametrize("shape", [(3000, 80), (60, 300)])
def test_float32_principal_variances(fit, shape):
    X = (np.random.default_rng(0).normal(size=shape) * np.geomspace(1, 0.01, shape[1]) + 1000).astype("f4")
    X[0, 0] += 50
    expected = np.linalg.eigvalsh(np.cov(X.T.astype(np.float64)))[::-1][: min(shape)]
    np.testing.assert_allclose(fit("PCA", X).explained_variance_, expected, atol=1e-6 * expected[0])
    assert fit("PCA", W, rule="max_gap").dimension_ == 5


def test_copies_do_not_drag_bid(device):
    bits = np.random.default_rng(0).random((1000, 64)) < 0.5
    found = dimension.BID(device=device).fit(bits[np.r_[0:1000, 0:200]]).dimension_
    assert found == pytest.approx(64, rel=0.03)


def test_a_variance_beyond_float64_is_refused(fit):
    with pytest.raises(ValueError, match="rescaling"):
        fit("PCA", G * 1e200)


@pytest.mark.parametrize("n", [60, 3000])
def test_near_ties_are_refused(fit, n):
    t = np.linspace(0, 10, n)
    with pytest.raises(dimension.TiesError, match="ties"):
        fit("TwoNN", np.c_[t, np.sin(t)])


def test_neighbours_of_another_kind_are_refused(fit):
    with pytest.raises(ValueError, match="only distances"):
        fit("PCA", torchid.knn(cdist(G, G), 5, "precomputed"))
    with pytest.raises(ValueError, match="cosine"):
        fit("TwoNN", torchid.knn(G, 5), metric="cosine")


def test_ties_name_their_cloud(fit):
    with pytest.raises(dimension.TiesError, match="ties in cloud 1"):
        fit("TwoNN", np.stack([G[:, :2], GRID[:300]]))


@pytest.mark.parametrize(("n", "last"), [(64, 63), (65, 64), (34, 33)])
def test_the_ladder_ends_at_the_last_point(fit, n, last):
    scales = fit("Gride", G[:n]).scales_
    assert scales.ranks.tolist() == [2, 4, 8, 16, 32, last]
    assert scales.radii[-1] == pytest.approx(np.sort(cdist(G[:n], G[:n]))[:, last].mean())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("MLE", {"k": 300}, "at least 301"),
        ("MLE", {"k": 1}, "k must be"),
        ("MLE", {"confidence": 95}, "confidence"),
        ("TwoNN", {"method": "ml"}, "method must be"),
        ("TwoNN", {"discard_fraction": 1}, "discard_fraction"),
        ("Gride", {"n1": 4, "n2": 4}, "n2 must be"),
        ("CorrInt", {"k1": 20}, "k2 must be"),
        ("PCA", {"rule": "FO"}, "rule must be"),
        ("FisherS", {"metric": "manhattan"}, "metric must be"),
        ("PH", {"max_queries": 50}, "max_queries"),
    ],
)
def test_bad_settings_are_named(fit, name, settings, message):
    with pytest.raises(ValueError, match=message):
        fit(name, G, **settings)


def _on_shards(rank, group, X, device):
    shard = [X[:200], X[:0], X[200:]][rank]
    estimators = [dimension.TwoNN("mle"), *(getattr(dimension, name)() for name in RATIOS)]
    fitted = [estimator.set_params(device=device).fit(shard, process_group=group) for estimator in estimators]
    with pytest.raises(dimension.TiesError):
        dimension.TwoNN().fit([GRID[:100], GRID[:0], GRID[100:]][rank], process_group=group)
    with pytest.raises(ValueError, match="NaN"):
        dimension.MLE().fit(shard * (np.nan if rank == 2 else 1), process_group=group)
    with pytest.raises(ValueError, match="one process"):
        dimension.ESS().fit(shard, process_group=group)
    with pytest.raises(ValueError, match="one rank's rows"):
        fitted[2].score_samples(X[:3])
    scores = fitted[2].score_samples(shard[:3] + 0.1, process_group=group)
    np.testing.assert_allclose(
        scores, dimension.MLE().fit(X).score_samples(shard[:3] + 0.1) if len(shard) else []
    )
    return fitted, fitted[0].goodness_of_fit(group)


def test_ranks_equal_one_process(run_ranks):
    X = np.vstack([G, G[:20]])
    results = run_ranks(_on_shards, 3, X, "cpu")
    for parts in zip(*(fitted for fitted, _ in results), strict=True):
        whole = type(parts[0])(**parts[0].get_params()).fit(X)
        for name in ("dimension_", "interval_", "n_duplicates_"):
            for part in parts if hasattr(whole, name) else ():
                np.testing.assert_allclose(getattr(part, name), getattr(whole, name), rtol=1e-9)
        if hasattr(whole, "dimension_pw_"):
            np.testing.assert_allclose(
                np.concatenate([part.dimension_pw_ for part in parts]), whole.dimension_pw_
            )
    np.testing.assert_allclose(results[1][1], dimension.TwoNN("mle").fit(X).goodness_of_fit())
