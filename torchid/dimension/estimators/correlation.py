"""The correlation dimension, from the pairs of points within two fixed radii."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchid.dimension.base import NeighborEstimator, ranks
from torchid.dimension.ties import check_ties
from torchid.distributed import Group
from torchid.inputs import check_count
from torchid.memory import budget, chunks
from torchid.neighbors import Cloud, Neighborhood
from torchid.numerics import flagged_rows, quantile, take_rows

_WIDENING = 4
# Finding one more neighbour costs about as much as measuring this many pairs.
_PAIRS_PER_NEIGHBOR, _FEWEST_DIRECT = 200, 100
# With radii above this share of the data's extent, float64 products are good to 1e-6 of them.
_RESOLVED = 1e-4


def count_pairs(cloud: Cloud, rows: Tensor, lengths: Tensor, valid: Tensor, radii: Tensor) -> Tensor:
    """``(batch, radii)``: how many points lie nearer than each radius to the valid ones of ``(batch, rows)``.

    ``lengths`` are those rows' first neighbours. A row whose last is still inside is searched further.
    """
    unfinished = (
        valid & (lengths[..., -1] < radii.amax(-1, keepdim=True)) & (lengths.shape[-1] < cloud.size - 1)
    )
    counts = ((lengths[:, None] < radii[..., None, None]).sum(-1) * (valid & ~unfinished)[:, None]).sum(-1)
    k = min(_WIDENING * lengths.shape[-1], cloud.size - 1)
    if unfinished.any() and k > max(_FEWEST_DIRECT, cloud.size / _PAIRS_PER_NEIGHBOR):
        crowded = flagged_rows(unfinished)
        counts += _count_directly(cloud, rows.gather(1, crowded), unfinished.gather(1, crowded), radii)
    elif unfinished.any():
        step = max(1, budget(cloud.device) // (256 * k * len(rows)))
        for part in flagged_rows(unfinished).split(step, 1):
            asked = rows.gather(1, part)
            counts += count_pairs(
                cloud, asked, cloud.neighbors(k, asked)[0], unfinished.gather(1, part), radii
            )
    return counts


def _count_directly(cloud: Cloud, rows: Tensor, valid: Tensor, radii: Tensor) -> Tensor:
    """`count_pairs` by measuring every pair, for dense regions whose points have thousands within reach."""
    space, (n_clouds, _, n_features) = cloud.space, cloud.points.shape
    counts = -valid.sum(1, keepdim=True).repeat(1, radii.shape[1])  # No point is its own pair.

    def queries(part: slice) -> Tensor:
        return space.prepare(take_rows(cloud.points, rows[:, part]), cloud.device).double()

    origin, unit = queries(slice(1)), radii[:, :1, None]
    for points, present in cloud.blocks():
        if space.is_flat:
            placed = (points - origin).div_(unit).masked_fill_(~present[..., None], 0)
            squares = placed.square().sum(-1)[:, None]
        # A query within reach of a point is about as far from the origin.
        by_product = space.is_flat and float(squares.max()) < _RESOLVED**-2
        limits = (radii / radii[:, :1]).square() if by_product else radii
        row_bytes = n_clouds * (points.shape[1] * space.pair_bytes(n_features) + 16 * n_features)
        for part in chunks(rows.shape[1], row_bytes, cloud.device, least=16):
            if by_product:
                asking = (queries(part) - origin).div_(unit)
                table = (asking.square().sum(-1, keepdim=True) + squares).baddbmm_(
                    asking, placed.mT, alpha=-2
                )
            else:
                table = space.all_lengths(queries(part), points)
            for place, limit in enumerate(limits.T):
                inside = table < limit[:, None, None]
                if cloud.mask is not None or n_clouds > 1:
                    inside &= present[:, None] & valid[:, part, None]
                counts[:, place] += torch.stack([pairs.count_nonzero() for pairs in inside])
    return counts


@dataclass(eq=False, repr=False)
class CorrInt(NeighborEstimator):
    """The correlation dimension (Grassberger and Procaccia, 1983): the slope of log pairs on log radius.

    Parameters
    ----------
    k1, k2 : int, default=10, 20
        The two radii are the median distances to the neighbours of these ranks.

    Attributes
    ----------
    radii_ : array of shape (..., 2)
        Those radii.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.CorrInt().fit(X).dimension_))
    3
    """

    k1: int = 10
    k2: int = 20

    _sums_over_ranks = False

    _saved = "radii_"

    def _ranks(self) -> tuple[int, int]:
        return ranks(self.k2, check_count(self.k1, "k1") + 1, "k2")

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("CorrInt", neighborhood.distances[..., self.k1 - 1 :], neighborhood)
        (cloud, rows), batch = neighborhood.cloud(), neighborhood.n_points.shape
        valid, lengths = (
            neighborhood.valid.view(batch.numel(), -1),
            neighborhood.distances.view(batch.numel(), -1, self.k2),
        )
        radii = quantile(lengths[..., [self.k1 - 1, -1]].mT, valid[:, None], 0.5, interpolate=True)[..., 0]
        counts = count_pairs(cloud, rows, lengths, valid, radii)
        slope = counts.to(radii).log().diff() / radii.log().diff()
        return {"dimension_": slope.view(batch), "radii_": radii.view(*batch, 2)}
