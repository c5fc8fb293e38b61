"""The estimators that also give a curve over scales: Gride and decimation."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from sklearn.utils.validation import check_is_fitted

from torchid.dimension.base import NeighborEstimator
from torchid.dimension.scales import Scales, decimation_scales, doubling_ranks, gride_scales
from torchid.dimension.ties import check_ties
from torchid.distributed import Group
from torchid.inputs import check_count
from torchid.neighbors import Neighborhood


@dataclass(eq=False, repr=False)
class _ScaleEstimator(NeighborEstimator):
    scales_: Scales = field(init=False)

    _saved = "interval_ scales_"

    def plot(self, ax: Any = None) -> Any:
        """Draw the dimension against the scale, and return the Axes."""
        check_is_fitted(self)
        return self.scales_.plot(ax)


@dataclass(eq=False, repr=False)
class Gride(_ScaleEstimator):
    """The likeliest dimension given ``r_n2 / r_n1`` (Denti et al., 2022), and its curve over scales.

    scikit-dimension drops ties and ratios far above the median, which biases the estimate upward in one or
    two dimensions. All are kept here; the answers are equal wherever it drops none.

    Args:
        n1, n2: the ranks behind ``dimension_``; ``n2`` defaults to ``2 * n1``. Higher ranks see past noise.
        max_rank: ``scales_`` holds the ranks (1, 2), (2, 4), ... up to this one, capped at the number of
            other points. ``max_rank=2`` saves the wider search.
        confidence: the level of ``interval_`` and of ``scales_.intervals``.

    See `NeighborEstimator` for the other settings and attributes.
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
        check_ties("Gride", neighborhood.distances[..., n1 - 1 : n2], neighborhood.valid, group)
        ladder = [
            (rank // 2, rank) for rank in doubling_ranks(min(self.max_rank, neighborhood.distances.shape[-1]))
        ]
        pairs = list(dict.fromkeys([*ladder, (n1, n2)]))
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
        # A rung whose two distances are tied at every point has no estimate.
        rungs = dimensions[..., : len(ladder)].isfinite().reshape(-1, len(ladder)).all(0).nonzero()[:, 0]
        scales = Scales(
            outer[rungs], every.radii[..., rungs], dimensions[..., rungs], intervals[..., rungs, :]
        )
        return {"dimension": dimensions[..., chosen], "interval": intervals[..., chosen, :], "scales": scales}


@dataclass(eq=False, repr=False)
class Decimation(_ScaleEstimator):
    """TWO-NN on the data thinned by factors of 1, 2, 4, ..., ``max_factor`` (Facco et al., 2017).

    DADApy draws subsamples and searches each. Here `decimation_scales` averages over all subsamples exactly,
    from one search of ``4 * max_factor`` neighbours. ``scales_`` holds the curve; ``dimension_`` and
    ``interval_`` are those of the full data.
    """

    max_factor: int = 16
    _: KW_ONLY
    confidence: float = 0.95

    def _ranks(self) -> tuple[int, int]:
        return 4 * check_count(self.max_factor, "max_factor"), 2

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        check_ties("Decimation", neighborhood.distances[..., :2], neighborhood.valid, group)
        largest = min(self.max_factor, neighborhood.distances.shape[-1] // 2)
        factors = neighborhood.indices.new_tensor([1, *doubling_ranks(largest)])
        scales = decimation_scales(
            neighborhood.distances, factors, neighborhood.valid, neighborhood.n_points, self.confidence, group
        )
        return {
            "dimension": scales.dimensions[..., 0],
            "interval": scales.intervals[..., 0, :],
            "scales": scales,
        }
