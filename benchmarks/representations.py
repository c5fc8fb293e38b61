"""Comparisons of layers beside DADApy, and `ElasticLayer` beside a plain codebook.

DADApy needs NumPy 1: set TORCHID_DADAPY to the Python of an environment that has it.
"""

from functools import partial

import numpy as np

from benchmarks.dimension import DADAPY, dadapy
from benchmarks.harness import Job

N_LAYERS = 12
N_PAIRS = N_LAYERS * (N_LAYERS - 1) // 2

# Its own call, on one pair of layers, ranks within five subsets of 2,000 rows. The overlaps are left out.
_ONE_PAIR = """
from dadapy.metric_comparisons import MetricComparisons
answer = MetricComparisons(X[0]).return_information_imbalace(X[1])[0][0]
"""
# The fastest way to its exact answer: sort all distances once for each layer, and reuse them for every pair.
_ONE_LAYER = f"""
from dadapy._utils.metric_comparisons import _return_imbalance
from dadapy.metric_comparisons import MetricComparisons
layer = MetricComparisons(X[0], maxk=len(X[0]) - 1)
layer.compute_distances()
for _ in range({N_LAYERS - 1}):
    answer = _return_imbalance(layer.dist_indices, layer.dist_indices, layer.rng)
"""


def layers(n_points, n_features=768):
    """A residual stream: each layer adds a random function of the one before."""
    from torchid.datasets import random_manifold

    rng, stream = (
        np.random.default_rng(0),
        [random_manifold(n_points, 20, n_features, random_state=0).numpy()],
    )
    for _ in range(N_LAYERS - 1):
        weights = rng.standard_normal((n_features, n_features), np.float32) / n_features**0.5
        stream.append(stream[-1] + np.tanh(stream[-1] @ weights / stream[-1].std()) * stream[-1].std())
    return np.stack(stream)


def our_comparison(X):
    import torchid

    searched = [torchid.knn(layer, 30) for layer in X]
    return [
        torchid.metrics.compare(searched, measure=measure).to_numpy() for measure in ("overlap", "imbalance")
    ]


def first_two(code):
    return lambda X: dadapy(code)[DADAPY](X[:2])


def same_imbalance(X, ours, theirs):
    if np.isclose(theirs, ours[1][0, 0]):
        return True
    return f"{ours[1][0, 1]:.2g}, and {theirs:.2g} in subsets"


def codes(n_points):
    return np.random.default_rng(0).standard_normal((n_points, 64), np.float32)


def with_layer(step):
    """``step(layer, Z)`` and its backward pass, on a 32 x 32 map that is not quite flat."""
    made = []

    def run(X):
        import torch

        from torchid.nn import ElasticLayer

        if not made:
            made.append(ElasticLayer(64, (32, 32)))
            made[0].nodes.data += 0.02 * torch.randn(1024, 64, generator=torch.Generator().manual_seed(0))
        Z = torch.from_numpy(X).requires_grad_()
        loss = step(made[0], Z)
        loss.backward()
        return loss.item()

    return run


def lookup(layer, Z):
    import torch

    return (layer.nodes[torch.cdist(Z.detach(), layer.nodes.detach()).argmin(1)] - Z).square().mean()


def layer_job(name, step):
    return Job(
        f"ElasticLayer, {name} and gradient, 4,096 x 64 on 32 x 32",
        partial(codes, 4096),
        with_layer(step),
        {"cdist + argmin lookup": with_layer(lookup)},
        lambda X, ours, theirs: f"losses {ours:.3f} and {theirs:.3f}",
    )


JOBS = [
    Job(
        f"Overlap and imbalance, all pairs of {N_LAYERS} layers of 10,000 x 768",
        partial(layers, 10_000),
        our_comparison,
        {"DADApy, pair by pair": first_two(_ONE_PAIR), "DADApy, one sort a layer": first_two(_ONE_LAYER)},
        same_imbalance,
        warm_up=partial(layers, 2500, 32),
        work={"DADApy, pair by pair": 1 / N_PAIRS, "DADApy, one sort a layer": 1 / N_LAYERS},
    ),
    layer_job("projection", lambda layer, Z: (layer.project(Z) - Z).square().mean()),
    layer_job(
        "projection, energy", lambda layer, Z: (layer.project(Z) - Z).square().mean() + layer.energy(Z) / 64
    ),
    layer_job("nearest node", lambda layer, Z: (layer.quantize(Z) - Z).square().mean()),
]
