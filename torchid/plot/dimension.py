"""Figures of the dimension estimators."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from sklearn.utils.validation import check_is_fitted

from torchid.dimension import Estimate, Scales
from torchid.dimension.ratios import ordered_ratios
from torchid.inputs import as_tensor
from torchid.plot.common import axes, to_numpy

_MAX_MARKERS = 2000
_TITLE_WIDTH = 60


def plot_line_fit(twonn: Any, ax: Any = None) -> Any:
    """Draw the ratios of a `torchid.TwoNN` against its line, which they follow where one Pareto law holds.

    Parameters
    ----------
    twonn : TwoNN
        Fitted to one cloud.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes.

    Examples
    --------
    >>> import torchid
    >>> from torchid.plot.dimension import plot_line_fit
    >>> plot_line_fit(torchid.TwoNN().fit(torchid.datasets.random_manifold(300))).get_title()
    'TWO-NN line fit'
    """
    check_is_fitted(twonn)
    if twonn.log_ratios_.ndim > 1:
        raise ValueError("The line fit is drawn for one cloud; this TwoNN was fitted to a batch.")
    log_mu = as_tensor(twonn.log_ratios_[twonn.valid_])
    x, y = (to_numpy(values)[:-1] for values in ordered_ratios(log_mu, discard=0)[:2])
    # Even steps in y thin the dense start of the curve and keep its whole tail.
    shown = np.unique(np.searchsorted(y, np.linspace(0, y[-1], _MAX_MARKERS)))
    kept = shown < int(len(log_mu) * (1 - twonn.discard_fraction_))
    dimension, (low, high) = float(twonn.dimension_), to_numpy(twonn.interval_)
    ax = axes(ax)
    ax.plot(x[shown[kept]], y[shown[kept]], ".", color="C0", markersize=4, label="ratios")
    if not kept.all():
        ax.plot(x[shown[~kept]], y[shown[~kept]], ".", color="0.7", markersize=4, label="set aside")
    label = f"d = {dimension:.2f} ({low:.2f} to {high:.2f})"
    ax.plot([0, y[-1] / dimension], [0, y[-1]], color="C1", linewidth=1.2, label=label)
    ax.set(xlabel=r"$\log \mu$", ylabel=r"$-\log(1 - F(\mu))$", title="TWO-NN line fit")
    ax.legend(loc="lower right")
    return ax


def plot_scales(fitted: Any, ax: Any = None) -> Any:
    """Draw the dimension against the scale.

    Noise raises the left end, and curvature and edges move the right; a plateau between is the dimension.

    Parameters
    ----------
    fitted : Estimate, Scales, Gride or Decimation
        What holds the curve.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes.

    Examples
    --------
    >>> import torchid
    >>> from torchid.plot.dimension import plot_scales
    >>> plot_scales(torchid.Gride().fit(torchid.datasets.random_manifold(300))).get_xlabel()
    'neighbourhood radius'
    """
    if not isinstance(fitted, Estimate | Scales):
        check_is_fitted(fitted, "scales_")
    scales = fitted.scales if isinstance(fitted, Estimate) else getattr(fitted, "scales_", fitted)
    ax = axes(ax)
    for curves in scales if isinstance(scales, list) else [scales]:
        table = np.concatenate(
            [
                to_numpy(curves.radii)[..., None],
                to_numpy(curves.dimensions)[..., None],
                to_numpy(curves.intervals),
            ],
            -1,
        )
        for radii, dimensions, low, high in table.reshape(-1, *table.shape[-2:]).mT:
            (line,) = ax.plot(radii, dimensions, "o-", markersize=4, label="distance ratios")
            ax.fill_between(radii, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set(xscale="log", xlabel="neighbourhood radius", ylabel="dimension", title="Dimension by scale")
    top = ax.get_ylim()[1]
    if isinstance(fitted, Estimate) and not isinstance(scales, list):
        top = max(top, _draw_answer(fitted, ax))
    ax.set_ylim(0, 1.05 * top)
    left, right = ax.get_xlim()
    if right < 100 * left:
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if right > 8 * left else range(1, 10)))
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        ax.xaxis.set_minor_formatter(NullFormatter())
    return ax


def _draw_answer(result: Estimate, ax: Any) -> float:
    """The answer, its interval, where it was read and why. Returns the height that they need."""
    dimension, (low, high) = float(result.dimension), to_numpy(result.interval)
    label = f"at least {low:.3g}" if result.lower_bound else f"{dimension:.3g} ({low:.3g} to {high:.3g})"
    # A lower bound's interval runs off the top.
    top = 1.3 * dimension if result.lower_bound else high
    ax.axhline(dimension, color="C1", label=f"estimate: {label}")
    ax.axhspan(low, min(high, 1e3 * top), color="C1", alpha=0.15, linewidth=0)
    ax.axvline(float(result.radius), color="0.5", linestyle=":", label="read here")
    ax.set_title(textwrap.fill(result.reason, _TITLE_WIDTH) or ax.get_title(), fontsize="medium")
    ax.legend()
    return top
