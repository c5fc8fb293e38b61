"""Smooth trends of many features along a graph, with their tests."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
from scipy.stats import false_discovery_control

from torchid.elastic.trajectories.association import Placement, ScoreTest
from torchid.elastic.trajectories.bins import N_LEVELS, Bins, Sums, binned_sums
from torchid.inputs import check_choice
from torchid.state import Storable

# A test sees this many functions, and two more for each lineage: a few rises and falls along each.
_MODES = 6
_CALIBRATION_FEATURES = 2000
_PENALTIES = np.logspace(-11, 3, 43)
# Cross-validation alone undersmooths now and then; this price of a degree of freedom is the usual remedy.
_DEGREE_PRICE = 1.4


@dataclass
class Trends(Storable):
    """How features change along the lineages of a principal graph. A graph's ``trends`` method returns it.

    Attributes
    ----------
    features : ndarray of shape (features,)
        The features' names, or their column numbers.
    lineages : list of str
        The lineages' names.
    time : ndarray of shape (times,)
        An even grid of pseudotime.
    curves : ndarray of shape (lineages, times, features)
        The smooth trends; NaN at the times at which a lineage has no rows.
    explained : ndarray of shape (features,)
        The share of each feature's variance that its trend explains, adjusted for the trend's freedom.
    p_values : ndarray of shape (features,)
        For the hypothesis that a feature is the same everywhere on the graph.
    branch_p_values : ndarray of shape (features,)
        For the hypothesis that it is the same on all branches at equal pseudotime.
    lineage_p_values : ndarray of shape (lineages, features)
        For the hypothesis that it is the same all along one lineage.

    Examples
    --------
    >>> import torchid
    >>> X, _, time = torchid.datasets.branching_tree(400, 5, 1, random_state=0)
    >>> tree = torchid.PrincipalTree(12, branching_penalty=0.01).fit(X)
    >>> trends = tree.trends(X, time[:, None], tree.roots(X, time < 0.2), names=["clock"])
    >>> trends.top(), round(float(trends.table.loc["clock", "effect"]))
    (['clock'], 2)
    """

    features: np.ndarray
    lineages: list[str]
    time: np.ndarray
    curves: np.ndarray
    explained: np.ndarray
    p_values: np.ndarray
    branch_p_values: np.ndarray
    lineage_p_values: np.ndarray

    @property
    def table(self) -> Any:
        """A data frame with a row for each feature.

        ``effect`` is the range of the trend, in the feature's units, and ``branch_effect`` the widest gap
        between two lineages at one time. ``lineage`` is the one along which the trend changes most, and
        ``peak`` the time of its maximum there. The q-values are Benjamini and Hochberg's.
        """
        effects = _range(self.curves, 1)
        lineage = np.nan_to_num(effects).argmax(0)
        along = self.curves[lineage, :, np.arange(len(lineage))]
        return self._frame(
            effect=_range(self.curves, (0, 1)),
            explained=self.explained,
            p_value=self.p_values,
            q_value=false_discovery_control(self.p_values),
            branch_effect=np.fmax.reduce(_range(self.curves, 0), 0),
            branch_p_value=self.branch_p_values,
            branch_q_value=false_discovery_control(self.branch_p_values),
            lineage=np.array(self.lineages, dtype=object)[lineage],
            peak=self._peaks(along.T),
        )

    def along(self, lineage: str) -> Any:
        """The results for the rows of one lineage alone.

        Parameters
        ----------
        lineage : str
            One of ``lineages``.

        Returns
        -------
        pandas.DataFrame
            For each feature the ``effect``, ``p_value``, ``q_value`` and ``peak`` on that lineage, and the
            ``change`` of its trend from the start to the end.
        """
        check_choice(lineage, "lineage", self.lineages)
        index = self.lineages.index(lineage)
        curves, p_values = self.curves[index], self.lineage_p_values[index]
        held = np.isfinite(curves[:, 0])
        return self._frame(
            effect=_range(curves, 0),
            change=curves[-1 - held[::-1].argmax()] - curves[held.argmax()],
            p_value=p_values,
            q_value=false_discovery_control(p_values),
            peak=self._peaks(curves),
        )

    def top(self, n_features: int | None = None, fdr: float = 0.05) -> list[Any]:
        """The names of the features that change, those whose trends explain most first.

        Parameters
        ----------
        n_features : int, optional
            The most to return; by default all.
        fdr : float, default=0.05
            The false discovery rate.

        Returns
        -------
        list
            Entries of ``features``.
        """
        return self.features[self._ranking(fdr)[:n_features]].tolist()

    def plot(self, features: Any = 40, ax: Any = None) -> Any:
        """The heat map of `torchid.plot.trends.trend_heatmap`.

        Parameters
        ----------
        features : int or list, default=40
            How many of the `top` features to show, or their names.
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The Axes drawn on.
        """
        from torchid.plot.trends import trend_heatmap

        return trend_heatmap(self, features, ax)

    def _ranking(self, fdr: float = 0.05) -> np.ndarray:
        order = np.argsort(-self.explained, kind="stable")
        return order[false_discovery_control(self.p_values)[order] <= fdr]

    def _peaks(self, curves: np.ndarray) -> np.ndarray:
        return self.time[np.nan_to_num(curves, nan=-np.inf).argmax(0)]

    def _frame(self, **columns: np.ndarray) -> Any:
        import pandas as pd

        return pd.DataFrame(columns, pd.Index(self.features.tolist(), name="feature"))


def _range(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    return np.fmax.reduce(values, axis) - np.fmin.reduce(values, axis)


class _Smoother:
    """Penalised splines on the graph, each feature's smoothness chosen by generalised cross-validation.

    The penalty is on the second derivative within branches, so lineages share their trunk and may part at
    an angle. A lighter one on the slope lets the trend of mere noise be flat.
    """

    def __init__(self, bins: Bins) -> None:
        self.sizes, n_rows = bins.sizes, bins.sizes.sum()
        bends = (bins.steps.T / bins.lengths @ bins.steps)[np.abs(bins.steps).sum(0) == 2]
        penalty = bends.T @ bends / bins.lengths.mean() + bins.roughness(bins.lengths)
        fit = bins.hats.T * (bins.sizes / n_rows) @ bins.hats
        middle = np.median(_PENALTIES)
        # In this basis the fit and the penalty are both diagonal, so every smoothness costs one product.
        shares, modes = scipy.linalg.eigh(fit, fit + middle * penalty + 1e-10 * np.eye(len(fit)))
        kept = shares > 1e-9
        self.basis = bins.hats @ modes[:, kept] / np.sqrt(shares[kept] * n_rows)
        shares = shares[kept].clip(max=1)
        self.shrinkage = shares / (shares + _PENALTIES[:, None] / middle * (1 - shares))

    def __call__(self, sums: Sums) -> tuple[np.ndarray, np.ndarray]:
        """The ``(bins, features)`` trends, and the shares of the variances that they explain."""
        n_rows, freedom = int(self.sizes.sum()), self.shrinkage.sum(1, keepdims=True)
        mean, total = sums.powers[0].sum(0) / n_rows, sums.squares(n_rows)
        scores = self.basis.T @ (sums.powers[0] - self.sizes[:, None] * mean)
        left = (1 - self.shrinkage * (2 - self.shrinkage) @ scores**2 / total).clip(1e-12)
        best = (left / (n_rows - _DEGREE_PRICE * freedom).clip(1e-9) ** 2).argmin(0)
        explained = 1 - left[best, np.arange(len(best))] * (n_rows - 1) / (n_rows - freedom[best, 0]).clip(1)
        return mean + self.basis @ (scores * self.shrinkage[best].T), explained.clip(0)


def fit_trends(
    values: Any,
    names: np.ndarray,
    rows: np.ndarray,
    bins: Bins,
    routes: dict[str, list[int]],
    placement: Placement,
) -> Trends:
    """The `Trends` of the ``rows`` of ``values``, along lineages with these ``routes`` of edges."""
    sample = values[:, :: -(-len(names) // _CALIBRATION_FEATURES)]
    placement.calibrate(partial(binned_sums, sample, rows, bins))
    one, smoother = np.zeros_like(bins.level), _Smoother(bins)
    masks, n_modes = [np.isin(bins.edge, route) for route in routes.values()], _MODES + 2 * len(routes)
    tests = [ScoreTest(bins, placement, one == 0, strata, n_modes) for strata in (one, bins.level)]
    tests += [ScoreTest(bins, placement, mask, one, _MODES + 2) for mask in masks]
    columns = np.hstack([*(test.columns for test in tests), placement.programs])
    starts = np.cumsum([test.columns.shape[1] for test in tests])
    time = np.linspace(bins.times.min(), bins.times.max(), N_LEVELS)
    readings = np.stack([_reading(bins, mask, time) for mask in masks])

    def summarize(sums: Sums) -> tuple[np.ndarray, ...]:
        (fitted, explained), (*scores, loadings) = smoother(sums), np.split(sums.products, starts)
        shares = loadings**2 / sums.squares(len(rows)) - 1 / len(rows)
        p_values = np.stack([test(sums.powers, own, shares) for test, own in zip(tests, scores, strict=True)])
        return readings @ fitted + sums.offsets, explained, p_values

    parts = zip(*map(summarize, binned_sums(values, rows, bins, columns)), strict=True)
    curves, explained, p_values = (np.concatenate(part, -1) for part in parts)
    return Trends(names, list(routes), time, curves, explained, p_values[0], p_values[1], p_values[2:])


def _reading(bins: Bins, mask: np.ndarray, time: np.ndarray) -> np.ndarray:
    """``(times, bins)`` weights that interpolate between a lineage's bins; NaN beyond them."""
    weights = np.full((len(time), len(mask)), np.nan)
    if mask.any():
        own = np.flatnonzero(mask)[bins.times[mask].argsort()]
        known, half = bins.times[own], (time[1] - time[0]) / 2
        inside = (time >= known[0] - half) & (time <= known[-1] + half)
        rank = np.interp(time[inside], known, np.arange(len(own)))
        weights[inside] = 0
        weights[np.ix_(inside, own)] = (1 - np.abs(rank[:, None] - np.arange(len(own)))).clip(0)
    return weights
