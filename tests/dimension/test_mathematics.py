"""The tensor functions against closed forms, enumeration and simulation."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist

import torchid
from torchid import dimension
from torchid.dimension import intervals, ratios
from torchid.dimension.estimators import binary, danco, graphs, lattice
from torchid.numerics import quantile


def poisson_distances(shape, d, device):
    """Neighbour distances of independent points of a Poisson process."""
    volumes = np.random.default_rng(0).exponential(size=shape).cumsum(-1)
    return torch.tensor(volumes ** (1 / d), device=device)


def test_spacings_are_exponential_and_sum_to_the_statistic(device):
    distances = poisson_distances((2000, 6), 7, device)
    spacings = ratios.spacings(distances)
    assert stats.kstest(spacings.cpu().flatten(), "expon", (0, 1 / 7)).pvalue > 0.01
    torch.testing.assert_close(spacings.sum(-1), ratios.ratio_statistic(distances))


@pytest.mark.parametrize(("n1", "n2", "d"), [(1, 2, 3), (1, 40, 0.5), (8, 9, 100), (16, 32, 12)])
def test_gride_maximises_the_beta_likelihood(n1, n2, d, device):
    distances = poisson_distances((50, n2), d, device)
    log_mu = (distances[:, -1] / distances[:, n1 - 1]).log()
    x = log_mu.cpu().numpy()

    def loss(d):
        return math.log(d) - (stats.beta.logpdf(np.exp(-d * x), n1, n2 - n1) + math.log(d) - d * x).sum()

    best = optimize.minimize_scalar(loss, bounds=(d / 3, 3 * d), options={"xatol": 1e-9}).x
    assert float(ratios.gride(log_mu, n1, n2)) == pytest.approx(best, rel=1e-6)


FUNCTIONS = [
    ratios.line_fit,
    lambda x, mask=None: ratios.pooled_dimension(x, 3, mask),
    lambda x, mask=None: ratios.gride(x, 2, 5, mask),
    lambda x, mask=None: quantile(x, mask, 0.3, interpolate=True)[..., 0],
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_masks_gradients_and_no_host_reads(function, device):
    x = poisson_distances((2, 12, 1), 1, device)[..., 0].requires_grad_()
    mask = torch.arange(12, device=device) < torch.tensor([[12], [7]], device=device)
    torch.testing.assert_close(function(x, mask), torch.stack([function(x[0]), function(x[1, :7])]))
    assert torch.autograd.gradcheck(lambda x: function(x, mask), x, nondet_tol=1e-12)
    assert function(x.to("meta"), mask.to("meta")).shape == (2,)


@pytest.mark.parametrize("method", ["lower", "linear"])
def test_quantiles_equal_numpys(method, device):
    values = np.random.default_rng(0).normal(size=(3, 50))
    among = np.arange(50) < np.array([[50], [17], [0]])
    found = quantile(*(torch.tensor(x, device=device) for x in (values, among)), 0.9, method == "linear")
    expected = [
        np.quantile(values[0], 0.9, method=method),
        np.quantile(values[1, :17], 0.9, method=method),
        np.nan,
    ]
    np.testing.assert_allclose(found.cpu()[:, 0], expected)


@pytest.mark.parametrize("discard", [0.02, 0.1, 0.5])
def test_line_fit_variance(discard, device):
    slopes = ratios.line_fit(poisson_distances((3000, 500, 1), 1, device)[..., 0], discard=discard)
    assert 500 * float(slopes.var()) == pytest.approx(intervals.line_fit_variance(discard), rel=0.1)


def test_gamma_interval(device):
    shape = torch.tensor([8.0, 500.0], dtype=torch.float64, device=device)
    expected = np.transpose(stats.gamma([8, 500]).interval(0.9))
    np.testing.assert_allclose(intervals.gamma_interval(shape, shape, 0.9).cpu(), expected, rtol=2e-3)


@pytest.mark.parametrize("d", [1, 3])
@pytest.mark.slow
def test_intervals_cover_on_a_torus(d, device):
    X = torch.tensor(np.random.default_rng(d).random((600, 150, d)), device=device)
    neighbors = torchid.knn(X, 16, period=1)
    twonn = dimension.TwoNN()
    for estimator in (twonn, dimension.TwoNN("bayes"), dimension.MLE(10), dimension.Gride(8, max_rank=2)):
        low, high = estimator.fit(neighbors).interval_.T
        # Three standard errors of 600 runs. Textbook intervals cover 88% at most.
        assert float(((low <= d) & (d <= high)).double().mean()) == pytest.approx(0.95, abs=0.027), estimator
    assert float((twonn.goodness_of_fit().pvalue < 0.05).double().mean()) == pytest.approx(0.05, abs=0.03)


def test_two_dimensions_fail_the_pareto_test(device):
    X, _ = torchid.datasets.gaussian_mixture(500, (1, 8), random_state=0, device=device)
    distance, pvalue = dimension.TwoNN().fit(X).goodness_of_fit()
    assert distance > 0.1
    assert pvalue < 1e-6


def test_a_sample_of_queries_widens_the_interval_at_the_same_scale(device):
    X = torchid.datasets.random_manifold(4000, 3, 8, random_state=0, device=device)
    full, sampled = dimension.MLE(device=device).fit(X), dimension.MLE(max_queries=250).fit(X)
    assert sampled.interval_[0] < full.dimension_ < sampled.interval_[1]
    assert 2.5 < sampled.interval_.diff() / full.interval_.diff() < 4
    assert (sampled.n_points_, sampled.dimension_pw_) == (4000, None)


def test_thinned_edges_equal_enumeration(device):
    edges = poisson_distances((12,), 2, device)
    expected = np.zeros(2)
    for survives in itertools.product([False, True], repeat=12):
        first = edges.cpu().numpy()[list(survives)][:2]
        expected += 0.6 ** sum(survives) * 0.4 ** (12 - sum(survives)) * np.array([first.sum(), len(first)])
    found = graphs.thinned_edges(edges, 2, edges.new_tensor([0.6, 1.0]))
    np.testing.assert_allclose(found.cpu(), [expected[0] / expected[1], float(edges[:2].mean())])


def test_spanning_forest_equals_scipy(device):
    X = np.random.default_rng(0).integers(12, size=(80, 3)) + 100 * (np.arange(80) % 2)[:, None]
    lengths = np.triu(cdist(X, X))
    lengths[lengths > 50] = 0
    first, second = lengths.nonzero()
    order = lengths[first, second].argsort()
    tree = graphs.spanning_forest(*(torch.tensor(end[order], device=device) for end in (first, second)), 80)
    assert len(tree) == 78
    assert lengths[first, second][order][tree.cpu()].sum() == pytest.approx(
        minimum_spanning_tree(lengths).sum()
    )


@pytest.mark.parametrize(("d", "radius"), [(1, 7), (3, 4), (5, 2), (2, 0)])
def test_lattice_volume_equals_enumeration(d, radius, device):
    inside = (np.abs(np.indices([2 * radius + 1] * d) - radius).sum(0) <= radius).sum()
    values = torch.tensor([radius, d], dtype=torch.float64, device=device)
    assert float(lattice.log_lattice_volume(*values, 10).exp()) == pytest.approx(inside)


def test_pair_counts_reach_past_the_first_search(device):
    X = np.random.default_rng(0).standard_t(1, size=(300, 2))
    with torchid.memory_budget(2**18):
        fitted = dimension.CorrInt(2, 4, device=device).fit(X)
    pairs = [(cdist(X, X) < radius * (1 - 1e-12)).sum() - 300 for radius in fitted.radii_]
    assert fitted.dimension_ == pytest.approx(np.diff(np.log(pairs))[0] / np.diff(np.log(fitted.radii_))[0])


@pytest.mark.parametrize("n_queries", [40, 15])
def test_hamming_histogram(n_queries, device):
    bits = np.random.default_rng(0).integers(2, size=(40, 9))
    distances = (bits[:, None] != bits).sum(-1)[:n_queries][np.triu_indices(n_queries, 1, 40)]
    with torchid.memory_budget(2**16):
        found = binary.hamming_histogram(torch.tensor(bits, device=device)[None].bool(), n_queries)
    np.testing.assert_array_equal(found[0].cpu(), np.bincount(distances, minlength=10))


def test_discrete_estimators_find_the_truth(device):
    rng = np.random.default_rng(0)
    integers, bits = rng.integers(10, size=(2, 1500, 5)), rng.integers(2, size=(2, 800, 40))
    np.testing.assert_allclose(
        dimension.Lattice(period=10, device=device).fit(integers).dimension_, 5, rtol=0.05
    )
    np.testing.assert_allclose(dimension.BID(device=device).fit(bits).dimension_, 40, rtol=0.02)
    with pytest.raises(ValueError, match="whole numbers"):
        dimension.Lattice().fit(integers / 3)
    with pytest.raises(ValueError, match="binary"):
        dimension.BID().fit(integers)


@pytest.mark.parametrize("metric", ["manhattan", "hamming"])
def test_lattice_metrics_equal_their_matrices(metric, device):
    X = np.random.default_rng(0).integers(6, size=(200, 6)) - 10**6
    matrix = cdist(X, X, "cityblock") if metric == "manhattan" else (6 * cdist(X, X, metric)).round()
    expected = dimension.Lattice(metric="precomputed", device=device).fit(matrix)
    fitted = dimension.Lattice(metric=metric, device=device).fit(X)
    assert fitted.dimension_ == expected.dimension_
    assert fitted.radii_[1] == np.quantile(np.sort(matrix)[:, 20], 0.5, method="lower")


@pytest.mark.parametrize("d", [4, 12, 25])
def test_danco_finds_a_balls_dimension(device, d):
    sphere = np.random.default_rng(0).normal(size=(1000, d + 2))
    ball = sphere[:, 2:] / np.linalg.norm(sphere, axis=1, keepdims=True)
    assert dimension.DANCo(device=device).fit(ball).dimension_ == pytest.approx(d, rel=0.05)


def test_danco_divergence_equals_integration(device):
    data, other = torch.tensor([[5.0, 1.2, 8.0], [7.0, 1.4, 12.0]], dtype=torch.float64, device=device)
    rho, theta = np.linspace(1e-4, 1 - 1e-4, 20001), np.linspace(-np.pi, np.pi, 20001)
    expected = stats.entropy(*(d * rho ** (d - 1) * (1 - rho**d) ** 9 for d in (5, 7)))
    expected += stats.entropy(stats.vonmises.pdf(theta, 8, 1.2), stats.vonmises.pdf(theta, 12, 1.4))
    assert float(danco.divergence(data, other, 10)) == pytest.approx(expected, rel=0.01)
