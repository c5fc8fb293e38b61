"""From an outline to the starting graph of an elastic fit."""

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree

from torchid.elastic.graphs.structure import adjacency
from torchid.elastic.graphs.topology.gaps import count_across
from torchid.elastic.graphs.topology.neighbors import squared_distances
from torchid.elastic.graphs.topology.outline import Outline

# Nodes are this many standard deviations of the data's width apart: closer ones would wander across it.
_SPACING = 2.0
_FEWEST_NODES, _MOST_NODES = 10, 80
_CELLS_PER_NODE = 3
# Forks that are closer than this many standard deviations are one fork.
_SAME_FORK = 2.0
# Known rows are at an end if they reach the last share of its branch.
_TIP = 0.25


def as_one_tree(outline: Outline) -> Outline:
    """Cut each loop where the data are sparsest, and join the pieces by their shortest links."""
    found, _ = count_across(outline, np.arange(len(outline.edges)))
    density = found / outline.lengths
    costs = 2 + squared_distances(outline.points, outline.points).numpy().clip(0)
    costs[tuple(np.sort(outline.edges).T)] = (
        2 - (density + density.mean()) / (3 * density.max() + 1e-300) - 0.1
    )
    return outline.with_edges(np.column_stack(minimum_spanning_tree(np.triu(costs, 1)).nonzero()))


def merge_close_forks(outline: Outline) -> Outline:
    """Shrink each branch between two forks that the width of the data, or of the slices, hides."""
    (paths, labels), width = outline.branches, outline.width
    lengths = np.bincount(labels, np.linalg.norm(np.subtract(*outline.nodes[outline.edges.T]), axis=1))
    inner = [outline.degree[path[[0, -1]]].min() > 2 and path[0] != path[-1] for path in paths]
    short = inner & (lengths < _SAME_FORK * max(width, np.median(outline.lengths)))
    group = outline.components(short[labels])
    nodes = np.array([outline.nodes[group == index].mean(0) for index in range(group.max() + 1)])
    merged = Outline(outline.cells, nodes, np.unique(np.sort(group[outline.edges[~short[labels]]]), axis=0))
    return merged if merged.counts == outline.counts else outline


def node_count(outline: Outline) -> int:
    """A number of nodes to suit the outline's length and the data's width."""
    length = np.linalg.norm(np.subtract(*outline.nodes[outline.edges.T]), axis=1).sum()
    count = np.clip(length / (_SPACING * outline.width), _FEWEST_NODES, _MOST_NODES)
    return max(int(min(count, len(outline.cells.points) // _CELLS_PER_NODE)), least_nodes(outline, 2))


def _least_edges(outline: Outline, least: int) -> np.ndarray:
    """For each branch: a loop needs three, and branches between the same two forks need two each."""
    ends = np.sort([path[[0, -1]] for path in outline.branches[0]])
    _, pair, repeats = np.unique(ends, axis=0, return_inverse=True, return_counts=True)
    return np.where(ends[:, 0] == ends[:, 1], 3, np.where(repeats[pair] > 1, 2, 1)).clip(least)


def least_nodes(outline: Outline, least_edges: int = 1) -> int:
    """The fewest nodes that have the outline's shape, with so many edges on each branch."""
    return int(_least_edges(outline, least_edges).sum()) + len(outline.nodes) - len(outline.edges)


def with_nodes(outline: Outline, n_nodes: int) -> Outline:
    """The same shape with ``n_nodes`` evenly spaced nodes. If those are too few, the lightest twigs go."""
    while least_nodes(outline) > n_nodes:
        if not (twigs := outline.twigs()):
            raise ValueError(
                f"n_nodes={n_nodes} is fewer than the {least_nodes(outline)} nodes that this shape needs."
            )
        outline = outline.without_nodes(min(twigs, key=lambda twig: outline.masses[twig[:-1]].sum())[:-1])
    (paths, labels), shares = outline.branches, _least_edges(outline, 1)
    lengths = np.bincount(labels, outline.lengths)
    for _ in range(n_nodes - least_nodes(outline)):
        shares[(lengths / shares).argmax()] += 1
    nodes, edges = [outline.nodes], []
    for path, share in zip(paths, shares, strict=True):
        along = np.r_[0, np.linalg.norm(np.diff(outline.points[path], axis=0), axis=1).cumsum()]
        steps, first = np.linspace(0, along[-1], share + 1)[1:-1], sum(map(len, nodes))
        nodes.append(np.column_stack([np.interp(steps, along, values) for values in outline.nodes[path].T]))
        walk = [path[0], *range(first, first + share - 1), path[-1]]
        edges.append(np.column_stack([walk[:-1], walk[1:]]))
    return Outline(outline.cells, np.concatenate(nodes), np.concatenate(edges))


def missing_ends(outline: Outline, rows: np.ndarray, is_start: bool) -> list[np.ndarray]:
    """The centres of those clusters of some rows' scores that need a leaf of their own.

    A start may lie anywhere on the outline, so it needs one only if it lies off it.
    """
    owner = squared_distances(rows * outline.cells.scale, outline.points).numpy().argmin(1)
    counts = np.bincount(owner, minlength=len(outline.nodes))
    held = counts >= counts.max() / 4
    cluster, between = outline.components(held[outline.edges].all(1)), outline.paths[0]
    lengths = np.bincount(outline.branches[1], outline.lengths)[outline.branches[1]]
    reach = _TIP * adjacency(outline.edges, len(held), lengths).max(1).toarray()
    at_tip = ((between <= reach[:, None]) & (outline.degree == 1)[:, None]).any(0)
    centres = []
    for index in np.unique(cluster[held]):
        inside = rows[cluster[owner] == index]
        offset = np.linalg.norm(outline.nodes - inside.mean(0), axis=1).min()
        noise = outline.width * np.sqrt(rows.shape[1] / len(inside)) + np.median(outline.lengths)
        if offset > _SAME_FORK * noise or not (is_start or at_tip[cluster == index].any()):
            centres.append(inside.mean(0))
    return centres
