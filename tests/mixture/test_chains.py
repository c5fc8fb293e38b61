"""The graph's arrangement, the sweep's fitness for a GPU, and the summaries, each against a plain version."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components as scipy_components
from torch.utils._python_dispatch import TorchDispatchMode

from torchid.cuda_graphs import CudaGraphStep
from torchid.datasets import gaussian_mixture
from torchid.mixture.mcmc.diagnostics import effective_size, rhat, settled
from torchid.mixture.mcmc.graph import ColouredGraph, SymmetricSum, colour_graph, connected_components
from torchid.mixture.mcmc.run import Runner
from torchid.mixture.mcmc.sweep import Chains
from torchid.mixture.model import Model
from torchid.mixture.pareto import EM
from torchid.mixture.priors import DimensionPrior, Dirichlet, StickBreaking
from torchid.mixture.summaries import Binder, coclustering, point_quantiles
from torchid.neighbors import search
from torchid.progress import progress_bar
from torchid.sampling import make_generator

PRIOR = DimensionPrior(1.0, 0.05, 9.0)
MODELS = [
    Model(5, 0.62, PRIOR),
    Model(1, 0.8, DimensionPrior(1.0, 1.0, 9.0, 0.5), Dirichlet(0.05), sample_zeta=True),
    Model(5, 0.7, DimensionPrior(), StickBreaking(1.0, (1.0, 1.0))),
]


def make_chains(model, device, n_components=5, n_points=400):
    X, labels = gaussian_mixture(n_points, random_state=0, device=device)
    distances, neighbors = search(X, 6)
    generator = make_generator(0, device)
    graph = colour_graph(neighbors, generator)
    statistics = (distances[:, -1:] / distances[:, :-1]).log().sum(1)
    return Chains(model, graph, statistics, labels.expand(4, -1), [n_components] * 4, generator)


def random_neighbors(n_points, q, n_hubs, rng):
    """Every point's first neighbours are the hubs, as far as it is not one itself."""
    rows = np.arange(n_points)[:, None]
    neighbors = (rows + rng.integers(1, n_points, (n_points, q))) % n_points
    neighbors[n_hubs:, :n_hubs] = np.arange(min(n_hubs, q))
    return neighbors


@given(st.integers(4, 300), st.integers(1, 40), st.integers(0, 3), st.integers(0, 99))
def test_colours_hold_no_edge_and_sum_over_all_edges(device, n_points, q, n_hubs, seed):
    neighbors = random_neighbors(n_points, q, n_hubs, np.random.default_rng(seed))
    places = torch.arange(n_points, device=device).sin() if seed % 2 else None
    graph = colour_graph(torch.tensor(neighbors, device=device), make_generator(seed, device), places)
    adjacency = np.zeros((n_points, n_points))
    np.add.at(adjacency, (np.arange(n_points)[:, None], neighbors), 1)
    order = graph.order.cpu().numpy()
    adjacency = (adjacency + adjacency.T)[order][:, order]
    sums = [colour(torch.eye(n_points, device=device)) for colour in graph.colours]
    np.testing.assert_array_equal(torch.cat(sums).cpu(), adjacency)
    assert not any(adjacency[colour.rows, colour.rows].any() for colour in graph.colours)


def test_hubs_add_few_colours_and_no_long_sum(device):
    neighbors = random_neighbors(20_000, 6, 3, np.random.default_rng(0))
    graph = colour_graph(torch.tensor(neighbors, device=device), make_generator(0, device))
    assert len(graph.colours) <= 10
    assert max(offsets.diff().max() for colour in graph.colours for _, offsets, _ in colour.sums) < 200


@given(st.integers(1, 200), st.integers(0, 300), st.integers(0, 99))
def test_connected_components_match_scipy(device, n_points, n_edges, seed):
    edges = np.random.default_rng(seed).integers(n_points, size=(2, n_edges))
    expected = scipy_components(coo_array((np.ones(n_edges), edges), (n_points, n_points)), directed=False)[1]
    np.testing.assert_array_equal(
        connected_components(*torch.tensor(edges, device=device), n_points).cpu(), expected
    )


@pytest.mark.parametrize("model", MODELS)
def test_sweep_never_reads_from_or_leaves_the_device(model, monkeypatch):
    # torch 2.11 has no meta kernel for this draw.
    monkeypatch.setattr(torch, "_standard_gamma", lambda shape, generator: torch.ones_like(shape))
    real = make_chains(model, torch.device("cpu"), n_points=40)
    graph = real.graph
    colours = [
        SymmetricSum(c.rows, [[part.to("meta") for part in parts] for parts in c.sums]) for c in graph.colours
    ]
    graph = ColouredGraph(
        graph.order.to("meta"), graph.position.to("meta"), graph.neighbors.to("meta"), colours
    )
    field = None if model.weights else torch.empty(len(graph.order), 5, device="meta")
    chains = Chains(model, graph, real.statistics.to("meta"), real.labels().to("meta"), [5] * 4, None, field)
    with Calls() as calls:
        chains.sweep()
    assert calls.devices == {"meta"}


def test_em_step_never_reads_from_or_leaves_the_device():
    values = torch.empty(50, dtype=torch.float64, device="meta")
    em = EM(values, values, 1, 5.0, values.new_empty(3, 2))
    with Calls() as calls:
        em.step()
    assert calls.devices == {"meta"}


class Calls(TorchDispatchMode):
    """Counts the operations that launch work, and notes the devices of their results."""

    def __init__(self):
        super().__init__()
        self.count, self.devices = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.count += not function.is_view and "empty" not in str(function)
        self.devices |= {result.device.type} if isinstance(result, torch.Tensor) else set()
        return result


def test_default_sweep_takes_under_a_hundred_operations(device):
    chains = make_chains(MODELS[0], device)
    with Calls() as calls:
        chains.sweep()
    assert 40 < calls.count < 100


@pytest.mark.parametrize("model", MODELS)
def test_replayed_sweeps_keep_their_totals_and_keep_moving(model, device):
    chains = make_chains(model, device, n_points=60)
    sweep, seen = CudaGraphStep(chains.sweep, device, chains.generator), set()
    for _ in range(8):
        sweep()
        seen.add(float(chains.dimensions.sum()))
    members = torch.nn.functional.one_hot(chains.labels(), 5).double()
    assert len(seen) == 8
    assert torch.equal(chains.counts, members.sum(1).T)
    torch.testing.assert_close(
        chains.sums, (members * chains.statistics[:, None]).sum(1).T, rtol=1e-5, atol=0
    )


def test_switched_labels_are_matched(device):
    chains = make_chains(MODELS[0], device)
    truth = chains.labels()
    chains.set_labels((truth + torch.arange(4, device=device)[:, None]) % 5)
    pivot = truth[0, chains.graph.position]
    with progress_bar(None, "", False) as bar:
        draws = Runner(chains, pivot, None, bar).keep(30, 2)
    expected = torch.tensor([1.0, 2, 4, 5, 8.3], dtype=torch.float64, device=device).expand(4, -1)
    torch.testing.assert_close(draws.traces["dimensions"].mean(1), expected, rtol=0.15, atol=0)
    assert (draws.visits.argmax(1) == pivot).double().mean() > 0.97
    assert (draws.visits.sum(1) == 4 * 30).all()


def autoregressive(memory, shape, rng):
    trace = rng.normal(size=shape)
    for t in range(1, shape[1]):
        trace[:, t] = memory * trace[:, t - 1] + np.sqrt(1 - memory**2) * trace[:, t]
    return trace


@pytest.mark.parametrize(
    ("memory", "shift", "expected"),
    [(0, 0, (1.0010667, 1999.40)), (0.8, 0, (1.0149451, 198.675)), (0.5, 1, (1.0792283, 42.0689))],
)
def test_diagnostics_match_arviz(memory, shift, expected, device):
    """The expected values are what ``arviz.rhat`` and ``arviz.ess`` of ArviZ 0.23.4 give for these traces."""
    logs = autoregressive(memory, (4, 501), np.random.default_rng(0)) + shift * np.arange(4)[:, None] / 3
    trace = torch.tensor(logs, device=device).exp()
    assert float(rhat(trace)) == pytest.approx(expected[0], rel=1e-3)
    assert float(effective_size(trace)) == pytest.approx(expected[1], rel=0.03)


def test_diagnostics_on_known_chains(device):
    trace = torch.tensor(autoregressive(0.6, (8, 4000), np.random.default_rng(0)), device=device)
    assert float(effective_size(trace)) == pytest.approx(32_000 * 0.4 / 1.6, rel=0.15)
    apart = trace + torch.arange(8, device=device)[:, None]
    stacked = torch.stack([trace, apart, apart / 1000, torch.ones_like(trace)], -1)
    assert settled(stacked, 0.01).tolist() == [True, False, True, True]


def test_point_quantiles_are_those_of_the_pooled_draws(device):
    rng = np.random.default_rng(0)
    draws, repeats, levels = (
        rng.gamma([2, 3, 9], size=(37, 3)),
        rng.multinomial(8, [0.7, 0.2, 0.1], 50),
        [0.03, 0.5, 0.97],
    )
    expected = [np.quantile(draws.repeat(row, 1), levels, method="inverted_cdf") for row in repeats]
    found = point_quantiles(*(torch.tensor(part, device=device) for part in (repeats / 8, draws, levels)))
    np.testing.assert_array_equal(found.cpu(), expected)


@given(st.integers(0, 99), st.integers(1, 2))
def test_no_move_improves_the_binder_partition(device, seed, n_segments):
    rng = np.random.default_rng(seed)
    truth = np.arange(30) % 4
    labellings = np.where(rng.random((12, 30)) < 0.4, rng.integers(5, size=(12, 30)), truth)
    together = (labellings[:, :, None] == labellings[:, None]).mean(0)
    tensor, segments = torch.tensor(labellings, device=device).byte(), truth % n_segments
    np.testing.assert_allclose(coclustering(tensor).cpu(), together, rtol=1e-6)

    def loss(partition):
        return np.abs((partition[:, None] == partition) - together).sum()

    found = Binder(tensor, torch.tensor(segments, device=device)).minimise().cpu().numpy()
    assert (np.diff(np.bincount(found)) <= 0).all()
    assert n_segments > 1 or loss(found) <= min(map(loss, labellings)) + 1e-9
    for group, point in itertools.product(set(found), range(30)):
        (segment,) = set(segments[found == group])
        if segment == segments[point]:
            assert loss(np.where(np.arange(30) == point, group, found)) >= loss(found) - 1e-9
