"""Dimensions read from the eigenvalues of a covariance matrix: of all the data, or of each neighbourhood."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from torchid.dimension.base import DimensionEstimator
from torchid.dimension.batches import Results, check_enough_rows
from torchid.dimension.local import LocalEstimator
from torchid.dimension.patches import Patches
from torchid.inputs import ArrayLike, Device, check_choice, check_number
from torchid.neighbors import Neighbors, count_points, open_cloud
from torchid.numerics import covariance_spectrum, full_float32

RULES = ("fukunaga_olsen", "variance", "max_gap", "kaiser", "broken_stick", "fan", "participation_ratio")
# Eigenvalues this far below the largest are rounding error of float32 data.
_ROUNDING = 1e-12
# The papers' own constants.
_THRESHOLDS = {"fukunaga_olsen": 0.05, "variance": 0.95, "fan": 0.8}
_FAN_SIGNAL, _FAN_GAP = 0.95, 10


def _leading(holds: Tensor) -> Tensor:
    """How many of the first entries hold."""
    return holds.cumprod(-1).sum(-1)


def spectrum_dimension(
    spectrum: Tensor, rule: str = "fukunaga_olsen", threshold: float | None = None
) -> Tensor:
    """The dimension that a rule (see `PCA`) reads from eigenvalues, largest first: ``(..., n) -> (...)``."""
    shares = spectrum.clamp_min(_ROUNDING * spectrum[..., :1])
    shares = shares / shares.sum(-1, keepdim=True)
    n, threshold = shares.shape[-1], threshold or _THRESHOLDS.get(rule, 0.0)
    if rule == "participation_ratio":
        return 1 / shares.square().sum(-1)
    if rule == "fukunaga_olsen":
        count = (shares > threshold * shares[..., :1]).sum(-1)
    elif rule == "variance":
        count = 1 + (shares.cumsum(-1)[..., :-1] < threshold).sum(-1)
    elif rule == "max_gap":
        count = (shares.roll(1, -1) / shares).argmax(-1)
    elif rule == "kaiser":
        count = (shares > 1 / n).sum(-1)
    elif rule == "broken_stick":
        pieces = (1 / torch.arange(n, 0, -1, dtype=shares.dtype, device=shares.device)).cumsum(0).flip(0) / n
        count = _leading(shares >= pieces)
    else:
        tail = shares.cumsum(-1) > _FAN_SIGNAL
        signal = shares - (shares * tail).sum(-1, keepdim=True) / tail.sum(-1, keepdim=True)
        enough = signal.cumsum(-1) / signal.sum(-1, keepdim=True) > threshold
        count = 1 + _leading(~(enough[..., :-1] | (signal[..., :-1] / signal[..., 1:] > _FAN_GAP)))
    return count.clamp_min(1).to(shares.dtype).masked_fill(shares[..., 0].isnan(), torch.nan)


def _check_rule(rule: str, threshold: float | None) -> None:
    check_choice(rule, "rule", RULES)
    if threshold is not None:
        check_number(threshold, "threshold", 0, 1)


@dataclass(eq=False, repr=False)
class _SpectrumEstimator(DimensionEstimator):
    """An estimator on the principal variances of all the rows.

    Parameters
    ----------
    device : str or torch.device, optional
        Where to compute; by default, where the data is.

    Attributes
    ----------
    explained_variance_ : array of shape (..., min(points, features))
        The principal variances, largest first.
    """

    device: Device = field(default=None, kw_only=True)

    _saved = "explained_variance_"

    def _rule(self) -> tuple[str, float | None]:
        return "participation_ratio", None

    def fit(self, X: ArrayLike, y: None = None, *, mask: ArrayLike | None = None) -> Self:
        """Estimate the dimension.

        Parameters
        ----------
        X : array-like of shape (..., points, features), list of arrays, or Neighbors
            One cloud, a batch, a list of clouds of any sizes, or the result of `torchid.knn`.
        y : None
            Ignored.
        mask : array-like of shape (..., points), optional
            True for the rows that belong to each cloud.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, mask=mask)

    def _measure(self, X: ArrayLike, **per_row: Any) -> Results:
        (rule, threshold), mask = self._rule(), per_row.get("mask")
        if isinstance(X, Neighbors) and X.metric == "precomputed":
            raise ValueError(
                f"{type(self).__name__} needs the points, but these Neighbors hold only distances."
            )
        data, mask = (X.points, X.mask if mask is None else mask) if isinstance(X, Neighbors) else (X, mask)
        points, cloud = open_cloud(data, "euclidean", None, mask, self.device, "auto", None)
        check_enough_rows(type(self).__name__, count_points(cloud), 2)
        # On the CPU float32 halves the time. Of the rules only "max_gap" reads the eigenvalues that it blurs.
        plain = cloud.device.type == "cpu" and full_float32() and cloud.mask is None
        dtype = cloud.dtype if plain and rule != "max_gap" else torch.float64
        spectrum = covariance_spectrum(cloud.points, cloud.mask, cloud.device, dtype)
        spectrum = spectrum.view(*points.shape[:-2], -1)
        dimension = spectrum_dimension(spectrum, rule, threshold)
        return {"dimension_": dimension, "explained_variance_": spectrum.clamp_min(0)}


@dataclass(eq=False, repr=False)
class PCA(_SpectrumEstimator):
    """The dimension of the linear subspace that holds the data. Repeated rows count as weights.

    Where a rule keeps no component scikit-dimension answers 0, and this answers 1.

    Parameters
    ----------
    rule : str, default="fukunaga_olsen"
        ``"fukunaga_olsen"`` counts the eigenvalues above ``threshold`` times the largest; ``"variance"``
        those needed for the share ``threshold`` of the variance; ``"max_gap"`` those before the largest ratio
        of two in a row; ``"kaiser"`` those above the mean; ``"broken_stick"`` the leading ones that exceed a
        randomly broken stick's pieces; ``"fan"`` subtracts the noise level and stops at a tenfold gap or at
        the share ``threshold``; ``"participation_ratio"`` is ``sum(v)^2 / sum(v^2)``.
    threshold : float, optional
        By default 0.05 for ``"fukunaga_olsen"``, 0.95 for ``"variance"`` and 0.8 for ``"fan"``.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.PCA().fit(X).dimension_))
    3
    """

    rule: str = "fukunaga_olsen"
    _: KW_ONLY
    threshold: float | None = None

    def _rule(self) -> tuple[str, float | None]:
        _check_rule(self.rule, self.threshold)
        return self.rule, self.threshold


class ParticipationRatio(_SpectrumEstimator):
    """``sum(v)^2 / sum(v^2)`` over the principal variances ``v``: how many directions share the variance.

    Examples
    --------
    >>> import torchid
    >>> round(float(torchid.ParticipationRatio().fit([[1, 0], [-1, 0], [0, 2], [0, -2]]).dimension_), 2)
    1.47
    """


@dataclass(eq=False, repr=False)
class LocalPCA(LocalEstimator):
    """The mean over the points of `PCA` on each one's neighbours.

    Parameters
    ----------
    k : int, optional
        The neighbours in a patch. By default up to 100, within the point's own cluster.
    rule : str, default="fukunaga_olsen"
        As in `PCA`.
    threshold : float, optional
        As in `PCA`.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.LocalPCA().fit(X).dimension_))
    3
    """

    rule: str = "fukunaga_olsen"
    _: KW_ONLY
    threshold: float | None = None

    _sums_over_ranks = _minds_ties = False

    def _local(self, distances: Tensor, patches: Callable[[], Patches]) -> Tensor:
        _check_rule(self.rule, self.threshold)
        return patches().map(lambda some: spectrum_dimension(some.spectrum(), self.rule, self.threshold))
