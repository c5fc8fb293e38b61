"""Dimensions of single points: the estimators that average them, and any other estimator as a local one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Self

from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchid.dimension.base import DimensionEstimator, NeighborEstimator, ranks
from torchid.dimension.clusters import sizes_within_clusters
from torchid.dimension.patches import Patches
from torchid.dimension.ratios import masked_mean
from torchid.dimension.reference import Reference
from torchid.dimension.ties import TIE, check_ties
from torchid.distributed import Group
from torchid.inputs import ArrayLike, Output, check_points
from torchid.neighbors import Neighborhood, find_neighborhood
from torchid.numerics import inlier_mask


@dataclass(eq=False, repr=False)
class LocalEstimator(NeighborEstimator):
    """An estimator that reads a dimension from each point's ``k`` neighbours, and averages them.

    Attributes
    ----------
    dimension_pw_ : array of shape (..., points), or None
        Each input row's own dimension; None under ``max_queries``. A row whose distances are all tied takes
        the cloud's.
    reference_ : Reference or None
        The fitted rows, for `score_samples`; None after a fit to a batch.
    """

    k: int | None = None

    _saved = "dimension_pw_ reference_"
    reference_: Reference | None = field(init=False)
    n_points_: Any = field(init=False)
    n_duplicates_: Any = field(init=False)
    _least_k: ClassVar[int] = 2
    _minds_ties: ClassVar[bool] = True

    def _ranks(self) -> tuple[int, int]:
        return ranks(self.k, self._least_k)

    def _compared(self, distances: Tensor) -> Tensor:
        """The ranks of ``(..., k)`` distances among which ties would defeat the estimator."""
        return distances

    def _local(self, distances: Tensor, patches: Callable[[], Patches]) -> Tensor:
        """``(points,)`` dimensions, from ``(points, k)`` distances or from those neighbours' patches."""
        raise NotImplementedError

    def _within_clusters(self, distances: Tensor, patches: Callable[[], Patches]) -> Tensor:
        """`_local`; unless the user set ``k``, on the neighbours before each point's first gap."""
        sizes = sizes_within_clusters(distances) if self.k is None else None
        if sizes is None:
            return self._local(distances, patches)
        values, patches = distances.new_empty(len(sizes)), cache(patches)
        for size in sizes.unique().tolist():
            rows = (sizes == size).nonzero()[:, 0]
            values[rows] = self._local(distances[rows, :size], lambda: patches().some(rows, size))  # noqa: B023
        return values

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        if self._minds_ties:
            check_ties(type(self).__name__, self._compared(neighborhood.distances), neighborhood)
        values = self._within_clusters(
            neighborhood.distances.flatten(0, -2), lambda: Patches.of(neighborhood)
        )
        reference = Reference._of(neighborhood) if neighborhood.valid.ndim == 1 else None
        return self._pool(neighborhood, values.view(neighborhood.valid.shape), group) | {
            "reference_": reference
        }

    def _pool(self, neighborhood: Neighborhood, values: Tensor, group: Group) -> dict[str, Any]:
        """The fitted attributes, given the ``(..., queries)`` local dimensions."""
        return per_point(neighborhood, values, group)

    def score_samples(self, X: ArrayLike, *, process_group: Group = None) -> Any:
        """The local dimension of new rows, from their neighbours among the fitted ones.

        Rows that lie off the data, such as outliers and adversarial inputs, read high: from there all
        neighbours are about equally far. The value stops at 10,000. A fitted row gets its ``dimension_pw_``.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            The new rows; if precomputed, their distances to the fitted rows.
        process_group : torch.distributed.ProcessGroup, optional
            The group of the fit. Every rank calls this, with its own new rows.

        Returns
        -------
        array of shape (rows,)
            Their dimensions.

        Examples
        --------
        >>> import torchid
        >>> X = torchid.datasets.random_manifold(1001, 3, 30, random_state=0)
        >>> fitted = torchid.MLE().fit(X[1:])
        >>> (fitted.score_samples(X[:1]) < 5).item(), (fitted.score_samples(X[:1] + 1) > 30).item()
        (True, True)
        """
        check_is_fitted(self)
        if self.reference_ is None:
            raise ValueError(
                f"score_samples needs a {type(self).__name__} that holds the rows of one cloud; this one was "
                "fitted to a batch, or saved by torchid 0.1.0. Fit it again."
            )
        if process_group is None and self.reference_.points.shape[0] < self.n_points_ + self.n_duplicates_:
            raise ValueError("This fit holds one rank's rows: call score_samples with its process_group.")
        queries = check_points(X, group=process_group).detach()
        self._check_features(X, queries, reset=False)
        lengths, patches = self.reference_._query(queries, self.device, process_group)
        values = self._within_clusters(lengths, lambda: patches)
        return Output.like(X)(values.where((values >= 0) & (values < 1 / TIE), 1 / TIE))

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return super()._from_state({"reference_": None} | state)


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
        "dimension_": dimension,
        "dimension_pw_": neighborhood.per_input(values) if neighborhood.rows is None else None,
    }


def pointwise(estimator: DimensionEstimator, X: ArrayLike, k: int = 100) -> Any:
    """Fit a copy of any estimator to the neighbours of every point, many patches at a time.

    Parameters
    ----------
    estimator : estimator
        One of the dimension estimators. The neighbours are found with its metric.
    X : array-like of shape (..., points, features), or Neighbors
        The data.
    k : int, default=100
        The neighbours in a patch.

    Returns
    -------
    array of shape (..., points)
        Each row's local dimension.

    Examples
    --------
    >>> import torchid
    >>> X, _ = torchid.datasets.swiss_roll(500, random_state=0)
    >>> round(float(torchid.pointwise(torchid.TwoNN(), X, k=50).median()))
    2
    """
    local, settings = clone(estimator), estimator.get_params()
    search = {
        name: settings[name] for name in ("metric", "period", "device", "merge_repeats") if name in settings
    }
    if "merge_repeats" in settings:
        local.set_params(merge_repeats=False)  # The patches hold merged rows already.
    neighborhood = find_neighborhood(X, k, **search)
    # A fit works in chunks of its own, so many patches at once only spread its fixed cost.
    patches = Patches.of(neighborhood)
    size = k * (64 + (k if neighborhood.space.metric == "precomputed" else patches.width(k)))
    values = patches.map(lambda some: local.fit(some.data(some.members)).dimension_, size)
    return Output.like(X)(neighborhood.per_input(values.view(neighborhood.valid.shape)))
