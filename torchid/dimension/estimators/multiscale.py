"""The estimators that also give a curve over scales: Gride and decimation."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchid.dimension.base import NeighborEstimator
from torchid.dimension.scales import Scales, decimation_scales, doubling_ranks, gride_scales
from torchid.dimension.ties import check_ties
from torchid.distributed import Group
from torchid.inputs import check_count
from torchid.neighbors import Neighborhood


@dataclass(eq=False, repr=False)
class _ScaleEstimator(NeighborEstimator):
    """An estimator with a curve over scales.

    Attributes
    ----------
    interval_ : array of shape (..., 2)
        The confidence interval of ``dimension_``. It covers sampling error, not bias.
    scales_ : Scales
        The dimension against the scale.
    """

    scales_: Scales = field(init=False)

    _saved = "interval_ scales_"

    def _mask_keys(self, mask: Tensor) -> list[int]:
        # The curves of a batch share their ranks, which its shortest cloud caps.
        return []

    def plot(self, ax: Any = None) -> Any:
        """Draw the dimension against the scale.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The Axes.
        """
        check_is_fitted(self)
        return self.scales_.plot(ax)


@dataclass(eq=False, repr=False)
class Gride(_ScaleEstimator):
    """The likeliest dimension given ``r_n2 / r_n1`` (Denti et al., 2022), and its curve over scales.

    scikit-dimension drops ties and ratios far above the median, which biases the estimate upward in one or
    two dimensions. All are kept here; the answers are equal wherever it drops none.

    Parameters
    ----------
    n1 : int, default=1
        The nearer rank behind ``dimension_``. Higher ranks see past noise.
    n2 : int, optional
        The farther one; by default ``2 * n1``.
    max_rank : int, default=64
        ``scales_`` holds the ranks (1, 2), (2, 4), ... up to this one, capped at the number of other points.
        ``max_rank=2`` saves the wider search.
    confidence : float, default=0.95
        The level of the intervals.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.Gride(4).fit(X).dimension_))
    3
    >>> torchid.Gride(max_rank=8).fit(X).scales_.ranks.tolist()
    [2, 4, 8]
    """

    n1: int = 1
    n2: int | None = None
    _: KW_ONLY
    max_rank: int = 64
    confidence: float = 0.95

    def _ranks(self) -> tuple[int, int]:
        n1 = check_count(self.n1, "n1")
        n2 = 2 * n1 if self.n2 is None else check_count(self.n2, "n2", n1 + 1)
        return max(n2, check_count(self.max_rank, "max_rank", 2)), n2

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        n1, n2 = self.n1, self._ranks()[1]
        check_ties("Gride", neighborhood.distances[..., n1 - 1 : n2], neighborhood)
        doubling = [
            (rank // 2, rank) for rank in doubling_ranks(min(self.max_rank, neighborhood.distances.shape[-1]))
        ]
        pairs = list(dict.fromkeys([*doubling, (n1, n2)]))
        inner, outer = neighborhood.indices.new_tensor(pairs).T
        every = gride_scales(
            neighborhood.distances,
            inner,
            outer,
            neighborhood.valid,
            neighborhood.n_points,
            self.confidence,
            group,
        )
        dimensions, intervals, chosen = every.dimensions, every.intervals, pairs.index((n1, n2))
        # A scale whose two distances are tied at every point has no estimate.
        defined = (
            dimensions[..., : len(doubling)].isfinite().reshape(-1, len(doubling)).all(0).nonzero()[:, 0]
        )
        scales = Scales(
            outer[defined], every.radii[..., defined], dimensions[..., defined], intervals[..., defined, :]
        )
        return {
            "dimension_": dimensions[..., chosen],
            "interval_": intervals[..., chosen, :],
            "scales_": scales,
        }


@dataclass(eq=False, repr=False)
class Decimation(_ScaleEstimator):
    """TWO-NN on the data thinned by factors of 1, 2, 4, ..., ``max_factor`` (Facco et al., 2017).

    DADApy draws subsamples and searches each. This averages over all subsamples exactly,
    from one search of ``4 * max_factor`` neighbours. ``scales_`` holds the curve; ``dimension_`` and
    ``interval_`` are those of the full data.

    Parameters
    ----------
    max_factor : int, default=16
        The strongest thinning.
    confidence : float, default=0.95
        The level of the intervals.

    Examples
    --------
    >>> import torchid
    >>> X = torchid.datasets.random_manifold(1000, 3, 10, curvature=0.3, random_state=0)
    >>> round(float(torchid.Decimation().fit(X).dimension_))
    3
    """

    max_factor: int = 16
    _: KW_ONLY
    confidence: float = 0.95

    def _ranks(self) -> tuple[int, int]:
        return 4 * check_count(self.max_factor, "max_factor"), 2

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("Decimation", neighborhood.distances[..., :2], neighborhood)
        largest = min(self.max_factor, neighborhood.distances.shape[-1] // 2)
        factors = neighborhood.indices.new_tensor([1, *doubling_ranks(largest)])
        scales = decimation_scales(
            neighborhood.distances, factors, neighborhood.valid, neighborhood.n_points, self.confidence, group
        )
        return {
            "dimension_": scales.dimensions[..., 0],
            "interval_": scales.intervals[..., 0, :],
            "scales_": scales,
        }
