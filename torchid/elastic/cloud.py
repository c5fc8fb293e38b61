"""The data of an elastic fit: centred, scaled to unit variance, and held or streamed as wide rows."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchid.distributed import Group, together, total
from torchid.elastic.assignment import (
    TILE_ROWS,
    assign,
    dual,
    screening_type,
    sum_by_owner,
    tiled_product,
    widen,
)
from torchid.memory import budget, chunks

_SPAN_ROWS = 2000


class Rows:
    """Weighted wide rows in memory. ``weights`` of ``None`` are all 1."""

    group: Group = None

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
        for part in even_chunks(self.n_rows, 4 * n_nodes + 8 * self.width, self.device):
            yield self.take(part), None if self.weights is None else self.weights[part]

    def precision(self, n_nodes: int, resolution: float) -> torch.dtype:
        """The type in which to look for owners."""
        return torch.float64

    def sums(self, nodes: Tensor, radius: float = math.inf, dtype: torch.dtype = torch.float64) -> Tensor:
        """``(nodes + 1, width)``: each node's share of the mean wide row, then the trimmed points' share."""
        duals = dual(nodes, self.width).to(dtype)
        sums = nodes.new_zeros(len(nodes) + 1, self.width)
        for rows, weights in self.blocks(len(nodes)):
            owner = assign(tiled_product(duals, rows.to(dtype)), radius)[1].flatten()
            sums += sum_by_owner(rows if weights is None else rows * weights, owner, len(sums))
        return total(sums, self.group) / self.mass


class Cloud(Rows):
    """Validated points, with NaN for gaps, in a frame where their mean is 0 and their total variance is 1.

    Wide rows that fit the memory budget are made once. Otherwise ``points`` stay where they are, on disk or
    on the host, and each pass streams them. With ``span``, complete data of far more features than points are
    held as coordinates in their own span. Under a process group ``points`` are this rank's shard.
    """

    def __init__(
        self,
        points: Tensor,
        weights: Tensor | None = None,
        device: torch.device | None = None,
        group: Group = None,
        span: bool = False,
    ) -> None:
        self.points, self.device, self.group = points.detach(), device or points.device, group
        self.n_rows, self.n_features = points.shape
        self.weights = None if weights is None else weights.to(self.device, torch.float64)[:, None]
        self._measure()
        self.rows = None
        self._basis: tuple[Tensor, Tensor] | None = None
        wide = self.n_rows <= min(_SPAN_ROWS, self.n_features / 2) and 16 * points.numel() <= budget(
            self.device
        )
        if span and wide and group is None and not self.missing:
            self._enter_span()
        self.width = self.n_features * (1 + self.missing) + 2
        if self.rows is None and 8 * self.n_rows * self.width <= budget(self.device) // 2:
            rows = self.centre.new_empty(self.n_rows, self.width)
            for part in chunks(self.n_rows, 24 * self.width, self.device):
                rows[part] = self.take(part)
            self.rows = rows

    def _measure(self) -> None:
        """Set the centre, the scale and the total weight, in two passes."""
        parts = chunks(self.n_rows, 24 * self.n_features, self.device)
        weights = self.weights
        if weights is None:
            weights = torch.ones(1, 1, dtype=torch.float64, device=self.device).expand(self.n_rows, 1)
        sums, lost = weights.new_zeros(2, self.n_features)
        n_gaps = weights.new_zeros(())
        with together(self.group):
            for part in parts:
                values = self.points[part].to(self.device, torch.float64)
                if values.sum().isnan():
                    gaps = refuse_blank_rows(values, part.start)
                    lost += weights[part, 0] @ gaps.double()
                    n_gaps += gaps.sum()
                    values = values.nan_to_num(0.0)
                sums += weights[part, 0].contiguous() @ values
        counts = torch.stack([weights.sum(), n_gaps, weights.new_tensor(self.n_rows)])
        self.mass, gaps_seen, n_points = total(counts, self.group).tolist()
        self.missing, self.n_points = gaps_seen > 0, int(n_points)
        if self.mass == 0:
            raise ValueError("sample_weight is zero everywhere: at least one weight must be above zero.")
        observed = self.mass - total(lost, self.group)
        if bool((unseen := observed <= 1e-12 * self.mass).any()):
            raise ValueError(f"X has no observed value in column {int(unseen.byte().argmax())}.")
        self.centre = total(sums, self.group) / observed
        variance = weights.new_zeros(())
        for part in parts:
            squares = (self.points[part].to(self.device, torch.float64) - self.centre).square_()
            variance += (squares.nansum(1) if self.missing else squares.sum(1)) @ weights[part, 0]
        self.scale = math.sqrt(total(variance, self.group) / self.mass)
        if not math.isfinite(self.scale):
            raise ValueError("The squared distances in X overflow float64: rescale it.")
        if self.scale <= 1e-14 * float(self.centre.norm()):
            raise ValueError(
                f"X has {self.n_points} sample(s) but only 1 distinct row; at least 2 are needed."
            )

    def _enter_span(self) -> None:
        values = self.encode(self.points)
        variances, vectors = torch.linalg.eigh(values @ values.mT)
        kept = variances > 1e-14 * variances[-1]
        lengths, vectors = variances[kept].sqrt(), vectors[:, kept]
        self._basis = (vectors / lengths).mT, values
        self.rows, self.n_features = widen(vectors * lengths), len(lengths)

    def encode(self, points: Tensor) -> Tensor:
        """Points of the data's space, centred and scaled."""
        return (points.to(self.device).double() - self.centre).div_(self.scale)

    def decode(self, nodes: Tensor) -> Tensor:
        """Nodes of this frame, in the data's space."""
        if self._basis is not None:
            nodes = nodes @ self._basis[0] @ self._basis[1]
        return nodes * self.scale + self.centre

    def take(self, part: slice | Tensor) -> Tensor:
        if self.rows is not None:
            return self.rows[part]
        index = part if isinstance(part, slice) else part.to(self.points.device)
        return widen(self.encode(self.points[index]), self.missing)

    def precision(self, n_nodes: int, resolution: float) -> torch.dtype:
        return screening_type(self.device, self.n_points * n_nodes * self.width, resolution)


def even_chunks(n_rows: int, row_bytes: int, device: torch.device) -> list[slice]:
    """`memory.chunks` in multiples of `TILE_ROWS` rows."""
    groups = chunks(-(-n_rows // TILE_ROWS), TILE_ROWS * row_bytes, device)
    return [slice(TILE_ROWS * part.start, TILE_ROWS * part.stop) for part in groups]


def refuse_blank_rows(points: Tensor, first_row: int) -> Tensor:
    """The mask of the gaps in ``(points, features)``, after checking that each row has a value."""
    gaps = points.isnan()
    if bool((blank := gaps.all(1)).any()):
        raise ValueError(f"X has only NaN in row {first_row + int(blank.byte().argmax())}.")
    return gaps
