"""Estimators that count the points within two fixed radii: the correlation and lattice dimensions."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import torch
from sklearn.utils import Tags
from torch import Tensor

from torchid.dimension.base import DimensionEstimator, NeighborEstimator, check_ties, ranks
from torchid.dimension.ratios import masked_quantile
from torchid.distributed import Group
from torchid.inputs import ArrayLike, Device, check_choice, check_count
from torchid.memory import budget
from torchid.neighbors import Neighborhood, Neighbors
from torchid.neighbors.api import count_points, open_cloud
from torchid.neighbors.cloud import Cloud
from torchid.neighbors.space import flagged_rows

_WIDENING = 4
_LATTICE_RANK = 20
_MAX_TERMS = 4096
_BISECTIONS = 36


def count_pairs(cloud: Cloud, rows: Tensor, lengths: Tensor, valid: Tensor, radii: Tensor) -> Tensor:
    """``(batch, radii)``: how many points lie nearer than each radius to the valid ones of ``(batch, rows)``.

    ``lengths`` are those rows' first neighbours. A row whose last is still inside is searched further.
    """
    unfinished = (
        valid & (lengths[..., -1] < radii.amax(-1, keepdim=True)) & (lengths.shape[-1] < cloud.size - 1)
    )
    counts = ((lengths[:, None] < radii[..., None, None]).sum(-1) * (valid & ~unfinished)[:, None]).sum(-1)
    k = min(_WIDENING * lengths.shape[-1], cloud.size - 1)
    if unfinished.any():
        step = max(1, budget(cloud.device) // (256 * k * len(rows)))
        for part in flagged_rows(unfinished).split(step, 1):
            asked = rows.gather(1, part)
            counts += count_pairs(
                cloud, asked, cloud.neighbors(k, asked)[0], unfinished.gather(1, part), radii
            )
    return counts


def log_lattice_volume(radius: Tensor, dimension: Tensor, n_terms: int) -> Tensor:
    """The log of the number of integer points within a Manhattan ``radius``, for any real ``dimension``.

    The number is ``sum_j C(d, j) C(d + r - j, r - j)``, of which the first ``n_terms + 1`` terms are taken.
    """
    j = torch.arange(n_terms, device=radius.device)
    r, d = radius[..., None], dimension[..., None]
    left = (r - j).clamp_min(0)
    terms = ((d - j) / (j + 1) * left / (d + left)).cumprod(-1)
    first = (dimension + radius + 1).lgamma() - (dimension + 1).lgamma() - (radius + 1).lgamma()
    return first + terms.sum(-1).log1p()


def lattice_dimension(radii: Tensor, counts: Tensor) -> Tensor:
    """The dimension at which two lattice balls' volumes are as their ``(..., 2)`` counts: ``(...)``."""
    target, n_terms = counts.to(radii).log().diff(), min(int(radii.max()), _MAX_TERMS)
    log_d, step = torch.full_like(target, 2.0), 8.0
    for _ in range(_BISECTIONS):
        step /= 2
        log_d += step * (target - log_lattice_volume(radii, log_d.exp(), n_terms).diff()).sign()
    return log_d.exp().where(target.isfinite() & (target > 0), torch.nan)[..., 0]


@dataclass(eq=False, repr=False)
class CorrInt(NeighborEstimator):
    """The correlation dimension (Grassberger and Procaccia, 1983): the slope of log pairs on log radius.

    The two radii, ``radii_``, are the median distances to the neighbours of ranks ``k1`` and ``k2``.
    """

    k1: int = 10
    k2: int = 20

    _sums_over_ranks = False

    def _ranks(self) -> tuple[int, int]:
        return ranks(self.k2, check_count(self.k1, "k1") + 1, "k2")

    def _estimate(self, hood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("CorrInt", hood.distances[..., self.k1 - 1 :], hood.valid)
        points, batch = hood.points, hood.n_points.shape
        valid, lengths = hood.valid.view(batch.numel(), -1), hood.distances.view(batch.numel(), -1, self.k2)
        cloud = Cloud(points.view(len(valid), *points.shape[-2:]), hood.space, valid if batch else None)
        rows = torch.arange(valid.shape[1], device=valid.device) if hood.rows is None else hood.rows
        radii = masked_quantile(lengths[..., [self.k1 - 1, -1]].mT, 0.5, valid[:, None])
        counts = count_pairs(cloud, rows.expand_as(valid), lengths, valid, radii)
        slope = counts.to(radii).log().diff() / radii.log().diff()
        return {"dimension": slope.view(batch), "radii": radii.view(*batch, 2)}


@dataclass(eq=False, repr=False)
class Lattice(DimensionEstimator):
    """The dimension of integer data, from counts in two Manhattan balls (Macocco et al., 2023).

    Repeated rows are kept: on a lattice they are neighbours at distance 0.

    Args:
        radius: the outer radius, in lattice steps. By default, the median distance to the 20th neighbour, and
            at least 2.
        inner_radius: by default half of ``radius``, rounded down.
        metric: ``"manhattan"``, ``"hamming"`` (steps are differing features) or ``"precomputed"``.
        period: the sides of a periodic box.

    Attributes:
        dimension_: ``(...)``, for ``X`` of shape ``(..., points, features)``.
        radii_: ``(..., 2)``, inner and outer.
    """

    radius: int | None = None
    inner_radius: int | None = None
    _: KW_ONLY
    metric: str = "manhattan"
    period: Any = None
    device: Device = None

    def fit(self, X: ArrayLike, y: None = None, *, mask: ArrayLike | None = None) -> Self:
        """``mask``, of shape ``(..., points)``, is true for the rows that belong to each cloud."""
        check_choice(self.metric, "metric", ("manhattan", "hamming", "precomputed"))
        data, mask = (X.points, X.mask if mask is None else mask) if isinstance(X, Neighbors) else (X, mask)
        points, cloud = open_cloud(data, self.metric, self.period, mask, self.device, "auto", None)
        fewest = int(count_points(cloud).min())
        if fewest < 3:
            raise ValueError(f"Lattice needs at least 3 rows; got n_samples={fewest}.")
        if self.metric != "hamming" and points.is_floating_point() and points.frac().any():
            raise ValueError(
                "Lattice needs whole numbers; divide the data by their step, or use torchid.estimate."
            )
        lengths = cloud.neighbors(min(_LATTICE_RANK, fewest - 1))[0].double()
        valid = torch.ones_like(lengths[..., 0], dtype=torch.bool) if cloud.mask is None else cloud.mask
        step = 1 / points.shape[-1] if self.metric == "hamming" else 1
        outer = masked_quantile((lengths[..., -1] / step).round(), 0.5, valid).floor().clamp_min(2)
        if self.radius is not None:
            outer.fill_(check_count(self.radius, "radius"))
        inner = (outer / 2).floor()
        if self.inner_radius is not None:
            inner.fill_(check_count(self.inner_radius, "inner_radius", 0))
        radii = torch.stack([inner, outer], -1)
        rows = torch.arange(valid.shape[1], device=valid.device).expand_as(valid)
        counts = count_pairs(cloud, rows, lengths, valid, (radii + 0.5) * step)
        if not ((counts[:, 0] > 0) & (counts[:, 1] > counts[:, 0])).all():
            raise ValueError(
                f"Lattice needs pairs of points within the inner radius and more within the outer; the radii "
                f"{radii.long().tolist()[:3]} hold {counts.tolist()[:3]}. Set radius and inner_radius."
            )
        batch = points.shape[:-2]
        results = {"dimension": lattice_dimension(radii, counts).view(batch), "radii": radii.view(*batch, 2)}
        return self._publish(X, points, results)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical, tags.input_tags.pairwise = True, self.metric == "precomputed"
        return tags
