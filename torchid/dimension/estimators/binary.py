"""The dimension of binary data, from the law of its Hamming distances."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from torchid.dimension.base import DimensionEstimator
from torchid.dimension.batches import Results, check_enough_rows
from torchid.inputs import ArrayLike, Device, as_points, check_count, check_number
from torchid.memory import chunks
from torchid.sampling import Seed, make_generator

_STEPS = 40


def hamming_histogram(bits: Tensor, n_queries: int) -> Tensor:
    """``(batch, features + 1)`` counts of each distance from the first rows of ``(batch, points, features)``.

    Each pair counts once.
    """
    n_clouds, n_points, n_features = bits.shape
    # Products of signs are exact in every precision that a matrix product may round its inputs to.
    signs = 2 * bits.float() - 1
    size = 2 * n_features + 1
    centres = n_features + size * torch.arange(n_clouds, device=bits.device)[:, None, None]
    counts = torch.zeros(n_clouds * size, dtype=torch.int64, device=bits.device)

    def tally(left: Tensor, right: Tensor) -> Tensor:
        with torch.autocast(bits.device.type, enabled=False):
            return (centres.int() - (left @ right.mT).int()).flatten().bincount(minlength=len(counts))

    for part in chunks(n_queries, 16 * n_clouds * n_points, bits.device):
        counts += 2 * tally(signs[:, part], signs[:, part.stop :]) + tally(signs[:, part], signs[:, part])
    counts = counts.view(n_clouds, size)[:, ::2]
    counts[:, 0] -= n_queries
    return counts // 2


def binary_dimension(histogram: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest ``d0`` and ``d1`` for ``P(r) ~ 2^-d C(d, r)``, ``d = d0 + d1 r``.

    ``(..., bins) -> (...)``. The law is normalised over the bins that aren't empty.
    The fit is Fisher scoring with a line search.
    """
    seen, shares = histogram > 0, histogram.double() / histogram.sum(-1, keepdim=True)
    r = torch.arange(shares.shape[-1], dtype=torch.float64, device=shares.device)
    terms = torch.stack([torch.ones_like(r), r])

    def log_law(theta: Tensor) -> Tensor:
        d = theta @ terms
        logs = (d + 1).lgamma() - (r + 1).lgamma() - (d - r + 1).lgamma() - d * math.log(2)
        return logs.where(d - r > -1, -torch.inf).where(seen[..., None, :], -torch.inf).log_softmax(-1)

    top = (r * seen).amax(-1)
    theta = torch.stack([2 * top, torch.zeros_like(top)], -1)[..., None, :]
    lengths = torch.cat([0.5 ** torch.arange(12.0, dtype=r.dtype, device=r.device), r[:1]])[:, None]
    for _ in range(_STEPS):
        d, law = theta @ terms, log_law(theta).exp()
        slopes = ((d + 1).digamma() - (d - r + 1).digamma() - math.log(2)).where(
            seen[..., None, :], 0
        ) * terms
        slopes = slopes - (law * slopes).sum(-1, keepdim=True)
        step = torch.linalg.solve_ex((law * slopes) @ slopes.mT, slopes @ shares[..., None]).result.mT
        trials = theta + lengths * step.nan_to_num(0.0, 0.0, 0.0)
        fit = (shares[..., None, :] * log_law(trials)).where(seen[..., None, :], 0).sum(-1)
        theta = trials.take_along_dim(fit.nan_to_num(-torch.inf).argmax(-1)[..., None, None], -2)
    return theta[..., 0, 0], theta[..., 0, 1]


@dataclass(eq=False, repr=False)
class BID(DimensionEstimator):
    """The binary intrinsic dimension (Acevedo et al., 2025): how many fair bits lie behind the data.

    Features that take two values are read as bits. DADApy minimises the same divergence by a random search;
    here it is solved, and pairs of equal rows are left out of the fit.

    Parameters
    ----------
    quantile : float, default=0.5
        The distances that are fitted, nearest first, hold at most this share of the pairs, unless that leaves
        fewer than three.
    max_queries : int, default=4096
        Count the distances from at most this many points, drawn at random, to all.
    device : str or torch.device, optional
        Where to compute; by default, where the data is.
    random_state : int, generator or None, default=0
        Seeds that draw.

    Attributes
    ----------
    slope_ : array of shape (...)
        The growth of the dimension with distance; 0 for independent bits.

    Examples
    --------
    >>> import numpy as np, torchid
    >>> bits = np.random.default_rng(0).random((500, 20)) < 0.5
    >>> round(float(torchid.BID().fit(bits).dimension_))
    20
    """

    quantile: float = 0.5
    _: KW_ONLY
    max_queries: int = 4096
    device: Device = None
    random_state: Seed = 0

    _saved = "slope_"

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Estimate the dimension.

        Parameters
        ----------
        X : array-like of shape (..., points, features), or list of arrays
            Features that take two values each.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X)

    def _measure(self, X: ArrayLike, **unused: Any) -> Results:
        quantile = check_number(self.quantile, "quantile", 0, 1)
        points = as_points(X, device=self.device, batched=True)
        clouds = points.view(-1, *points.shape[-2:])
        check_enough_rows("BID", torch.full(clouds.shape[:1], clouds.shape[1], device="cpu"), 3)
        low, high = clouds.aminmax(dim=1, keepdim=True)
        bits = clouds == high
        if not (bits | (clouds == low)).all():
            raise ValueError("BID needs binary features; use Lattice for integers, or torchid.estimate.")
        generator = make_generator(self.random_state, torch.device("cpu"))
        order = torch.randperm(bits.shape[1], generator=generator, device=generator.device)
        n_queries = min(check_count(self.max_queries, "max_queries"), bits.shape[1])
        histogram = hamming_histogram(bits[:, order], n_queries)
        near = histogram.cumsum(-1) <= quantile * histogram.sum(-1, keepdim=True).double()
        # Copies would put weight where the law has next to none, and drag the fit.
        histogram[:, 0] = 0
        histogram *= near | ((histogram > 0).cumsum(-1) <= 3)
        fewest = int((histogram > 0).sum(-1).min())
        if fewest < 3:
            raise ValueError(
                f"BID needs 3 different distances above 0, but n_samples={bits.shape[1]} give {fewest}."
            )
        dimension, slope = (values.view(points.shape[:-2]) for values in binary_dimension(histogram))
        return {"dimension_": dimension, "slope_": slope}
