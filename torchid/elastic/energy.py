"""The elastic energy of nodes ``y`` joined by edges and stars, on points ``x``::

U = mean_i min(|x_i - y_owner(i)|^2, r0^2) + sum_edges lambda |y_a - y_b|^2
    + sum_stars mu |y_centre - mean(y_leaves)|^2
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torchid.elastic.assignment import closeness, strongest, widen


class Springs(NamedTuple):
    """Edges and stars alike, as terms ``|sum_k coefficients[t, k] nodes[index[t, k]]|^2``."""

    index: Tensor  # type: ignore[assignment]
    coefficients: Tensor

    def energy(self, nodes: Tensor) -> Tensor:
        """``(..., nodes, features) -> (...)``."""
        strain = (self.coefficients.to(nodes)[..., None] * nodes[..., self.index, :]).sum(-2)
        return strain.square().sum((-2, -1))

    def matrix(self, n_nodes: int) -> scipy.sparse.csr_array:
        """The sparse ``(nodes, nodes)`` matrix L for which the energy is ``trace(Y' L Y)``."""
        index, values = self.index.cpu().numpy(), self.coefficients.cpu().numpy()
        terms, slots = values.nonzero()
        shape = (len(index), n_nodes)
        strain = scipy.sparse.csr_array((values[terms, slots], (terms, index[terms, slots])), shape=shape)
        return (strain.T @ strain).tocsr()


def make_springs(edges: np.ndarray, stars: np.ndarray, stretch: float, bend: float) -> Springs:
    """Springs on ``(edges, 2)`` pairs, and on ``(stars, 1 + leaves)`` rows: a centre, then leaves or -1."""
    index = np.zeros((len(edges) + len(stars), max(2, stars.shape[1])), dtype=np.int64)
    coefficients = np.zeros(index.shape)
    index[: len(edges), :2] = edges
    coefficients[: len(edges), :2] = math.sqrt(stretch), -math.sqrt(stretch)
    if len(stars):
        leaves = stars[:, 1:] >= 0
        index[len(edges) :] = stars.clip(0)
        coefficients[len(edges) :, 0] = math.sqrt(bend)
        coefficients[len(edges) :, 1:] = -math.sqrt(bend) * leaves / leaves.sum(1, keepdims=True)
    return Springs(torch.from_numpy(index), torch.from_numpy(coefficients))


def grouped(keys: np.ndarray, values: np.ndarray, n_groups: int) -> np.ndarray:
    """A ``(groups, largest group)`` table of the integer ``values`` that have each key, padded with -1."""
    order = np.argsort(keys, kind="stable")
    keys, sizes = keys[order], np.bincount(keys, minlength=n_groups)
    table = np.full((n_groups, sizes.max(initial=0)), -1, dtype=np.int64)
    table[keys, np.arange(len(keys)) - (sizes.cumsum() - sizes)[keys]] = values[order]
    return table


def primitive_stars(edges: np.ndarray, n_nodes: int) -> np.ndarray:
    """The stars of a primitive elastic graph: every node of degree 2 or more, with all its neighbours."""
    neighbors = grouped(edges.ravel(), edges[:, ::-1].ravel(), n_nodes)
    return np.column_stack([np.arange(n_nodes), neighbors])[(neighbors >= 0).sum(1) > 1]


def owners(points: Tensor, nodes: Tensor) -> Tensor:
    """The ``(points,)`` index of each point's nearest node."""
    nodes = nodes.detach().double()
    centre = nodes.mean(0)
    return strongest(closeness(widen(points.detach() - centre), nodes - centre))[1]


def elastic_energy(points: Tensor, nodes: Tensor, springs: Springs, radius: float = math.inf) -> Tensor:
    """U for ``(points, features)`` and ``(nodes, features)``, differentiable in both."""
    squared = (points - nodes[owners(points, nodes)]).square().sum(-1)
    return squared.clamp(max=radius**2).mean() + springs.energy(nodes)
