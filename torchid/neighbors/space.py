"""Metrics: how far apart two points are, computed from their coordinate differences."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchid.inputs import ArrayLike, as_tensor, check_choice, float_type
from torchid.memory import chunks, empty_like
from torchid.neighbors.differences import euclidean32, gathered
from torchid.sparse import SparseRows
from torchid.state import Storable

METRICS = ("euclidean", "cosine", "manhattan", "hamming", "precomputed")
# Lengths that should tie, but came by different roundings, differ by far fewer units in the last place.
_TIED_ULPS = 2**20
# From this many outputs of one call, ROCm's cdist is wrong or fails.
_MOST_PAIRS = 2**24 - 1


@dataclass(frozen=True)
class Space(Storable):
    """A metric, with the side lengths of its periodic box if it has one (inf along an open axis).

    Lengths are what the search ranks and the estimators divide. They equal the metric's distances, except
    that cosine's are chords of the unit sphere: 1 - cos is half a squared length, and would halve every
    dimension.

    Attributes
    ----------
    metric : str
        The name of the metric.
    period : tuple of float, or None
        The side of the box along each feature.

    Examples
    --------
    >>> import torchid
    >>> torchid.knn([[0.1, 0.0], [0.9, 0.0]], k=1, period=1.0).space
    Space(metric='euclidean', period=(1.0, 1.0))
    """

    metric: str = "euclidean"
    period: tuple[float, ...] | None = None

    @classmethod
    def checked(cls, metric: str, period: ArrayLike | None, n_features: int) -> "Space":
        """The space of a user's settings.

        Parameters
        ----------
        metric : str
            The name of the metric.
        period : float, array-like or None
            One side of a periodic box, or one for each feature.
        n_features : int
            The width of the data.
        """
        check_choice(metric, "metric", METRICS)
        if period is None:
            return cls(metric)
        if metric not in ("euclidean", "manhattan"):
            raise ValueError(f"A period needs the euclidean or manhattan metric, not {metric!r}.")
        sides = as_tensor(period, "period").double().flatten()
        if len(sides) not in (1, n_features) or not bool((sides > 0).all()):
            raise ValueError(f"period must be one positive number or {n_features} of them; got {period!r}.")
        return cls(metric, tuple(sides.expand(n_features).tolist()))

    @property
    def order(self) -> int:
        """The p of the p-norm that measures a difference."""
        return {"manhattan": 1, "hamming": 0}.get(self.metric, 2)

    @property
    def is_flat(self) -> bool:
        """Whether lengths are the Euclidean distances of the prepared points."""
        return self.metric in ("euclidean", "cosine") and self.period is None

    def prepare(self, points: Tensor, device: torch.device) -> Tensor:
        """``(..., points, features)`` as `norm` needs them: floats on ``device``, of length 1 for cosine.

        Parameters
        ----------
        points : Tensor
            Rows of any dtype.
        device : torch.device
            Where to put them.
        """
        if isinstance(points, SparseRows) and self.metric == "precomputed":
            points = points.known_distances()
        points = points.to(device)
        if self.metric != "cosine":
            return points.to(float_type(points.dtype)).contiguous()
        if points.requires_grad:
            return _unit_length(points).contiguous()
        rows = points.flatten(0, -2)
        units = empty_like(rows, rows.shape, torch.float64)
        for part in chunks(len(rows), 16 * rows.shape[1], device):
            units[part] = _unit_length(rows[part])
        return units.view(points.shape)

    def sides(self, like: Tensor) -> Tensor:
        """The period as a float64 tensor beside ``like``.

        Parameters
        ----------
        like : Tensor
            Gives the device.
        """
        return torch.tensor(self.period, dtype=torch.float64, device=like.device)

    def norm(self, differences: Tensor) -> Tensor:
        """The float64 lengths of ``(..., features)`` differences, whose squares can't overflow there.

        Parameters
        ----------
        differences : Tensor
            Differences of prepared rows.
        """
        if self.period is not None:
            sides = self.sides(differences)
            gaps = differences.abs().fmod(sides)
            differences = torch.minimum(gaps, sides - gaps)
        lengths = torch.linalg.vector_norm(differences, self.order, dim=-1, dtype=torch.float64)
        return lengths / differences.shape[-1] if self.metric == "hamming" else lengths

    def lengths(self, queries: Tensor, points: Tensor, indices: Tensor) -> Tensor:
        """``(batch, queries, k)`` lengths from each prepared query to the points that its indices name.

        Parameters
        ----------
        queries, points : Tensor of shape (batch, rows, features)
            Prepared rows.
        indices : Tensor of shape (batch, queries, k)
            Rows of ``points``.
        """
        if self.metric == "precomputed":
            return queries.gather(-1, indices)
        n_clouds, n_points, _ = points.shape
        if n_clouds > 1:
            indices = indices + n_points * torch.arange(n_clouds, device=points.device)[:, None, None]
        starts, targets, ends = queries.flatten(0, 1), points.flatten(0, 1), indices.flatten(0, 1)
        if self.period is not None:
            # Across the seam a small length is the difference of large ones.
            starts = starts.double()
        plain = self == EUCLIDEAN and points.is_cpu and starts.dtype == points.dtype == torch.float32
        kernel = euclidean32 if plain and not (starts.requires_grad or points.requires_grad) else gathered
        lengths = kernel(self.norm, starts, targets, ends).view(indices.shape)
        if self.metric == "cosine" and not lengths.requires_grad:
            # Normalising blurs the last bits of equal angles, which should tie.
            round_last_bits(lengths)
        return lengths

    def pair_bytes(self, n_features: int) -> int:
        """The working memory that `all_lengths` takes for each pair.

        Parameters
        ----------
        n_features : int
            The width of the data.
        """
        return 8 if self.period is None else 32 * n_features

    def all_lengths(self, queries: Tensor, points: Tensor) -> Tensor:
        """``(batch, queries, points)`` lengths between all prepared queries and points, from differences.

        Parameters
        ----------
        queries, points : Tensor of shape (batch, rows, features)
            Prepared rows.
        """
        if self.metric == "precomputed":
            return queries
        if self.period is not None:
            return self.norm(queries[:, :, None].double() - points[:, None])
        lengths = _cdist(queries, points, self.order)
        return lengths / queries.shape[-1] if self.metric == "hamming" else lengths

    def to_distances(self, lengths: Tensor) -> Tensor:
        """The metric's own distances.

        Parameters
        ----------
        lengths : Tensor
            Lengths in this space.
        """
        return lengths.square() / 2 if self.metric == "cosine" else lengths

    def to_lengths(self, distances: Tensor) -> Tensor:
        """The inverse of `to_distances`.

        Parameters
        ----------
        distances : Tensor
            Distances as `knn` returns them.
        """
        return (2 * distances).sqrt() if self.metric == "cosine" else distances

    @property
    def unrolling_error(self) -> float:
        """The most that the float64 rounding of `unroll` lengthens a distance."""
        return 1e-14 * math.hypot(*(side for side in self.period or () if side < math.inf))

    def unroll(self, points: Tensor) -> Tensor:
        """Open coordinates whose Euclidean distances never exceed the box's, and match them when small.

        Each periodic axis becomes a circle, on which a chord is no longer than its arc.

        Parameters
        ----------
        points : Tensor of shape (..., features)
            Prepared rows.
        """
        if self.period is None:
            return points
        sides = self.sides(points)
        closed = sides.isfinite()
        radii = sides[closed] / (2 * math.pi)
        angles = points[..., closed].double().remainder(sides[closed]) / radii
        return torch.cat([radii * angles.cos(), radii * angles.sin(), points[..., ~closed]], -1)


EUCLIDEAN = Space()


def _unit_length(rows: Tensor) -> Tensor:
    """In float64, since float32's rounding would swamp small angles."""
    rows = rows.double()
    largest = rows.detach().abs().amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float64).tiny)
    return torch.nn.functional.normalize(rows / largest, dim=-1)


def round_last_bits(lengths: Tensor) -> Tensor:
    """Round float64 lengths, in place, to 32 bits of precision."""
    return lengths.view(torch.int64).add_(_TIED_ULPS // 2).bitwise_and_(-_TIED_ULPS).view(torch.float64)


def _cdist(queries: Tensor, points: Tensor, order: int) -> Tensor:
    if queries.shape[:-1].numel() * points.shape[-2] <= _MOST_PAIRS:
        return torch.cdist(queries, points, order, "donot_use_mm_for_euclid_dist")
    if queries.shape[-2] > points.shape[-2]:
        return torch.cat([_cdist(half, points, order) for half in queries.chunk(2, -2)], -2)
    return torch.cat([_cdist(queries, half, order) for half in points.chunk(2, -2)], -1)


def take_points(points: Tensor, rows: Tensor, space: Space) -> Tensor:
    """Some of one cloud's points, or the distances among them."""
    if space.metric != "precomputed":
        return points[rows]
    return points[rows][:, rows] if isinstance(points, SparseRows) else points[rows[:, None], rows]
