"""Automatic trimming radii, from the weighted cells of a summary."""

import torch
from torch import Tensor

from torchid.elastic.assignment import closeness
from torchid.elastic.data import Rows
from torchid.memory import chunks

_NEIGHBORHOOD_SHARE = 0.05
_FENCE = 8.0


def neighborhood_radii(cells: Rows) -> Tensor:
    """For each cell, the radius of the ball about it that holds a twentieth of the other cells' weight."""
    assert cells.weights is not None
    rows, weights = cells.take(slice(None)), cells.weights[:, 0]
    radii = []
    for part in chunks(len(rows), 40 * len(rows), rows.device):
        squared, order = closeness(rows, rows[part, : cells.n_features]).neg_().sort(1)
        held = weights[order[:, 1:]].cumsum(1)
        rank = (held < (_NEIGHBORHOOD_SHARE + 1e-9) * held[:, -1:]).sum(1, keepdim=True) + 1
        radii.append(squared.gather(1, rank.clamp(max=len(rows) - 1))[:, 0].clamp(min=0).sqrt())
    return torch.cat(radii)


def automatic_radius(cells: Rows) -> float:
    """A trimming radius: the weighted median of the `neighborhood_radii`."""
    return _quantile(cells, neighborhood_radii(cells), 0.5)


def inlier_radius(cells: Rows, nodes: Tensor) -> float:
    """The least radius that keeps the points which fitted nodes serve as well as they can.

    It is a fence on the distances to the nodes, from low quantiles, which a majority of noise hardly moves.
    """
    squared = torch.cat([-closeness(rows, nodes).amax(0) for rows, _ in cells.blocks(len(nodes))])
    low, quartile = (_quantile(cells, squared.clamp(min=0).sqrt(), level) for level in (0.05, 0.25))
    return quartile + _FENCE * (quartile - low)


def _quantile(cells: Rows, values: Tensor, level: float) -> float:
    assert cells.weights is not None
    ordered, order = values.sort()
    return float(ordered[(cells.weights[order, 0].cumsum(0) < level - 1e-9).sum()])
