"""Few rows of many features, as coordinates in their own span. Nodes that start there never leave it."""

import torch
from torch import Tensor

_FILLS, _FILL_TOL = 50, 1e-2


class Span:
    """An orthonormal basis for ``(rows, features)`` values, and their ``(rows, rank)`` ``coordinates``."""

    def __init__(self, values: Tensor) -> None:
        variances, vectors = torch.linalg.eigh(values @ values.mT)
        kept = variances > 1e-14 * variances[-1]
        lengths, vectors = variances[kept].sqrt(), vectors[:, kept]
        self.coordinates, self._mixing, self._values = vectors * lengths, vectors / lengths, values

    def enter(self, points: Tensor) -> Tensor:
        """``(points, features) -> (points, rank)``, by projection."""
        return points @ self._values.mT @ self._mixing

    def leave(self, coordinates: Tensor) -> Tensor:
        """``(points, rank) -> (points, features)``."""
        return coordinates @ self._mixing.mT @ self._values


def fill_gaps(values: Tensor, observed: Tensor) -> Tensor:
    """Centred ``(rows, features)`` values with 0 in their gaps, completed from the rows that they resemble.

    Each round refills the gaps from the matrix with its principal components shrunk by ``v / (v + mean v)``,
    for their variances v. Momentum speeds up whole blocks of gaps, which fill slowly.
    """
    filled, ahead, gaps = values, values, 1 - observed
    for step in range(_FILLS):
        gram = ahead @ ahead.mT
        ridge = gram.diagonal().mean() * torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        previous, filled = filled, torch.addcmul(values, gaps, torch.linalg.solve(gram + ridge, gram) @ ahead)
        if filled.dist(ahead) <= _FILL_TOL * gram.trace().sqrt():
            break
        ahead = filled.lerp(previous, -step / (step + 3))
    return filled
