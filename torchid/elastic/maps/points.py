"""`PrincipalPoints`: the elastic solver with no springs."""

import math
from typing import Any

import numpy as np
import torch
from sklearn.base import ClusterMixin
from torch import Tensor

from torchid.elastic.assignment import closeness, dual
from torchid.elastic.base import ElasticEstimator
from torchid.elastic.checks import check_nodes
from torchid.elastic.data import Rows, ScaledData
from torchid.elastic.energy import make_springs
from torchid.elastic.fitting import Problem
from torchid.elastic.locator import Locator
from torchid.elastic.summary import Sketch, least_cells
from torchid.elastic.trimming import inlier_radius
from torchid.inputs import ArrayLike, Device, Output, check_count

_CELLS_PER_NODE = 6
_TRIALS = 32


class PrincipalPoints(ClusterMixin, ElasticEstimator):
    """k-means with weights, missing values and trimming, from a start that is not random.

    Parameters
    ----------
    n_nodes : int, default=8
        The number of centres.
    trimming_radius : float or "auto", optional
        Points farther than this from every centre pull on none. ``"auto"`` picks one.
    init : array-like of shape (nodes, features), optional
        Starting positions.
    tol : float, default=1e-4
        A stage ends when a step lowers the energy by less than this share of it.
    max_iter : int, default=300
        The most steps of a stage.
    device : str or torch.device, optional
        Where to compute; by default where the data are.
    progress : bool, optional
        Whether to show a progress bar; by default on a terminal, for long fits.

    Attributes
    ----------
    labels_ : array of shape (points,)
        What `predict` gives for the fitted rows.

    Examples
    --------
    >>> import torchid
    >>> points = torchid.PrincipalPoints(2).fit([[0.0], [1.0], [10.0], [11.0]])
    >>> sorted(points.nodes_[:, 0].round(3).tolist())
    [0.5, 10.5]
    """

    _saved = "labels_"

    def __init__(
        self,
        n_nodes: int = 8,
        *,
        trimming_radius: float | str | None = None,
        init: ArrayLike | None = None,
        tol: float = 1e-4,
        max_iter: int = 300,
        drop_far_rows: bool = True,
        device: Device = None,
        progress: bool | None = None,
    ) -> None:
        self.n_nodes = n_nodes
        self.trimming_radius = trimming_radius
        self.init = init
        self.tol = tol
        self.max_iter = max_iter
        self.drop_far_rows = drop_far_rows
        self.device = device
        self.progress = progress

    def _starts_in_span(self) -> bool:
        return self.init is None

    def _fit(self, cloud: ScaledData, output: Output) -> None:
        size, edges = check_count(self.n_nodes, "n_nodes"), np.zeros((0, 2), dtype=np.int64)
        if cloud.n_points < size:
            raise ValueError(f"n_nodes={size} is more than the {cloud.n_points} rows of X.")
        sketch = Sketch(cloud, max(least_cells(self._trims()), _CELLS_PER_NODE * size), self.init is None)
        cells = sketch.cells
        if cells.n_rows < size:
            raise ValueError(
                f"n_nodes={size} is more than the {cells.n_rows} distinct rows of X. Beside a far-out row "
                'the others can look alike: remove it, or set trimming_radius="auto".'
            )
        radius, springs = self._radius(cloud, cells), make_springs(edges, edges, 0.0, 0.0)

        def start(reach: float) -> Tensor:
            if self.init is not None:
                return cloud.encode(check_nodes(self.init, "init", cloud.n_features, size))
            problem = Problem(cells, springs, size, reach)
            return problem.relax(_spread_out(cells, size, reach), self.tol, self.max_iter).nodes

        if self.trimming_radius == "auto":
            radius = max(radius, inlier_radius(cells, start(radius)))
        nodes = sketch.leave(start(radius))
        fit = Problem(cloud, springs, size, radius).relax(nodes, self.tol, self.max_iter, self.progress)
        self._keep(fit, cloud, radius, output)
        self.edges_, self.labels_ = output(torch.from_numpy(edges)), output(self._labels(cloud.points))

    def _labels(self, points: Tensor) -> Tensor:
        corners, _, squared = Locator(self._nodes(points), [])(points)
        return corners[:, 0].masked_fill(self._trimmed(squared), -1)

    def predict(self, X: ArrayLike) -> Any:
        """Each point's nearest centre; -1 if that is farther than the trimming radius.

        Parameters
        ----------
        X : array-like of shape (points, features)
            The data, with NaN for missing values.

        Returns
        -------
        array of shape (points,)
            Indices into ``nodes_``.
        """
        return Output.like(X)(self._labels(self._points(X)))


def _spread_out(cells: Rows, n_nodes: int, radius: float) -> Tensor:
    """Greedy k-means++ on the cells, whose trials are even quantiles of the error instead of random draws."""
    assert cells.weights is not None
    rows, weights, nodes = cells.take(slice(None)), cells.weights[:, 0], []
    cap = radius**2 if radius < math.inf else 4 * float(rows[:, cells.n_features].max())
    errors = torch.full_like(weights, cap)
    levels = rows.new_tensor((np.arange(_TRIALS) + 1 / math.e) / _TRIALS)
    # No centre removes the scatter within a cell. If it counted, cells would be drawn twice.
    scatter = (rows * dual(rows[:, : cells.n_features], cells.width)).sum(1).neg_().clamp_(min=0)
    for _ in range(n_nodes):
        held = ((errors - scatter).clamp(min=0) * weights).cpu().cumsum(0).to(rows.device)
        trials = rows[torch.searchsorted(held, levels * held[-1]), : cells.n_features]
        after = torch.minimum(errors, closeness(rows, trials).neg_().clamp_(min=0))
        best = (after @ weights).argmin()
        errors = after[best]
        nodes.append(trials[best])
    return torch.stack(nodes)
