"""Every sampler variant against the full enumeration of a tiny problem, written from the formulas."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

from torchid.mixture.mcmc.graph import colour_graph, net_outflow
from torchid.mixture.mcmc.moves import flip_clusters
from torchid.mixture.mcmc.sweep import Chains
from torchid.mixture.model import Model
from torchid.mixture.priors import DimensionPrior, Dirichlet, StickBreaking
from torchid.sampling import make_generator

STATISTICS = np.array([0.3, 2.1, 1.4, 0.5, 0.9, 3.0])
NEIGHBORS = np.array([[1, 3], [0, 2], [1, 5], [4, 0], [3, 1], [2, 1]])
N, Q = NEIGHBORS.shape
GAMMA = DimensionPrior(2.0, 1.0)
VARIANTS = {
    "potts": (Model(2, 0.65, GAMMA), 3),
    "potts, tempered and truncated": (Model(1.3, 0.7, DimensionPrior(1.0, 0.2, 1.5)), 2),
    "potts, point mass": (Model(2, 0.6, DimensionPrior(1.0, 0.5, 2.0, 0.4)), 2),
    "potts, directed": (Model(2, 0.7, GAMMA), 3),
    "published": (Model(1, 0.8, GAMMA, Dirichlet(1.0)), 2),
    "published, sparse": (Model(2, 0.8, DimensionPrior(1.0, 1.0, 3.0), Dirichlet(0.3)), 3),
    "published, sampled zeta": (Model(2, 0.75, GAMMA, Dirichlet(2.0), sample_zeta=True), 2),
    "dirichlet process": (Model(2, 0.8, GAMMA, StickBreaking(0.7)), 3),
    "dirichlet process, sampled concentration": (Model(1, 0.75, GAMMA, StickBreaking(1.0, (2.0, 2.0))), 3),
}
OUTFLOW = np.array([0.0, 0.7, 1.8])
NODES, NODE_WEIGHTS = special.roots_sh_legendre(60)


def ratio_evidence(prior, n_ratios, total):
    upper = min(prior.upper, 60.0)
    d = upper * NODES
    density = stats.gamma.pdf(d, prior.shape, scale=1 / prior.rate) * NODE_WEIGHTS
    below = (density * d**n_ratios * np.exp(-d * total)).sum() / density.sum()
    return (1 - prior.point_mass) * below + prior.point_mass * upper**n_ratios * math.exp(-upper * total)


def graph_likelihood(labels, zeta):
    inside = (labels[NEIGHBORS] == labels[:, None]).sum(1)
    result = 1.0
    for j, n in zip(inside, np.bincount(labels)[labels], strict=True):
        terms = [
            math.comb(n - 1, i) * math.comb(N - n, Q - i) * zeta**i * (1 - zeta) ** (Q - i)
            for i in range(Q + 1)
        ]
        result = result * zeta**j * (1 - zeta) ** (Q - j) / sum(terms)
    return result


def label_prior(weights, counts):
    if isinstance(weights, Dirichlet):
        return special.gamma(counts + weights.concentration).prod()

    def sticks(alpha):
        return math.prod(
            alpha * special.beta(1 + counts[k], alpha + counts[k + 1 :].sum()) for k in range(len(counts) - 1)
        )

    if weights.hyperprior is None:
        return sticks(weights.concentration)
    shape, rate = weights.hyperprior
    alpha = 15 * NODES
    return (sticks(alpha) * alpha ** (shape - 1) * np.exp(-rate * alpha) * NODE_WEIGHTS).sum()


@functools.cache
def enumerate_posterior(variant):
    """The probability of each labelling, and the posterior mean of zeta."""
    model, n_components = VARIANTS[variant]
    evidence, masses, zetas = {}, [], []
    for labelling in itertools.product(range(n_components), repeat=N):
        labels, mass = np.array(labelling), 1.0
        for k in range(n_components):
            key = tuple(labels == k)
            if key not in evidence:
                evidence[key] = ratio_evidence(
                    model.dimension, model.n_ratios * sum(key), STATISTICS[labels == k].sum()
                )
            mass *= evidence[key]
        zeta = 0.5 + NODES / 2 if model.sample_zeta else np.full_like(NODES, model.zeta)
        if model.weights is None:
            graph = (zeta / (1 - zeta)) ** (labels[NEIGHBORS] == labels[:, None]).sum()
            if "directed" in variant:
                graph *= (zeta / (1 - zeta)) ** (OUTFLOW[labels, None] - OUTFLOW[labels[NEIGHBORS]]).sum()
        else:
            graph = graph_likelihood(labels, zeta)
            mass *= label_prior(model.weights, np.bincount(labels, minlength=n_components))
        masses.append(mass * graph @ NODE_WEIGHTS)
        zetas.append(mass * (graph * zeta) @ NODE_WEIGHTS)
    return np.array(masses) / sum(masses), sum(zetas) / sum(masses)


def exact_chains(model, n_components, truth, device, n_chains, field=None):
    """Chains whose labels are independent draws from the posterior."""
    generator = make_generator(0, device)
    states = torch.tensor(list(itertools.product(range(n_components), repeat=N)), device=device)
    picks = torch.multinomial(torch.tensor(truth, device=device), n_chains, True, generator=generator)
    graph = colour_graph(torch.tensor(NEIGHBORS, device=device), generator)
    statistics = torch.tensor(STATISTICS, device=device)
    return Chains(model, graph, statistics, states[picks], [n_components] * n_chains, generator, field)


def pvalue(chains, truth):
    """Pearson's test of the chains' present labellings, which are independent of one another."""
    labels = chains.labels()[:, chains.graph.position].cpu().numpy()
    observed = np.bincount(np.ravel_multi_index(labels.T, [len(chains.counts)] * N), minlength=len(truth))
    expected = truth * len(labels)
    classes = np.where(expected < 5, expected.argmax(), np.arange(len(truth)))
    observed, expected = np.bincount(classes, observed), np.bincount(classes, expected)
    return stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue


@pytest.mark.parametrize("move", [Chains.sweep, flip_clusters])
@pytest.mark.parametrize("variant", [name for name in VARIANTS if "sampled" not in name])
def test_move_leaves_the_posterior_unchanged(variant, move, device):
    model, n_components = VARIANTS[variant]
    truth, _ = enumerate_posterior(variant)
    net = net_outflow(torch.tensor(NEIGHBORS, device=device))[:, None]
    field = model.coupling * net * torch.tensor(OUTFLOW, device=device) if "directed" in variant else None
    chains = exact_chains(model, n_components, truth, device, 6000, field)
    before = chains.labels()
    for _ in range(6):
        move(chains)
    assert (chains.labels() != before).any(1).double().mean() > 0.1
    assert pvalue(chains, truth) > 1e-4


@pytest.mark.parametrize(
    "variant", [name for name in VARIANTS if "sampled" in name or name in ("potts", "published")]
)
@pytest.mark.slow
def test_chains_reach_the_posterior_from_one_labelling(variant, device):
    model, n_components = VARIANTS[variant]
    truth, zeta = enumerate_posterior(variant)
    chains = exact_chains(model, n_components, truth, device, 4000)
    chains.set_labels(torch.zeros_like(chains.labels()))
    for _ in range(20):
        for _ in range(4):
            chains.sweep()
        flip_clusters(chains)
    assert pvalue(chains, truth) > 1e-4
    zetas = chains.coupling.sigmoid()
    assert abs(zetas.mean() - zeta) < 4 * zetas.std() / math.sqrt(len(zetas)) + 1e-9


def test_sweep_without_its_acceptance_step_is_wrong(device, monkeypatch):
    model, n_components = VARIANTS["published"]
    truth, _ = enumerate_posterior("published")
    chains = exact_chains(model, n_components, truth, device, 6000)
    monkeypatch.setattr(Chains, "_log_uniform", lambda self, *shape: self.state.new_full(shape, -math.inf))
    for _ in range(10):
        chains.sweep()
    assert pvalue(chains, truth) < 1e-20


@pytest.mark.parametrize("zeta", [0.6, 0.8, 0.95])
@pytest.mark.slow
def test_sampled_zeta_recovers_the_value_that_simulated_the_graph(zeta, device):
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], [250, 450])
    inside = labels[:, None] == labels
    neighbors = []
    for point, same in enumerate(inside):
        own, other = np.setdiff1d(same.nonzero()[0], point), (~same).nonzero()[0]
        j = stats.nchypergeom_fisher.rvs(len(labels) - 1, len(own), 3, zeta / (1 - zeta), random_state=rng)
        neighbors.append([*rng.choice(own, j, replace=False), *rng.choice(other, 3 - j, replace=False)])
    statistics = torch.tensor(rng.gamma(4, 1 / np.array([2.0, 8.0])[labels]), device=device)
    generator = make_generator(0, device)
    graph = colour_graph(torch.tensor(neighbors, device=device), generator)
    model = Model(4, 0.75, GAMMA, Dirichlet(1.0), sample_zeta=True)
    chains = Chains(model, graph, statistics, (statistics < 1).long().expand(16, -1), [2] * 16, generator)
    for _ in range(150):
        chains.sweep()
    draws = chains.coupling.sigmoid()
    assert draws.std() < 0.025
    assert abs(draws.mean() - zeta) < 3.5 * draws.std()


@pytest.mark.parametrize(("n_ratios", "total"), [(0, 0.0), (3, 2.0), (40, 8.0), (40, 13.0), (2000, 100.0)])
def test_dimension_evidence_and_point_mass(n_ratios, total, device):
    prior = DimensionPrior(1.5, 0.3, 3.0, 0.25)
    peak = n_ratios * math.log(3) - 3 * total
    density = stats.gamma(1.5, scale=1 / 0.3)

    def integrand(d):
        return density.pdf(d) * math.exp(n_ratios * math.log(d) - d * total - peak) / density.cdf(3)

    below = 0.75 * integrate.quad(integrand, 0, 3, points=[2.9, 2.99])[0]
    totals = torch.tensor([n_ratios, total], dtype=torch.float64, device=device)[:, None].expand(2, 20_000)
    assert float(prior.log_evidence(*totals)[0]) == pytest.approx(peak + math.log(below + 0.25), abs=1e-5)
    at_bound = int((prior.draw(*totals, make_generator(0, device)) == 3).sum())
    assert stats.binomtest(at_bound, 20_000, 0.25 / (below + 0.25)).pvalue > 1e-4
