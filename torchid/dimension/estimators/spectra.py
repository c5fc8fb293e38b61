"""Dimensions read from the eigenvalues of a covariance matrix: of all the data, or of each neighbourhood."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from torchid.dimension.base import DimensionEstimator, NeighborEstimator, per_point, ranks
from torchid.dimension.clusters import within_clusters
from torchid.dimension.patches import Patches
from torchid.distributed import Group
from torchid.inputs import ArrayLike, Device, check_choice, check_number
from torchid.memory import check_memory, chunks
from torchid.neighbors import Neighborhood, Neighbors, open_cloud
from torchid.numerics import eigenvalues, full_float32, median

RULES = ("fukunaga_olsen", "variance", "max_gap", "kaiser", "broken_stick", "fan", "participation_ratio")
# Eigenvalues this far below the largest are rounding error of float32 data.
_ROUNDING = 1e-12


def _leading(holds: Tensor) -> Tensor:
    """How many of the first entries hold."""
    return holds.cumprod(-1).sum(-1)


def spectrum_dimension(
    spectrum: Tensor, rule: str = "fukunaga_olsen", threshold: float | None = None
) -> Tensor:
    """The dimension that a rule (see `PCA`) reads from eigenvalues, largest first: ``(..., n) -> (...)``."""
    shares = spectrum.clamp_min(_ROUNDING * spectrum[..., :1])
    shares = shares / shares.sum(-1, keepdim=True)
    n = shares.shape[-1]
    if rule == "participation_ratio":
        return 1 / shares.square().sum(-1)
    if rule == "fukunaga_olsen":
        count = (shares > (threshold or 0.05) * shares[..., :1]).sum(-1)
    elif rule == "variance":
        count = 1 + (shares.cumsum(-1)[..., :-1] < (threshold or 0.95)).sum(-1)
    elif rule == "max_gap":
        count = (shares.roll(1, -1) / shares).argmax(-1)
    elif rule == "kaiser":
        count = (shares > 1 / n).sum(-1)
    elif rule == "broken_stick":
        pieces = (1 / torch.arange(n, 0, -1, dtype=shares.dtype, device=shares.device)).cumsum(0).flip(0) / n
        count = _leading(shares >= pieces)
    else:
        tail = shares.cumsum(-1) > 0.95
        signal = shares - (shares * tail).sum(-1, keepdim=True) / tail.sum(-1, keepdim=True)
        enough = signal.cumsum(-1) / signal.sum(-1, keepdim=True) > (threshold or 0.8)
        count = 1 + _leading(~(enough[..., :-1] | (signal[..., :-1] / signal[..., 1:] > 10)))
    return count.clamp_min(1).to(shares.dtype).masked_fill(shares[..., 0].isnan(), torch.nan)


def covariance_spectrum(
    points: Tensor, mask: Tensor | None, device: torch.device, dtype: torch.dtype = torch.float64
) -> Tensor:
    """``(batch, min(points, features))`` principal variances of ``(batch, points, features)``.

    The products are taken in ``dtype``, unless the squares leave its range.
    """
    n_clouds, n_points, n_features = points.shape
    check_memory(24 * n_clouds * min(n_points, n_features) ** 2, "The covariance matrix", device)
    count = torch.tensor(n_points, device=device) if mask is None else mask.sum(1)[:, None, None]
    # Sums about a point amid the data don't cancel, however far the data or an outlier lie from the origin.
    if mask is None:
        origin = median(points[:, :: -(-n_points // 15)].to(device, dtype), 1)
    else:
        first = mask.byte().argmax(1).to(points.device)
        origin = points.take_along_dim(first[:, None, None], 1).to(device, dtype)

    def shifted(rows: slice, centre: Tensor) -> Tensor:
        part = points[:, rows].to(device, dtype) - centre
        return part if mask is None else part.mul_(mask[:, rows, None])

    if n_features > n_points:
        vectors = shifted(slice(None), origin + shifted(slice(None), origin).sum(1, keepdim=True) / count)
        scatter = vectors.new_zeros(n_clouds, n_points, n_points).baddbmm_(vectors, vectors.mT).double()
    else:
        scatter = origin.new_zeros(n_clouds, n_features, n_features, dtype=torch.float64)
        sums, product = torch.zeros_like(scatter[:, :1]), torch.zeros_like(scatter, dtype=dtype)
        # Only the lower triangle is read, so a block of the upper one is left out.
        half = n_features // 2 * (n_features >= 64)
        for rows in chunks(n_points, 2 * dtype.itemsize * n_clouds * n_features, device):
            part = shifted(rows, origin)
            sums += part.sum(1, keepdim=True)
            product[:, :half, :half].baddbmm_(part[..., :half].mT, part[..., :half], beta=0)
            product[:, half:].baddbmm_(part[..., half:].mT, part, beta=0)
            scatter += product
        scatter -= sums.mT * sums / count
    spread, limits = scatter.diagonal(0, 1, 2).sum(1), torch.finfo(dtype)
    if ((spread > n_points * limits.tiny / limits.eps) & (spread < limits.max)).all():
        return eigenvalues(scatter) / (count.view(-1, 1) - 1)
    if dtype != torch.float64:
        return covariance_spectrum(points, mask, device)
    raise ValueError(
        f"The variance of X, with n_samples={n_points}, is zero or beyond float64: its rows are all "
        "equal, or it needs rescaling."
    )


def _check_rule(rule: str, threshold: float | None) -> None:
    check_choice(rule, "rule", RULES)
    if threshold is not None:
        check_number(threshold, "threshold", 0, 1)


@dataclass(eq=False, repr=False)
class PCA(DimensionEstimator):
    """The dimension of the linear subspace that holds the data. Repeated rows count as weights.

    Where a rule keeps no component scikit-dimension answers 0, and this answers 1.

    Args:
        rule: ``"fukunaga_olsen"`` counts the eigenvalues above ``threshold`` (0.05) times the largest;
            ``"variance"`` those needed for the share ``threshold`` (0.95) of the variance; ``"max_gap"``
            those before the largest ratio of two in a row; ``"kaiser"`` those above the mean;
            ``"broken_stick"`` the leading ones that exceed a randomly broken stick's pieces; ``"fan"``
            subtracts the noise level and stops at a tenfold gap or at the share ``threshold`` (0.8);
            ``"participation_ratio"`` is ``sum(v)^2 / sum(v^2)``.

    Attributes:
        dimension_: ``(...)``, for ``X`` of shape ``(..., points, features)``.
        explained_variance_: ``(..., min(points, features))``.
    """

    rule: str = "fukunaga_olsen"
    _: KW_ONLY
    threshold: float | None = None
    device: Device = None

    _saved = "explained_variance_"

    def fit(self, X: ArrayLike, y: None = None, *, mask: ArrayLike | None = None) -> Self:
        """``mask``, of shape ``(..., points)``, is true for the rows that belong to each cloud."""
        _check_rule(self.rule, self.threshold)
        data, mask = (X.points, X.mask if mask is None else mask) if isinstance(X, Neighbors) else (X, mask)
        points, cloud = open_cloud(data, "euclidean", None, mask, self.device, "auto", None)
        # On the CPU float32 halves the time. Of the rules only "max_gap" reads the eigenvalues that it blurs.
        plain = cloud.device.type == "cpu" and full_float32() and cloud.mask is None
        dtype = cloud.dtype if plain and self.rule != "max_gap" else torch.float64
        spectrum = covariance_spectrum(cloud.points, cloud.mask, cloud.device, dtype)
        spectrum = spectrum.view(*points.shape[:-2], -1)
        dimension = spectrum_dimension(spectrum, self.rule, self.threshold)
        return self._publish(X, points, {"dimension": dimension, "explained_variance": spectrum.clamp_min(0)})


class ParticipationRatio(PCA):
    """``sum(v)^2 / sum(v^2)`` over the principal variances ``v``: how many directions share the variance."""

    def __init__(self, *, device: Device = None) -> None:
        self.device = device

    rule = "participation_ratio"


@dataclass(eq=False, repr=False)
class LocalPCA(NeighborEstimator):
    """`PCA` of each point's ``k`` neighbours as ``dimension_pw_``, and their mean.

    ``k=None`` takes up to 100 neighbours, within the point's own cluster.
    """

    k: int | None = None
    rule: str = "fukunaga_olsen"
    _: KW_ONLY
    threshold: float | None = None

    _sums_over_ranks = False

    _saved = "dimension_pw_"

    def _ranks(self) -> tuple[int, int]:
        _check_rule(self.rule, self.threshold)
        return ranks(self.k)

    def _estimate(self, neighborhood: Neighborhood, group: Group) -> dict[str, Any]:
        def measure(some: Patches) -> Tensor:
            return spectrum_dimension(some.spectrum(), self.rule, self.threshold)

        patches = Patches.of(neighborhood)
        values = within_clusters(neighborhood, self.k, lambda rows, k: patches.some(rows, k).map(measure))
        return per_point(neighborhood, values, group)
