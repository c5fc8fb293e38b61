"""Any estimator as a local one."""

from typing import Any

from sklearn.base import clone

from torchid.dimension.base import DimensionEstimator
from torchid.dimension.patches import map_patches
from torchid.inputs import ArrayLike, Output
from torchid.neighbors import find_neighborhood


def pointwise(estimator: DimensionEstimator, X: ArrayLike, k: int = 100) -> Any:
    """Fit a copy of ``estimator`` to the ``k`` neighbours of every point, many patches at a time.

    ``(..., points, features) -> (..., points)``. The neighbours are found with the estimator's metric.
    """
    local, settings = clone(estimator), estimator.get_params()
    neighborhood = find_neighborhood(
        X, k, **{name: settings[name] for name in ("metric", "period", "device") if name in settings}
    )
    # A fit works in chunks of its own, so many patches at once only spread its fixed cost.
    size = k * (64 + (k if neighborhood.space.metric == "precomputed" else neighborhood.source.shape[-1]))
    values = map_patches(
        neighborhood, lambda patches: local.fit(patches.data(patches.members)).dimension_, size
    )
    return Output.like(X)(neighborhood.per_input(values))
