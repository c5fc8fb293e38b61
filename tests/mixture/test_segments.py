"""What the estimators find at their defaults."""

import numpy as np
import pytest
import torch
from scipy import optimize, special
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

from torchid import BNPHidalgo, Hidalgo, ParetoMixture, knn
from torchid.datasets import benchmark, gaussian_mixture, manifold_mixture, swiss_roll
from torchid.mixture.pareto import EM

ONE_MANIFOLD = {
    "gaussian": lambda rng: rng.normal(size=(2000, 2)),
    "wide gaussian": lambda rng: rng.normal(size=(3000, 30)),
    "cube": lambda rng: rng.random((500, 8)),
    "swiss roll": lambda rng: swiss_roll(12_000, random_state=rng)[0],
    "heavy tails": lambda rng: rng.normal(size=(3000, 10)) / np.sqrt(rng.chisquare(3, (3000, 1))),
    "log-normal": lambda rng: rng.lognormal(size=(5000, 6)),
    "pinched": lambda rng: benchmark("M3_Nonlinear_4to6", 5000, random_state=rng),
    "clusters of 5 to 500": lambda rng: np.vstack(
        [rng.normal(10 * rng.normal(size=8), 1, (n, 8)) for n in np.geomspace(5, 500, 40).astype(int)]
    ),
    "unequal blobs": lambda rng: rng.normal(size=(2000, 20)) + 20 * (np.arange(2000) < 200)[:, None],
}


def one_manifold(name, device):
    """With spare features, so that the bound on the dimension hides nothing."""
    return torch.nn.functional.pad(
        torch.as_tensor(ONE_MANIFOLD[name](np.random.default_rng(0)), device=device), (0, 20)
    )


@pytest.mark.parametrize("name", ONE_MANIFOLD)
@pytest.mark.slow
def test_one_manifold_is_one_segment(name, device):
    model = Hidalgo(random_state=0).fit(one_manifold(name, device))
    assert model.n_components_ == 1
    assert model.dimension_pw_.unique().tolist() == model.dimensions_.tolist()


def test_dirichlet_process_cuts_one_manifold_and_joins_it_again(device):
    model = BNPHidalgo(random_state=0).fit(one_manifold("gaussian", device))
    assert model.partition_.max() > 0
    assert model.n_components_ == 1
    assert model.dimension_pw_.tolist() == pytest.approx([2] * 2000, rel=0.05)


@pytest.mark.parametrize(
    ("sizes", "dimensions", "offset", "share"),
    [
        (1000, (4, 5), 2.0, 0.98),
        (1000, (1, 2, 4, 5, 9), 1.0, 0.95),
        ([200, 1800], (2, 8), 0.0, 0.95),
        ([1800, 200], (2, 8), 0.0, 0.95),
        (1000, (2, 6), 0.0, 0.98),
        ([1500, 11_000], (1, 3), 2.0, 0.95),
    ],
)
@pytest.mark.slow
def test_segments_are_found(sizes, dimensions, offset, share, device):
    X, truth = gaussian_mixture(sizes, dimensions, offset=offset, random_state=0, device=device)
    model = Hidalgo(random_state=0).fit(X)
    assert model.dimensions_.tolist() == pytest.approx(dimensions, rel=0.15)
    assert max(model.scores_) == model.n_components_
    right = truth[model.labels_ == truth].bincount()
    assert (right / torch.maximum(truth.bincount(), model.labels_.bincount())).min() > share


def test_high_dimensions_and_the_dirichlet_process(device):
    X, truth = manifold_mixture(500, (16, 32), 200, random_state=0, device=device)
    model = BNPHidalgo(random_state=0).fit(X)
    assert (model.labels_ == truth).double().mean() > 0.99
    assert all(
        len(model.labels_[model.partition_ == group].unique()) == 1 for group in model.partition_.unique()
    )
    torch.testing.assert_close(model.group_dimension_pw_, model.dimension_pw_, rtol=0.1, atol=0)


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
