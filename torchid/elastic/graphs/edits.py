"""Changes to the shape of a fitted graph. They leave its first ``n_fixed`` nodes in place."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.sparse.csgraph import dijkstra
from torch import Tensor

from torchid.elastic.assignment import closeness
from torchid.elastic.data import ScaledData
from torchid.elastic.graphs.structure import Places, Skeleton, branches, degrees
from torchid.numerics import weighted_quantile

_REACH_QUANTILE = 0.95
# A link closes a loop if it is this many times shorter than a way round of at least this many edges.
_SHORTCUT, _LOOP_EDGES = 3.0, 5
_GAP_SAMPLES = 7


def _renumbered(nodes: Tensor, edges: np.ndarray, kept: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """The graph on the nodes of a mask, without loops at a node or repeated edges."""
    edges = edges[kept[edges].all(1) & (edges[:, 0] != edges[:, 1])]
    if not len(edges):
        raise ValueError("That would leave the graph without an edge.")
    return nodes[np.flatnonzero(kept)], np.unique(np.sort((kept.cumsum() - 1)[edges], 1), axis=0)


def extend_leaves(skeleton: Skeleton, places: Places, weights: Tensor) -> tuple[Tensor, np.ndarray]:
    """Add a node in line past each leaf, as far out as 95% of the weight that lies beyond it."""
    nodes, edges = [skeleton.nodes], [skeleton.edges]
    at_leaf = degrees(skeleton.edges, len(skeleton.nodes))[skeleton.edges] == 1
    for edge, end in np.argwhere(at_leaf).tolist():
        past = places.position - 1 if end else -places.position
        beyond = (places.edge == edge) & (past > 0) & (weights > 0)
        if beyond.any():
            reach = weighted_quantile(past[beyond], weights[beyond], _REACH_QUANTILE)
            leaf = skeleton.edges[edge, end]
            edges.append(np.array([[leaf, len(skeleton.nodes) + len(nodes) - 1]]))
            nodes.append((skeleton.nodes[leaf] + (2 * end - 1) * reach * skeleton.spans[edge])[None])
    return torch.cat(nodes), np.concatenate(edges)


def prune(
    nodes: Tensor, edges: np.ndarray, shares: np.ndarray, min_share: float, min_edges: int, n_fixed: int
) -> tuple[Tensor, np.ndarray]:
    """Remove weak branches from a fork to a leaf, the lightest first. ``shares`` are the nodes' masses."""
    kept, shares = np.ones(len(nodes), dtype=bool), shares.copy()
    while True:
        remaining = edges[kept[edges].all(1)]
        degree = degrees(remaining, len(nodes))
        paths = [path if degree[path[0]] == 1 else path[::-1] for path in branches(remaining, len(nodes))[0]]
        twigs = [p for p in paths if degree[p[0]] == 1 and degree[p[-1]] > 2 and p[:-1].min() >= n_fixed]
        weak = [p for p in twigs if shares[p[:-1]].sum() < min_share or len(p) <= min_edges]
        if not weak:
            return _renumbered(nodes, edges, kept)
        path = min(weak, key=lambda p: shares[p[:-1]].sum())
        kept[path[:-1]] = False
        shares[path[-1]] += shares[path[:-1]].sum()


def collapse(
    nodes: Tensor, edges: np.ndarray, paths: Iterable[np.ndarray], n_fixed: int
) -> tuple[Tensor, np.ndarray]:
    """Merge the nodes of each path into one: a fixed node if it has one, or else the mean of its forks."""
    group, degree, nodes = np.arange(len(nodes)), degrees(edges, len(nodes)), nodes.clone()
    for path in paths:
        group[np.isin(group, group[path])] = group[path].min()
    if (group[:n_fixed] != np.arange(n_fixed)).any():
        raise ValueError("That would merge two fixed nodes.")
    for head in np.unique(group[group >= n_fixed]):
        if len(forks := np.flatnonzero((group == head) & (degree > 2))):
            nodes[head] = nodes[forks].mean(0)
    return _renumbered(nodes, group[edges], group == np.arange(len(nodes)))


def close_loops(skeleton: Skeleton, cloud: ScaledData, mse: float, min_density: float) -> np.ndarray:
    """The edges, with a link from each leaf that faces the graph across data, around a hole.

    Density is the weight within a ball that spans the data's thickness. All along the link it must reach
    ``min_density`` of its median round the loop, and at the loop's centre it must not.
    """
    nodes, edges = cloud.encode(skeleton.nodes), skeleton.edges
    squared_radius = (1.5 * mse + float(skeleton.lengths.median()) ** 2 / 4) / cloud.scale**2

    def density(places: Tensor) -> Tensor:
        held = places.new_zeros(len(places))
        for rows, weights in cloud.blocks(len(places)):
            inside = (closeness(rows, places) > -squared_radius).double()
            held += inside.sum(1) if weights is None else inside @ weights[:, 0]
        return held

    at_nodes, steps = density(nodes), nodes.new_tensor(np.linspace(0, 1, _GAP_SAMPLES + 2)[1:-1, None])
    gaps, degree = torch.cdist(nodes, nodes).cpu().numpy(), degrees(edges, len(nodes))
    while True:
        around, previous = dijkstra(Skeleton(nodes, edges).adjacency(), return_predecessors=True)
        allowed = np.where((around > _SHORTCUT * gaps) & (degree == 1)[:, None], gaps, np.inf)
        leaf, target = np.unravel_index(allowed.argmin(), allowed.shape)
        if np.isinf(allowed[leaf, target]):
            return edges
        loop = [int(target)]
        while loop[-1] != leaf:
            loop.append(previous[leaf, loop[-1]])
        if len(loop) <= _LOOP_EDGES:
            gaps[leaf, target] = np.inf
            continue
        link = nodes[leaf].lerp(nodes[target], steps)
        found = density(torch.cat([link, nodes[loop].mean(0, True)]))
        degree[leaf] = 0
        if found[:-1].min() >= min_density * at_nodes[loop].median() > found[-1]:
            edges, degree[target] = np.vstack([edges, sorted((leaf, target))]), 0
