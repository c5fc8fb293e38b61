"""The dimension of integer data, from the volumes of balls on a lattice."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import torch
from sklearn.utils import Tags
from torch import Tensor

from torchid.dimension.base import DimensionEstimator
from torchid.dimension.batches import Results, check_enough_rows
from torchid.inputs import ArrayLike, Device, as_points, as_tensor, check_choice, check_count
from torchid.memory import chunks
from torchid.neighbors import Space
from torchid.numerics import median
from torchid.sampling import Seed, make_generator
from torchid.sparse import SparseRows

_RANK = 20
_PROBES = 256
_MAX_TERMS = 4096
_BISECTIONS = 36


def lattice_steps(columns: Tensor, rows: slice, start: int, space: Space) -> Tensor:
    """Steps from ``rows`` to the points from ``start`` on, for ``(batch, features, points)`` integers."""
    if space.metric == "precomputed":
        return columns[:, rows, start:]
    steps = columns.new_zeros(len(columns), rows.stop - rows.start, columns.shape[2] - start)
    for feature, column in enumerate(columns.unbind(1)):
        apart = (column[:, rows, None] - column[:, None, start:]).abs_()
        if space.period is not None and space.period[feature] < torch.iinfo(steps.dtype).max:
            side = int(space.period[feature])
            apart = torch.minimum(apart.remainder_(side), side - apart)
        steps += apart.clamp_max_(1) if space.metric == "hamming" else apart
    return steps


def log_lattice_volume(radius: Tensor, dimension: Tensor, n_terms: int) -> Tensor:
    """The log of the number of integer points within a Manhattan ``radius``, for any real ``dimension``.

    The number is ``sum_j C(d, j) C(d + r - j, r - j)``, of which the first ``n_terms + 1`` terms are taken.
    """
    j = torch.arange(n_terms, device=radius.device)
    r, d = radius[..., None], dimension[..., None]
    left = (r - j).clamp_min(0)
    terms = ((d - j) / (j + 1) * left / (d + left)).cumprod(-1)
    first = (dimension + radius + 1).lgamma() - (dimension + 1).lgamma() - (radius + 1).lgamma()
    return first + terms.sum(-1).log1p()


def lattice_dimension(radii: Tensor, counts: Tensor) -> Tensor:
    """The dimension at which two lattice balls' volumes are as their ``(..., 2)`` counts: ``(...)``."""
    target, n_terms = counts.to(radii).log().diff(), min(int(radii.max()), _MAX_TERMS)
    log_d, step = torch.full_like(target, 2.0), 8.0
    for _ in range(_BISECTIONS):
        step /= 2
        log_d += step * (target - log_lattice_volume(radii, log_d.exp(), n_terms).diff()).sign()
    return log_d.exp().where(target.isfinite() & (target > 0), torch.nan)[..., 0]


@dataclass(eq=False, repr=False)
class Lattice(DimensionEstimator):
    """The dimension of integer data, from counts in two Manhattan balls (Macocco et al., 2023).

    Repeated rows are kept: on a lattice they are neighbours at distance 0.

    Parameters
    ----------
    radius : int, optional
        The outer radius, in lattice steps. By default the median distance to the 20th neighbour, and at least
        2.
    inner_radius : int, optional
        By default half of ``radius``, rounded down.
    metric : {"manhattan", "hamming", "precomputed"}, default="manhattan"
        With ``"hamming"``, a step is a feature that differs.
    period : int or array-like of shape (features,), optional
        The sides of a periodic box.
    max_queries : int, default=4096
        Count the distances from at most this many points, drawn at random, to all.
    device : str or torch.device, optional
        Where to compute; by default, where the data is.
    random_state : int, generator or None, default=0
        Seeds that draw.

    Attributes
    ----------
    radii_ : array of shape (..., 2)
        The inner and the outer radius.

    Examples
    --------
    >>> import numpy as np, torchid
    >>> X = np.random.default_rng(0).integers(20, size=(1000, 3))
    >>> round(float(torchid.Lattice(period=20).fit(X).dimension_))
    3
    """

    radius: int | None = None
    inner_radius: int | None = None
    _: KW_ONLY
    metric: str = "manhattan"
    period: Any = None
    max_queries: int = 4096
    device: Device = None
    random_state: Seed = 0

    _saved = "radii_"

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Estimate the dimension.

        Parameters
        ----------
        X : array-like of shape (..., points, features), or list of arrays
            Whole numbers.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X)

    def _measure(self, X: ArrayLike, **unused: Any) -> Results:
        check_choice(self.metric, "metric", ("manhattan", "hamming", "precomputed"))
        if self.metric == "precomputed" and isinstance(as_tensor(X), SparseRows):
            raise ValueError(
                "Lattice counts all the pairs within a radius, which a neighbour graph does not hold."
            )
        points = as_points(X, device=self.device, batched=True)
        space = Space.checked(self.metric, self.period, points.shape[-1])
        columns = _integer_columns(points.view(-1, *points.shape[-2:]), space)
        n_clouds, _, n_points = columns.shape
        generator = make_generator(self.random_state, torch.device("cpu"))
        order = torch.randperm(n_points, generator=generator, device=generator.device)
        columns = columns[..., order][:, order] if self.metric == "precomputed" else columns[..., order]
        n_queries = min(check_count(self.max_queries, "max_queries"), n_points)
        row_bytes, device = 8 * columns.itemsize * n_clouds * n_points, points.device
        if self.radius is None:
            tiles = (
                lattice_steps(columns, rows, 0, space)
                for rows in chunks(min(_PROBES, n_points), row_bytes, device)
            )
            reach = torch.cat([tile.kthvalue(min(_RANK + 1, n_points)).values for tile in tiles], 1)
            outer = median(reach, 1)[:, 0].clamp_min(2).long()
        else:
            outer = torch.full((n_clouds,), check_count(self.radius, "radius"), device=device)
        inner = outer // 2
        if self.inner_radius is not None:
            inner.fill_(check_count(self.inner_radius, "inner_radius", 0))
        radii = torch.stack([inner, outer], 1)
        limits = radii.clamp_max(torch.iinfo(columns.dtype).max).to(columns.dtype)
        # Every query lies at distance 0 from itself.
        counts = torch.full_like(radii, -n_queries)
        for rows in chunks(n_queries, row_bytes, device):
            inside = lattice_steps(columns, rows, rows.start, space)[:, None] <= limits[..., None, None]
            # Later points stand for the pair in both orders; the rows themselves are already there twice.
            counts += 2 * inside.sum((2, 3), dtype=torch.int32) - inside[..., : inside.shape[2]].sum((2, 3))
        if not ((counts[:, 0] > 0) & (counts[:, 1] > counts[:, 0])).all():
            raise ValueError(
                "Lattice needs pairs of points within the inner radius and more within the outer; the radii "
                f"{radii.tolist()[:3]} hold {counts.tolist()[:3]}. Set radius and inner_radius."
            )
        dimension, batch = lattice_dimension(radii.double(), counts), points.shape[:-2]
        return {"dimension_": dimension.view(batch), "radii_": radii.view(*batch, 2)}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical, tags.input_tags.pairwise = True, self.metric == "precomputed"
        return tags


def _integer_columns(clouds: Tensor, space: Space) -> Tensor:
    """``(batch, features, points)``, in the narrowest integer type that holds every distance."""
    _, n_points, n_features = clouds.shape
    check_enough_rows("Lattice", torch.full(clouds.shape[:1], n_points, device="cpu"), 3)
    if space.metric == "precomputed" and (n_points != n_features or clouds.diagonal(0, 1, 2).any()):
        raise ValueError("A precomputed matrix must be square, with 0 on its diagonal.")
    shifted = clouds - clouds.amin(1, keepdim=True)
    longest = float(shifted.max()) * n_features
    if clouds.frac().any() or longest >= 2**53 or any(side % 1 > 0 for side in space.period or ()):
        raise ValueError(
            "Lattice needs whole numbers; divide the data by their step, or use torchid.estimate."
        )
    return shifted.mT.to(torch.int16 if longest < 2**14 else torch.int64).contiguous()
