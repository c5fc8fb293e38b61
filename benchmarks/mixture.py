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

    from torchid.mixture import model as settings
    from torchid.mixture.data import read_data
    from torchid.mixture.graph import colour_graph
    from torchid.mixture.priors import DimensionPrior, Dirichlet
    from torchid.mixture.sweep import Chains
    from torchid.replay import Replay
    from torchid.sampling import make_generator

    q, zeta = (
        (settings.PUBLISHED_Q, settings.PUBLISHED_ZETA)
        if published
        else (settings.POTTS_Q, settings.POTTS_ZETA)
    )
    data, _ = read_data(X, settings.N_RATIOS, q, "euclidean", None, device, None, "Hidalgo")
    device, n_points = data.statistics.device, len(data.statistics)
    generator = make_generator(0, device)
    prior = DimensionPrior(1.0, 0.05, data.ambient)
    model = settings.Model(data.n_ratios, zeta, prior, Dirichlet(1.0) if published else None)
    graph = colour_graph(data.neighbors, generator)
    labels = torch.randint(n_components, (n_chains, n_points), generator=generator, device=device)
    chains = Chains(model, graph, data.statistics, labels, [n_components] * n_chains, generator)
    sweep = Replay(chains.sweep, device, generator)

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


JOBS = []
