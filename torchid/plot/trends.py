"""The heat map of trends along lineages."""

from typing import Any

import numpy as np
import pandas as pd

from torchid.elastic.trajectories import Trends
from torchid.inputs import check_count
from torchid.plot.common import axes, literal

_GUTTER = 2  # empty columns between lineages
_MOST_NAMED = 80


def trend_heatmap(trends: Trends, features: Any = 40, ax: Any = None) -> Any:
    """A row for each feature's trend, from its lowest to its highest value, with the lineages side by side.

    Rows are ordered by the lineage and the time of their maximum.

    Parameters
    ----------
    trends : Trends
        What a graph's ``trends`` method returned.
    features : int or list, default=40
        How many of the features that change to show, or their names. If none changes, the figure says so.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.

    Examples
    --------
    >>> import torchid
    >>> from torchid.plot.trends import trend_heatmap
    >>> X = torchid.datasets.branching_tree(400, 5, 1, random_state=0)[0]
    >>> tree = torchid.PrincipalTree(12, branching_penalty=0.01).fit(X)
    >>> len(trend_heatmap(tree.trends(X, X, tree.leaves_[0]), 3).get_yticklabels())
    3
    """
    if isinstance(features, str) or np.ndim(features):
        wanted, known = pd.Index(np.atleast_1d(np.array(features, object))), pd.Index(trends.features)
        if len(unknown := wanted.difference(known, sort=False)):
            raise ValueError(f"The trends have no feature {unknown[0]!r}.")
        rows = np.flatnonzero(known.isin(wanted))
    else:
        rows = trends._ranking()[: check_count(features, "features")]
    ax = axes(ax, (8, 2 + 0.14 * min(len(rows), _MOST_NAMED)))
    if not len(rows):
        ax.text(0.5, 0.5, "No feature changes beyond chance.", ha="center", transform=ax.transAxes)
        ax.set_axis_off()
        return ax
    panels = [curves[np.isfinite(curves[:, 0])][:, rows].T for curves in trends.curves]
    image = np.hstack([np.pad(x, ((0, 0), (0, _GUTTER)), constant_values=np.nan) for x in panels])[
        :, :-_GUTTER
    ]
    image = image - np.nanmin(image, 1, keepdims=True)
    image /= np.nanmax(image, 1, keepdims=True).clip(1e-300)
    order = np.nanargmax(image, 1).argsort(kind="stable")
    drawn = ax.imshow(image[order], aspect="auto", interpolation="nearest", cmap="viridis", vmin=0, vmax=1)
    widths = np.array([panel.shape[1] + _GUTTER for panel in panels])
    ax.set_xticks(widths.cumsum() - (widths + _GUTTER + 1) / 2, map(literal, trends.lineages))
    named = order if len(rows) <= _MOST_NAMED else order[:0]
    ax.set_yticks(range(len(named)), map(literal, trends.features[rows[named]]), size=7)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.set_xlabel("pseudotime along each lineage \N{RIGHTWARDS ARROW}")
    ax.figure.colorbar(drawn, ax=ax, ticks=[0, 1], shrink=0.5).set_ticklabels(["lowest", "highest"])
    return ax
