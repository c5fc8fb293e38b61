"""The one test of a far-out row."""

import torch
from torch import Tensor

from torchid.distributed import Group, gather_rows

BULK_SHARE = 0.95
"""The share of the rows that sets the scale. A larger group, however remote, is part of the data."""
OUTLIER_RATIO = 5.0
"""At this multiple of that scale, one row in 25 would hold more of a sum of squares than all the others."""


def weighted_quantile(values: Tensor, weights: Tensor, level: float) -> Tensor:
    """``(..., rows) -> (..., 1)``: the largest value up to which at most ``level`` of the weight lies.

    Rounding down leaves the largest of even a few rows out of a scale that judges it.
    """
    ordered, order = values.where(weights > 0, torch.inf).sort(-1)
    held = weights.gather(-1, order).cumsum(-1, dtype=torch.float64)
    return ordered.gather(
        -1, (held <= (level + 1e-9) * held[..., -1:]).sum(-1, keepdim=True).sub_(1).clamp_min_(0)
    )


def outlier_radius(
    sizes: Tensor, weights: Tensor | None = None, group: Group = None, bulk_share: float = BULK_SHARE
) -> Tensor:
    """The size beyond which a row is far out: `OUTLIER_RATIO` times the ``bulk_share`` quantile.

    ``(..., rows) -> (..., 1)``, for sizes that are not negative, such as distances from a centre.
    ``weights`` may be a mask. Where the bulk has no extent nothing is far out, and the radius is inf.
    """
    weights = torch.ones_like(sizes) if weights is None else weights.to(sizes)
    scale = weighted_quantile(gather_rows(sizes, group), gather_rows(weights, group), bulk_share)
    return (OUTLIER_RATIO * scale).where(scale > 0, torch.inf)


def inlier_mask(sizes: Tensor, mask: Tensor | None = None, group: Group = None) -> Tensor:
    """Which of the ``(..., rows)`` in ``mask`` lie within the `outlier_radius`."""
    inside = sizes <= outlier_radius(sizes, mask, group)
    return inside if mask is None else inside & mask
