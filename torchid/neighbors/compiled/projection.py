"""A first screen in the leading principal components, whose distances never exceed the true ones."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchid.memory import chunks, empty_like
from torchid.neighbors.select import smallest
from torchid.numerics import full_float32

EPS = torch.finfo(torch.float32).eps
_PROBES, _SAMPLE, _COMPARED = 64, 1024, 2048
# Axes are tried in these numbers while more could pay, and each number in eight widths.
_TRIED, _STEP = (32, 128, _SAMPLE), 8
# The scan drops 64 pairs at a time, and tests them again only where that leaves at most this share.
_BLOCK_PAIRS, _WORTH_TESTING = 64, 0.7


class ScreenPlan(NamedTuple):
    """Orthonormal ``(features, axes)``, or None if none would help, and how many of them to use.

    A tree takes ``tree_width``, and the scan tests its pairs at each of the ``stages``, for ``scan_cost``
    cycles a pair. A width of 0, or no stages, stands for the features themselves.
    """

    axes: Tensor | None
    tree_width: int
    stages: list[int]
    scan_cost: float


def measuring_cost(n_features: int) -> int:
    """Cycles to measure a pair, mostly in waiting for its rows."""
    return 60 + n_features


def _stage_cost(width: int) -> float:
    """Cycles for a pair's int16 products of ``width`` columns, and its test."""
    return (width + 8) / 23


@torch.autocast("cpu", enabled=False)
def plan_screen(points: Tensor, count: int, n_pairs: float) -> ScreenPlan:
    """The cheapest screen of centred ``(points, features)``, judged by what passes for some probes."""
    n_points, n_features = points.shape
    order = torch.randperm(n_points, generator=torch.Generator().manual_seed(0), device="cpu")
    probes, sample, compared = points[order[-_PROBES:]], points[order[:_SAMPLE]], points[order[:_COMPARED]]
    # While a search runs, its lists are on average as far out as a final list twice as long.
    rank, measuring = min(2 * count, n_points), measuring_cost(n_features)
    squares = [_squares(points[rows], probes) for rows in chunks(n_points, 4 * n_features, points.device)]
    radii = smallest(torch.cat(squares).T.contiguous(), rank)[0][:, -1]

    plan = ScreenPlan(None, 0, [], _stage_cost(n_features) + 2 * rank / n_points * measuring)
    # Projecting, and finding axes, take float32 products of 16 multiply-adds a cycle.
    projecting, finding = (n_rows * n_features / 16 / n_pairs for n_rows in (n_points, 6 * _SAMPLE))
    passed: dict[int, Tensor] = {}
    for n_axes in sorted({min(n_features, len(sample), most) // _STEP * _STEP for most in _TRIED} - {0}):
        if passed and (plan.tree_width or (projecting + finding) * n_axes > plan.scan_cost / 4):
            break
        # One step of subspace iteration screens nearly as well as the eigenvectors, in a quarter of the time.
        # The first axes don't depend on how many follow.
        axes = torch.linalg.qr(torch.mm(sample.T, sample @ sample[:n_axes].T).double()).Q.float()
        step = _STEP * -(-n_axes // (8 * _STEP))
        widths = range(step, n_axes + 1, step)
        blocks = (
            (rows @ axes[:, : widths[-1]]).unflatten(1, (-1, step)).transpose(0, 1)
            for rows in (compared, probes)
        )
        passed |= zip(widths, _squares(*blocks).cumsum_(0).lt_(radii).mean(1), strict=True)
        cost, stages = min((plan.scan_cost, plan.stages), *_scans(passed, measuring, projecting))
        # A tree needs nearly the true distances, or it measures more points than it reads.
        tight = [
            width
            for width, shares in passed.items()
            if shares.mean() < 4 * rank / n_points + 1 / len(compared)
        ]
        # Nor does it gain from axes that are nearly as many as the features.
        tree_width = min((width for width in tight if 3 * width <= 2 * n_features + _STEP), default=0)
        plan = ScreenPlan(
            axes[:, : max([tree_width, *stages])] if tree_width or stages else None, tree_width, stages, cost
        )
    return plan


def _scans(passed: dict[int, Tensor], measuring: int, projecting: float) -> Iterator[tuple[float, list[int]]]:
    """The cost and stages of a scan that ends at each width, from the share that passes for each probe."""
    tested, cost, left = [0], 0.0, 1.0
    for width, shares in sorted(passed.items()):
        through = cost + left * _stage_cost(width - tested[-1])
        # A pair is measured if it passes for either of its points.
        yield through + 2 * float(shares.mean()) * measuring + projecting * width, [*tested[1:], width]
        if (alive := float((1 - (1 - shares) ** _BLOCK_PAIRS).mean())) < _WORTH_TESTING * left:
            tested, cost, left = [*tested, width], through, alive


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
    @torch.autocast("cpu", enabled=False)
    def of(cls, rows: Tensor, axes: Tensor | None) -> "Projected":
        if axes is None:
            return cls(rows, None, rows, 0.0)
        dtype, scores = (
            torch.float32 if full_float32() else torch.float64,
            empty_like(rows, (len(rows), axes.shape[1])),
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
