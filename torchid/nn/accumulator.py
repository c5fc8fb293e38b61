"""The dimension of representations that arrive batch by batch, for logging during training."""

from typing import Any

import torch
from torch import Tensor

from torchid.dimension import estimate
from torchid.distributed import Group, gather_objects
from torchid.inputs import ArrayLike, as_mask, as_tensor, check_count, float_type
from torchid.memory import budget
from torchid.nn.profiles.estimators import Method
from torchid.nn.profiles.measuring import measure
from torchid.nn.profiles.profile import LayerDimension
from torchid.nn.profiles.reservoir import (
    NO_ROW,
    Reservoir,
    Sample,
    fingerprints,
    portable,
    row_cost,
    scramble,
)
from torchid.sampling import Seed


class DimensionAccumulator:
    """Keeps a random sample of at most ``max_points`` distinct rows, within the memory budget.

    The sample depends on the rows alone: not on their order, their batches or the ranks that saw them.

    Parameters
    ----------
    max_points : int, default=10000
        The most rows to keep.
    estimator : estimator, callable, or a list or dict of them, default=torchid.estimate
        As for `torchid.probe`. For a curve over training, pass one with a fixed scale, such as
        ``torchid.Gride(16, 32)``.
    metric, n_splits : optional
        As for `torchid.probe`.
    whiten : bool, default=False
        Also estimate after whitening.
    random_state : int, generator or None, default=0
        Seeds the choice of the rows.

    Examples
    --------
    >>> import torch, torchid
    >>> accumulator = torchid.nn.DimensionAccumulator()
    >>> for batch in torch.randn(1000, 3).split(100):
    ...     accumulator.update(batch)
    >>> round(accumulator.compute().dimension)
    3
    """

    def __init__(
        self,
        max_points: int = 10_000,
        *,
        estimator: Any = estimate,
        metric: str = "euclidean",
        n_splits: int = 10,
        whiten: bool = False,
        random_state: Seed = 0,
    ) -> None:
        self.max_points, self.whiten = check_count(max_points, "max_points", 3), whiten
        self._method = Method.checked(estimator, metric, n_splits, random_state)
        self.reset()

    def reset(self) -> None:
        """Forget every row."""
        self._reservoir, self._n_seen, self._precision = Reservoir(self.max_points), 0, 0.0

    def update(self, Z: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Add a detached copy of some rows.

        Parameters
        ----------
        Z : array of shape (..., features)
            The rows.
        mask : array of shape (...), optional
            False on the rows to leave out.
        """
        values = portable(as_tensor(Z, "Z").detach())
        if values.ndim < 2:
            raise ValueError(f"Z must have shape (..., points, features); got {tuple(values.shape)}.")
        real = values.new_ones(values.shape[:-1], dtype=torch.bool) if mask is None else as_mask(mask, values)
        points = values.flatten(0, -2).to(float_type(values.dtype), copy=True)
        keys = scramble(fingerprints(points) ^ self._method.seed).where(real.flatten(), NO_ROW)
        inputs = torch.arange(self._n_seen, self._n_seen + len(points), device=points.device)
        self._reservoir.capacity = min(self._reservoir.capacity, budget(points.device) // row_cost(points))
        self._reservoir.add(
            Sample(points, keys, inputs, torch.zeros_like(inputs), torch.full_like(inputs, -1))
        )
        self._n_seen += len(points)
        self._precision = torch.finfo(values.dtype if values.is_floating_point() else points.dtype).eps

    def compute(self, process_group: Group = None) -> LayerDimension:
        """The estimate so far, as a `LayerDimension`.

        Parameters
        ----------
        process_group : ProcessGroup, optional
            Every rank must call this, and gets the estimate for all ranks' rows.
        """
        own = self._reservoir.sample() if self._reservoir.parts else None
        sample, precision = own, self._precision
        if process_group is not None:
            sample, precision = self._from_all_ranks(own, process_group)
        if sample is None:
            raise ValueError("There is nothing to estimate: call update first.")
        results, failures = measure({"Z": sample}, self._method, {"Z": precision} if self.whiten else None)
        if failures:
            raise ValueError(failures["Z"])
        return results["Z"]

    @property
    def points(self) -> Tensor:
        """The ``(rows, features)`` sample of this process so far."""
        return self._reservoir.sample().points if self._reservoir.parts else torch.empty(0, 0)

    def _from_all_ranks(self, own: Sample | None, group: Group) -> tuple[Sample | None, float]:
        """Ranks agree on the last key of the sample first, so that only its rows travel."""
        keys: Tensor = torch.empty(0, dtype=torch.int64, device="cpu") if own is None else own.keys.cpu()
        every_key, capacities, precisions = zip(
            *gather_objects((keys, self._reservoir.capacity, self._precision), group), strict=True
        )
        merged = Reservoir(min(capacities))
        n_sent = int(torch.isin(keys, torch.cat(every_key).unique()[: merged.capacity]).sum())
        # Indexing copies the rows; a slice would be pickled with all of its storage.
        sent = own and own.take(torch.arange(n_sent, device=own.keys.device)).to("cpu")
        for part in filter(None, gather_objects(sent, group)):
            merged.add(part.to(own.keys.device) if own else part)
        return merged.sample() if merged.parts else None, max(precisions)
