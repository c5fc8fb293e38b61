"""The nearest point of a mesh of edges, triangles and tetrahedra.

A mesh is its ``(vertices, features)`` positions and a list of faces by dimension: ``(edges, 2)`` vertex
indices, then ``(triangles, 3)``, and so on. A point of it is some ``corners`` and barycentric ``weights``.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor


def all_faces(simplices: np.ndarray) -> list[np.ndarray]:
    """The distinct edges, triangles... of ``(simplices, corners)`` vertex indices."""
    simplices, size = np.sort(simplices, 1), simplices.shape[1]
    return [
        np.unique(simplices[:, list(combinations(range(size), k))].reshape(-1, k), axis=0)
        for k in range(2, size + 1)
    ]


def interpolate(values: Tensor, corners: Tensor, weights: Tensor) -> Tensor:
    """``(vertices, columns)`` values at points of the mesh: ``(points, columns)``."""
    # Steps from the first corner leave a constant column exact, however large it is.
    result = first = values[corners[:, 0]]
    for k in range(1, corners.shape[1]):
        result = torch.addcmul(result, values[corners[:, k]] - first, weights[:, k, None])
    return result


def nearest_on_face(distances: Sequence[Tensor], sides: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """A point's squared distance to a face, and the weights of the corners after the first.

    The arguments are the squared distances to the corners, and the squared sides in `combinations` order. A
    foot that falls outside is pulled into the face, where a face of lower dimension will beat it.
    """
    size = len(distances) - 1
    side = dict(zip(combinations(range(-1, size), 2), sides, strict=True))
    gram = {(i, i): side[-1, i] for i in range(size)}
    gram |= {(i, j): (side[-1, i] + side[-1, j] - side[i, j]) / 2 for i, j in combinations(range(size), 2)}
    products = [(distances[0] - distances[i + 1] + side[-1, i]) / 2 for i in range(size)]
    # Gaussian elimination, unrolled so that it is elementwise. The floor on pivots serves flat faces.
    upper, weights = dict(gram), list(products)
    for i in range(size):
        upper[i, i] = upper[i, i].clamp(min=1e-18)
        for j in range(i + 1, size):
            ratio = upper[i, j] / upper[i, i]
            weights[j] = torch.addcmul(weights[j], ratio, weights[i], value=-1)
            for k in range(j, size):
                upper[j, k] = torch.addcmul(upper[j, k], ratio, upper[i, k], value=-1)
    for i in reversed(range(size)):
        for j in range(i + 1, size):
            weights[i] = torch.addcmul(weights[i], upper[i, j], weights[j], value=-1)
        weights[i] = (weights[i] / upper[i, i]).clamp(0, 1)
    if size > 1:
        excess = sum(weights[1:], weights[0]).clamp(min=1)
        weights = [weight / excess for weight in weights]
    squared = distances[0]
    for i in range(size):
        slope = torch.addcmul(products[i], gram[i, i], weights[i], value=-0.5)
        for j in range(i + 1, size):
            slope = torch.addcmul(slope, gram[i, j], weights[j], value=-1)
        squared = torch.addcmul(squared, slope, weights[i], value=-2)
    return squared, weights


class Nearest:
    """The nearest point of the mesh found so far for each of some points, starting from a vertex."""

    def __init__(self, squared: Tensor, vertex: Tensor, n_corners: int) -> None:
        self.squared = squared
        self.corners = [vertex] * n_corners
        self.weights = [torch.zeros_like(squared)] * (n_corners - 1)

    def offer(self, squared: Tensor, corners: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        """Faces come in order of dimension, so the corners beyond theirs still have no weight."""
        better = squared <= self.squared
        self.squared = torch.where(better, squared, self.squared)
        for held, offered in ((self.corners, corners), (self.weights, weights)):
            held[: len(offered)] = [new.where(better, old) for new, old in zip(offered, held, strict=False)]

    def result(self) -> tuple[Tensor, Tensor]:
        first = torch.ones_like(self.squared) - sum(self.weights)
        return torch.stack(self.corners, 1), torch.stack([first, *self.weights], 1)
