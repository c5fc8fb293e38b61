"""A graph among the cells, and what the cells say of its edges and pieces."""

from functools import cached_property

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components, dijkstra

from torchid.elastic.graphs.structure import adjacency, branches, degrees
from torchid.elastic.graphs.topology.neighbors import DenoisedCells, squared_distances
from torchid.numerics import inlier_mask

NO_SHAPE, LINE = (0, 0, 0), (1, 0, 2)
"""Numbers of pieces, loops and ends."""
# A trajectory leaves at most this share of the variance that neighbours predict. Those of cells leave up to a
# quarter; a tree through the digits, or a line through a table of patients, leaves over 0.4.
_UNEXPLAINED = 1 / 3
# Rows are a line if they spread this many times as far along it as across it. Half of that is enough if
# they are spread more evenly than a Gaussian's, whose kurtosis less squared skewness is 3 (1.8 if uniform).
_ELONGATION, _FLAT = 3.0, 2.4


class Outline:
    """``nodes`` among the scores of the ``cells``, and ``edges``. It is never changed in place."""

    def __init__(self, cells: DenoisedCells, nodes: np.ndarray, edges: np.ndarray) -> None:
        used, edges = np.unique(edges, return_inverse=True)
        self.cells, self.nodes, self.edges = cells, nodes[used], edges.reshape(-1, 2)
        self.points, self.degree = self.nodes * cells.scale, degrees(self.edges, len(used))
        self.lengths = np.linalg.norm(np.subtract(*self.points[self.edges.T]), axis=1).clip(1e-12)

    @classmethod
    def straight(cls, cells: DenoisedCells) -> "Outline":
        """A line along the cells' first principal axis."""
        nodes = np.zeros((2, cells.scores.shape[1]))
        # Slightly uneven, or a cell at the centre would be a tie.
        nodes[:, 0] = np.sqrt(3 * cells.weights @ cells.scores[:, 0] ** 2) * np.array([-1, 0.999])
        return cls(
            cells, nodes * np.sign(cells.scores[np.abs(cells.scores[:, 0]).argmax(), 0]), np.array([[0, 1]])
        )

    def with_edges(self, edges: np.ndarray) -> "Outline":
        """The outline of other edges between these nodes. Nodes left without one are dropped."""
        return Outline(self.cells, self.nodes, edges)

    def smoothed(self) -> "Outline":
        """Without the zigzag: each inner node moves halfway to the mean of its neighbours."""
        between = adjacency(self.edges, len(self.nodes)) @ self.nodes / self.degree[:, None]
        return Outline(
            self.cells, np.where(self.degree[:, None] > 1, (self.nodes + between) / 2, self.nodes), self.edges
        )

    def components(self, kept: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Each node's piece, by some of the edges."""
        return connected_components(adjacency(self.edges[kept], len(self.nodes)), connection="strong")[1]

    @cached_property
    def paths(self) -> tuple[np.ndarray, np.ndarray]:
        """``(nodes, nodes)`` distances along the outline, and the predecessors on those paths."""
        return dijkstra(adjacency(self.edges, len(self.nodes), self.lengths), return_predecessors=True)

    @cached_property
    def branches(self) -> tuple[list[np.ndarray], np.ndarray]:
        """The paths between leaves and forks, and each edge's path."""
        return branches(self.edges, len(self.nodes))

    @cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the cells lie, as from `locate`."""
        return self.locate(self.cells.points)

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point's nearest edge, and its position on it from 0 to 1."""
        squared = squared_distances(self.points, points)
        first, second = squared[torch.from_numpy(self.edges.T)]
        sides = torch.from_numpy(self.lengths[:, None] ** 2)
        along = (first - second).add_(sides).div_(2 * sides)
        inside = along.clamp(0, 1)
        edge = first.add_(inside.sub(along, alpha=2).mul_(inside).mul_(sides)).numpy().argmin(0)
        return edge, inside.numpy()[edge, np.arange(len(edge))]

    @cached_property
    def owners(self) -> np.ndarray:
        """Each cell's node: the nearer end of its edge."""
        edge, position = self.places
        return self.edges[edge, position.round().astype(int)]

    @cached_property
    def masses(self) -> np.ndarray:
        """Each node's share of the weight."""
        return np.bincount(self.owners, self.cells.weights, len(self.nodes))

    def spreads(self, inside: np.ndarray | slice = slice(None)) -> tuple[float, float, float]:
        """Of some cells: the largest standard deviation, the largest across the outline, and the flatness."""
        edge, position = (values[inside] for values in self.places)
        scores, weights = self.cells.scores[inside], self.cells.weights[inside]
        first, second = self.nodes[self.edges[edge].T]
        offsets = scores - first - position[:, None] * (second - first)
        # Past a leaf, the offset along the edge is length and not thickness.
        unit = (second - first) / np.linalg.norm(second - first, axis=1, keepdims=True).clip(1e-12)
        past = self.degree[self.owners[inside]] == 1
        offsets -= unit * (unit * offsets).sum(1, keepdims=True) * past[:, None]
        weights = weights * inlier_mask(torch.from_numpy(offsets).norm(dim=1)).numpy()
        weights = weights / weights.sum()
        centred = scores - weights @ scores
        rows = torch.from_numpy(np.array([centred, offsets]) * np.sqrt(weights)[:, None])
        variances, axes = torch.linalg.eigh(rows.mT @ rows)
        length, width = variances[:, -1].clamp(min=1e-24).sqrt().tolist()
        along = (centred * axes[0, :, -1].numpy()).sum(1) / length
        return length, width, float(weights @ along**4 - (weights @ along**3) ** 2)

    @cached_property
    def width(self) -> float:
        """The cells' largest standard deviation across the outline."""
        return self.spreads()[1]

    def is_trajectory(self) -> bool:
        """Whether the cells follow the outline, and are no mere clump or clusters that it winds through."""
        (edge, position), points, weights = self.places, self.cells.points, self.cells.weights
        first, second = self.points[self.edges[edge].T]
        left = np.square(points - first - position[:, None] * (second - first)).sum(1)
        weights = weights * inlier_mask(torch.from_numpy(left).sqrt()).numpy()
        if weights @ left > _UNEXPLAINED * weights @ np.square(points).sum(1):
            return False
        if self.counts != LINE:
            return True
        # Any blob has two cells that are farthest apart, and so a line.
        length, width, flatness = self.spreads()
        return length > _ELONGATION * width / (2 if flatness < _FLAT else 1)

    def alignment(self, node: int, target: np.ndarray) -> float:
        """The cosine between the way to a point and the way that the outline came, over as long a stretch."""
        link, along = target - self.points[node], self.paths[0][node]
        behind = along <= max(np.linalg.norm(link), np.sort(along[along < np.inf])[:4][-1])
        # At a fork or in the middle of a branch, the ways cancel.
        ways = self.points[node] - self.points[behind]
        return float(
            (ways @ link).sum() / (np.linalg.norm(ways, axis=1).sum() * np.linalg.norm(link) + 1e-300)
        )

    def twigs(self) -> list[np.ndarray]:
        """The branches that run from a leaf to a fork, leaf first."""
        paths = [path if self.degree[path[0]] == 1 else path[::-1] for path in self.branches[0]]
        return [path for path in paths if self.degree[path[0]] == 1 and self.degree[path[-1]] > 2]

    def without_nodes(self, gone: np.ndarray) -> "Outline":
        return self.with_edges(self.edges[~np.isin(self.edges, gone).any(1)])

    @cached_property
    def counts(self) -> tuple[int, int, int]:
        """The numbers of pieces, loops and ends."""
        n_pieces = int(self.components().max()) + 1
        return n_pieces, len(self.edges) - len(self.nodes) + n_pieces, int((self.degree == 1).sum())
