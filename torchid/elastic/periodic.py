"""Periodic features, which a fit sees as points on circles of the same circumference."""

import math

import torch
from torch import Tensor

from torchid.inputs import ArrayLike, as_tensor, float_type


class Circles:
    """Each periodic feature becomes a cosine in its own column, and a sine after the last column.

    Small differences keep their size, so these features weigh as much as the others.
    """

    def __init__(self, period: ArrayLike, n_features: int) -> None:
        periods = as_tensor(period, "period").detach().cpu().double()
        if periods.shape not in ((), (n_features,)) or not (periods > 0).all():
            raise ValueError(
                f"period must be a positive number, or one for each of the {n_features} features with inf "
                "for an "
                f"open one; got {period!r}."
            )
        periods = periods.expand(n_features)
        self.n_features, self.columns = n_features, periods.isfinite().nonzero()[:, 0]
        self.radii = periods[self.columns] / (2 * math.pi)

    def embed(self, points: Tensor, lengths: Tensor | float = 1.0) -> Tensor:
        """Points on the circles, or at some share of the way out to them."""
        points = points.to(float_type(points.dtype))
        columns, radii = self.columns.to(points.device), self.radii.to(points)
        angles = points[:, columns] / radii
        cosines, sines = radii * lengths * angles.cos(), radii * lengths * angles.sin()
        return torch.cat([points.index_copy(1, columns, cosines), sines], 1)

    def restore(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `embed`: values from 0 to the period, and the shares."""
        columns, radii = self.columns.to(points.device), self.radii.to(points)
        cosines, sines = points[:, columns], points[:, self.n_features :]
        values = sines.atan2(cosines).remainder(2 * math.pi) * radii
        return points[:, : self.n_features].index_copy(1, columns, values), sines.hypot(cosines) / radii
