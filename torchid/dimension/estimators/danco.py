"""DANCo: the ball whose neighbour distances and angles concentrate as the data's do."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.interpolate import PchipInterpolator
from torch import Tensor

from torchid.dimension.base import NeighborEstimator, ranks
from torchid.dimension.patches import Patches
from torchid.dimension.ratios import gride, masked_mean
from torchid.dimension.ties import check_ties
from torchid.distributed import Group
from torchid.neighbors import Neighborhood, Space, search
from torchid.numerics import inlier_mask
from torchid.sampling import make_generator

_REFERENCE_QUERIES = 1024
# Beyond this size a reference costs much, and its statistics move little.
_MAX_REFERENCE_POINTS = 2**17
_DIMENSIONS = np.unique(np.geomspace(1, 2048, 26).round().astype(int))
_CANDIDATES = 256
_QUADRATURE = 128


def von_mises(gram: Tensor) -> Tensor:
    """The von Mises mean and concentration of the angles between vectors: ``(..., k, k) -> (..., 2)``.

    The concentration is Fisher's approximate inverse of ``I_1 / I_0``.
    """
    first, second = torch.triu_indices(gram.shape[-1], gram.shape[-1], 1, device=gram.device)
    lengths = gram.diagonal(0, -2, -1).sqrt()
    cosines = (gram[..., first, second] / (lengths[..., first] * lengths[..., second])).clamp(-1, 1)
    cosine, sine = cosines.mean(-1), (1 - cosines.square()).sqrt().mean(-1)
    # On a line every angle is 0 or pi, and a patch at an end would have an infinite concentration.
    r = cosine.hypot(sine).clamp_max(0.9999).masked_fill(sine < 1e-3, 0.45)
    high = torch.where(r < 0.85, -0.4 + 1.39 * r + 0.43 / (1 - r), 1 / (r * (1 - r) * (3 - r)))
    return torch.stack([sine.atan2(cosine), torch.where(r < 0.53, 2 * r + r**3 + 5 * r**5 / 6, high)], -1)


def concentration(distances: Tensor, patches: Patches, mask: Tensor | None = None) -> Tensor:
    """``(..., 3)``: MiND_ML on ``(..., points, k + 1)`` distances, and the mean `von_mises` fit."""
    angles = patches.map(lambda some: von_mises(some.gram()[:, :-1, :-1])).view(*distances.shape[:-1], 2)
    dimension = gride((distances[..., -1] / distances[..., 0]).log(), 1, distances.shape[-1], mask)
    mask = inlier_mask(angles[..., 1], mask)
    return torch.stack([dimension, *(masked_mean(values, mask) for values in angles.unbind(-1))], -1)


def divergence(data: Tensor, reference: Tensor, k: int) -> Tensor:
    """The divergence of the ratio laws plus that of the angle laws, for two ``(..., 3)`` `concentration`s.

    The paper's alternating sum for the ratios cancels badly as ``k`` grows; this integrates over the
    quantiles of ``(r_1 / r_(k+1))^d``, which is Beta(1, ``k``).
    """
    (d, mean, tau), (other_d, other_mean, other_tau) = data.unbind(-1), reference.unbind(-1)
    levels = (torch.arange(_QUADRATURE, dtype=data.dtype, device=data.device) + 0.5) / _QUADRATURE
    u, q = 1 - levels ** (1 / k), other_d / d
    ratios = (1 - q) * u.log().mean() - q.log() + (k - 1) * ((1 - u) / (1 - u ** q[..., None])).log().mean(-1)
    bessel = torch.special.i0e(tau)
    angles = (torch.special.i0e(other_tau) / bessel).log() + other_tau - tau
    return ratios + angles + torch.special.i1e(tau) / bessel * (tau - other_tau * (mean - other_mean).cos())


@functools.lru_cache(maxsize=1024)
def _ball(n_points: int, dimension: int, k: int, device: torch.device) -> list[float]:
    """The `concentration` of uniform points in a ball."""
    generator = make_generator(dimension, torch.device("cpu"))
    n_balls, n_queries = -(-_REFERENCE_QUERIES // n_points), min(n_points, _REFERENCE_QUERIES)
    # Dropping two coordinates of a uniform point on a sphere leaves a uniform point in a ball.
    shape = n_balls, n_points, dimension + 2
    sphere = torch.randn(shape, generator=generator, dtype=torch.float64, device=generator.device).to(device)
    points = torch.nn.functional.normalize(sphere, dim=-1)[..., 2:].contiguous()
    rows = torch.arange(n_queries, device=device)
    distances, indices = search(points, k + 1, rows=rows)
    starts = n_points * torch.arange(n_balls, device=device)[:, None]
    members = (indices + starts[..., None]).flatten(0, 1)
    patches = Patches(points.flatten(0, 1), Space(), (rows + starts).flatten(), members)
    return concentration(distances.flatten(0, 1), patches).tolist()


def _closest_ball(data: Tensor, n_points: int, k: int) -> float:
    """Try rising dimensions until the divergence rises, then interpolate between them."""
    tried: list[int] = []
    balls = data.new_empty(0, 3)
    start = int(_DIMENSIONS.searchsorted(0.8 * float(data[0]), "right")) - 1
    for dimension in _DIMENSIONS[max(0, min(start, len(_DIMENSIONS) - 2)) :].tolist():
        ball = _ball(min(n_points, _MAX_REFERENCE_POINTS), dimension, k, data.device)
        tried, balls = [*tried, dimension], torch.cat([balls, data.new_tensor([ball])])
        if int(divergence(data, balls, k).argmin()) < len(tried) - 1:
            break
    candidates = np.geomspace(tried[0], tried[-1], _CANDIDATES)
    between = data.new_tensor(PchipInterpolator(tried, balls.cpu().numpy())(candidates))
    return candidates[int(divergence(data, between, k).argmin())]


@dataclass(eq=False, repr=False)
class DANCo(NeighborEstimator):
    """Dimensionality from angle and norm concentration (Ceruti et al., 2012).

    The data's statistics are compared with those of simulated balls of as many points. scikit-dimension
    simulates every dimension up to the number of features, stops there, and stays close to whole numbers.
    Here a few dimensions around the answer are simulated and remembered for the next fit, and idle features
    don't change the answer. Its mean angle, an arctangent, also jumps by pi past a right angle; this one
    doesn't. The answers can differ by one.

    Parameters
    ----------
    k : int, default=10
        The neighbours of each point.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.DANCo().fit(X).dimension_))
    3
    """

    k: int = 10

    _sums_over_ranks = False

    def _ranks(self) -> tuple[int, int]:
        return (ranks(self.k, 3)[0] + 1,) * 2

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("DANCo", neighborhood.distances[..., :2], neighborhood)
        data = concentration(neighborhood.distances, Patches.of(neighborhood), neighborhood.valid)
        found = [
            _closest_ball(cloud, n_points, self.k) if cloud.isfinite().all() else math.nan
            for cloud, n_points in zip(
                data.view(-1, 3), neighborhood.n_points.flatten().tolist(), strict=True
            )
        ]
        return {"dimension_": data.new_tensor(found).view(data.shape[:-1])}
