"""Automatic trimming radii, from the weighted cells of a summary."""

import torch
from torch import Tensor

from torchid.elastic.assignment import closeness
from torchid.elastic.data import Rows
from torchid.memory import chunks
from torchid.numerics import outlier_radius, weighted_quantile

_NEIGHBORHOOD_SHARE = 0.05
# Trimmed data may be half noise, so less than half of them set the scale of a distance from the nodes.
_SIGNAL_SHARE = 0.4


def neighborhood_radii(cells: Rows) -> Tensor:
    """For each cell, the radius of the ball about it that holds a twentieth of the other cells' weight."""
    rows, weights = cells.take(slice(None)), cells.masses
    radii = []
    for part in chunks(len(rows), 40 * len(rows), rows.device):
        squared, order = closeness(rows, rows[part, : cells.n_features]).neg_().sort(1)
        held = weights[order[:, 1:]].cumsum(1)
        rank = (held < (_NEIGHBORHOOD_SHARE + 1e-9) * held[:, -1:]).sum(1, keepdim=True) + 1
        radii.append(squared.gather(1, rank.clamp(max=len(rows) - 1))[:, 0].clamp(min=0).sqrt())
    return torch.cat(radii)


def automatic_radius(cells: Rows) -> float:
    """A trimming radius: the weighted median of the `neighborhood_radii`."""
    return float(weighted_quantile(neighborhood_radii(cells), cells.masses, 0.5))


def inlier_radius(cells: Rows, nodes: Tensor) -> float:
    """The least radius that keeps the points which fitted nodes serve as well as they can.

    It is the `outlier_radius` of the distances beyond the least ones, which in many dimensions all rows have.
    """
    squared = torch.cat([-closeness(rows, nodes).amax(0) for rows, _ in cells.blocks(len(nodes))])
    distances = squared.clamp(min=0).sqrt()
    least = float(weighted_quantile(distances, cells.masses, _NEIGHBORHOOD_SHARE))
    excess = outlier_radius((distances - least).clamp(min=0), cells.masses, bulk_share=_SIGNAL_SHARE)
    return least + float(excess.nan_to_num(posinf=0.0))
