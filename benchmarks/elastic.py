"""Principal graphs beside elpigraph-python, and elastic maps beside scikit-learn's k-means."""

import warnings
from functools import partial

import numpy as np

from benchmarks.harness import Job

ITERATIONS = 21


def branching(n_points, n_features, n_arms=7, noise=0.05, seed=1):
    """Curved arms of random lengths, each leaving the end of an earlier one."""
    rng, tips, arms = np.random.default_rng(seed), [np.zeros(n_features)], []
    for _ in range(n_arms):
        start, moves = tips[rng.integers(len(tips))], rng.normal(size=(2, n_features))
        moves *= np.array([[rng.uniform(0.6, 1.4)], [0.3]]) / np.linalg.norm(moves, axis=1, keepdims=True)
        arms.append((start, *moves))
        tips.append(start + moves.sum(0))
    start, heading, bend = np.array(arms).swapaxes(0, 1)
    arm, along = rng.integers(n_arms, size=n_points), rng.random((n_points, 1))
    return (
        start[arm]
        + along * heading[arm]
        + along**2 * bend[arm]
        + noise * rng.normal(size=(n_points, n_features))
    )


def energy(X, nodes, edges, stretch=0.01, bend=0.1):
    """The score of both libraries' graphs, which uses neither."""
    from scipy.spatial.distance import cdist

    total = cdist(X, nodes, "sqeuclidean").min(1).mean() + stretch * (np.subtract(*nodes[edges.T]) ** 2).sum()
    for node, position in enumerate(nodes):
        around = np.r_[edges[edges[:, 0] == node, 1], edges[edges[:, 1] == node, 0]]
        total += bend * ((position - nodes[around].mean(0)) ** 2).sum() if len(around) > 1 else 0
    return total


def our_graph(kind, n_nodes, X):
    import torchid

    graph = getattr(torchid, f"Principal{kind}")(n_nodes, branching_penalty=0, drop_far_rows=False).fit(X)
    return graph.nodes_, graph.edges_


def their_graph(kind, n_nodes, X):
    import elpigraph

    graph = getattr(elpigraph, f"computeElasticPrincipal{kind}")(X, n_nodes)[0]
    return graph["NodePositions"], graph["Edges"][0]


def as_good(X, ours, theirs):
    ratio = energy(X, *ours) / energy(X, *theirs)
    return ratio <= 1.03 and f"energy {ratio:.3f} of the peer's"


def graph_job(kind, n_points, n_features, n_nodes, peer=True):
    return Job(
        f"{kind}, {n_points:,} x {n_features:,}, {n_nodes} nodes",
        partial(branching, n_points, n_features, noise=0.05 if n_features < 100 else 0.005),
        partial(our_graph, kind, n_nodes),
        {"elpigraph-python": partial(their_graph, kind, n_nodes)} if peer else {},
        as_good,
        warm_up=partial(branching, 300, 3),
    )


def default_tree(X):
    import torchid

    tree = torchid.PrincipalTree().fit(X)
    return tree.nodes_, tree.edges_


def leaves(X, ours, theirs):
    counts = [int((np.bincount(edges.ravel()) == 1).sum()) for _, edges in (ours, theirs)]
    return f"{counts[0]} ends and {len(ours[0])} nodes; the peer has {counts[1]} ends"


def default_job(n_points, peer_nodes=None):
    peers = {f"elpigraph-python, {peer_nodes} nodes": partial(their_graph, "Tree", peer_nodes)}
    return Job(
        f"Default tree, {n_points:,} x 20",
        partial(branching, n_points, 20),
        default_tree,
        peers if peer_nodes else {},
        leaves,
        warm_up=partial(branching, 300, 3),
    )


def mapped_manifold(n_points, dtype):
    """Data, and a 20 x 20 map of some of them."""
    import torchid
    from torchid.datasets import random_manifold

    X = random_manifold(n_points, 4, 50, random_state=0).numpy().astype(dtype)
    return X, torchid.ElasticMap((20, 20)).fit(X[:2000])


def em_steps(data):
    import torch

    from torchid.elastic.data import ScaledData
    from torchid.elastic.fitting import Problem

    X, emap = data
    cloud = ScaledData(torch.from_numpy(X))
    fit = Problem(cloud, emap.lattice_.springs(1.0), 400).relax(
        cloud.encode(torch.tensor(emap.nodes_)), -1, ITERATIONS
    )
    return len(fit.energies) - 1


def lloyd_steps(data):
    from sklearn.cluster import KMeans

    X, emap = data
    with warnings.catch_warnings(action="ignore"):
        return (
            KMeans(400, init=emap.nodes_.astype(X.dtype), n_init=1, max_iter=ITERATIONS, tol=0).fit(X).n_iter_
        )


def fit_map(side, X):
    import torchid

    return torchid.ElasticMap((side, side)).fit(X).energy_


def wide_with_gaps():
    X = branching(100, 10_000, noise=0.005)
    return np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)


def map_jobs(dtype):
    name = f"100,000 x 50 {dtype}, 20 x 20 map"
    shared = {
        "data": partial(mapped_manifold, 100_000, dtype),
        "warm_up": partial(mapped_manifold, 2000, dtype),
    }
    three = "3 KMeans iterations"
    return [
        Job(
            f"{ITERATIONS} EM iterations, {name}",
            ours=em_steps,
            peers={"KMeans, 400 centres": lloyd_steps},
            agree=lambda data, ours, theirs: ours == theirs and "equal iteration counts",
            **shared,
        ),
        Job(
            f"transform, {name}",
            ours=lambda data: len(data[1].transform(data[0])),
            peers={three: lloyd_steps},
            agree=lambda *answers: "a yardstick only",
            work={three: ITERATIONS / 3},
            **shared,
        ),
    ]


JOBS = [
    default_job(10_000, 50),
    default_job(1_000_000),
    graph_job("Tree", 1000, 3, 30),
    graph_job("Tree", 10_000, 20, 50),
    graph_job("Tree", 100, 5000, 30),
    graph_job("Curve", 10_000, 20, 50),
    graph_job("Circle", 10_000, 20, 50),
    graph_job("Curve", 1000, 3, 30),
    graph_job("Circle", 1000, 3, 30),
    graph_job("Tree", 1_000_000, 20, 100, peer=False),
    graph_job("Tree", 10_000, 3, 300, peer=False),
    *map_jobs("float32"),
    *map_jobs("float64"),
    Job("Map, 100 x 20,000, 10 x 10", partial(branching, 100, 20_000, noise=0.005), partial(fit_map, 10)),
    Job("Map, 100 x 10,000 with 10% gaps, 10 x 10", wide_with_gaps, partial(fit_map, 10)),
    Job("Tree, 100 x 10,000 with 10% gaps, 30 nodes", wide_with_gaps, partial(our_graph, "Tree", 30)),
    Job("Map, 100,000 x 50, 20 x 20", lambda: mapped_manifold(100_000, "float32")[0], partial(fit_map, 20)),
    Job("Map, 20,000 x 10, 100 x 100", partial(branching, 20_000, 10), partial(fit_map, 100)),
]
