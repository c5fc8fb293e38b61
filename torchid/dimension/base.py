"""The shell that the dimension estimators share: one way in and one way out."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from sklearn.utils import Tags
from torch import Tensor

from torchid.base import Estimator
from torchid.dimension.ties import which_cloud
from torchid.distributed import Group
from torchid.inputs import ArrayLike, Device, Output, check_count
from torchid.neighbors import Neighborhood, find_neighborhood
from torchid.sampling import Seed, make_generator


class DimensionEstimator(Estimator):
    """An estimator whose ``fit`` sets ``dimension_``, which `_publish` does for all of them.

    Attributes
    ----------
    dimension_ : array of shape (...)
        The intrinsic dimension: a number, or one for each cloud of a batch.
    """

    dimension_: Any

    _saved = "dimension_"

    def _publish(self, X: ArrayLike, points: Tensor, results: dict[str, Any]) -> Self:
        """Set ``results`` as fitted attributes in the kind of ``X``, unless the dimension is no number."""
        failed = ~((results["dimension_"] > 0) & (results["dimension_"] < torch.inf))
        if failed.any():
            raise ValueError(
                f"{type(self).__name__} is undefined on these {points.shape[-2]} sample(s)"
                f"{which_cloud(failed)}: they are too few, or too many of their distances are ties. "
                "Use torchid.estimate."
            )
        self._check_features(X, points, reset=True)
        results = Output.like(X)(results)
        self.dimension_ = results.pop("dimension_")
        self.__dict__ |= results
        return self


@dataclass(eq=False, repr=False, kw_only=True)
class NeighborEstimator(DimensionEstimator):
    """An estimator on the shared neighbour search.

    Parameters
    ----------
    metric : str, default="euclidean"
        As in `torchid.knn`. With ``"precomputed"``, ``X`` holds distances.
    period : float or array-like of shape (features,), optional
        The sides of a periodic box.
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
    """

    metric: str = "euclidean"
    period: Any = None
    max_queries: int | None = None
    device: Device = None
    random_state: Seed = 0

    _sums_over_ranks: ClassVar[bool] = True

    _saved = "n_points_ n_duplicates_"

    def _ranks(self) -> tuple[int, int]:
        """The number of neighbours wanted, and the fewest that will do."""
        raise NotImplementedError

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        """The fitted attributes, by name."""
        raise NotImplementedError

    def fit(
        self, X: ArrayLike, y: None = None, *, mask: ArrayLike | None = None, process_group: Group = None
    ) -> Self:
        """Estimate the dimension.

        Parameters
        ----------
        X : array-like of shape (..., points, features), or Neighbors
            One cloud, a batch of them, or the result of `torchid.knn`.
        y : None
            Ignored.
        mask : array-like of shape (..., points), optional
            True for the rows that belong to each cloud.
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
        k, min_k = self._ranks()
        neighborhood = find_neighborhood(
            X,
            k,
            min_k=min_k,
            metric=self.metric,
            period=self.period,
            mask=mask,
            device=self.device,
            max_queries=self.max_queries,
            generator=None if self.max_queries is None else self._generator(),
            process_group=process_group,
        )
        counts = {"n_points_": neighborhood.n_points, "n_duplicates_": neighborhood.n_duplicates}
        return self._publish(X, neighborhood.source, self._estimate(neighborhood, process_group) | counts)

    def _generator(self) -> torch.Generator:
        return make_generator(self.random_state, torch.device("cpu"))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.metric == "precomputed"
        return tags


def ranks(k: int | None, minimum: int = 2, name: str = "k") -> tuple[int, int]:
    """A validated ``k`` as the ranks wanted and needed. ``None`` is 100, or all the other points if fewer."""
    return (100, minimum) if k is None else (check_count(k, name, minimum),) * 2
