"""The metro map: a graph drawn flat, with its true edge lengths and equal angles at its nodes.

A graph has few nodes and the work is a chain of small decisions, so it runs on the host. Points of the plane
are complex numbers.
"""

import numpy as np
import scipy.linalg
import scipy.sparse
import torch
from scipy.sparse.csgraph import breadth_first_order, connected_components, shortest_path
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist, squareform
from torch import Tensor

from torchid.memory import check_memory

_SHORTEST_EDGE = 1e-3  # of the mean edge: coincident nodes are drawn apart
# A node wants lines no nearer than this share of the tree's diameter, kept within 1 to 3 median edges...
_WIDEST_ROOM = 0.05
# ... but asks for at most this share of the way to a line along the tree.
_ROOM = 0.7
_ROOM_WEIGHT = 3.0
_TREE_STEPS = 40
_TURN = 2 * np.pi
_STRESS_STEPS = 100


def metro_layout(nodes: Tensor, edges: Tensor) -> Tensor:
    """``(M, 2)`` positions of the ``(M, D)`` nodes of a graph with ``(E, 2)`` edges.

    A tree keeps every edge length and has no crossings. Its edges leave a node at equal angles, in the cyclic
    order that they have on the nodes' principal plane; angles give way only where lines would come close.
    A component with a loop gets the drawing that best keeps distances along the graph, with edges close to
    their true lengths. Components are set side by side.
    """
    check_memory(32 * len(nodes) ** 2, f"A metro map of {len(nodes):,} nodes", torch.device("cpu"))
    apart = squareform(pdist(nodes.detach().cpu().double().numpy()))
    a, b = edges.cpu().numpy().reshape(-1, 2).T
    unit = (apart[a, b].mean() if len(a) else 0.0) or 1.0
    apart /= unit
    lengths = np.zeros_like(apart)
    lengths[a, b] = lengths[b, a] = apart[a, b].clip(_SHORTEST_EDGE)
    np.fill_diagonal(lengths, 0)
    graph = scipy.sparse.csr_array(lengths)

    n_parts, part_of = connected_components(graph, directed=False)
    parts = [np.flatnonzero(part_of == part) for part in range(n_parts)]
    drawings = [_draw(graph[part][:, part], apart[np.ix_(part, part)]) for part in parts]
    flat = np.empty(len(apart), complex)
    flat[np.concatenate(parts)] = np.concatenate(_side_by_side(drawings))
    return torch.from_numpy(_xy(flat - flat.mean()) * unit).to(nodes)


def _xy(flat: np.ndarray) -> np.ndarray:
    return np.c_[flat.real, flat.imag]


def _draw(graph: scipy.sparse.csr_array, apart: np.ndarray) -> np.ndarray:
    """One connected component, turned to face as it does on its principal plane."""
    if len(apart) == 1:
        return np.zeros(1, complex)
    plane = _principal_plane(apart)
    flat = _draw_tree(graph, plane) if graph.nnz == 2 * (len(apart) - 1) else _draw_loops(graph)
    return flat * np.exp(1j * np.angle(np.vdot(flat, plane)))


def _principal_plane(distances: np.ndarray) -> np.ndarray:
    """Classical scaling: the first two principal components of points with these distances."""
    gram = -0.5 * distances**2
    gram -= gram.mean(0)
    gram -= gram.mean(1, keepdims=True)
    values, vectors = scipy.linalg.eigh(gram, subset_by_index=(len(gram) - 2, len(gram) - 1))
    vectors *= np.sign(vectors[np.abs(vectors).argmax(0), [0, 1]]) * np.sqrt(values.clip(0))
    return vectors @ np.array([1j, 1])


def _draw_tree(graph: scipy.sparse.csr_array, plane: np.ndarray) -> np.ndarray:
    """Gauss-Newton steps on the headings of the branches, from a start without crossings.

    A step that would make one is halved, so there never is one.
    """
    tree = _Tree(graph, plane)
    headings = tree.start
    residuals, slopes = tree.strain(headings)
    for _ in range(_TREE_STEPS):
        step = np.linalg.solve(slopes.T @ slopes + 1e-3 * np.eye(len(headings)), -slopes.T @ residuals)
        for trial in headings + 0.5 ** np.arange(12)[:, None] * step:
            new_residuals, new_slopes = tree.strain(trial)
            if (gain := residuals @ residuals - new_residuals @ new_residuals) > 0:
                headings, residuals, slopes = trial, new_residuals, new_slopes
                break
        if gain <= 1e-3 * (residuals @ residuals) + 1e-20:
            break
    return tree.reach @ np.exp(1j * headings)


def _hang(graph: scipy.sparse.csr_array, root: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes from the root down, their parents (the root is its own), and the leaves under each."""
    order, parent = breadth_first_order(graph, root)
    parent[root] = root
    leaves = 1.0 * (np.diff(graph.indptr) == 1)
    for node in order[:0:-1]:
        leaves[parent[node]] += leaves[node]
    return order, parent, leaves


class _Tree:
    """A tree of straight branches. An edge goes by the name of its lower node.

    ``reach``, of shape ``(nodes, branches)``, is how much of each branch lies between the root and a node.
    The ``start`` headings give each leaf an equal sector of directions. No subtree holds more than half of
    the leaves, so each lies in a convex cone of its own, whatever the edge lengths. The angles at the forks
    are ``opening @ headings + offset``.
    """

    def __init__(self, graph: scipy.sparse.csr_array, plane: np.ndarray) -> None:
        order, _, leaves = _hang(graph, 0)
        order, parent, leaves = _hang(graph, order[2 * leaves[order] > leaves[0]][-1])
        root, self.below, self.parent = order[0], order[1:], parent
        length, degree = graph[np.arange(len(parent)), parent], np.diff(graph.indptr)
        start: list[float] = []
        branch, corners, degrees = np.zeros(len(parent), int), [], []
        reach = np.zeros(graph.shape)
        for node in order:
            children = self.below[parent[self.below] == node]
            if node == root or degree[node] > 2:
                back = np.angle(plane[parent[node]] - plane[node])
                children = children[np.argsort((np.angle(plane[children] - plane[node]) - back) % _TURN)]
                sectors = _TURN * leaves[children] / leaves[root]
                middle = 0 if node == root else start[branch[node]]
                branch[children] = len(start) + np.arange(len(children))
                start.extend(middle + sectors.cumsum() - sectors / 2 - sectors.sum() / 2)
                around = children if node == root else np.append(children, node)
                for pair in zip(around, np.roll(around, -1), strict=True):
                    corners.append(branch[list(pair)])
                    degrees.append((degree[node], node in pair))
            else:
                branch[children] = branch[node]
            reach[children] = reach[node]
            reach[children, branch[children]] += length[children]
        self.start, self.reach = np.array(start), reach[:, : len(start)].copy()
        self.degrees, upward = np.array(degrees).T
        self.opening = np.diff(np.eye(len(start))[np.array(corners)], axis=1)[:, 0]
        # The edge from above is seen half a turn from its heading.
        self.offset = _TURN - (np.pi * upward - self.opening @ self.start) % _TURN - self.opening @ self.start
        self.along = shortest_path(graph)
        typical = np.median(length[self.below])
        self.room = np.clip(_WIDEST_ROOM * self.along.max(), typical, 3 * typical)
        self.horizon = length.max() / 2 + max(length.max(), self.room)

    def strain(self, headings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log shortfalls of the angles and of the room between nodes and edges, and their derivatives.

        They are infinite if edges cross or change places at a fork.
        """
        directions, angles = np.exp(1j * headings), self.opening @ headings + self.offset
        flat, parent = self.reach @ directions, self.parent
        middles = KDTree(_xy(flat + flat[parent])[self.below] / 2)
        near = KDTree(_xy(flat)).sparse_distance_matrix(middles, self.horizon, output_type="ndarray")
        node, edge = near["i"], self.below[near["j"]]
        crossing = _straddles(flat, parent, node, edge) & _straddles(flat, parent, edge, node)
        if angles.min() <= 0 or crossing.any():
            return np.array([np.inf]), self.opening

        span, offset = flat[parent[edge]] - flat[edge], flat[node] - flat[edge]
        share = (offset / span).real.clip(0, 1)
        gap = offset - share * span
        room = (_ROOM * self.along[node, [edge, parent[edge]]].min(0)).clip(max=self.room)
        tight = np.abs(gap) < room
        node, edge, share, gap = node[tight], edge[tight], share[tight, None], gap[tight]
        lever = self.reach[node] - (1 - share) * self.reach[edge] - share * self.reach[parent[edge]]
        residuals = np.log(angles * self.degrees / _TURN), _ROOM_WEIGHT * np.log(np.abs(gap) / room[tight])
        slopes = self.opening / angles[:, None], -_ROOM_WEIGHT * lever * (directions / gap[:, None]).imag
        return np.concatenate(residuals), np.concatenate(slopes)


def _straddles(flat: np.ndarray, parent: np.ndarray, edge: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Whether the ends of each ``other`` edge lie on both sides of the line through ``edge``."""
    span = (flat[parent[edge]] - flat[edge]).conj()
    low, high = ((flat[end] - flat[edge]) * span for end in (other, parent[other]))
    # The margin keeps rounding from crossing edges that share a node or a straight line.
    return (np.minimum(low.imag, high.imag) < -1e-11) & (np.maximum(low.imag, high.imag) > 1e-11)


def _draw_loops(graph: scipy.sparse.csr_array) -> np.ndarray:
    """Stress majorisation of the distances along the graph, then again with the edges held stiff."""
    target = shortest_path(graph)
    # Leaves of one node start at one place; the spiral parts them.
    xy = _xy(_principal_plane(target) + 0.01 * np.exp(2.4j * np.arange(len(target))))
    for edge_weight in (0, 1e5):
        weights = (1 + edge_weight * (graph.toarray() > 0)) / target.clip(0.1) ** 2
        inverse = np.linalg.inv(np.diag(weights.sum(1)) - weights + 1)
        wanted = squareform(weights * target, checks=False)
        for _ in range(_STRESS_STEPS):
            pull = squareform(wanted / pdist(xy).clip(1e-9))
            xy = inverse @ (pull.sum(1, keepdims=True) * xy - pull @ xy)
    return xy @ np.array([1, 1j])


def _side_by_side(drawings: list[np.ndarray]) -> list[np.ndarray]:
    """Shift the drawings into rows that fill a rough square, a mean edge or more apart."""
    boxes = np.array([(np.ptp(flat.real) + 1.5, np.ptp(flat.imag) + 1.5) for flat in drawings])
    row_width = 1.5 * np.sqrt(boxes.prod(1).sum())
    placed, left, top, bottom = [], 0.0, 0.0, 0.0
    for flat, (width, height) in zip(drawings, boxes, strict=True):
        if left + width > row_width:
            left, top = 0.0, bottom
        placed.append(flat + complex(left - flat.real.min(), top - flat.imag.max()))
        left, bottom = left + width, min(bottom, top - height)
    return placed
