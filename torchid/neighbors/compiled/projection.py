"""A first screen in the leading principal components, whose distances never exceed the true ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchid.memory import chunks
from torchid.numerics import full_float32

EPS = torch.finfo(torch.float32).eps
_PROBES, _SAMPLE, _COMPARED = 32, 1024, 4096
# The screen's widths are multiples of this.
_STEP = 8


def scan_cost(width: int | Tensor, passed: float | Tensor, n_features: int) -> Tensor:
    """Cycles for a pair: int16 products of ``width`` columns, and measuring the share that passes them."""
    return torch.as_tensor((width + 8) / 28 + passed * (60 + n_features / 3), device="cpu")


def choose_axes(points: Tensor, count: int, n_pairs: float) -> tuple[Tensor | None, int, int]:
    """Orthonormal ``(features, axes)`` for centred ``(points, features)``, or None if none would help.

    Also returns how many of them a tree needs, and how many make a scan of ``n_pairs`` cheapest; 0 stands
    for the features themselves. Both follow from the share of pairs that pass the screen for a few probes.
    """
    n_points, n_features = points.shape
    order = torch.randperm(n_points, generator=torch.Generator().manual_seed(0), device="cpu")
    probes, sample = points[order[-_PROBES:]], points[order[:_SAMPLE]]
    compared = points[:: -(-n_points // _COMPARED)]
    # While a search runs, its lists are on average as far out as a final list twice as long.
    rank = min(2 * count, n_points)
    squares = torch.cat(
        [_squares(points[rows], probes) for rows in chunks(n_points, 4 * n_features, points.device)]
    )
    radii = squares.T.contiguous().topk(rank, largest=False, sorted=False).values.amax(1)

    axes, tree_width, scan_width = None, 0, 0
    cheapest = float(scan_cost(n_features, rank / n_points, n_features))
    most = n_features // _STEP * _STEP if n_features <= 32 else 2 * n_features // 3 // _STEP * _STEP
    for n_axes in sorted({min(most, len(sample) // _STEP * _STEP, limit) for limit in (32, 128, 512)} - {0}):
        # Finding axes and projecting on them are float32 products, of 16 multiply-adds a cycle.
        setup = (n_points + 8 * _SAMPLE) * n_features / 16 / n_pairs
        if axes is not None and cheapest < float(scan_cost(2 * axes.shape[1], 0, 0)) + 2 * setup * n_axes:
            break
        # One step of subspace iteration screens nearly as well as the eigenvectors, in a quarter of the time.
        axes = torch.linalg.qr(torch.mm(sample.T, sample @ sample[:n_axes].T).double()).Q.float()
        step = _STEP * -(-n_axes // (8 * _STEP))
        widths = torch.arange(step, n_axes + 1, step, device="cpu")
        blocks = (
            (rows @ axes[:, : len(widths) * step]).unflatten(1, (-1, step)).transpose(0, 1)
            for rows in (compared, probes)
        )
        passed = _squares(*blocks).cumsum_(0).lt_(radii).mean((1, 2))
        costs = scan_cost(widths, passed, n_features) + setup * widths
        if float(costs.min()) < cheapest:
            cheapest, scan_width = float(costs.min()), int(widths[costs.argmin()])
        tight = widths[passed * n_points < 4 * rank + n_points / len(compared)]
        tree_width = tree_width or (int(tight[0]) if len(tight) else 0)
        if tree_width:
            break
    width = max(tree_width, scan_width)
    return axes[:, :width] if width and axes is not None else None, tree_width, scan_width


def _squares(rows: Tensor, others: Tensor) -> Tensor:
    """Rough squared distances, which only steer the choice."""
    norms = [torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() for x in (rows, others)]
    return (rows @ others.mT).mul_(-2).add_(norms[0]).add_(norms[1].mT)


class Projected(NamedTuple):
    """Rows, and their scores on ``axes``, which rounding moved by at most ``error`` times a row's norm.

    Without axes, the scores are the coordinates.
    """

    coordinates: Tensor
    axes: Tensor | None
    scores: Tensor
    error: float

    @classmethod
    def of(cls, rows: Tensor, axes: Tensor | None) -> "Projected":
        if axes is None:
            return cls(rows, None, rows, 0.0)
        dtype, scores = (
            torch.float32 if full_float32() else torch.float64,
            rows.new_empty(len(rows), axes.shape[1]),
        )
        for part in chunks(len(rows), 4 * rows.shape[1], rows.device, least=1024):
            scores[part] = rows[part].to(dtype) @ axes.to(dtype)
        # Each sum errs by at most its length times the unit roundoff; the axes were rounded too.
        return cls(
            rows,
            axes,
            scores,
            1.01 * math.sqrt(axes.shape[1]) * (len(axes) * torch.finfo(dtype).eps / 2 + EPS),
        )

    def narrowed(self, width: int) -> "Projected":
        """On the first axes alone; on none for a width of 0."""
        if not width or self.axes is None:
            return Projected.of(self.coordinates, None)
        return self._replace(axes=self.axes[:, :width], scores=self.scores[:, :width].contiguous())

    def __str__(self) -> str:
        return f"{self.scores.shape[1]} {'features' if self.axes is None else 'principal components'}"
