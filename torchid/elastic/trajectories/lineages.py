"""Lineages: the paths of a graph from its roots to its ends. A graph is small, so all runs on the host."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components, dijkstra

# A separate group of nodes with less than this share of a class holds its strays, and is no root.
_STRAY_SHARE = 0.1


def root_nodes(graph: scipy.sparse.csr_array, owners: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Where the ``chosen`` rows start, given each row's nearest node.

    They hold the nodes at which they are at least half as common as is usual for them. Each connected group
    of such nodes gives its leaves, or if it has none, its median node.
    """
    counts, totals = (np.bincount(rows, minlength=graph.shape[0]) for rows in (owners[chosen], owners))
    usual = np.average(counts / totals.clip(1), weights=counts)
    held = np.flatnonzero(2 * counts >= usual * totals)
    groups = connected_components(graph[held][:, held], directed=False)[1]
    sizes = np.bincount(groups, counts[held])
    roots: list[int] = []
    for group in np.flatnonzero(sizes >= min(_STRAY_SHARE * sizes.sum(), sizes.max())):
        nodes = held[groups == group]
        leaves = nodes[np.diff(graph.indptr)[nodes] == 1]
        median = nodes[(dijkstra(graph, indices=nodes)[:, nodes] @ counts[nodes]).argmin()]
        roots += leaves.tolist() or [median]
    return np.sort(roots)


def lineage_paths(graph: scipy.sparse.csr_array, roots: np.ndarray, times: np.ndarray) -> list[np.ndarray]:
    """The shortest path from each root to each leaf that it reaches without passing another root.

    A root that reaches no leaf leads to the node of greatest ``times`` that is nearest to it. On a cycle that
    is once round.
    """
    leaves, paths = np.setdiff1d(np.flatnonzero(np.diff(graph.indptr) == 1), roots), []
    nearest, steps = dijkstra(graph, indices=roots, min_only=True, return_predecessors=True)[2], graph.tocoo()
    times = np.where(np.isin(np.arange(len(times)), roots), 0.0, times)
    # No step enters a root, nor leaves it against the time, which is the short way back round a cycle.
    backward = np.isin(steps.row, roots) & (times[steps.col] > 1.5 * steps.data + 1e-6 * steps.data.max())
    kept = ~np.isin(steps.col, roots) & ~backward
    onward = scipy.sparse.csr_array((steps.data[kept], (steps.row[kept], steps.col[kept])), graph.shape)
    for root in roots:
        lengths, previous = dijkstra(onward, indices=root, return_predecessors=True)
        own = np.flatnonzero((nearest == root) & np.isfinite(lengths))
        for end in leaves[np.isfinite(lengths[leaves])].tolist() or [own[times[own].argmax()]]:
            path = [end]
            while path[-1] != root:
                path.append(previous[path[-1]])
            paths.append(np.array(path[::-1], dtype=np.int64))
    if not (paths := [path for path in paths if len(path) > 1]):
        raise ValueError(f"No lineage starts at the root(s) {roots.tolist()}: every neighbour is a root too.")
    return paths


def path_edges(paths: list[np.ndarray], edges: np.ndarray) -> list[list[int]]:
    """The edges of each path, in order."""
    number = {frozenset(edge): i for i, edge in enumerate(edges.tolist())}
    return [[number[frozenset(step)] for step in pairwise(path.tolist())] for path in paths]


def lineage_names(
    routes: list[list[int]], edge: np.ndarray, times: np.ndarray, classes: list[Any], codes: np.ndarray
) -> list[str | None]:
    """The commonest class at the end of each route, given each row's ``edge``, time and class.

    The end is the last third of the labelled rows past the route's last fork.
    """
    names: list[str | None] = []
    for route in routes:
        shared = {step for other in routes if other[-1] != route[-1] for step in other}
        rows = np.flatnonzero(np.isin(edge, list(set(route) - shared)) & (codes >= 0))
        last = rows[times[rows].argsort()[2 * len(rows) // 3 :]]
        names.append(str(classes[np.bincount(codes[last]).argmax()]) if len(last) else None)
    return names


def distinct_names(paths: list[np.ndarray], names: list[str | None]) -> list[str]:
    """The names, with the path's first and last node in place of a missing one, or after a repeated one."""
    spans, uses = [f"{path[0]} to {path[-1]}" for path in paths], Counter(names)
    return [
        span if name is None else name if uses[name] == 1 else f"{name} ({span})"
        for name, span in zip(names, spans, strict=True)
    ]


def edge_fates(routes: list[list[int]], edges: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """``(edges, routes)`` probabilities of each lineage, for rows on each edge.

    At a fork the rows divide as the ``(edges,)`` masses beyond it do. An edge on no route, such as the far
    side of a loop, blends those that it joins; one in a piece without a root has zeros.
    """
    beyond: dict[tuple[int, ...], dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for route in routes:
        for i, step in enumerate(route):
            beyond[tuple(route[:i])][step].update(route[i:])
    fates = np.zeros((len(edges), len(routes)))
    for lineage, route in enumerate(routes):
        flow = 1.0
        for i, step in enumerate(route):
            ways = {way: masses[list(rest)].sum() for way, rest in beyond[tuple(route[:i])].items()}
            flow *= ways[step] / sum(ways.values())
        fates[route, lineage] = flow
    off = ~fates.any(1)
    fates[~off] /= fates[~off].sum(1, keepdims=True)
    touching = (edges[off, None, :, None] == edges[:, None]).any((2, 3))
    laplacian = np.diag(touching.sum(1)) - touching[:, off]
    fates[off] = (np.linalg.pinv(laplacian) @ (touching @ fates)).round(12).clip(0)
    return fates
