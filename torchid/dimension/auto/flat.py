"""What the distance ratios would show if the data were flat: the yardstick for curvature."""

import numpy as np

_TILTS = np.geomspace(1e-3, 1e5, 48)[:, None]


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
