"""The branches of a graph, and positions and distances along it."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import dijkstra
from torch import Tensor

from torchid.elastic.energy import grouped
from torchid.elastic.locator import Locator
from torchid.memory import check_memory, chunks

# Two graphs share a branch within this ratio of lengths, and this share of its length apart.
_SAME_LENGTH, _SAME_PLACE = 1.5, 0.25


def degrees(edges: np.ndarray, n_nodes: int) -> np.ndarray:
    return np.bincount(edges.ravel(), minlength=n_nodes)


def adjacency(edges: np.ndarray, n_nodes: int, values: np.ndarray | None = None) -> scipy.sparse.csr_array:
    """The symmetric matrix that holds each edge's value, by default 1."""
    entries = np.tile(np.ones(len(edges)) if values is None else values, 2)
    return scipy.sparse.csr_array(
        (entries, (edges.T.ravel(), edges.T[::-1].ravel())), shape=(n_nodes, n_nodes)
    )


def incident_edges(edges: np.ndarray, n_nodes: int) -> np.ndarray:
    """``(nodes, largest degree)`` edge numbers, padded with -1."""
    return grouped(edges.ravel(), np.arange(len(edges)).repeat(2), n_nodes)


def branches(edges: np.ndarray, n_nodes: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The paths between leaves and forks, as nodes in order, and each edge's path. A loop is closed."""
    degree, incident = degrees(edges, n_nodes), incident_edges(edges, n_nodes)
    paths: list[np.ndarray] = []
    label = np.full(len(edges), -1)
    for start in np.argsort(degree == 2, kind="stable"):
        for edge in incident[start, : degree[start]]:
            path = [start]
            while label[edge] < 0:
                label[edge] = len(paths)
                path.append(edges[edge].sum() - path[-1])
                if degree[path[-1]] == 2:
                    edge = incident[path[-1], :2].sum() - edge
            if len(path) > 1:
                paths.append(np.array(path))
    return paths, label


def shape_name(degree: np.ndarray, n_pieces: int) -> str:
    """What a graph with these degrees is called."""
    if n_pieces > 1:
        return "forest"
    if degree.sum() >= 2 * len(degree):
        return "graph" if degree.max() > 2 else "cycle"
    return "tree" if degree.max() > 2 else "line"


@dataclass
class Places:
    """Points on a graph: an ``edge``, a ``position`` from its first node (0) to its second (1), and the
    squared distance to it. Past a leaf the position runs on below 0 or above 1.
    """

    edge: Tensor
    position: Tensor
    squared: Tensor


class Skeleton:
    """A graph of ``(nodes, features)`` positions and ``(edges, 2)`` indices, as a space to measure in."""

    def __init__(self, nodes: Tensor, edges: np.ndarray) -> None:
        self.nodes, self.edges = nodes, edges
        self.ends = torch.tensor(edges, device=nodes.device)
        self.spans = nodes[self.ends[:, 1]] - nodes[self.ends[:, 0]]
        self.lengths = self.spans.norm(dim=1)

    def adjacency(self) -> scipy.sparse.csr_array:
        """The edges' lengths; an edge of no length stays an edge."""
        return adjacency(self.edges, len(self.nodes), self.lengths.cpu().numpy().clip(1e-300))

    def between_nodes(self, sources: np.ndarray | None = None) -> Tensor:
        """Lengths of the shortest paths: ``(nodes, nodes)``, or ``(nodes,)`` from the nearest source."""
        lengths = dijkstra(self.adjacency(), indices=sources, min_only=sources is not None)
        return torch.from_numpy(lengths).to(self.nodes)

    def loops(self) -> list[np.ndarray]:
        """The shortest loop through each branch that lies on one, as nodes in order; the longest first."""
        (paths, labels), lengths, found = (
            branches(self.edges, len(self.nodes)),
            self.lengths.cpu().numpy(),
            [],
        )
        for index, path in enumerate(paths):
            others = adjacency(
                self.edges[labels != index], len(self.nodes), lengths[labels != index].clip(1e-300)
            )
            back, previous = dijkstra(others, indices=path[0], return_predecessors=True)
            if back[path[-1]] < np.inf:
                loop = list(path)
                while loop[-1] != path[0]:
                    loop.append(previous[loop[-1]])
                found.append((-back[path[-1]] - lengths[labels == index].sum(), index, np.array(loop[:-1])))
        return [loop for *_, loop in sorted(found)]

    def round_loop(self, places: Places, loop: np.ndarray) -> tuple[Tensor, float]:
        """How far round a loop, from its first node, each place lies or leaves it; and its length."""
        graph = self.adjacency()
        steps = graph[loop, np.roll(loop, -1)]
        at_loop, length = np.full(len(self.nodes), np.inf), float(steps.sum())
        at_loop[loop] = steps.cumsum() - steps
        nearest = dijkstra(graph, indices=loop, min_only=True, return_predecessors=True)[2]
        at_nodes = np.where(nearest >= 0, at_loop[nearest.clip(0)], np.inf)
        first, second = torch.from_numpy(at_nodes).to(self.nodes)[self.ends[places.edge]].unbind(1)
        step = (second - first + length / 2).remainder(length) - length / 2
        along = (first + places.position.clamp(0, 1) * step).remainder(length)
        return along.nan_to_num(torch.inf), length

    def locate(self, points: Tensor) -> Places:
        """The nearest places to ``(points, features)``, which may have gaps."""
        corners, weights, squared = Locator(self.nodes, [self.edges])(points)
        incident = torch.from_numpy(incident_edges(self.edges, len(self.nodes))).to(corners.device)
        node, other = corners.gather(1, weights.argsort(dim=1, descending=True, stable=True)).unbind(1)
        edge, position = torch.empty_like(node), weights[:, 1].clone()
        for part in chunks(len(node), 32 * incident.shape[1], node.device):
            fan = incident[node[part]]
            match = (self.ends[fan].sum(-1) == (node + other)[part, None]) & (fan >= 0)
            edge[part] = fan.gather(1, match.byte().argmax(1, keepdim=True))[:, 0]
        position = torch.where(self.ends[edge, 0] == corners[:, 0], position, 1 - position)

        # A point that falls on a node goes to the edge that it is least far behind, and on past a leaf.
        on_node = (weights.amax(1) > 1 - 1e-7).nonzero()[:, 0]
        for part in chunks(len(on_node), 24 * incident.shape[1] * points.shape[1], node.device):
            rows = on_node[part]
            fan = incident[node[rows]]
            offsets = points[rows.to(points.device)].to(self.nodes) - self.nodes[node[rows]]
            outward = torch.where(self.ends[fan, 0] == node[rows, None], 1.0, -1.0)
            spans = self.spans[fan] * ~offsets.isnan()[:, None]
            norms = spans.norm(dim=-1).clamp(min=1e-300)
            ahead = outward * (spans @ offsets.nan_to_num(0.0)[..., None])[..., 0] / norms
            best = ahead.masked_fill(fan < 0, -torch.inf).argmax(1, keepdim=True)
            along = torch.where((fan >= 0).sum(1) == 1, (ahead / norms)[:, 0], 0.0)
            edge[rows] = fan.gather(1, best)[:, 0]
            position[rows] = torch.where(outward.gather(1, best)[:, 0] > 0, along, 1 - along)
        return Places(edge, position, squared)

    def _via_ends(self, places: Places, to_nodes: Tensor) -> Tensor:
        """``(..., places)`` distances, from the ``(..., nodes)`` distances to the nodes."""
        (first, second), length = self.ends[places.edge].unbind(1), self.lengths[places.edge]
        via_first = to_nodes[..., first] + places.position.abs() * length
        return torch.minimum(via_first, to_nodes[..., second] + (1 - places.position).abs() * length)

    def pseudotime(self, places: Places, roots: np.ndarray) -> Tensor:
        """``(places,)`` distances from the nearest root: negative past one that is a leaf, and once round a
        cycle that has one.
        """
        times, size = self._via_ends(places, self.between_nodes(roots)), len(self.nodes)
        is_root = torch.from_numpy(np.isin(self.edges, roots)).to(self.ends.device)[places.edge]
        behind = (is_root[:, 0] & (places.position < 0)) | (is_root[:, 1] & (places.position > 1))
        times, degree = torch.where(behind, -times, times), degrees(self.edges, size)
        for path in branches(self.edges, size)[0]:
            if (degree[path] == 2).all() and len(start := np.flatnonzero(np.isin(path[:-1], roots))) == 1:
                along = self.round_loop(places, np.roll(path[:-1], -start[0]))[0]
                times = torch.where(along.isfinite(), along, times)
        return times

    def between(self, sources: Places, targets: Places) -> Tensor:
        """``(sources, targets)`` distances along the graph."""
        shape, device = (len(sources.edge), len(targets.edge)), self.nodes.device
        check_memory(8 * shape[0] * shape[1], f"A {shape[0]:,} x {shape[1]:,} matrix of distances", device)
        result, between_nodes = self.nodes.new_empty(shape), self.between_nodes()
        for part in chunks(shape[0], 48 * (shape[1] + len(self.nodes)), device):
            some = Places(sources.edge[part], sources.position[part], sources.squared[part])
            around = self._via_ends(targets, self._via_ends(some, between_nodes).mT)
            direct = (some.position[:, None] - targets.position).abs() * self.lengths[targets.edge]
            result[part] = torch.where(some.edge[:, None] == targets.edge, direct, around)
        return result

    def shared_branches(self, other: "Skeleton") -> np.ndarray:
        """Which of this graph's branches ``other`` has too.

        Between the projections of a branch's nodes it must run for 2/3 to 3/2 of the branch's length, and on
        average within a quarter of that length of them. A chance twig projects to one spot or from far away,
        and a chance link to a long way round.
        """
        places, label = other.locate(self.nodes), branches(self.edges, len(self.nodes))[1]
        places.position.clamp_(0, 1)
        along = other.between(places, places)[self.ends.unbind(1)]
        beside = places.squared.sqrt()[self.ends].mean(1) * self.lengths
        length, run, area = (np.bincount(label, v.cpu().numpy()) for v in (self.lengths, along, beside))
        alike = (run * _SAME_LENGTH >= length) & (run <= _SAME_LENGTH * length)
        return alike & (area <= _SAME_PLACE * length**2)
