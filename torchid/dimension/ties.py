"""Tied neighbour distances, which defeat the estimators that assume continuous data."""

from torch import Tensor

from torchid.dimension.ratios import masked_sum
from torchid.neighbors import Neighborhood
from torchid.readback import check_on_host

TIE = 1e-4
"""Distances this close, relatively, are tied: rounding to float32 separates a lattice's by less."""
MAX_TIED_SHARE = 0.2
# In a handful of points, chance alone ties a large share.
_FEW_TIES = 15
# On random samples no estimator reads twice too high, apart from a relative error of this over root n.
_MOST_BIAS, _CHANCE = 2, 8


class TiesError(ValueError):
    """Too many neighbour distances are equal for an estimator that assumes continuous data.

    Examples
    --------
    >>> import torchid
    >>> torchid.TwoNN().fit([[row, column] for row in range(9) for column in range(9)])
    Traceback (most recent call last):
    torchid.dimension.ties.TiesError: 100% of the neighbour distances that TwoNN compares are ties...
    """


def tied_share(distances: Tensor) -> Tensor:
    """The share of each point's steps from rank to rank that lie in a tie with its first or last distance.

    ``(..., points, k) -> (..., points)``. Ties between the two ends bias the ratio estimators little.
    """
    reach = distances[..., :-1] * (1 + TIE)
    with_last, with_first = reach >= distances[..., -1:], distances[..., 1:] <= reach[..., :1]
    return (with_last | with_first).mean(-1, dtype=distances.dtype)


def check_ties(name: str, distances: Tensor, neighborhood: Neighborhood) -> None:
    """Raise `TiesError` if ties among some ranks of the ``distances`` would bias an estimate."""

    def check(tied: Tensor, count: Tensor) -> None:
        defeated = tied > (0.75 * count).clamp_max(_FEW_TIES).maximum(MAX_TIED_SHARE * count)
        if defeated.any():
            raise TiesError(
                f"{float((tied / count)[defeated].max()):.0%} of the neighbour distances that {name} "
                f"compares are ties{which_cloud(defeated)}, as on a grid or in integer data. Use "
                "torchid.estimate, which copes with ties, or torchid.dimension.Lattice or BID for integer or "
                "binary data."
            )

    tied = masked_sum(tied_share(distances), neighborhood.mask, neighborhood.group)
    check_on_host(check, tied, neighborhood.n_queries)


def check_plausible(name: str, dimension: Tensor, neighborhood: Neighborhood) -> None:
    """Raise `TiesError` for a dimension far beyond the number of features, which only near-ties can give.

    Evenly spaced samples of a curve have two nearly equal distances everywhere, without any exact tie.
    """
    n_features = neighborhood.source.shape[-1]

    def check(dimension: Tensor, count: Tensor) -> None:
        beyond = dimension.isfinite() & (dimension > _MOST_BIAS * n_features * (1 + _CHANCE * count.rsqrt()))
        if beyond.any():
            raise TiesError(
                f"{name} would read {float(dimension[beyond].max()):,.0f} dimensions from {n_features} "
                f"feature(s){which_cloud(beyond)}: the neighbour distances are near-ties, as in evenly "
                "spaced samples. Use torchid.estimate, which copes with ties."
            )

    check_on_host(check, dimension, neighborhood.n_queries)


def which_cloud(failed: Tensor) -> str:
    """For a message: the first cloud of a batch that failed."""
    return f" in cloud {int(failed.flatten().byte().argmax())}" if failed.ndim else ""
