"""The shell that the dimension estimators share: one way in and one way out."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from sklearn.utils import Tags
from torch import Tensor

from torchid.base import Estimator
from torchid.dimension.ratios import masked_mean
from torchid.dimension.ties import TIE, which_cloud
from torchid.distributed import Group
from torchid.inputs import ArrayLike, Device, Output, check_count
from torchid.neighbors import Neighborhood, find_neighborhood
from torchid.numerics import inlier_mask
from torchid.sampling import Seed, make_generator


class DimensionEstimator(Estimator):
    """An estimator whose ``fit`` sets ``dimension_``: a number, or one for each cloud of a batch."""

    dimension_: Any

    _saved = "dimension_"

    def _publish(self, X: ArrayLike, points: Tensor, results: dict[str, Any]) -> Self:
        """Set ``results`` as fitted attributes in the kind of ``X``, unless the dimension is no number."""
        failed = ~((results["dimension"] > 0) & (results["dimension"] < torch.inf))
        if failed.any():
            raise ValueError(
                f"{type(self).__name__} is undefined on these {points.shape[-2]} sample(s)"
                f"{which_cloud(failed)}: they are too few, or too many of their distances are ties. "
                "Use torchid.estimate."
            )
        self._check_features(X, points, reset=True)
        output = Output.like(X)
        for name, result in results.items():
            setattr(self, f"{name}_", output(result))
        return self


@dataclass(eq=False, repr=False, kw_only=True)
class NeighborEstimator(DimensionEstimator):
    """An estimator on the shared neighbour search. These settings are common to all of them.

    Args:
        metric: as in `torchid.knn`; with ``"precomputed"``, ``X`` is a distance matrix.
        period: the sides of a periodic box.
        max_queries: use only this many points, drawn at random, as centres. Their neighbours still come from
            all the data, so the scale is unchanged and the time is linear in the number of points.
        device: where to compute; by default, where the data is.
        random_state: seeds the draw of the queries, and any other that the estimator makes.

    Attributes:
        dimension_: ``(...)``, for ``X`` of shape ``(..., points, features)``.
        n_points_: the number of distinct points.
        n_duplicates_: the number of rows that were merged into another.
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
        """The fitted attributes, without their trailing underscores."""
        raise NotImplementedError

    def fit(
        self, X: ArrayLike, y: None = None, *, mask: ArrayLike | None = None, process_group: Group = None
    ) -> Self:
        """Estimate the dimension of ``(..., points, features)`` data, or of a `torchid.Neighbors`.

        ``mask``, of shape ``(..., points)``, is true for the rows that belong to each cloud. With a
        ``process_group``, ``X`` holds this rank's rows and every rank gets the estimate for all.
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
        counts = {"n_points": neighborhood.n_points, "n_duplicates": neighborhood.n_duplicates}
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


def per_point(
    neighborhood: Neighborhood, values: Tensor, group: Group, pooled: Tensor | None = None
) -> dict[str, Any]:
    """``dimension`` and ``dimension_pw`` from ``(..., queries)`` estimates, by default through their mean.

    A point whose distances are all tied has no finite estimate of its own, and takes the cloud's. If only a
    sample of the points was queried, ``dimension_pw`` is None.
    """
    usable = neighborhood.valid & (values > 0) & (values < 1 / TIE)
    # Seen from an outlier all its neighbours are equally far, so its own estimate has no bound.
    dimension = masked_mean(values, inlier_mask(values, usable, group), group) if pooled is None else pooled
    values = values.where(usable, dimension[..., None])
    return {
        "dimension": dimension,
        "dimension_pw": neighborhood.per_input(values) if neighborhood.rows is None else None,
    }
