"""The start of a map that follows the data's geodesics, for sheets that fold over their principal plane.

It works on the thousand or so cells of a summary, on the host.
"""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import connected_components, dijkstra, minimum_spanning_tree
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
from torch import Tensor

from torchid.elastic.assignment import closeness, sum_by_owner
from torchid.elastic.data import Rows
from torchid.elastic.energy import owners
from torchid.elastic.fitting import Problem
from torchid.elastic.locator import Locator
from torchid.elastic.maps.lattices import Lattice
from torchid.elastic.projection import interpolate
from torchid.elastic.solver import best_nodes
from torchid.neighbors import search

# Fewer neighbours take detours, and more may bridge two folds. The best number is kept.
_NEIGHBORS = (14, 8, 5)
_LANDMARKS = 24
# A share of unexplained variance that counts as none. Isomap leaves less of a sheet's geodesics, even with
# noise. It leaves more of a branching cloud's, which the stiffer map on the principal axes shows better.
_SLACK = 0.02
# Springs as stiff as those of a map on the principal axes would pull a curled sheet straight. Its bending
# grows as the square of its length over its span, and its springs are this much weaker again.
_SOFTNESS = 0.01
_TURNS = np.linspace(-np.pi / 4, np.pi / 4, 90, endpoint=False)


def completed(cells: Rows, nodes: Tensor) -> Tensor:
    """The ``(cells, features)`` means, with their missing values taken from their nearest nodes."""
    rows = cells.take(slice(None))
    points, observed = rows[:, : cells.n_features], rows[:, cells.n_features + 2 :]
    return points + (1 - observed) * nodes[closeness(rows, nodes).argmax(0)] if observed.numel() else points


def unroll(points: Tensor, masses: Tensor, axes: Tensor) -> tuple[np.ndarray, float] | None:
    """The points laid flat along as many directions as there are principal ``axes``, if they form a sheet.

    With them comes the factor on the moduli of a map of that sheet.
    """
    if len(points) < 2 * _LANDMARKS:
        return None
    plane = (points @ torch.nn.functional.normalize(axes, dim=1).mT).cpu().numpy()
    points, weights, found = points.cpu(), masses.cpu().numpy(), []
    lengths, index = (values.numpy() for values in search(points, max(_NEIGHBORS)))
    for k in _NEIGHBORS:
        landmarks, along = _geodesics(_links(points, lengths, index, k), int(plane[:, 0].argmax()))
        flat = _classical_scaling(landmarks, along, len(axes))
        misfit, folded = (_unexplained(along, cdist(x[landmarks], x)) for x in (flat, plane))
        if folded < 2 * _SLACK:
            return None
        if misfit < _SLACK:
            found.append((misfit, flat - weights @ flat))
    if not found:
        return None
    flat = min(found, key=lambda pair: pair[0])[1]
    if flat.shape[1] == 2:
        # A square sheet has no long axis, so the grid follows the smallest rectangle round it.
        turned = (flat @ [1, 1j])[:, None] * np.exp(1j * _TURNS)
        best = turned[:, (np.ptp(turned.real, axis=0) * np.ptp(turned.imag, axis=0)).argmin()]
        flat = np.column_stack([best.real, best.imag])
    spanned = float(weights @ plane[:, 0] ** 2 / (weights @ flat[:, 0] ** 2))
    return flat * np.where(weights @ flat**3 < 0, -1, 1), _SOFTNESS * min(1.0, spanned)


def _links(points: Tensor, lengths: np.ndarray, index: np.ndarray, k: int) -> scipy.sparse.csr_array:
    """A connected graph of the pairs that are among each other's ``k`` nearest.

    One link between two folds spoils the geodesics, and such a link is seldom mutual.
    """
    size = len(index)

    def graph(count: int) -> scipy.sparse.csr_array:
        pairs = np.arange(size, dtype=np.int32).repeat(count), index[:, :count].ravel().astype(np.int32)
        return scipy.sparse.csr_array((lengths[:, :count].ravel() + 1e-12, pairs), (size, size))

    links = graph(k).minimum(graph(k).T).maximum(minimum_spanning_tree(graph(index.shape[1])))
    pieces = connected_components(links, directed=False)[1]
    inside = pieces == np.bincount(pieces).argmax()
    main, rest = np.flatnonzero(inside), np.flatnonzero(~inside)
    if len(rest):
        gaps, nearest = (values.numpy()[:, 0] for values in search(points[main], 1, queries=points[rest]))
        links = links + scipy.sparse.csr_array((gaps, (rest, main[nearest])), (size, size))
    return links.maximum(links.T)


def _geodesics(links: scipy.sparse.csr_array, first: int) -> tuple[list[int], np.ndarray]:
    """Landmarks, each as far as can be from the earlier ones, and their distances along the links."""
    landmarks, along = [first], [dijkstra(links, indices=first)]
    while len(landmarks) < _LANDMARKS:
        landmarks.append(int(np.min(along, 0).argmax()))
        along.append(dijkstra(links, indices=landmarks[-1]))
    return landmarks, np.array(along)


def _classical_scaling(landmarks: list[int], along: np.ndarray, n_axes: int) -> np.ndarray:
    """Landmark Isomap: the ``(points, axes)`` coordinates that best keep the distances to the landmarks."""
    products = (np.mean(along[:, landmarks] ** 2, 1, keepdims=True) - along**2) / 2
    products -= products.mean(0)
    values, vectors = np.linalg.eigh(products[:, landmarks])
    return products.T @ (vectors / np.sqrt(values.clip(1e-12 * values[-1])))[:, : -n_axes - 1 : -1]


def _unexplained(along: np.ndarray, across: np.ndarray) -> float:
    return 1 - np.corrcoef(along.ravel(), across.ravel())[0, 1] ** 2


def unrolled_start(problem: Problem, lattice: Lattice, flat: np.ndarray) -> Tensor:
    """The nodes of least energy if each owns the cells that lie nearest to it on the flat sheet."""
    cells, grid = problem.cloud, lattice.coordinates - lattice.coordinates.min(0)
    places = flat.min(0) + grid / grid.max(0).clip(1e-300) * np.ptp(flat, axis=0)
    rows = cells.take(slice(None)) * cells.masses[:, None]
    sums = sum_by_owner(rows, owners(rows.new_tensor(flat), rows.new_tensor(places)), lattice.n_nodes)
    return best_nodes(problem.matrix, sums, rows.new_zeros(len(sums), cells.n_features), problem.anchor, 10)


def disorder(points: Tensor, flat: np.ndarray, lattice: Lattice, nodes: Tensor) -> float:
    """The share of the points' order along the ``flat`` axes that their places on a map don't explain."""
    lattice = lattice.rimless()
    corners, weights, _ = Locator(lattice.vertices(nodes), lattice.faces)(points)
    places = interpolate(nodes.new_tensor(lattice.chart), corners, weights).cpu().numpy()
    known, found = (rankdata(values.round(6), axis=0) - (len(flat) + 1) / 2 for values in (flat, places))
    # An axis counts by its length, since a very short one may be only the sheet's thickness.
    known *= np.sqrt(flat.std(0))
    return float(np.square(known - found @ np.linalg.lstsq(found, known)[0]).sum() / np.square(known).sum())


def far_better(unrolled: float, principal: float) -> bool:
    """Whether the unrolled map's `disorder` is so much lower that it should replace the usual one."""
    return unrolled + _SLACK < principal / 2
