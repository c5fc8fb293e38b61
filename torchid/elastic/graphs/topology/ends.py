"""A tree through the data, from the peaks of the distance along the neighbour graph.

Seen from one end, every other end is a peak of that distance. Lowering a level from the top, each peak
gathers the cells above it until it meets another. It is a branch if by then enough cells stand clear of the
level.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import dijkstra

from torchid.elastic.graphs.topology.neighbors import DenoisedCells, NeighborGraph
from torchid.elastic.graphs.topology.outline import Outline

MIN_PROMINENCE = 0.4
"""The cells, in neighbourhoods, that must stand a neighbourhood's radius above the fork. The chance peaks of
blobs and thick lines mostly stay below this."""
_SMOOTHINGS = 2
_MAX_NODES = 100


@dataclass
class Peaks:
    """Each cell's ``height`` and ``branch``, which is named by its peak. The ``top`` one reaches the root."""

    height: np.ndarray
    branch: np.ndarray
    top: int
    forks: dict[int, tuple[int, float]]
    """For each other branch, the one that it leaves and the height there."""

    @classmethod
    def seen_from(cls, graph: NeighborGraph, root: int) -> "Peaks":
        links, size = graph.lengths, len(graph.core)
        height, starts, degree = dijkstra(links, indices=root), links.indptr[:-1], np.diff(links.indptr)
        for _ in range(_SMOOTHINGS):
            height = (height + np.add.reduceat(height[links.indices], starts) / degree) / 2
        order = height.argsort()
        rank = order.argsort()
        peak = order[np.maximum(np.maximum.reduceat(rank[links.indices], starts), rank)]
        while ((higher := peak[peak]) != peak).any():
            peak = higher

        # The highest pass between each two peaks, highest first.
        pairs = np.array([np.arange(size).repeat(degree), links.indices])
        pairs = pairs[:, peak[pairs[0]] < peak[pairs[1]]]
        pairs = pairs[:, (-height[pairs].min(0)).argsort(kind="stable")]
        pairs = pairs[:, np.sort(np.unique([size, 1] @ peak[pairs], return_index=True)[1])]

        def prominence(cell: int, level: float) -> float:
            above = (group == group[cell]) & (height > level)
            counts = graph.counts[above]
            radius = counts @ graph.radii[above] / counts.sum() if len(counts) else 1.0
            return counts @ ((height[above] - level) / radius).clip(max=1) / graph.k

        group, levelled, forks = peak.copy(), height.copy(), {}
        for pair in pairs.T:
            if group[pair[0]] != group[pair[1]]:
                level = height[pair].min()
                (score, minor), (_, major) = sorted((prominence(cell, level), group[cell]) for cell in pair)
                own = peak == minor
                if score >= MIN_PROMINENCE:
                    forks[int(minor)] = int(major), level
                    own &= levelled <= level
                peak[own], levelled[own] = major, levelled[own].clip(max=level)
                group[group == minor] = major
        return cls(levelled, peak, int(group[0]), forks)


def trace_tree(cells: DenoisedCells, graph: NeighborGraph) -> Outline:
    """Cut each branch into slices by height, and put a node at the mean of each."""
    remote = int(np.square(cells.points[graph.core]).sum(1).argmax())
    peaks = Peaks.seen_from(graph, Peaks.seen_from(graph, remote).top)
    height, branch = peaks.height, peaks.branch
    members = {peak: np.flatnonzero(branch == peak) for peak in [peaks.top, *peaks.forks]}
    width = max(
        float(np.median(graph.lengths.data)), sum(np.ptp(height[m]) for m in members.values()) / _MAX_NODES
    )

    node = np.zeros(len(branch), dtype=np.int64)
    edges: list[tuple[int, int]] = []
    spans: dict[int, np.ndarray] = {}
    for peak, inside in members.items():
        inside, first = inside[height[inside].argsort(kind="stable")], len(edges) + len(spans)
        slices = _slices(height[inside], graph.counts[inside], width, (graph.k + 0.5) / 2)
        node[inside], spans[peak] = first + slices, inside
        edges += [(first + step, first + step + 1) for step in range(slices[-1])]
    for peak, (parent, level) in peaks.forks.items():
        stem = spans[parent]
        below = max(0, int(height[stem].searchsorted(level)) - 1)
        edges.append((int(node[stem[below]]), int(node[spans[peak][0]])))
    sums = scipy.sparse.coo_array((graph.counts, (node, np.arange(len(node))))) @ cells.scores[graph.core]
    nodes = sums / np.bincount(node, graph.counts)[:, None]
    if not edges:
        nodes, edges = (nodes + cells.scores[graph.core[[height.argmin(), height.argmax()]]]) / 2, [(0, 1)]
    return Outline(cells, nodes, np.array(edges, dtype=np.int64))


def _slices(heights: np.ndarray, counts: np.ndarray, width: float, least: float) -> np.ndarray:
    """The slice of each ascending height: ``width`` thick, or more to hold the ``least`` count."""
    held, cuts, start = counts.cumsum(), np.zeros(len(heights), dtype=np.int64), 0
    while True:
        enough = held.searchsorted(held[start] - counts[start] + least) + 1
        start = max(heights.searchsorted(heights[start] + width), enough)
        if start >= len(heights) or held[-1] - held[start - 1] < least:
            return cuts.cumsum()
        cuts[start] = 1
