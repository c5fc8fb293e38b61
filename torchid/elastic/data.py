"""The data of an elastic fit: centred, scaled to unit variance, and held or streamed as wide rows."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchid.distributed import Group, all_reduce_sum, raise_on_all_ranks
from torchid.elastic.assignment import add_by_owner, assign, dual, product, screening_type, widen
from torchid.memory import budget, chunks
from torchid.numerics import PrincipalComponents

_SPAN_ROWS = 2000
# Rows beyond this many RMS distances are far out if the rest have most of the weight and half the variance.
_FAR, _CORE_SHARE, _CORE_SCALE, _PEELS = 3.0, 0.8, 0.7, 8
_CENTRINGS = 4


class Rows:
    """Weighted wide rows in memory. ``weights`` of ``None`` are all 1."""

    group: Group = None
    fence = math.inf
    """The distance from the origin beyond which rows are far out."""

    def __init__(self, rows: Tensor, weights: Tensor | None, n_features: int) -> None:
        self.rows: Tensor | None = rows
        self.weights, self.n_features, self.device = weights, n_features, rows.device
        self.n_rows, self.width = rows.shape
        self.mass = 1.0 if weights is not None else float(len(rows))

    def take(self, part: slice | Tensor) -> Tensor:
        """Some of the wide rows."""
        assert self.rows is not None
        return self.rows[part]

    def blocks(self, n_nodes: int = 0) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Wide rows and their ``(rows, 1)`` weights, in chunks that leave room for scores against nodes."""
        for part in chunks(self.n_rows, 4 * n_nodes + 8 * self.width, self.device, least=min(n_nodes, 256)):
            yield self.take(part), None if self.weights is None else self.weights[part]

    def precision(self, n_nodes: int, resolution: float) -> torch.dtype:
        """The type in which to look for owners."""
        return torch.float64

    def sums(self, nodes: Tensor, radius: float = math.inf, dtype: torch.dtype = torch.float64) -> Tensor:
        """``(nodes + 1, width)``: each node's share of the mean wide row, then the trimmed points' share."""
        duals = dual(nodes, self.width).to(dtype)
        sums = nodes.new_zeros(len(nodes) + 1, self.width)
        for rows, weights in self.blocks(len(nodes)):
            owner = assign(product(duals, rows.to(dtype)), radius)[1]
            add_by_owner(sums, rows if weights is None else rows * weights, owner)
        return all_reduce_sum(sums, self.group) / self.mass


class ScaledData(Rows):
    """Validated points, with NaN for gaps, in a frame where their mean is 0 and their total variance is 1.

    Wide rows that fit the memory budget are made once. Otherwise ``points`` stay where they are, on disk or
    on the host, and each pass streams them. With ``span``, complete data of far more features than points are
    held as coordinates in their own span. Under a process group ``points`` are this rank's shard.

    With ``robust``, a few far-out rows that would set the frame and the principal axes are left out of both.
    """

    def __init__(
        self,
        points: Tensor,
        weights: Tensor | None = None,
        device: torch.device | None = None,
        group: Group = None,
        span: bool = False,
        robust: bool = False,
    ) -> None:
        self.points, self.device, self.group = points.detach(), device or points.device, group
        self.n_rows, self.n_features = points.shape
        self.weights = None if weights is None else weights.to(self.device, torch.float64)[:, None]
        self._set_frame(robust)
        self.rows = None
        self._span: PrincipalComponents | None = None
        wide = self.n_rows <= min(_SPAN_ROWS, self.n_features / 2)
        plain = group is None and not self.missing and self.fence == math.inf
        if span and wide and plain and 16 * points.numel() <= budget(self.device):
            self._span = PrincipalComponents.of(self.encode(self.points))
            self.rows, self.n_features = widen(self._span.scores(self._span.rank)), self._span.rank
        self.width = self.n_features * (1 + self.missing) + 2
        if self.rows is None and 8 * self.n_rows * self.width <= budget(self.device) // 2:
            rows = self.centre.new_empty(self.n_rows, self.width)
            for part in chunks(self.n_rows, 24 * self.width, self.device):
                rows[part] = self.take(part)
            self.rows = rows

    def _set_frame(self, robust: bool) -> None:
        self.n_points = int(all_reduce_sum(torch.tensor(self.n_rows, device=self.device), self.group))
        self.centre = torch.zeros(self.n_features, dtype=torch.float64, device=self.device)
        self.centre, self.scale, self.mass, observed = self._measure(math.inf)
        if not 0 < self.mass < math.inf:
            raise ValueError(f"sample_weight must have a finite sum above zero; it is {self.mass:g}.")
        if bool((unseen := observed <= 1e-12 * self.mass).any()):
            raise ValueError(f"X has no observed value in column {int(unseen.byte().argmax())}.")
        if not math.isfinite(self.scale):
            raise ValueError("The squared distances in X overflow float64: rescale it.")
        if not self.scale:
            raise ValueError(
                f"X has {self.n_points} sample(s) but only 1 distinct row, or distances whose squares "
                "underflow float64; at least 2 distinct rows are needed."
            )
        for _ in range(_PEELS if robust else 0):
            centre, scale, mass, _ = self._measure(_FAR * self.scale)
            if mass < _CORE_SHARE * self.mass or not 0 < scale < _CORE_SCALE * self.scale:
                break
            self.centre, self.scale, self.fence = centre, scale, _FAR * self.scale / scale

    def _measure(self, reach: float) -> tuple[Tensor, float, float, Tensor]:
        """The mean, RMS distance, weight and weight per column of the rows within ``reach`` of the centre.

        Squares about a distant centre cancel, so the pass is then repeated about the mean that it found.
        """
        centre = self.centre
        for _ in range(_CENTRINGS):
            (sums, lost), counts = centre.new_zeros(2, self.n_features), centre.new_zeros(3)
            with raise_on_all_ranks(self.group):
                for part in chunks(self.n_rows, 24 * self.n_features, self.device):
                    offsets = self.points[part].to(self.device, torch.float64) - centre
                    gaps = refuse_blank_rows(offsets, part.start) if offsets.sum().isnan() else None
                    lengths = (offsets if gaps is None else offsets.nan_to_num_(0.0)).norm(dim=1)
                    weights = (lengths <= reach) * (1.0 if self.weights is None else self.weights[part, 0])
                    weights = weights.double()
                    sums += weights @ offsets
                    counts[:2] += torch.stack([weights.sum(), weights @ lengths.square()])
                    if gaps is not None:
                        lost += weights @ gaps.double()
                        counts[2] += gaps.sum()
            mass, squares, n_gaps = all_reduce_sum(counts, self.group).tolist()
            self.missing, observed = n_gaps > 0, mass - all_reduce_sum(lost, self.group)
            shift = torch.where(observed > 1e-12 * mass, all_reduce_sum(sums, self.group) / observed, 0.0)
            centre, spread = centre + shift, squares - float(observed @ shift.square())
            if not squares > 100 * spread:
                break
        return centre, math.sqrt(max(spread, 0.0) / mass) if mass else 0.0, mass, observed

    def encode(self, points: Tensor) -> Tensor:
        """Points of the data's space, centred and scaled."""
        return (points.to(self.device).double() - self.centre).div_(self.scale)

    def decode(self, nodes: Tensor) -> Tensor:
        """Nodes of this frame, in the data's space."""
        return (
            nodes if self._span is None else self._span.inverse_transform(nodes)
        ) * self.scale + self.centre

    def take(self, part: slice | Tensor) -> Tensor:
        if self.rows is not None:
            return self.rows[part]
        index = part if isinstance(part, slice) else part.to(self.points.device)
        return widen(self.encode(self.points[index]), self.missing)

    def precision(self, n_nodes: int, resolution: float) -> torch.dtype:
        return screening_type(self.device, self.n_points * n_nodes * self.width, resolution)


def refuse_blank_rows(points: Tensor, first_row: int) -> Tensor:
    """The mask of the gaps in ``(points, features)``, after checking that each row has a value."""
    gaps = points.isnan()
    if bool((blank := gaps.all(1)).any()):
        raise ValueError(f"X has only NaN in row {first_row + int(blank.byte().argmax())}.")
    return gaps
