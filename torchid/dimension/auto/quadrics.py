"""Whether rows that fill some directions lie on one curved surface within them.

Curvature that all points one way fills one more direction at every scale, so no spectrum can tell it from a
dimension. An equation that the rows satisfy can.
"""

import torch
from torch import Tensor

from torchid.dimension.auto.measurement import SAMPLE_ROWS, inlier_patch
from torchid.dimension.patches import Patches
from torchid.neighbors import Neighborhood
from torchid.numerics import centred, leading_axes

# In standard deviations of the thinnest direction. Solid clouds lie 0.3 to 0.7 from their nearest quadric.
_ON_SURFACE = 0.25
# A quadric of more terms than this allows would pass near any rows.
_ROWS_PER_TERM, _FEWEST_ROWS = 4, 256


def lies_on_a_quadric(neighborhood: Neighborhood, n_axes: int) -> bool:
    """Whether a cloud's scores on its first principal axes nearly satisfy one equation of second degree."""
    patches, needed = Patches.of(neighborhood), _ROWS_PER_TERM * n_axes * (n_axes + 3) // 2
    if needed > min(len(patches.centres), SAMPLE_ROWS):
        return False
    order = torch.randperm(len(patches.centres), generator=torch.Generator().manual_seed(0), device="cpu")
    rows = patches.centres[order[: max(needed, _FEWEST_ROWS)].to(patches.centres.device)]
    products = centred(inlier_patch(patches, rows).gram()[0]).cpu()
    squares, axes = leading_axes(lambda x: products if x is None else products @ x, len(products), n_axes)
    if not squares[-1] > 0:
        return False
    return quadric_distance(axes.mT * (len(products) * squares / squares[-1]).sqrt()) < _ON_SURFACE


def quadric_distance(scores: Tensor) -> float:
    """The RMS distance from centred, uncorrelated ``(rows, axes)`` to their nearest quadric, to first order.

    That is the least ratio of a quadratic's spread to that of its gradient (Taubin's fit).
    """
    first, second = torch.triu_indices(scores.shape[1], scores.shape[1], device=scores.device)
    variances = scores.square().mean(0)
    slopes = (variances[first] + variances[second]) * (1 + (first == second))
    terms = torch.cat([scores[:, first] * scores[:, second] / slopes.sqrt(), scores], 1)
    return float(torch.linalg.eigvalsh(terms.mT.cov(correction=0))[0].clamp_min(0).sqrt())
