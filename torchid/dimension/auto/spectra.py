"""The local spectra reduced to a few numbers for each scale, on the host."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchid.dimension.auto.measurement import SAMPLE_ROWS

# A direction with less than this share of the largest variance is absent.
_ABSENT = 1e-6
_TILTS = np.geomspace(1e-3, 1e5, 48)[:, None]


@dataclass(frozen=True)
class Spectra:
    """The shape of the patches at each scale and, in the last row of each array, of the whole cloud.

    Attributes
    ----------
    sizes
        The directions that a patch has room for.
    participation
        The participation ratio, corrected for that size.
    variety
        The standard deviation of its logarithm over the patches.
    gaps
        Column ``j`` is the mean log ratio of the eigenvalues ``j`` and ``j + 1``, counted from 1.
    tails
        Column ``j`` is the share of the variance beyond the first ``j`` directions.
    span
        The number of directions that the data occupy.
    """

    sizes: np.ndarray
    participation: np.ndarray
    variety: np.ndarray
    gaps: np.ndarray
    tails: np.ndarray
    span: int

    @classmethod
    def of(cls, spectra: list[Tensor]) -> "Spectra":
        """The summary of ``(patches, k)`` eigenvalues at each scale."""
        width = max(values.shape[1] for values in spectra) + 2
        rows = [_summary(values.cpu().numpy(), width) for values in spectra]
        sizes, participation, variety, gaps, tails, spans = map(np.array, zip(*rows, strict=True))
        span = int(spans.max())
        return cls(
            sizes, participation, variety, gaps[:, : span + 2].copy(), tails[:, : span + 2].copy(), span
        )

    @property
    def limited(self) -> bool:
        """Whether the span ends only because the rows do."""
        return bool(self.span >= self.sizes[-1] - 1)


def _summary(spectra: np.ndarray, width: int) -> tuple[int, float, float, np.ndarray, np.ndarray, int]:
    k, relative = spectra.shape[1], (spectra / spectra[:, :1]).clip(_ABSENT)
    shares = relative / relative.sum(1, keepdims=True)
    purities = (shares**2).sum(1)
    purity, gaps, tails = np.median(purities), np.zeros(width), np.zeros(width)
    gaps[1:k] = np.log(relative[:, :-1] / relative[:, 1:]).clip(0, 4).mean(0)
    tails[1 : k + 1] = np.median(1 - shares.cumsum(1), 0).clip(0)
    participation = 1 / max((purity * k - 1) / max(k + 1 - 2 * purity, 1), 1 / SAMPLE_ROWS)
    span = int((np.median(relative, 0) > 1.001 * _ABSENT).sum())
    return k, participation, np.log(purities).std(), gaps, tails, span


def gaussian_ratio(variances: np.ndarray, share: float) -> float:
    """The ratio estimate for a Gaussian with these principal ``variances``.

    It is the slope of ``log P(r)`` on ``log r`` in a ball that holds ``share`` of the points. The squared
    distance from a typical point is a sum of independent terms, so ``P`` has a saddle-point approximation:
    tilting their law by ``exp(-t r^2)`` moves its mean to an ``r^2`` at which the slope is ``2 t r^2``.
    """
    tilted = _TILTS * variances / variances.max()
    shrink = 1 / (1 + 2 * tilted)
    cumulant = (np.log(shrink) / 2 - tilted * shrink).sum(1)
    mean = (tilted * shrink * (1 + shrink)).sum(1)
    variance = (2 * (tilted * shrink) ** 2 * (1 + 2 * shrink)).sum(1)
    rarity = np.log1p(np.sqrt(2 * np.pi * variance)) - cumulant - mean
    return float(np.interp(-np.log(share), rarity, 2 * mean))
