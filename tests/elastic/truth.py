"""Data, and the energy written out term by term."""

import numpy as np


def host(values):
    return values.cpu().numpy() if hasattr(values, "cpu") else np.asarray(values)


def neighbors_of(edges, node):
    return np.r_[edges[edges[:, 0] == node, 1], edges[edges[:, 1] == node, 0]]


def energy(X, nodes, edges, stretch=0.01, bend=0.1, radius=np.inf, stars=None):
    X, nodes, edges = host(X), host(nodes), host(edges)
    total = np.nansum((X[:, None] - nodes) ** 2, axis=2).min(1).clip(max=radius**2).mean()
    total += stretch * ((nodes[edges[:, 0]] - nodes[edges[:, 1]]) ** 2).sum()
    if stars is None:
        stars = [np.r_[node, neighbors_of(edges, node)] for node in range(len(nodes))]
    return total + bend * sum(((nodes[s[0]] - nodes[s[1:]].mean(0)) ** 2).sum() for s in stars if len(s) > 2)


def star_data(n=300, arms=3, n_features=3, noise=0.03, seed=0):
    """Points on unit arms that leave the origin at equal angles; each one's arm and distance along it."""
    rng = np.random.default_rng(seed)
    arm, along = rng.integers(arms, size=n), rng.random(n)
    X = noise * rng.normal(size=(n, n_features))
    X[:, :2] += along[:, None] * np.column_stack(
        [np.cos(2 * np.pi * arm / arms), np.sin(2 * np.pi * arm / arms)]
    )
    return X, arm, along


def sheet(n=400, n_features=4, noise=0.02, seed=0):
    rng = np.random.default_rng(seed)
    u, v = rng.uniform(-1, 1, (2, n))
    X = noise * rng.normal(size=(n, n_features))
    X[:, :4] += np.column_stack([2 * u, v, 0.6 * u * u, 0.3 * u * v])
    return X


def with_gaps(X, share=0.15, seed=0):
    hidden = np.random.default_rng(seed).random(X.shape) < share
    return np.where(hidden & ~hidden.all(1, keepdims=True), np.nan, X)


def degrees(graph):
    return np.bincount(host(graph.edges_).ravel(), minlength=len(graph.nodes_))
