"""`estimate`, the recommended answer."""

from dataclasses import dataclass
from typing import Any

from torchid.dimension.scales import Gride, Scales
from torchid.inputs import ArrayLike, Device
from torchid.sampling import Seed

ESTIMATE_K = 128


@dataclass(frozen=True)
class Estimate:
    """The result of `estimate`."""

    dimension: Any
    interval: Any
    scales: Scales
    notes: list[str]
    method: str
    plateau: bool
    n_points: Any
    n_duplicates: Any

    def plot(self, ax: Any = None) -> Any:
        """Draw the dimension against the scale, and return the Axes."""
        from torchid.plot.dimension import plot_scales

        return plot_scales(self, ax)


def estimate(
    X: ArrayLike,
    *,
    metric: str = "euclidean",
    period: Any = None,
    max_queries: int = 1024,
    device: Device = None,
    random_state: Seed = 0,
) -> Estimate:
    """The intrinsic dimension of ``X``."""
    fit = Gride(
        metric=metric, period=period, max_queries=max_queries, device=device, random_state=random_state
    )
    fit.fit(X)
    notes = [f"{int(fit.n_duplicates_)} duplicate rows were merged."] if fit.n_duplicates_ else []
    return Estimate(
        fit.dimension_, fit.interval_, fit.scales_, notes, "ratios", True, fit.n_points_, fit.n_duplicates_
    )
