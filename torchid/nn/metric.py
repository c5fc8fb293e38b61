"""The dimension of representations as a TorchMetrics metric."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from torchid.dimension import TwoNN
from torchid.inputs import as_mask
from torchid.nn.accumulator import DimensionAccumulator


class DimensionMetric(Metric):
    """A `DimensionAccumulator` as a ``torchmetrics.Metric``, whose value is the dimension as a tensor.

    It needs the ``torchmetrics`` extra. It logs with Lightning, joins a ``MetricCollection``, and is
    synchronised over ranks as any metric is. Calling it also estimates the batch alone; `update` does not.

    Parameters
    ----------
    estimator : estimator or callable, optional
        As for `torchid.probe`; by default `torchid.TwoNN`.
    metric : str, default="euclidean"
        As in `torchid.knn`.
    max_points : int, default=10000
        The most rows to estimate from.
    random_state : int, default=0
        Seeds the choice of the rows. It must be the same on all ranks.
    **settings
        Those of ``torchmetrics.Metric``.

    Examples
    --------
    >>> import torch, torchid
    >>> dimension = torchid.nn.DimensionMetric(torchid.MLE())
    >>> for batch in torch.randn(1000, 3).split(100):
    ...     dimension.update(batch)
    >>> dimension.compute().round()
    tensor(3.)
    """

    is_differentiable = False
    # Merging a batch's state into the total would never thin it.
    full_state_update = True
    points: Any

    def __init__(
        self,
        estimator: Any = None,
        *,
        metric: str = "euclidean",
        max_points: int = 10_000,
        random_state: int = 0,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self._sampler = DimensionAccumulator(
            max_points,
            estimator=TwoNN() if estimator is None else estimator,
            metric=metric,
            n_splits=0,
            random_state=random_state,
        )
        self.add_state("points", [], dist_reduce_fx="cat")

    def update(self, Z: Tensor, mask: Tensor | None = None) -> None:
        """Add a detached copy of some rows.

        Parameters
        ----------
        Z : Tensor of shape (..., features)
            The rows.
        mask : Tensor of shape (...), optional
            False on the rows to leave out.
        """
        if Z.ndim < 2:
            raise ValueError(f"Z must have shape (..., points, features); got {tuple(Z.shape)}.")
        rows = Z.detach().flatten(0, -2).clone() if mask is None else Z.detach()[as_mask(mask, Z)]
        self.points.append(rows)
        if sum(map(len, self.points)) > 2 * self._sampler.max_points:
            self.points = [self._sampled().points.to(rows)]
            self._sampler.reset()

    def compute(self) -> Tensor:
        """The dimension of the rows so far."""
        try:
            return torch.tensor(self._sampled().compute().dimension, device=self.device)
        finally:
            self._sampler.reset()

    def _sampled(self) -> DimensionAccumulator:
        # Synchronising joins the list into one tensor.
        for rows in [self.points] if isinstance(self.points, Tensor) else self.points:
            self._sampler.update(rows)
        return self._sampler
