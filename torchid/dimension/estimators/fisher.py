"""Fisher separability: the dimension of the sphere whose points are as easy to separate as the data's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchid.dimension.base import NeighborEstimator
from torchid.dimension.local import per_point
from torchid.dimension.ratios import masked_mean
from torchid.distributed import Group
from torchid.inputs import check_choice, check_number
from torchid.memory import check_memory, chunks
from torchid.neighbors import Cloud, Neighborhood, count_points
from torchid.numerics import PrincipalComponents, sparse_gram
from torchid.sparse import SparseRows

_NEWTON_STEPS = 8


def whitened_directions(cloud: Cloud, unit: Tensor, condition_number: float) -> Tensor:
    """Unit vectors along the whitened principal components within ``condition_number`` of the largest.

    ``(batch, points, components)``, zero in masked rows. ``unit`` is a ``(batch, 1, 1)`` length in the data.
    """
    n_clouds, n_points, n_features = cloud.points.shape
    check_memory(32 * n_clouds * min(n_points, n_features) ** 2, "The covariance matrix", cloud.device)
    wide = n_features > n_points
    if wide and isinstance(cloud.points, SparseRows):
        squares, whitened = _sparse_components(cloud.points.tocsr(), cloud)
    else:
        sums = (points.sum(1, keepdim=True) for points, _ in cloud.blocks())
        mean = sum(sums) / count_points(cloud)[:, None, None]
        components = PrincipalComponents(
            lambda: ((points - mean).mul_(present[..., None] / unit) for points, present in cloud.blocks()),
            wide,
        )
        squares, whitened = components.squares, components.whitened
    kept = squares * condition_number > squares[:, :1]
    count = int(kept.sum(-1).max())
    scores = whitened(count).where(kept[:, None, :count], 0)
    return torch.nn.functional.normalize(
        scores if cloud.mask is None else scores * cloud.mask[..., None], dim=-1
    )


def _sparse_components(rows: Any, cloud: Cloud) -> tuple[Tensor, Callable[[int], Tensor]]:
    """The ``squares`` and ``whitened`` of `PrincipalComponents`, for few sparse rows of many features."""
    present = (
        torch.ones(rows.shape[0], dtype=torch.bool, device="cpu")
        if cloud.mask is None
        else cloud.mask[0].cpu()
    )
    rows = rows[present.numpy()]
    gram = sparse_gram(rows, unit_length=cloud.space.metric == "cosine")
    squares, vectors = torch.linalg.eigh(gram)
    scores = (
        vectors.new_zeros(len(present), len(vectors)).index_put_((present,), vectors.flip(1)).to(cloud.device)
    )
    return squares.flip(0)[None].to(cloud.device), lambda count: scores[None, :, :count]


def sphere_dimension(share: Tensor, alpha: Tensor) -> Tensor:
    """The ``n >= 1`` that solves ``share = (1 - alpha^2)^((n - 1) / 2) / (alpha sqrt(2 pi n))``."""
    rate = -torch.log1p(-alpha.square())
    target = (rate / (2 * math.pi * (share * alpha).square())).log() + rate
    # w = n * rate solves w + log w = target, which is convex in log w.
    log_w = torch.nn.functional.softplus(target).log()
    for _ in range(_NEWTON_STEPS):
        log_w = log_w - (log_w.exp() + log_w - target) / (log_w.exp() + 1)
    return (log_w.exp() / rate).clamp_min(1)


@dataclass(eq=False, repr=False)
class FisherS(NeighborEstimator):
    """Fisher separability (Albergante et al., 2019). Its time grows with queries times points.

    The data are whitened and put on the unit sphere, where ``y`` is inseparable from ``x`` if
    ``x . y >= alpha``. Of ``alpha = 0.6, 0.62, ..., 0.98``, the one nearest to nine tenths of the largest
    that leaves a pair inseparable is used, as ``alpha_``. ``dimension_`` comes from the share of inseparable
    pairs, and ``dimension_pw_`` from each point's own share, counted as at least one point. Where one
    component is left, scikit-dimension's formula gives 0.89, and this gives 1.

    Parameters
    ----------
    condition_number : float, default=10.0
        Components whose variance is smaller than the largest by this factor are dropped.

    Attributes
    ----------
    dimension_pw_ : array of shape (..., points), or None
        Each input row's own dimension; None under ``max_queries``.
    alpha_ : array of shape (...)
        The threshold that was used.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.FisherS().fit(X).dimension_))
    3
    """

    condition_number: float = 10.0

    _sums_over_ranks = False

    _saved = "dimension_pw_ alpha_"

    def _ranks(self) -> tuple[int, int]:
        check_choice(
            self.metric if self.period is None else "periodic", "FisherS's metric", ("euclidean", "cosine")
        )
        check_number(self.condition_number, "condition_number", 1)
        return 2, 2

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        (cloud, rows), device = neighborhood.cloud(), neighborhood.distances.device
        directions = whitened_directions(
            cloud, neighborhood.distances[..., :1, :1].reshape(-1, 1, 1), self.condition_number
        )
        directions = directions.view(*neighborhood.source.shape[:-1], -1)
        parts = [rows[0, part] for part in chunks(rows.shape[1], 8 * directions[..., 0].numel(), device)]

        def cosines(part: Tensor) -> Tensor:
            tile = directions[..., part, :] @ directions.mT
            return tile.scatter_(-1, part[:, None].expand(*tile.shape[:-1], 1), 0)

        alphas = torch.linspace(0.6, 0.98, 20, dtype=torch.float64, device=device)
        closest = torch.stack([cosines(part).amax((-2, -1)) for part in parts]).amax(0)
        if (closest < alphas[0]).any():
            raise ValueError(
                f"FisherS finds every pair of the {int(neighborhood.n_points.min())} sample(s) separable: "
                "they are too few for their dimension. Use torchid.estimate."
            )
        largest = (alphas * (alphas <= closest[..., None])).amax(-1, keepdim=True)
        alpha = alphas[(alphas - 0.9 * largest).abs().argmin(-1)]
        counts = torch.cat([cosines(part).ge_(alpha[..., None, None]).sum(-1) for part in parts], -1)
        others = neighborhood.n_points - 1
        dimension = sphere_dimension(masked_mean(counts, neighborhood.valid) / others, alpha)
        each = sphere_dimension(counts.clamp_min(1) / others[..., None], alpha[..., None])
        return per_point(neighborhood, each, group, dimension) | {"alpha_": alpha}
