"""Inputs, settings, and the uses of a fit."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings, strategies as st
from scipy.ndimage import gaussian_filter1d
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.neighbors import NearestNeighbors, kneighbors_graph

from torchid import BNPHidalgo, Hidalgo, ParetoMixture, knn
from torchid.datasets import gaussian_mixture
from torchid.dimension import TiesError
from torchid.mixture import MIXTURE_K
from torchid.mixture.selection import segments

X, TRUTH = (
    part.numpy() for part in gaussian_mixture(150, (1, 5), offset=3.0, random_state=0, dtype=torch.float64)
)
NEW, NEW_TRUTH = (part.numpy() for part in gaussian_mixture(100, (1, 5), offset=3.0, random_state=1))
short_runs = pytest.mark.filterwarnings("ignore:The chains of")


def quick(estimator, device, **more):
    run = {"n_ratios": 8} if estimator is ParetoMixture else {"n_sweeps": 50, "n_chains": 2}
    return estimator(**{"device": device, "random_state": 0} | run | more)


@pytest.fixture(scope="module")
def fitted(device):
    return Hidalgo(device=device, random_state=0).fit(X)


@short_runs
@pytest.mark.parametrize("estimator", [Hidalgo, BNPHidalgo, ParetoMixture])
@pytest.mark.slow
def test_one_seed_gives_one_result_from_any_kind_of_input(estimator, device):
    state, before = torch.get_rng_state(), X.copy()
    expected = quick(estimator, device).fit(X)
    with torch.autocast(device.type, torch.bfloat16):
        tensor = quick(estimator, device).fit(torch.tensor(X, device=device, requires_grad=True))
    shared = quick(estimator, device).fit(knn(X, MIXTURE_K, device=device))
    assert tensor.labels_.device == device
    for name in ("probabilities_", "dimensions_", "dimension_pw_"):
        np.testing.assert_array_equal(getattr(tensor, name).cpu(), getattr(expected, name))
        np.testing.assert_array_equal(getattr(shared, name), getattr(expected, name))
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_array_equal(X, before)
    np.testing.assert_array_equal(expected.predict(X), expected.labels_)
    assert (expected.predict(NEW) == NEW_TRUTH).mean() > 0.95


@short_runs
@settings(max_examples=3)
@given(st.integers(0, 99), st.sampled_from([1e-20, 1, 1e20]))
@pytest.mark.slow
def test_permuting_turning_and_rescaling_change_nothing(fitted, device, seed, scale):
    rng = np.random.default_rng(seed)
    order, turn = rng.permutation(len(X)), np.linalg.qr(rng.normal(size=(5, 5)))[0]
    model = quick(Hidalgo, device).fit((X[order] @ turn + 100) * scale)
    assert (model.labels_ == fitted.labels_[order]).mean() > 0.99
    np.testing.assert_allclose(model.dimensions_, fitted.dimensions_, rtol=0.03)


@short_runs
@pytest.mark.parametrize("sample_size", [200, 10_000])
def test_distances_in_place_of_points(sample_size, device, monkeypatch):
    monkeypatch.setattr(segments, "SAMPLE_SIZE", sample_size)
    points = np.vstack([X[:1], X])
    model = quick(Hidalgo, device, metric="precomputed", prior="gamma").fit(cdist(points, points))
    expected = quick(Hidalgo, device, prior="gamma").fit(points)
    assert expected.n_components_ == 2
    np.testing.assert_allclose(model.probabilities_, expected.probabilities_)
    np.testing.assert_allclose(
        model.predict_proba(cdist(NEW, points)), expected.predict_proba(NEW), atol=1e-6
    )


@short_runs
@pytest.mark.parametrize("estimator", [Hidalgo, BNPHidalgo, ParetoMixture])
def test_copies_share_their_results(estimator, device):
    rows = np.r_[np.arange(125, 175), 130]
    model = quick(estimator, device).fit(X[rows] * np.r_[np.ones(50), 1 + 1e-14][:, None])
    expected = quick(estimator, device).fit(X[rows[:-1]])
    assert model.n_duplicates_ == 1
    np.testing.assert_array_equal(model.probabilities_, expected.probabilities_[rows - 125])


@short_runs
@pytest.mark.parametrize("estimator", [Hidalgo, BNPHidalgo, ParetoMixture])
@pytest.mark.parametrize("shape", [(3, 2), (12, 1), (25, 4), (69, 2000)])
def test_tiny_and_wide_data(estimator, shape, device):
    model = quick(estimator, device, n_ratios=None).fit(np.random.default_rng(0).normal(size=shape))
    assert ((model.dimension_pw_ > 0) & (model.dimension_pw_ <= shape[1])).all()
    np.testing.assert_allclose(model.probabilities_.sum(1), 1, rtol=1e-6)


@short_runs
@pytest.mark.parametrize("estimator", [Hidalgo, ParetoMixture])
@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_changing_the_data_after_a_fit_changes_no_prediction(estimator, kind, device):
    points = kind(X)
    model = quick(estimator, device).fit(points)
    before = model.predict_proba(NEW)
    points *= 0
    np.testing.assert_array_equal(model.predict_proba(NEW), before)


@short_runs
def test_sparse_rows_and_a_users_own_neighbours(fitted, device):
    rows = quick(Hidalgo, device).fit(csr_array(X))
    graph = quick(Hidalgo, device, metric="precomputed").fit(kneighbors_graph(X, 15, mode="distance"))
    queries = NearestNeighbors(n_neighbors=15).fit(X).kneighbors_graph(NEW, mode="distance")
    for model, new in ((rows, csr_array(NEW)), (graph, queries)):
        np.testing.assert_array_equal(model.labels_, fitted.labels_)
        np.testing.assert_allclose(model.dimensions_, fitted.dimensions_, rtol=0.03)
        assert (model.predict(new) == NEW_TRUTH).mean() > 0.95


@short_runs
def test_repeated_measurements_are_merged_unless_that_is_switched_off(fitted, device):
    rng = np.random.default_rng(0)
    subjects = np.arange(900) // 3
    repeated = rng.normal(size=(300, 4))[subjects] @ np.eye(4, 20) + 0.01 * rng.normal(size=(900, 20))
    found = quick(Hidalgo, device).fit(repeated)
    told = quick(Hidalgo, device, merge_repeats=False).fit(repeated, groups=subjects)
    for model, note in ((found, "Repeats"), (told, "Groups")):
        assert model.dimensions_ == pytest.approx([4], rel=0.1)
        assert model.notes_[0].startswith(note)
    assert quick(Hidalgo, device, n_components=1, merge_repeats=False).fit(repeated).dimensions_ < 2


@short_runs
def test_the_rows_of_a_long_clip_are_never_each_others_neighbours(device):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(8, 100, 4))
    # Half of the clips move slowly, and would read as a segment of curves.
    slow = gaussian_filter1d(noise[:4], 3, axis=1, mode="wrap")
    frames = np.concatenate([slow / slow.std(), noise[4:]]).reshape(-1, 4)
    model = quick(Hidalgo, device, merge_repeats=False).fit(frames, groups=np.arange(800) // 100)
    assert model.n_components_ == 1
    assert min(model.dimensions_[0], model.estimates_[0]) > 3


@short_runs
def test_every_result_of_the_dirichlet_process_describes_one_run(device):
    model = quick(BNPHidalgo, device).fit(np.random.default_rng(0).normal(size=(600, 2)))
    segments, groups = model.n_components_distribution_, model.n_groups_distribution_
    assert model.n_components_ == max(segments, key=segments.get) == 1 < max(groups, key=groups.get)
    assert model.partition_.max() > 0
    assert (model.draws_["n_occupied"] == 1).all()
    assert model.draws_.keys() == model.rhat_.keys() == {"dimensions", "weights", "n_occupied"}
    assert np.mean(model.group_draws_["n_occupied"]) == pytest.approx(sum(k * p for k, p in groups.items()))
    assert "concentration" in model.group_rhat_.keys() & model.group_ess_.keys()


@short_runs
@pytest.mark.parametrize("n_sweeps", [10, 200])
def test_converged_follows_from_the_draws_as_documented(n_sweeps, device):
    model = quick(Hidalgo, device, n_components=2 + (n_sweeps < 200), n_sweeps=n_sweeps).fit(X)
    weights, logs = model.draws_["weights"], np.log(model.draws_["dimensions"])
    agree = []
    for name, trace, tolerance in (
        ("weights", weights, 0.02),
        ("dimensions", logs * model.weights_**0.5, 0.01),
    ):
        half = trace.shape[1] // 2
        means = np.concatenate([trace[:, :half], trace[:, -half:]]).mean(1)
        agree += [(model.rhat_[name] < 1.05) & (model.ess_[name] >= 100) | (means.std(0, ddof=1) < tolerance)]
    assert model.converged_ == np.all(agree) == (n_sweeps == 200)


def test_summaries_are_consistent(fitted):
    n_chains, n_draws, n_segments = fitted.draws_["dimensions"].shape
    assert (n_segments, fitted.draws_["n_occupied"].shape) == (2, (n_chains, n_draws))
    expected = np.quantile(fitted.draws_["dimensions"], [0.025, 0.5, 0.975], (0, 1), method="inverted_cdf").T
    np.testing.assert_allclose(np.insert(fitted.intervals_, 1, fitted.dimensions_, 1), expected, rtol=1e-3)
    np.testing.assert_allclose(fitted.weights_, fitted.probabilities_.mean(0), rtol=1e-5)
    sure = fitted.probabilities_.max(1) == 1
    np.testing.assert_array_equal(fitted.interval_pw_[sure], fitted.intervals_[fitted.labels_[sure]])
    assert fitted.rhat_["dimensions"].max() < 1.05 < fitted.ess_["dimensions"].min() / 100
    np.testing.assert_allclose(fitted.coclustering([0, 1, -1]), [[1, 1, 0], [1, 1, 0], [0, 0, 1]], atol=0.1)
    assert fitted.coclustering(TRUTH == 0).shape == (150, 150)
    with pytest.raises(ValueError, match="row numbers below 300"):
        fitted.coclustering([300])


def test_dimension_by_class(fitted):
    names = np.array(["line", "blob"], dtype=object)[TRUTH]
    names[0] = None
    table = fitted.dimension_by_class(pd.Series(names))
    assert table["size"].to_dict() == {"blob": 150, "line": 149}
    assert table.loc["blob", "median"] == np.median(fitted.local_dimension_[150:])
    assert table.loc["line", "segment 0"] == (fitted.labels_[1:150] == 0).mean()


@short_runs
@pytest.mark.parametrize("estimator", [Hidalgo, BNPHidalgo])
@pytest.mark.slow
def test_warm_start_runs_on(estimator, device):
    model = quick(estimator, device, warm_start=True, thin=5).fit(X)
    first = model.draws_["dimensions"]
    both = model.fit(X).draws_["dimensions"]
    assert (first.shape, both.shape, model.n_iter_) == ((2, 5, 2), (2, 15, 2), 100)
    np.testing.assert_array_equal(both[:, :5], first)
    assert len(np.unique(both)) == both.size
    assert model.set_params(n_sweeps=None, thin=1).fit(X).converged_
    with pytest.raises(ValueError, match="same data"):
        model.fit(X[1:])
    with pytest.raises(ValueError, match="only their length"):
        model.set_params(n_chains=3).fit(X)


@short_runs
def test_the_kept_labellings_do_not_grow_with_the_run(device):
    model = quick(Hidalgo, device, n_sweeps=300, burn_in=0, n_chains=4, warm_start=True).fit(X).fit(X)
    assert model.draws_["weights"].shape[1] == 600
    assert 64 <= model._posteriors[0].draws.labellings.shape[1] <= 128


@short_runs
def test_zeta_is_sampled_with_two_components(device):
    model = quick(Hidalgo, device, n_components=2, zeta="sample", n_sweeps=200).fit(X)
    assert 0.97 < model.draws_["zeta"].min() < model.draws_["zeta"].max() < 1
    assert (model.labels_ == TRUTH).mean() > 0.99


@short_runs
def test_truncation_grows_or_warns(device):
    with pytest.warns(ConvergenceWarning, match="truncation of 2 is too small"):
        quick(BNPHidalgo, device, truncation=2).fit(X)
    model = quick(BNPHidalgo, device, zeta=0.5, concentration=3.0).fit(X)
    assert model.truncation_ > max(model.n_groups_distribution_) > 7
    assert "concentration" not in model.group_draws_


def test_a_run_that_has_not_converged_says_so(device):
    with pytest.warns(ConvergenceWarning, match="still disagree after 10 sweeps"):
        assert not Hidalgo(3, init="random", max_sweeps=10, device=device, random_state=0).fit(X).converged_
    with pytest.warns(ConvergenceWarning, match="EM did not converge"):
        assert not ParetoMixture(max_iter=2, device=device).fit(X).converged_


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Hidalgo(n_sweeps=100, burn_in=95, thin=10), "leaves 0 draws"),
        (Hidalgo(burn_in=5000), "max_sweeps=4000 with a burn-in of 5000"),
        (Hidalgo(0), "n_components"),
        (Hidalgo("many"), "n_components"),
        (Hidalgo(10**6), "at most 256"),
        (Hidalgo(zeta=1), "zeta"),
        (Hidalgo(zeta="sample", neighbor_term="potts"), "belong to neighbor_term='published'"),
        (Hidalgo(concentration=0), "concentration"),
        (Hidalgo(prior="flat"), "prior must be one of"),
        (Hidalgo(q=0), "q must"),
        (Hidalgo(n_ratios=1.5), "n_ratios"),
        (BNPHidalgo(concentration_prior=3), "shape, rate"),
        (BNPHidalgo(truncation=0), "truncation"),
        (ParetoMixture("auto"), "unless it is 'bic'"),
    ],
)
def test_bad_settings_are_refused_before_the_data_is_read(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(np.full((5, 2), np.nan))


@pytest.mark.parametrize(
    ("model", "data", "error", "message"),
    [
        (Hidalgo(n_ratios=8), np.indices((20, 20)).reshape(2, -1).T, TiesError, "ties"),
        (Hidalgo(), np.eye(40), TiesError, "ties"),
        (Hidalgo(), np.ones((50, 3)), ValueError, "1 distinct"),
        (Hidalgo(), X.reshape(2, 150, 5), ValueError, "one cloud"),
        (Hidalgo(20), X[:10], ValueError, "exceeds the 10 distinct points"),
        (Hidalgo(prior="point_mass", metric="precomputed"), cdist(X, X), ValueError, "number of features"),
        (Hidalgo(n_chains=10**10), X, MemoryError, "10,000,000,000 chains"),
        (Hidalgo(n_sweeps=10**12), X, MemoryError, "draws would need"),
        (ParetoMixture(10**10), X, MemoryError, "components"),
    ],
)
def test_what_cannot_be_fitted_is_refused(model, data, error, message, device):
    with pytest.raises(error, match=message):
        model.set_params(device=device).fit(data)


def test_unfitted_models_say_so():
    for use in (Hidalgo().coclustering, Hidalgo().plot, lambda: ParetoMixture().predict(X)):
        with pytest.raises(NotFittedError):
            use()


def fit_shard(rank, group):
    segments.SAMPLE_SIZE = 200
    warnings.filterwarnings("ignore", "The chains of BNP")
    rows = np.split(np.random.default_rng(0).permutation(np.r_[0:300, 7]), [180, 180])[rank]
    models = Hidalgo(n_chains=5), BNPHidalgo(n_chains=2, n_sweeps=60), ParetoMixture(n_ratios=8)
    for model in models:
        model.set_params(random_state=rank).fit(X[rows], process_group=group)
    with pytest.raises(ValueError, match="zeta"):
        Hidalgo(zeta=2 if rank == 1 else 0.6).fit(X[rows], process_group=group)
    predicted = models[0].predict(np.split(NEW, [50, 200])[rank], process_group=group)
    return (
        rows,
        predicted,
        [{name: value for name, value in vars(model).items() if name[-1] == "_"} for model in models],
    )


@pytest.mark.slow
def test_chains_spread_over_uneven_and_empty_shards(run_ranks, fitted):
    rows, predicted, fits = zip(*run_ranks(fit_shard, 3), strict=True)
    single = fitted, fitted, ParetoMixture(n_ratios=8, random_state=0).fit(X)
    for ranks, expected in zip(zip(*fits, strict=True), single, strict=True):
        probabilities = np.concatenate([fit["probabilities_"] for fit in ranks])
        np.testing.assert_allclose(probabilities, expected.probabilities_[np.concatenate(rows)], atol=0.1)
        np.testing.assert_allclose(ranks[0]["dimensions_"], expected.dimensions_, rtol=0.01)
        assert all(np.array_equal(fit["dimensions_"], ranks[0]["dimensions_"]) for fit in ranks)
    draws = fits[0][0]["draws_"]["dimensions"]
    assert len(np.unique(draws[:, 0, 0])) == len(draws) == 5
    assert (np.concatenate(predicted) == fitted.predict(NEW)).mean() > 0.99
