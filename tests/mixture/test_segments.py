"""What the estimators find at their defaults."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from scipy import optimize, special
from scipy.integrate import odeint
from scipy.signal import lfilter
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

from torchid import MLE, BNPHidalgo, Hidalgo, ParetoMixture, estimate, knn
from torchid.datasets import benchmark, gaussian_mixture, manifold_mixture, swiss_roll
from torchid.mixture.pareto import EM
from torchid.mixture.selection.angles import set_dimension
from torchid.neighbors import Cloud, Space
from torchid.sampling import make_generator

ONE_MANIFOLD = {
    "gaussian": lambda rng: rng.normal(size=(1000, 2)),
    "wide gaussian": lambda rng: rng.normal(size=(1000, 30)),
    "cube": lambda rng: rng.random((500, 8)),
    "swiss roll": lambda rng: swiss_roll(2000, random_state=rng)[0],
    "heavy tails": lambda rng: rng.normal(size=(1500, 10)) / np.sqrt(rng.chisquare(3, (1500, 1))),
    "log-normal": lambda rng: rng.lognormal(size=(2000, 6)),
    "pinched": lambda rng: benchmark("M3_Nonlinear_4to6", 2000, random_state=rng),
    "clusters of 5 to 200": lambda rng: np.vstack(
        [rng.normal(10 * rng.normal(size=8), 1, (n, 8)) for n in np.geomspace(5, 200, 30).astype(int)]
    ),
    "unequal blobs": lambda rng: rng.normal(size=(1000, 20)) + 20 * (np.arange(1000) < 100)[:, None],
    "lorenz": lambda rng: odeint(lorenz_flow, [-6.0, -9.0, 18.0], 0.002 * np.arange(10_000)),
    "autoregressive": lambda rng: lfilter([1], [1, -0.8], rng.normal(size=(3000, 10)), axis=0),
}
# The number of segments is chosen before the chains run.
BRIEF = {"n_sweeps": 60, "n_chains": 2, "random_state": 0}
short_runs = pytest.mark.filterwarnings("ignore:The chains of")


def lorenz_flow(point, _):
    x, y, z = point
    return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z


def one_manifold(name, device):
    """With spare features, so that the bound on the dimension hides nothing."""
    points = torch.as_tensor(ONE_MANIFOLD[name](np.random.default_rng(0)), device=device)
    return torch.nn.functional.pad(points, (0, 20))


@pytest.mark.parametrize("name", ONE_MANIFOLD)
@pytest.mark.slow
def test_one_manifold_is_one_segment(name, device):
    model = Hidalgo(random_state=0).fit(one_manifold(name, device))
    assert model.n_components_ == 1
    assert model.dimension_pw_.unique().tolist() == model.dimensions_.tolist()
    assert model.scores_[2] < model.scores_[1] == 0
    assert model.scores_[2].reason in repr(model.scores_)


@short_runs
@pytest.mark.parametrize(
    ("sizes", "dimensions", "offset", "share"),
    [
        (1000, (4, 5), 2.0, 0.98),
        (1000, (1, 2, 4, 5, 9), 1.0, 0.95),
        ([200, 1800], (2, 8), 0.0, 0.95),
        ([1800, 200], (2, 8), 0.0, 0.95),
        (1000, (5, 10), 0.0, 0.9),
        (1000, (10, 15), 0.0, 0.75),
        (1000, (10, 20), 0.0, 0.85),
        (300, (2, 4, 8), 3.0, 0.98),
    ],
)
@pytest.mark.slow
def test_segments_are_found(sizes, dimensions, offset, share, device):
    X, truth = gaussian_mixture(sizes, dimensions, offset=offset, random_state=0, device=device)
    model = Hidalgo(**BRIEF).fit(X)
    assert model.dimensions_.tolist() == pytest.approx(dimensions, rel=0.15)
    assert max(model.scores_, key=model.scores_.get) == model.n_components_ < max(model.scores_)
    right = truth[model.labels_ == truth].bincount()
    assert (right / torch.maximum(truth.bincount(), model.labels_.bincount())).min() > share
    new, expected = gaussian_mixture(200, dimensions, offset=offset, random_state=1, device=device)
    assert (model.predict(new) == expected).double().mean() > share - 0.05


@pytest.mark.slow
def test_a_segment_that_only_the_angles_show_does_not_dissolve_in_the_chains(device):
    # The smaller sample reads lower, so the ratios of the two all but agree.
    for seed in range(2):
        X, truth = manifold_mixture([270, 150], (10, 13), 32, random_state=seed, device=device)
        assert (Hidalgo(random_state=0).fit(X).labels_ == truth).double().mean() > 0.99


@pytest.mark.slow
def test_high_dimensions_and_the_dirichlet_process(device):
    X, truth = manifold_mixture(500, (16, 32), 200, random_state=0, device=device)
    model = BNPHidalgo(random_state=0).fit(X)
    assert (model.labels_ == truth).double().mean() > 0.99
    assert all(
        len(model.labels_[model.partition_ == group].unique()) == 1 for group in model.partition_.unique()
    )
    torch.testing.assert_close(model.group_dimension_pw_, model.dimension_pw_, rtol=0.1, atol=0)
    for segment, alone in enumerate(model.estimates_.tolist()):
        assert alone == pytest.approx(float(estimate(X[model.labels_ == segment]).dimension), rel=0.05)
        assert any(f"Segment {segment}" in note and "read low" in note for note in model.notes_)


@short_runs
@pytest.mark.slow
def test_chignolin_folded_and_unfolded(data_dir, device):
    frames = np.load(data_dir / "chignolin.npz")
    for seed, kept in enumerate([np.arange(1050), np.random.default_rng(0).permutation(1050)[:945]]):
        model = Hidalgo(period=2 * np.pi, device=device, **BRIEF | {"random_state": seed})
        assert adjusted_rand_score(frames["folded"][kept], model.fit_predict(frames["X"][kept])) > 0.75


@pytest.mark.slow
def test_the_digits_get_one_answer_with_doubt_and_a_dimension_for_each_class(device):
    X, digit = load_digits(return_X_y=True)
    for seed in range(2):
        kept = np.random.default_rng(seed).permutation(len(X))[:1760]
        model = Hidalgo(device=device, random_state=seed).fit(X[kept])
        assert model.n_components_ == 1
        assert 0.5 < model.n_components_distribution_[1] < 0.99
    table = model.dimension_by_class(digit[kept])
    alone = [MLE(9).fit(X[digit == number]).dimension_ for number in range(10)]
    np.testing.assert_allclose(table["mean"], alone, rtol=0.1)
    assert np.corrcoef(table["mean"], alone)[0, 1] > 0.9
    assert any("varies without a clear border" in note for note in model.notes_)


def test_few_points_leave_more_doubt_than_many(device):
    rng = np.random.default_rng(0)
    few, many = (Hidalgo(device=device, random_state=0).fit(rng.normal(size=(n, 5))) for n in (40, 2000))
    assert few.n_components_distribution_[1] < 0.9 < many.n_components_distribution_[1] < 1
    assert sum(few.n_components_distribution_.values()) == pytest.approx(1)
    assert ["in doubt" in " ".join(model.notes_) for model in (few, many)] == [True, False]


@pytest.mark.parametrize("dimension", [2, 4])
def test_local_intervals_cover_the_dimension_of_a_torus(dimension, device):
    X = np.pad(np.random.default_rng(0).random((5000, dimension)), [(0, 0), (0, 4)])
    model = Hidalgo(1, period=1, confidence=0.9, device=device, random_state=0).fit(X)
    low, high = model.local_interval_.T
    assert ((low < dimension) & (dimension < high)).mean() == pytest.approx(0.9, abs=0.06)
    assert 0.02 < np.log(model.local_dimension_).std() < 0.15
    assert model.notes_ == []


@settings(max_examples=8)
@given(st.integers(2, 40), st.integers(0, 99))
def test_angles_give_the_dimension_of_a_small_cluster_and_of_a_fringe(device, dimension, seed):
    points = torch.tensor(np.random.default_rng(seed).normal(size=(400, dimension)), device=device)
    small, fringe = (
        set_dimension(Cloud(rows[None], Space()), make_generator(seed, device))
        for rows in (points[:150], points[points.norm(dim=1) > dimension**0.5 / 2])
    )
    assert np.exp(small.log) == pytest.approx(np.exp(fringe.log), rel=0.2)
    assert max(small.spread, fringe.spread) < 0.1**2
    # Higher dimensions read high, in all sets alike.
    if dimension <= 10:
        assert np.exp([small.log, fringe.log]) == pytest.approx(dimension, rel=0.2)


@pytest.mark.parametrize(("shape", "levels", "expected"), [((1500, 10), 5, 9), ((1500, 3), 12, 3)])
def test_ties_are_read_beyond(shape, levels, expected, device):
    answers = np.random.default_rng(0).integers(1, levels + 1, shape)
    model = Hidalgo(device=device, random_state=0).fit(answers)
    assert model.dimensions_ == pytest.approx([expected], rel=0.2)
    assert any("tie" in note for note in model.notes_)
    assert model.predict(answers[:5] + 0.25).tolist() == [0] * 5


@pytest.mark.slow
def test_iris_groups_are_the_species(device):
    X, species = load_iris(return_X_y=True)
    model = BNPHidalgo(n_chains=32, device=device, random_state=0).fit(X)
    assert model.partition_.max() == 2
    assert adjusted_rand_score(species, model.partition_) > 0.8
    assert max(model.group_dimension_pw_.max(), model.draws_["dimensions"].max()) <= 4
    assert model.n_duplicates_ == 1


@pytest.mark.parametrize("n_points", [69, 600])
@pytest.mark.slow
def test_intervals_are_as_wide_as_the_estimates_vary(n_points, device):
    rng = np.random.default_rng(0)
    model = Hidalgo(1, prior="gamma", period=1, n_sweeps=400, burn_in=0, device=device, random_state=rng)
    intervals = np.array([model.fit(rng.random((n_points, 2))).intervals_[0] for _ in range(60)])
    assert np.diff(intervals).mean() / 3.92 == pytest.approx(intervals.mean(1).std(), rel=0.3)
    assert ((intervals[:, 0] < 2) & (intervals[:, 1] > 2)).mean() > 0.85


def test_chains_agree_from_random_starts(device):
    X, truth = gaussian_mixture(300, (1, 3, 7), offset=3.0, random_state=0, device=device)
    model = Hidalgo(3, init="random", random_state=0).fit(X)
    assert model.converged_
    assert (model.labels_ == truth).double().mean() > 0.99


def test_published_model_cuts_one_gaussian_and_says_so_by_bic(device):
    X = torch.randn(400, 2, generator=torch.Generator().manual_seed(0)).to(device)
    settings = {"n_ratios": 1, "temper": False, "prior": "gamma", "prior_rate": 1.0}
    with pytest.warns(ConvergenceWarning):
        model = Hidalgo("bic", max_components=3, n_sweeps=60, random_state=0, **settings).fit(X)
    assert model.n_components_ == 3
    assert model.bic_ == model.scores_[3] == min(model.scores_.values())
    distances = knn(X.double(), 2).distances
    dimension = 1 / float((distances[:, 1] / distances[:, 0]).log().mean())
    log_likelihood = 400 * (np.log(dimension) - 1 - np.log(special.comb(399, 3)))
    assert model.scores_[1] == pytest.approx(np.log(400) - 2 * log_likelihood)


@pytest.mark.parametrize(
    ("prior", "above", "at"),
    [("gamma", True, False), ("truncated", False, False), ("point_mass", False, True)],
)
def test_priors_and_the_number_of_features(prior, above, at, device):
    X = torch.randn(500, 3, generator=torch.Generator().manual_seed(0)).to(device)
    draws = Hidalgo(prior=prior, random_state=0).fit(X).draws_["dimensions"]
    assert (bool((draws > 3).any()), bool((draws == 3).any())) == (above, at)


def test_pareto_mixture_maximises_the_likelihood(device):
    X, truth = gaussian_mixture([600, 1400], (1, 6), offset=5.0, random_state=0, dtype=torch.float64)
    X = torch.nn.functional.pad(X, (0, 5)).to(device)
    model = ParetoMixture("bic", n_ratios=4, random_state=0).fit(X)
    distances = knn(X, 5).distances.cpu().numpy()
    statistics = np.log(distances[:, -1:] / distances[:, :-1]).sum(1, keepdims=True)

    def cost(x):
        return -special.logsumexp(
            special.log_softmax([0, x[0]]) + 4 * np.log(x[1:]) - x[1:] * statistics, 1
        ).sum()

    best = optimize.minimize(cost, [0, 1, 6], method="Nelder-Mead")
    assert model.dimensions_.tolist() == pytest.approx(best.x[1:], rel=1e-3)
    assert model.bic_ == pytest.approx(2 * best.fun + 3 * np.log(2000), abs=0.01)
    assert (model.labels_.cpu() == truth).double().mean() > 0.9


def test_em_never_lowers_the_likelihood(device):
    rng = np.random.default_rng(0)
    statistics = torch.tensor(rng.exponential(1 / rng.choice([2, 3, 9], 500)), device=device)
    em = EM(
        statistics,
        torch.full_like(statistics, 1 / 500),
        1,
        8.0,
        statistics.new_tensor(rng.normal(size=(8, 3))),
    )
    history = []
    for _ in range(40):
        em.step()
        history.append(em.log_likelihood.clone())
    assert torch.stack(history).diff(dim=0).min() > -1e-12
    assert (history[-1] > history[0]).all()
