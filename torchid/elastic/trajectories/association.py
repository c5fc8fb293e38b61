"""Score tests of whether a feature depends on the place on a graph, beyond some strata.

With one stratum the question is whether it changes at all. With the levels of pseudotime as strata, it is
whether branches differ at equal times. The statistic sums the squared scores ``z`` of the smoothest
functions on the graph that the strata don't explain. Two corrections keep its p-values valid.

*The graph was fitted to the features that are tested*, so part of a score is the feature's own noise, which
moved the rows along the graph. Directions of the points that the graph does not explain are regressed out of
each function. What is left is shrunk, along each principal axis, by the factor by which a noise feature's
covariance with that axis exceeds chance: for variances ``s`` of the noise and ``v`` of the axis, about
``1 / (1 - s / v)``. A feature that shares its noise with others has a greater ``s``.

*A sparse feature is a sum of a few lumps*, whose tails are far heavier than a Gaussian's. So the statistic is
the saddlepoint's deviance, for lumps of the size that the feature's skewness and kurtosis give.
"""

from collections.abc import Callable, Iterable

import numpy as np
import scipy.linalg
import scipy.sparse
import torch
from scipy.special import chdtrc
from torch import Tensor

from torchid.elastic.trajectories.bins import N_LEVELS, ROUNDING, Bins, Sums
from torchid.numerics import PrincipalComponents, leading_axes

# With more features than the first, the tests see only what lies in the second number of components.
_MOST_FEATURES, _COMPONENTS = 200, 30
# A graph can follow a few directions of mere noise, but not this many.
_NOISE_RANK = 10
# A direction stays whole if the residuals hold less of its variance than the first share. Past the second it
# is regressed out, since a graph's bends can take up that much of a direction of mere noise.
_NOISE_SHARES = (0.3, 0.6)
# A function that keeps less than this of its square is mostly noise, and is not restored to full length.
# One that keeps less than the square of this would only cost a degree of freedom.
_LEAST_LEFT = 0.25
# The formula for the inflation has a pole where a program varies as much as the graph does.
_MOST_INFLATION = 10.0
# The saddlepoint hardly moves a p-value above this, so it is skipped there.
_TAIL = 0.1
_SADDLE_STEPS = 4


class Placement:
    """What placed the rows on the graph: the ``(rows, features)`` points and their residuals from it.

    Both are held on the host. Of many features only the leading components are kept, and then ``whole`` is
    false. The ``programs`` are the leading components of the residuals, such as a cell cycle, and have
    these ``variances``.
    """

    def __init__(self, points: Tensor, residuals: Tensor) -> None:
        points, n_features = (points - points.nanmean(0)).nan_to_num_(), points.shape[1]
        unit = float(points.abs().max())
        self.whole = n_features <= _MOST_FEATURES
        points, residuals = points.div_(unit), residuals.nan_to_num() / unit
        if not self.whole:

            def scatter(vectors: Tensor | None) -> Tensor:
                return (
                    (points.mT @ (points if vectors is None else points @ vectors.to(points))).cpu().double()
                )

            axes = leading_axes(scatter, n_features, _COMPONENTS)[1].mT.to(points)
            points, residuals = points @ axes, residuals @ axes
        self.points, self.residuals = (values.cpu().double().numpy() for values in (points, residuals))
        self.influence = 1.0
        noise = PrincipalComponents.of(torch.from_numpy(self.residuals - self.residuals.mean(0)))
        count = min(noise.rank, _NOISE_RANK)
        self.programs = noise.whitened(count).numpy()
        self.variances = noise.squares[:count].numpy() / len(points)

    def calibrate(self, read: Callable[[np.ndarray], Iterable[Sums]]) -> None:
        """Measure how far the features steer the points' lesser components, which are noise.

        Of p features and n rows, such a component has ``(1 + sqrt(p / n))^2`` times the variance of a
        feature's noise, and scores of variance ``(1 + sqrt(n / p))^2``. So those scores, which ``read`` gives
        for some columns, tell what share of its variance one feature has. The root of that share is kept,
        which errs on the safe side.
        """
        components = PrincipalComponents.of(torch.from_numpy(self.points - self.points.mean(0)))
        lesser = components.whitened(min(components.rank, 2 * _NOISE_RANK)).numpy()[:, -_NOISE_RANK:]
        squares = np.hstack([sums.products**2 / sums.squares(len(lesser)) for sums in read(lesser)])
        # Weighting each square by itself gives the features that steer most their due.
        inflation = len(lesser) * (squares**2).sum() / (3 * squares.sum() + 1e-300)
        self.influence = 1 - max(inflation, 1) ** -0.5

    def adjusted(
        self, functions: np.ndarray, rows: np.ndarray, strata: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Combinations of ``(rows, k)`` functions, centred within ``strata``, less what noise gave them.

        With them comes the quadratic form of their mean squared slope in the points' space.
        """
        points, residuals = (_centred(values[rows], strata) for values in (self.points, self.residuals))
        squares, axes = np.linalg.eigh(points.T @ points)
        kept = squares > ROUNDING * squares[-1]
        whitening = axes[:, kept] / np.sqrt(squares[kept])
        points, noise = points @ whitening, residuals.T @ residuals
        shares, turn = np.linalg.eigh(whitening.T @ noise @ whitening)
        inside = points.T @ functions
        outside = (functions - points @ inside) * self.whole
        inside = turn * np.interp(shares, _NOISE_SHARES, [1, 0]) @ turn.T @ inside
        lengths, turn = np.linalg.eigh(inside.T @ inside + outside.T @ outside)
        turn = turn / np.sqrt(lengths.clip(_LEAST_LEFT)) @ turn.T
        # Residuals hide the noise along the graph. It is taken to be that of their lesser components.
        floor = np.linalg.eigvalsh(noise)[-max(1, min(_NOISE_RANK, kept.sum() - 1))]
        ratio = (floor / squares[kept]).clip(0, 1)[:, None]
        # Near the noise the inflation outgrows its formula, so the shrinkage goes all the way there.
        shrinkage = ratio * (self.influence + (1 - self.influence) * ratio**2)
        columns, inside = (outside + points @ ((1 - shrinkage) * inside)) @ turn, inside @ turn
        lengths, turn = np.linalg.eigh(columns.T @ columns)
        turn = turn[:, lengths > _LEAST_LEFT**2]
        slopes = whitening @ inside @ turn
        return columns @ turn, len(rows) * slopes.T @ slopes


def _centred(values: np.ndarray, strata: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    weights = np.ones(len(strata)) if weights is None else weights
    shares = weights / np.bincount(strata, weights)[strata]
    return values - (scipy.sparse.csr_array((shares, (strata, np.arange(len(strata))))) @ values)[strata]


class ScoreTest:
    """A test on the bins in ``mask``, of at most ``n_modes`` functions.

    ``columns`` holds the adjusted functions at all the rows. Their products with a feature are its scores.
    """

    def __init__(
        self, bins: Bins, placement: Placement, mask: np.ndarray, strata: np.ndarray, n_modes: int
    ) -> None:
        self.mask, self.sizes, self.variances = mask, bins.sizes[mask], placement.variances
        self.columns = np.zeros((len(bins.of_row), 0))
        if not mask.any():
            return
        labels, self.strata = np.unique(strata[mask], return_inverse=True)
        self.members = 1.0 * (np.arange(len(labels))[:, None] == self.strata)
        self.counts = self.members @ self.sizes
        hats = _centred(bins.hats[mask], self.strata, self.sizes)
        # Half a row on every segment keeps a function from changing for free where there is none.
        slopes = bins.roughness(np.bincount(bins.segment[mask], self.sizes, len(bins.lengths)) + 0.5)
        slopes += 1e-10 * np.median(slopes.diagonal()) * np.eye(len(slopes))
        scales, modes = scipy.linalg.eigh(hats.T * self.sizes @ hats, slopes)
        # A function finer than a level could tell the rows of one stratum apart by their time.
        kept = np.flatnonzero(scales > N_LEVELS**-2)[-n_modes:]
        basis = hats @ modes[:, kept] / np.sqrt(scales[kept])
        if len(kept):
            rows = np.flatnonzero(mask[bins.of_row])
            own = (mask.cumsum() - 1)[bins.of_row[rows]]
            columns, self.slopes = placement.adjusted(basis[own], rows, self.strata[own])
            self.columns = np.zeros((len(bins.of_row), columns.shape[1]))
            self.columns[rows] = columns
            parts = np.split(columns[own.argsort()], self.sizes.cumsum()[:-1])
            self.means = np.array([part.mean(0) for part in parts])
            self.squares = np.array([(part.T @ part).ravel() / len(part) for part in parts])

    def __call__(self, powers: np.ndarray, scores: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """``(features,)`` p-values, from the `Sums`' powers and the ``(functions, features)`` scores.

        ``shares``, of shape ``(programs, features)``, is how much of a feature's variance each program has.
        """
        n_modes, powers = len(scores), powers[:, self.mask]
        if not n_modes:
            return np.ones(scores.shape[1])
        counts, totals = self.counts[:, None], self.members @ powers
        mean = totals[0] / counts
        second = totals[1] - mean * totals[0]
        third = totals[2] - mean * (3 * second + mean * totals[0])
        fourth = totals[3] - mean * (4 * third + mean * (6 * second + mean * totals[0]))
        second = np.where(second > ROUNDING * totals[1], second, 0.0)

        length = np.linalg.norm(scores, axis=0)
        # A program is noise of a greater variance, so its part of a score is inflated more.
        slope = (self.slopes @ scores * scores).sum(0) / (length**2).clip(1e-300)
        inflation = (1 - self.variances[:, None] * slope).clip(1 / _MOST_INFLATION) ** -2
        inflation = inflation / inflation[-1:]
        length = length / np.sqrt((1 + (shares * (inflation - 1)).sum(0)).clip(1))
        # The best combination of the columns, in each bin. It had unit length before it was shrunk.
        squares = (self.squares @ (scores[:, None] * scores).reshape(n_modes**2, -1)).clip(0)
        direction = np.copysign(np.sqrt(squares / (self.sizes @ squares).clip(1e-300)), self.means @ scores)
        variances = self.sizes[:, None] * (second / (counts - 1).clip(1))[self.strata]
        spread = (variances * direction**2).sum(0)
        deviance = length**2 / np.maximum(spread, ROUNDING * totals[1].sum(0) / counts.sum() + 1e-300)

        tail = np.flatnonzero(chdtrc(n_modes, deviance) < _TAIL)
        second, total = second[:, tail], second[:, tail].sum(0)
        skew = third[:, tail].sum(0) / total
        lump = np.sqrt(np.maximum((fourth[:, tail] - 3 * second**2 / counts).sum(0) / total, skew**2))
        lump = lump.clip(1e-3 * np.sqrt(total / counts.sum()))
        lumps = variances[:, tail] / lump**2
        deviance[tail] = _deviance(length[tail] / lump, direction[:, tail], lumps, (1 + skew / lump) / 2)
        return chdtrc(n_modes, deviance.clip(0))


def _deviance(observed: np.ndarray, weights: np.ndarray, rates: np.ndarray, upward: np.ndarray) -> np.ndarray:
    """Twice the large-deviation rate of a centred sum of ``(bins, features)`` weights times unit jumps.

    The jumps come at Poisson ``rates``, and a share of them is ``upward``. Every tilt gives a lower bound, so
    an unfinished search errs on the safe side.
    """
    weights = weights * (rates > 0)
    largest, first, second = np.abs(weights).max(0), rates * weights, rates * weights**2
    tilt = np.arcsinh(observed / second.sum(0) * largest) / largest
    best = np.zeros_like(observed)
    for _ in range(_SADDLE_STEPS):
        tilted = tilt * weights
        up, down = upward * np.expm1(tilted), (1 - upward) * np.expm1(-tilted)
        both = up + down
        best = np.maximum(best, tilt * observed - (rates * (both - (2 * upward - 1) * tilted)).sum(0))
        # Newton's method on the logarithm of the tilted mean, which grows exponentially.
        mean, variance = (first * (up - down)).sum(0), (second * (both + 1)).sum(0)
        tilt = (tilt + np.log(observed / mean) * mean / variance).clip(tilt / 4, 100 / largest)
    return 2 * best
