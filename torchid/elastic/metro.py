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

from torchid.memory import require

_SHORTEST_EDGE = 1e-3  # of the mean edge: coincident nodes are drawn apart
_CLEARANCE = 0.8  # of the median edge: the room that is kept between lines
_BLEND_STEP = 1 / 16
_STRESS_STEPS = 100


def metro_layout(nodes: Tensor, edges: Tensor) -> Tensor:
    """``(M, 2)`` positions of the ``(M, D)`` nodes of a graph with ``(E, 2)`` edges.

    A tree keeps every edge length and has no crossings. Its edges leave a node at equal angles, in the cyclic
    order that they have on the nodes' principal plane; a fork is narrowed only if its lines would otherwise
    meet. A component with a loop gets the drawing that best keeps distances along the graph, with edges close
    to their true lengths. Components are set side by side.
    """
    require(32 * len(nodes) ** 2, f"A metro map of {len(nodes):,} nodes", torch.device("cpu"))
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
    """Start from equal angles, and move the forks between lines that meet towards angles that are safe.

    Two edges lie as they do in the safe drawing once every fork between them is safe, so this ends, and ends
    without crossings.
    """
    order, parent, leaves = _hang(graph, 0)
    order, parent, leaves = _hang(graph, order[2 * leaves[order] > leaves[0]][-1])
    equal, safe = _turns(order, parent, leaves, plane)
    length = graph[np.arange(len(parent)), parent]
    depth = _sum_from_root(1.0 * (length > 0), parent)
    below = order[1:]  # an edge goes by the name of its lower node
    clearance = _CLEARANCE * np.median(length[below])

    def place(turn: np.ndarray) -> np.ndarray:
        return _sum_from_root(length * np.exp(1j * _sum_from_root(turn, parent)), parent)

    safe_flat, blend = place(safe), np.zeros(len(parent))
    while True:
        flat = place(equal + blend[parent] * (safe - equal))
        middles = KDTree(_xy(flat + flat[parent])[below] / 2)
        a, b = below[middles.query_pairs(length.max() + clearance, output_type="ndarray").T]
        separate = (parent[a] != b) & (parent[b] != a) & (parent[a] != parent[b])
        a, b = a[separate], b[separate]
        tight = _gaps(flat, parent, a, b) < np.minimum(clearance, 0.8 * _gaps(safe_flat, parent, a, b))
        forks = _between(parent[a[tight]], parent[b[tight]], parent, depth) & (blend < 1)
        if not forks.any():
            return flat
        blend[forks] += _BLEND_STEP


def _hang(graph: scipy.sparse.csr_array, root: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes from the root down, their parents (the root is its own), and the leaves under each."""
    order, parent = breadth_first_order(graph, root)
    parent[root] = root
    leaves = 1.0 * (np.diff(graph.indptr) == 1)
    for node in order[:0:-1]:
        leaves[parent[node]] += leaves[node]
    return order, parent, leaves


def _turns(
    order: np.ndarray, parent: np.ndarray, leaves: np.ndarray, plane: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The angle by which each node's edge turns from its parent's: for equal angles, and for safety.

    Safe angles give each leaf an equal sector of directions. No subtree holds more than half of the leaves,
    so each lies in a convex cone of its own, whatever the edge lengths.
    """
    equal, safe = np.zeros((2, len(order)))
    root, below = order[0], order[1:]
    for node in np.unique(parent[below]):
        children = below[parent[below] == node]
        back = np.angle(plane[parent[node]] - plane[node])
        children = children[np.argsort((np.angle(plane[children] - plane[node]) - back) % (2 * np.pi))]
        slots = len(children) + (node != root)
        equal[children] = 2 * np.pi / slots * (np.arange(len(children)) - (len(children) - 1) / 2)
        sectors = 2 * np.pi * leaves[children] / leaves[root]
        safe[children] = sectors.cumsum() - sectors / 2 - sectors.sum() / 2
    return equal, safe


def _sum_from_root(values: np.ndarray, parent: np.ndarray) -> np.ndarray:
    """Each node's value plus those of its ancestors; the root's must be zero."""
    for _ in range(len(parent).bit_length()):
        values, parent = values + values[parent], parent[parent]
    return values


def _between(a: np.ndarray, b: np.ndarray, parent: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Which nodes lie on a path from some ``a[i]`` to ``b[i]``."""
    on_path = np.zeros(len(parent), bool)
    while len(a):
        on_path[a] = on_path[b] = True
        a, b = a[a != b], b[a != b]
        a, b = np.where(depth[a] >= depth[b], (parent[a], b), (a, parent[b]))
    return on_path


def _gaps(flat: np.ndarray, parent: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The distance between the edges ``a[i]`` and ``b[i]``, which is zero if they cross."""
    distances, straddles = [], []
    for edge, other in ((a, b), (b, a)):
        span = flat[parent[edge]] - flat[edge]
        ends = (flat[np.stack([other, parent[other]])] - flat[edge]) / span
        distances.append(np.abs((ends - ends.real.clip(0, 1)) * span).min(0))
        # The margin keeps rounding from crossing two pieces of one straight line.
        straddles.append((ends.imag.min(0) < -1e-9) & (ends.imag.max(0) > 1e-9))
    return np.where(straddles[0] & straddles[1], 0.0, np.minimum(*distances))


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
