"""Hidalgo against sktime's, and the rate of its sweeps on any device."""

import time

import numpy as np

from benchmarks.harness import Job


def sweep_rate(X, n_components, n_chains=4, device=None, published=False, seconds=1.0):
    """Sweeps and label updates per second at the default priors, as a dict that also counts the colours.

    A sweep draws every label of every chain, and then the parameters. The neighbour search, the colouring
    and a fit's cluster moves are not timed.
    """
    import torch

    from torchid.cuda_graphs import CudaGraphStep
    from torchid.mixture import model as settings
    from torchid.mixture.data import read_data
    from torchid.mixture.mcmc.graph import colour_graph
    from torchid.mixture.mcmc.sweep import Chains
    from torchid.mixture.priors import DimensionPrior, Dirichlet
    from torchid.sampling import make_generator

    q, zeta = (
        (settings.PUBLISHED_Q, settings.PUBLISHED_ZETA)
        if published
        else (settings.POTTS_Q, settings.POTTS_ZETA)
    )
    data, _ = read_data(X, settings.N_RATIOS, q, "Hidalgo", device=device)
    device, n_points = data.statistics.device, len(data.statistics)
    generator = make_generator(0, device)
    prior = DimensionPrior(1.0, 0.05, data.ambient)
    model = settings.Model(data.n_ratios, zeta, prior, Dirichlet(1.0) if published else None)
    graph = colour_graph(data.neighbors, generator)
    labels = torch.randint(n_components, (n_chains, n_points), generator=generator, device=device)
    chains = Chains(model, graph, data.statistics, labels, [n_components] * n_chains, generator)
    sweep = CudaGraphStep(chains.sweep, device, generator)

    def timed(n_sweeps):
        start = time.perf_counter()
        for _ in range(n_sweeps):
            sweep()
        chains.state.cpu()  # Waits for the device.
        return (time.perf_counter() - start) / n_sweeps

    timed(4)
    rate = 1 / timed(max(3, int(seconds / timed(3))))
    return {
        "sweeps_per_second": rate,
        "updates_per_second": rate * n_points * n_chains,
        "colours": len(graph.colours),
    }


PUBLISHED = {
    "neighbor_term": "published",
    "n_ratios": 1,
    "temper": False,
    "prior": "gamma",
    "prior_rate": 1.0,
}


def _gaussians(sizes, dimensions, offset, n_features=None):
    def make():
        from torchid.datasets import gaussian_mixture

        X, labels = (
            part.numpy() for part in gaussian_mixture(sizes, dimensions, offset=offset, random_state=0)
        )
        if n_features is not None:
            X = X @ np.linalg.qr(np.random.default_rng(0).normal(size=(n_features, X.shape[1])))[0].T.astype(
                X.dtype
            )
        return X, labels

    return make


def _ours(*args, **settings):
    def fit(data):
        import warnings

        import torchid

        # Runs of a fixed length are compared whether or not they have converged.
        with warnings.catch_warnings(action="ignore"):
            return torchid.Hidalgo(*args, random_state=0, **settings).fit(data[0]).intervals_

    return fit


def _sktime(n_sweeps, n_chains):
    def fit(data):
        from scipy.sparse import csr_array
        from scipy.spatial import cKDTree
        from sktime.transformations.hidalgo import Hidalgo

        class Sparse(Hidalgo):
            """Spared its dense N x N matrix, so that the time is that of its sweeps."""

            def _get_neighbourhood_params(self, X):
                distances, indices = cKDTree(X).query(X, self.q + 1, workers=-1)
                heads, starts = indices[:, 1:].ravel(), self.q * np.arange(len(X) + 1)
                back = csr_array((np.ones(len(heads)), heads, starts), (len(X), len(X))).tocsc()
                ratios = distances[:, 2] / distances[:, 1]
                return len(X), ratios, heads, back.indices, np.diff(back.indptr), back.indptr[:-1]

        # Its rejection sampler for the weights overflows on many points.
        with np.errstate(over="ignore", invalid="ignore"):
            model = Sparse(K=2, n_iter=n_sweeps, n_replicas=n_chains, burn_in=0.5, sampling_rate=1)
            return np.sort(model.fit(data[0])._d)

    return fit


def _within(data, intervals, dimensions):
    """From its random starts, the peer's short chains leave some points under the wrong label."""
    inside = ((intervals[:, 0] < dimensions) & (dimensions < intervals[:, 1])).all()
    return bool(inside) and "within our 95% intervals"


_TINY = _gaussians(15, (1, 4), 3.0)
JOBS = [
    Job(
        "Hidalgo, published model, 20,000 points, K = 2, per label update",
        _gaussians(10_000, (4, 5), 2.0),
        _ours(2, n_sweeps=500, n_chains=4, init="random", **PUBLISHED),
        {"sktime": _sktime(2, 1)},
        agree=lambda *_: "not compared: the peer makes 2 sweeps",
        warm_up=_TINY,
        work={"sktime": 2 / (500 * 4)},
    ),
    Job(
        "Hidalgo, published model, 300 points, K = 2, 4 chains of 100 sweeps",
        _gaussians(150, (3, 9), 3.0),
        _ours(2, n_sweeps=100, n_chains=4, **PUBLISHED),
        {"sktime": _sktime(100, 4)},
        agree=_within,
        warm_up=_TINY,
    ),
    Job("Hidalgo, five Gaussians, K = 5", _gaussians(1000, (1, 2, 4, 5, 9), 1.0), _ours(5), warm_up=_TINY),
    Job("Hidalgo, five Gaussians, K chosen", _gaussians(1000, (1, 2, 4, 5, 9), 1.0), _ours(), warm_up=_TINY),
    *(
        Job(
            f"Hidalgo, {n:,} x 10, d = 2, 4, 6",
            _gaussians([3 * n // 10, 3 * n // 10, 4 * n // 10], (2, 4, 6), 2.0, 10),
            _ours(3),
            warm_up=_TINY,
        )
        for n in (100_000, 1_000_000)
    ),
]
