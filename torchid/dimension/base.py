"""The shell that the dimension estimators share: one way in and one way out."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import torch
from sklearn.utils import Tags
from torch import Tensor

from torchid.base import Estimator
from torchid.dimension.batches import Measure, Results, as_clouds, like_sizes, measure_each, whole_batch
from torchid.dimension.ties import check_plausible, which_cloud
from torchid.distributed import Group
from torchid.inputs import ArrayLike, Device, Output, as_tensor, check_count
from torchid.neighbors import Neighborhood, Neighbors, TooFewPointsError, find_neighborhood
from torchid.readback import check_on_host, sharing_reads
from torchid.sampling import Seed, make_generator


class DimensionEstimator(Estimator):
    """An estimator whose ``fit`` sets ``dimension_``, which `_fit` does for all of them.

    Attributes
    ----------
    dimension_ : array of shape (...)
        The intrinsic dimension: a number, or one for each cloud of a batch. A cloud of a batch that has too
        few rows gets NaN, with a warning.
    """

    dimension_: Any

    _saved = "dimension_"
    # True where bad data do no harm until they are refused, so that the checks can wait for a read.
    _shares_reads: ClassVar[bool] = False

    def _measure(self, X: ArrayLike, **arguments: Any) -> Results:
        """The fitted attributes of one cloud or of a batch, as tensors by name."""
        raise NotImplementedError

    def _pad_above(self) -> float:
        """The number of rows above which a cloud gives the same results when it is padded and masked."""
        return math.inf

    def _fit(self, X: ArrayLike, group: Group = None, **per_row: ArrayLike | None) -> Self:
        """Fit one cloud, a batch, or a list of clouds. ``per_row`` arguments have a value for each row."""
        name, clouds = type(self).__name__, as_clouds(X)
        per_row = {key: values for key, values in per_row.items() if values is not None}
        measure = self._checked if group is None else partial(self._checked, group=group)
        if clouds is None:
            points, output = X.points if isinstance(X, Neighbors) else X, Output.like(X)
            results = self._measure_batch(measure, X, per_row)
        else:
            if group is not None:
                raise ValueError("With a process_group, X is this rank's rows of one cloud, not a list.")
            sizes = None if len({cloud.shape for cloud in clouds}) == 1 else list(map(len, clouds))
            batches = like_sizes(clouds, per_row, self._pad_above())
            points, output = clouds[0], Output.like(X[0])
            results = measure_each(name, measure, batches, (len(clouds),), sizes)
        self._check_features(X, points if hasattr(points, "shape") else as_tensor(points), reset=True)
        for key, value in results.items():
            results[key] = list(map(output, value)) if isinstance(value, list) else output(value)
        self.dimension_ = results.pop("dimension_")
        self.__dict__ |= results
        return self

    def _measure_batch(self, measure: Measure, X: ArrayLike, per_row: dict[str, Any]) -> Results:
        """All clouds at once; unless some are too short, or would lower the ``k`` of the others."""
        keys = self._mask_keys(as_tensor(per_row["mask"], "mask")) if "mask" in per_row else []
        if len(set(keys)) < 2 or isinstance(X, Neighbors):
            try:
                return measure(X, **per_row)
            except TooFewPointsError as error:
                if error.short.all() or isinstance(X, Neighbors):
                    raise
        points = as_tensor(X)
        batch = whole_batch(points, per_row)
        return measure_each(
            type(self).__name__, measure, batch.split(keys) or [batch], points.shape[:-2], None
        )

    def _mask_keys(self, mask: Tensor) -> list[int]:
        """For each cloud of a masked batch, a key that it shares with those that can be measured with it."""
        return []

    def _checked(self, X: ArrayLike, **arguments: Any) -> Results:
        """`_measure`, unless a dimension is no number."""

        def check(dimension: Tensor) -> None:
            if (failed := ~((dimension > 0) & (dimension < torch.inf))).any():
                raise ValueError(
                    f"{type(self).__name__} is undefined on these samples{which_cloud(failed)}: they are too "
                    "few, or too many of their distances are ties. Use torchid.estimate."
                )

        with sharing_reads() if self._shares_reads and "group" not in arguments else nullcontext():
            results = self._measure(X, **arguments)
            check_on_host(check, results["dimension_"])
        return results


@dataclass(eq=False, repr=False, kw_only=True)
class NeighborEstimator(DimensionEstimator):
    """An estimator on the shared neighbour search.

    Parameters
    ----------
    metric : str, default="euclidean"
        As in `torchid.knn`. With ``"precomputed"``, ``X`` holds distances.
    period : float or array-like of shape (features,), optional
        The sides of a periodic box.
    merge_repeats : bool, default=True
        Find the rows that are not independent (near-copies, repeated measurements, frames in time) and let
        one row stand for each group. ``False`` gives the paper's estimator on all the rows that differ.
    max_queries : int, optional
        Use only this many points, drawn at random, as centres. Their neighbours still come from all the data,
        so the scale is unchanged and the time is linear in the number of points.
    device : str or torch.device, optional
        Where to compute; by default, where the data is.
    random_state : int, generator or None, default=0
        Seeds the draw of the centres, and any other that the estimator makes.

    Attributes
    ----------
    n_points_ : array of shape (...)
        The number of distinct points.
    n_duplicates_ : array of shape (...)
        The number of rows that were merged into another.
    notes_ : list of str
        What was merged, and why.
    """

    metric: str = "euclidean"
    period: Any = None
    merge_repeats: bool = True
    max_queries: int | None = None
    device: Device = None
    random_state: Seed = 0

    _sums_over_ranks: ClassVar[bool] = True

    _saved = "n_points_ n_duplicates_ notes_"

    def _ranks(self) -> tuple[int, int]:
        """The number of neighbours wanted, and the fewest that will do."""
        raise NotImplementedError

    @property
    def n_neighbors_needed(self) -> int:
        """The ``k`` of a `torchid.knn` that serves this estimator without a further search."""
        return self._ranks()[0]

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        """The fitted attributes, by name."""
        raise NotImplementedError

    def fit(
        self,
        X: ArrayLike,
        y: None = None,
        *,
        mask: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        process_group: Group = None,
    ) -> Self:
        """Estimate the dimension.

        Parameters
        ----------
        X : array-like of shape (..., points, features), list of arrays, or Neighbors
            One cloud, a batch, a list of clouds of any sizes, or the result of `torchid.knn`.
        y : None
            Ignored.
        mask : array-like of shape (..., points), optional
            True for the rows that belong to each cloud.
        groups : array-like of shape (..., points), optional
            A label for each row, such as its subject or clip. Rows of one group are never each other's
            neighbours.
        process_group : torch.distributed.ProcessGroup, optional
            ``X`` then holds this rank's rows, and every rank gets the estimate for all.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_ranks(process_group)
        if process_group is not None and not self._sums_over_ranks:
            raise ValueError(
                f"{type(self).__name__} needs all the points in one process. With a process_group, use an "
                "estimator on distance ratios, such as TwoNN, MLE or Gride."
            )
        return self._fit(X, process_group, mask=mask, groups=groups)

    def _measure(self, X: ArrayLike, group: Group = None, **per_row: Any) -> Results:
        k, min_k = self._ranks()
        neighborhood = find_neighborhood(
            X,
            k,
            min_k=min_k,
            metric=self.metric,
            period=self.period,
            merge_repeats=self.merge_repeats,
            device=self.device,
            max_queries=self.max_queries,
            generator=None if self.max_queries is None else self._generator(),
            process_group=group,
            **per_row,
        )
        results = self._estimate(neighborhood, group)
        check_plausible(type(self).__name__, results["dimension_"], neighborhood)
        counts = {"n_points_": neighborhood.n_points, "n_duplicates_": neighborhood.n_duplicates}
        return results | counts | {"notes_": neighborhood.notes}

    def _pad_above(self) -> float:
        return math.inf if self.metric == "precomputed" else self._ranks()[0]

    def _mask_keys(self, mask: Tensor) -> list[int]:
        return mask.bool().sum(-1).clamp_max(self._ranks()[0] + 1).flatten().tolist()

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return super()._from_state({"notes_": []} | state)

    def _generator(self) -> torch.Generator:
        return make_generator(self.random_state, torch.device("cpu"))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.metric == "precomputed"
        return tags


def ranks(k: int | None, minimum: int = 2, name: str = "k") -> tuple[int, int]:
    """A validated ``k`` as the ranks wanted and needed. ``None`` is 100, or all the other points if fewer."""
    return (100, minimum) if k is None else (check_count(k, name, minimum),) * 2
